/* Stands in for hip.c in a build without HIP. */
#include "base/error.h"
#include "device/driver.h"

bool cq_hip_is_loaded(void) {
    return false;
}

cliq_status cq_hip_load(const struct cq_driver **driver) {
    *driver = NULL;
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "for an AMD GPU, build cliq with `make HIP=ON`");
}
