/* The part of the CUDA runtime that the tests call, on top of the driver. The two number their errors alike.
 */
#include "core.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

static _Thread_local cudaError_t last_error;

static CUresult use_device(int ordinal) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUcontext retained[MOST_DEVICES];
    CUdevice device;
    TRY(cuInit(0));
    TRY(cuDeviceGet(&device, ordinal));
    pthread_mutex_lock(&lock);
    const CUresult result =
        retained[device] ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&retained[device], device);
    pthread_mutex_unlock(&lock);
    return result == CUDA_SUCCESS ? cuCtxSetCurrent(retained[device]) : result;
}

static CUresult have_context(void) {
    CUcontext context;
    return cuCtxGetCurrent(&context) == CUDA_SUCCESS && context ? CUDA_SUCCESS : use_device(0);
}

static cudaError_t conclude(CUresult result) {
    caller.is_in_runtime = false;
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        last_error = (cudaError_t)result;
    return (cudaError_t)result;
}

#define FORWARD_AFTER(preparation, call)                                                                     \
    caller.is_in_runtime = true;                                                                             \
    const CUresult prepared = preparation;                                                                   \
    return conclude(prepared == CUDA_SUCCESS ? (call) : prepared)
#define FORWARD(call) FORWARD_AFTER(have_context(), call)

/* ---- Errors and devices ---- */

const char *cudaGetErrorName(cudaError_t error) {
    const char *name;
    return cuGetErrorName((CUresult)error, &name) == CUDA_SUCCESS ? name : "an unknown error";
}

const char *cudaGetErrorString(cudaError_t error) {
    return cudaGetErrorName(error);
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int *devices) {
    FORWARD_AFTER(cuInit(0), cuDeviceGetCount(devices));
}

cudaError_t cudaSetDevice(int ordinal) {
    FORWARD_AFTER(cuInit(0), use_device(ordinal));
}

cudaError_t cudaGetDevice(int *ordinal) {
    FORWARD(cuCtxGetDevice(ordinal));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int ordinal) {
    FORWARD_AFTER(cuInit(0), cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, ordinal));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    FORWARD_AFTER(cuInit(0), cuDeviceCanAccessPeer(can, ordinal, peer));
}

cudaError_t cudaDeviceSynchronize(void) {
    FORWARD(cuCtxSynchronize());
}

/* ---- Memory ---- */

static CUresult nothing(void **address) {
    *address = NULL;
    return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    FORWARD(cuMemGetInfo(available, total));
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    FORWARD(bytes ? cuMemAlloc((CUdeviceptr *)address, bytes) : nothing(address));
}

cudaError_t cudaMallocManaged(void **address, size_t bytes, unsigned flags) {
    FORWARD(cuMemAllocManaged((CUdeviceptr *)address, bytes, flags));
}

cudaError_t cudaFree(void *address) {
    FORWARD(cuMemFree((CUdeviceptr)address));
}

cudaError_t cudaMallocAsync(void **address, size_t bytes, cudaStream_t stream) {
    FORWARD(bytes ? cuMemAllocAsync((CUdeviceptr *)address, bytes, stream) : nothing(address));
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
    FORWARD(address ? cuMemFreeAsync((CUdeviceptr)address, stream) : CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    FORWARD(bytes ? cuMemHostAlloc(address, bytes, flags) : nothing(address));
}

cudaError_t cudaMallocHost(void **address, size_t bytes) {
    return cudaHostAlloc(address, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *address) {
    FORWARD(cuMemFreeHost(address));
}

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
    FORWARD(cuMemHostRegister(address, bytes, flags));
}

cudaError_t cudaHostUnregister(void *address) {
    FORWARD(cuMemHostUnregister(address));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    (void)kind;
    FORWARD(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return error == cudaSuccess ? cudaStreamSynchronize(NULL) : error;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    FORWARD(cuMemsetD8Async((CUdeviceptr)to, (unsigned char)value, bytes, stream));
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, NULL);
}

/* ---- Streams and events ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    FORWARD(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    FORWARD(cuStreamDestroy(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    FORWARD(cuStreamSynchronize(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    FORWARD(cuStreamQuery(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    FORWARD(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    FORWARD(cuLaunchHostFunc(stream, function, argument));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    FORWARD(cuEventCreate(event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    FORWARD(cuEventDestroy(event));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    FORWARD(cuEventRecord(event, stream));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    FORWARD(cuEventQuery(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    FORWARD(cuEventSynchronize(event));
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    FORWARD(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    FORWARD(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    FORWARD(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    FORWARD(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    FORWARD(cuGraphInstantiateWithFlags(executable, graph, flags));
}

/* Graphs need no room on this device. */
cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
    return executable && stream ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    FORWARD(cuGraphLaunch(executable, stream));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    FORWARD(cuGraphDestroy(graph));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    FORWARD(cuGraphExecDestroy(executable));
}
