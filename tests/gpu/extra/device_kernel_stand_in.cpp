/* The kernel of device_kernel.h, as part of the stand-in driver. */
#include <cuda.h>
#include <hip/hip_runtime.h>

#include "gpu/extra/device_kernel.cuh"

CQ_KERNEL device_work_kernel(const device_work work) {
    do_work(work);
}

__attribute__((visibility("default"))) int launch_device_work(device_work work, unsigned blocks,
                                                              unsigned threads, void *stream) {
    static const uint32_t empty_image = 0xba55ed50;
    static thread_local CUfunction kernel;
    CUmodule module;
    void *argument = &work;
    if (!kernel && (cuModuleLoadData(&module, &empty_image) != CUDA_SUCCESS ||
                    cuModuleGetFunction(&kernel, module, "device_work_kernel") != CUDA_SUCCESS))
        return CUDA_ERROR_NOT_FOUND;
    return cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, static_cast<CUstream>(stream), &argument,
                          nullptr);
}
