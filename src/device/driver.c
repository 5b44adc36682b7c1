#include "device/driver.h"

cliq_status cq_driver_find(bool must_load, const struct cq_driver **driver) {
    *driver = NULL;
    return must_load || cq_cuda_is_loaded() ? cq_cuda_load(driver) : CLIQ_OK;
}
