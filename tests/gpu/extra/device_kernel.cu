#include "gpu/extra/device_kernel.cuh"

static __global__ void kernel(device_work work) {
    do_work(work);
}

int launch_device_work(device_work work, unsigned blocks, unsigned threads, void *stream) {
    kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(work);
    return cudaGetLastError();
}
