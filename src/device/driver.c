#include "device/driver.h"

#include "base/error.h"

static cliq_status load_either(const struct cq_driver **driver) {
    if (cq_cuda_load(driver) == CLIQ_OK)
        return CLIQ_OK;
    const struct cq_phrase why_not_cuda = cq_phrase("%s", cq_error());
    const cliq_status status = cq_hip_load(driver);
    return status == CLIQ_OK ? CLIQ_OK : CQ_FAIL(status, "%s; %s", why_not_cuda.text, cq_error());
}

cliq_status cq_driver_find(bool must_load, const struct cq_driver **driver) {
    *driver = NULL;
    if (cq_cuda_is_loaded())
        return cq_cuda_load(driver);
    if (cq_hip_is_loaded())
        return cq_hip_load(driver);
    return must_load ? load_either(driver) : CLIQ_OK;
}
