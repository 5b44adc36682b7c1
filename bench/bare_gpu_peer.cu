/* What the hardware allows two processes on one GPU: an f32 sum with no check and no deadline. Their streams
 * meet at flags in host memory, which their readers reset, and rank 0's kernel adds for both. */
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cuda.h>

#include "bench/plugins.h"

namespace {

constexpr unsigned THREADS = 512;

struct Flags {
    alignas(128) uint32_t has_come;
    alignas(128) uint32_t may_go;
};

int rank;
void *host_view;
Flags *flags;
int multiprocessors;

void must(int error) {
    if (!error)
        return;
    fprintf(stderr, "cliq bench: CUDA error %d in the bare all-reduce\n", error);
    exit(EXIT_FAILURE);
}

__global__ void __launch_bounds__(THREADS, 2)
    add(const float4 *in, float4 *out, ptrdiff_t distance, ptrdiff_t count) {
    const ptrdiff_t stride = ptrdiff_t{gridDim.x} * THREADS;
    for (ptrdiff_t first = blockIdx.x * THREADS + threadIdx.x; first < count; first += 2 * stride) {
        float4 a[2];
        float4 b[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (const ptrdiff_t at = first + i * stride; at < count) {
                a[i] = __ldcg(in + at);
                b[i] = __ldcg(in + at + distance);
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (const ptrdiff_t at = first + i * stride; at < count)
                out[at] = out[at + distance] =
                    float4{a[i].x + b[i].x, a[i].y + b[i].y, a[i].z + b[i].z, a[i].w + b[i].w};
        }
    }
}

void settle(int own_rank, void *memory) {
    rank = own_rank;
    host_view = memory;
}

void attach(int, int, void (*)(void *, size_t)) {
    cudaFuncAttributes attributes;
    must(cudaFuncGetAttributes(&attributes, add));
    must(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    must(cudaHostRegister(host_view, BENCH_SHARED_BYTES, cudaHostRegisterMapped));
    must(cudaHostGetDevicePointer(&flags, host_view, 0));
}

CUstreamBatchMemOpParams write(uint32_t *flag, uint32_t value) {
    CUstreamBatchMemOpParams op = {};
    op.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    op.writeValue.address = reinterpret_cast<CUdeviceptr>(flag);
    op.writeValue.value = value;
    return op;
}

CUstreamBatchMemOpParams await(uint32_t *flag) {
    CUstreamBatchMemOpParams op = {};
    op.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    op.waitValue.address = reinterpret_cast<CUdeviceptr>(flag);
    op.waitValue.value = 1;
    op.waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
    return op;
}

void run(const bench_call *call) {
    auto *stream = static_cast<cudaStream_t>(call->stream);
    if (rank == 1) {
        CUstreamBatchMemOpParams ops[] = {write(&flags->has_come, 1), await(&flags->may_go),
                                          write(&flags->may_go, 0)};
        return must(cuStreamBatchMemOp(stream, 3, ops, 0));
    }
    CUstreamBatchMemOpParams ops[] = {await(&flags->has_come), write(&flags->has_come, 0),
                                      write(&flags->may_go, 1)};
    const auto count = static_cast<ptrdiff_t>(call->count / 4);
    const auto blocks = std::min<ptrdiff_t>((count + THREADS - 1) / THREADS, multiprocessors);
    must(cuStreamBatchMemOp(stream, 2, ops, 0));
    add<<<blocks, THREADS, 0, stream>>>(static_cast<const float4 *>(call->in),
                                        static_cast<float4 *>(call->out),
                                        call->distance / ptrdiff_t{sizeof(float4)}, count);
    must(cuStreamBatchMemOp(stream, 1, ops + 2, 0));
}

bool supports(const bench_call *call) {
    int devices = 0;
    return cudaGetDeviceCount(&devices) == cudaSuccess && devices == 1 && call->distance &&
           call->type == CLIQ_F32 && call->op == CLIQ_SUM && call->count % 4 == 0;
}

const char *name() {
    return "bare";
}

void leave() {
    if (flags)
        must(cudaHostUnregister(host_view));
}

} // namespace

extern "C" const struct bench_peer bench_peer = {name, nullptr, attach, supports, run, leave, settle};
