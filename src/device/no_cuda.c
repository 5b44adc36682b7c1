/* Stands in for cuda.c in a build without the CUDA toolkit. */
#include "base/error.h"
#include "base/library.h"
#include "device/driver.h"

bool cq_cuda_is_loaded(void) {
    return cq_library_is_loaded("libcuda.so.1");
}

cliq_status cq_cuda_load(const struct cq_driver **driver) {
    *driver = NULL;
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "cliq was built without CUDA; build it again with nvcc on the PATH");
}
