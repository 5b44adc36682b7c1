/* The benchmark's own use of CUDA. A plugin, so that the command also runs where there is none. */
#include <cstdio>
#include <cstdlib>
#include <cuda_bf16.h>

#include "bench/plugins.h"

namespace {

constexpr unsigned BLOCKS = 1024;
constexpr unsigned THREADS = 256;

struct Tools {
    cudaEvent_t start, stop;
    unsigned *differences; /* pinned */
    cudaDeviceProp properties;
};
thread_local Tools tools;

void must(cudaError_t error) {
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "cliq bench: CUDA: %s\n", cudaGetErrorString(error));
    exit(EXIT_FAILURE);
}

cudaStream_t as_stream(void *stream) {
    return static_cast<cudaStream_t>(stream);
}

__global__ void tile_kernel(char *buffer, size_t bytes, const char *pattern, size_t period) {
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < bytes; at += size_t{BLOCKS} * THREADS)
        buffer[at] = pattern[at % period];
}

__global__ void check_kernel(char *buffer, size_t bytes, const char *pattern, size_t period, size_t phase,
                             unsigned *differences) {
    bool differs = false;
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < bytes; at += size_t{BLOCKS} * THREADS) {
        differs |= buffer[at] != pattern[(at + phase) % period];
        buffer[at] = -1;
    }
    if (differs)
        *differences = 1;
}

__device__ unsigned computed;

__global__ void compute_kernel() {
    atomicAdd(&computed, 1);
}

/* One vector for each thread, held in registers throughout. */
constexpr unsigned LANES = 8;
constexpr unsigned NORM_THREADS = BENCH_NORM_WIDTH / LANES;
struct alignas(16) Vector {
    __nv_bfloat16 lane[LANES];
};

__device__ float sum_over_warp(float value) {
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(0xffffffffU, value, distance);
    return value;
}

__global__ void __launch_bounds__(NORM_THREADS)
    norm_kernel(Vector *out, Vector *residual, const Vector *weights, float epsilon) {
    __shared__ float partial[NORM_THREADS / 32];
    const unsigned at = blockIdx.x * NORM_THREADS + threadIdx.x;
    const Vector weight = weights[threadIdx.x];
    Vector sum = out[at];
    Vector added = residual[at];
    float squares = 0;
    for (unsigned i = 0; i < LANES; i++) {
        added.lane[i] = __float2bfloat16_rn(__bfloat162float(sum.lane[i]) + __bfloat162float(added.lane[i]));
        squares += __bfloat162float(added.lane[i]) * __bfloat162float(added.lane[i]);
    }
    residual[at] = added;
    partial[threadIdx.x / 32] = sum_over_warp(squares);
    __syncthreads();
    const float factor = rsqrtf(sum_over_warp(partial[threadIdx.x % 32]) / BENCH_NORM_WIDTH + epsilon);
    for (unsigned i = 0; i < LANES; i++)
        sum.lane[i] =
            __float2bfloat16_rn(__bfloat162float(added.lane[i]) * factor * __bfloat162float(weight.lane[i]));
    out[at] = sum;
}

int count() {
    int devices = 0;
    return cudaGetDeviceCount(&devices) == cudaSuccess ? devices : 0;
}

const char *select_device(int ordinal) {
    must(cudaSetDevice(ordinal));
    if (tools.differences)
        return tools.properties.name;
    must(cudaGetDeviceProperties(&tools.properties, ordinal));
    must(cudaEventCreate(&tools.start));
    must(cudaEventCreate(&tools.stop));
    must(cudaMallocHost(&tools.differences, sizeof *tools.differences));
    /* Loading a kernel at its first launch could wait for another rank's, which waits for this one. */
    cudaFuncAttributes attributes;
    must(cudaFuncGetAttributes(&attributes, check_kernel));
    must(cudaFuncGetAttributes(&attributes, compute_kernel));
    must(cudaFuncGetAttributes(&attributes, norm_kernel));
    return tools.properties.name;
}

void *allocate(size_t bytes) {
    void *memory;
    must(cudaMalloc(&memory, bytes));
    return memory;
}

void release(void *memory) {
    must(cudaFree(memory));
}

void *allocate_pinned(size_t bytes) {
    void *memory;
    must(cudaMallocHost(&memory, bytes));
    return memory;
}

void release_pinned(void *memory) {
    must(cudaFreeHost(memory));
}

void *create_stream() {
    cudaStream_t stream;
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

void destroy_stream(void *stream) {
    must(cudaStreamDestroy(as_stream(stream)));
}

void synchronize(void *stream) {
    must(cudaStreamSynchronize(as_stream(stream)));
}

void copy(void *to, const void *from, size_t bytes, void *stream) {
    must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)));
}

void tile(void *buffer, size_t bytes, const void *pattern, size_t period, void *stream) {
    tile_kernel<<<BLOCKS, THREADS, 0, as_stream(stream)>>>(static_cast<char *>(buffer), bytes,
                                                           static_cast<const char *>(pattern), period);
    must(cudaGetLastError());
}

bool check_and_spoil(void *buffer, size_t bytes, const void *pattern, size_t period, size_t phase,
                     void *stream) {
    *tools.differences = 0;
    check_kernel<<<BLOCKS, THREADS, 0, as_stream(stream)>>>(static_cast<char *>(buffer), bytes,
                                                            static_cast<const char *>(pattern), period, phase,
                                                            tools.differences);
    must(cudaGetLastError());
    synchronize(stream);
    return *tools.differences == 0;
}

void compute(void *stream) {
    compute_kernel<<<1, 32, 0, as_stream(stream)>>>();
    must(cudaGetLastError());
}

void add_and_normalize(void *out, void *residual, const void *weight, size_t rows, float epsilon,
                       void *stream) {
    norm_kernel<<<rows, NORM_THREADS, 0, as_stream(stream)>>>(static_cast<Vector *>(out),
                                                              static_cast<Vector *>(residual),
                                                              static_cast<const Vector *>(weight), epsilon);
    must(cudaGetLastError());
}

void start_timer(void *stream) {
    must(cudaEventRecord(tools.start, as_stream(stream)));
}

double stop_timer(void *stream) {
    float milliseconds;
    must(cudaEventRecord(tools.stop, as_stream(stream)));
    synchronize(stream);
    must(cudaEventElapsedTime(&milliseconds, tools.start, tools.stop));
    return milliseconds * 1e3;
}

void begin_graph(void *stream) {
    must(cudaStreamBeginCapture(as_stream(stream), cudaStreamCaptureModeThreadLocal));
}

void *end_graph(void *stream) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    must(cudaStreamEndCapture(as_stream(stream), &graph));
    must(cudaGraphInstantiate(&executable, graph, 0));
    must(cudaGraphDestroy(graph));
    must(cudaGraphUpload(executable, as_stream(stream)));
    return executable;
}

void launch_graph(void *graph, void *stream) {
    must(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), as_stream(stream)));
}

void destroy_graph(void *graph) {
    must(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)));
}

} // namespace

extern "C" const struct bench_gpu bench_gpu = {
    count,          select_device, allocate,    release,   allocate_pinned, release_pinned, create_stream,
    destroy_stream, synchronize,   copy,        tile,      check_and_spoil, compute,        add_and_normalize,
    start_timer,    stop_timer,    begin_graph, end_graph, launch_graph,    destroy_graph};
