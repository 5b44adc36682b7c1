/* The kernels' primitives on an NVIDIA GPU. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#ifdef CQ_MULTIMEM_HEADER
#include CQ_MULTIMEM_HEADER
#else
#include "device/kernels/multimem.cuh"
#endif

/* Starts the definition of a kernel, which takes one `const CQ_ARGUMENT Struct` and has CQ_BLOCK_THREADS
 * threads in a block. */
#define CQ_KERNEL extern "C" __global__ void __launch_bounds__(CQ_BLOCK_THREADS, CQ_RESIDENT_BLOCKS)
#define CQ_ARGUMENT __grid_constant__

static __device__ __forceinline__ uint64_t nanoseconds() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

/* Called in every turn of a loop that waits for another thread. */
static __device__ __forceinline__ void relax() {}

/* All threads of a block call these together. They act within groups of 32 threads. */
static __device__ __forceinline__ void sync_lanes() {
    __syncwarp();
}

static __device__ __forceinline__ float lane_xor(float value, int distance) {
    return __shfl_xor_sync(0xffffffffU, value, distance);
}

/* These order memory for all GPUs and the host. */
static __device__ __forceinline__ uint64_t load_acquire(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

static __device__ __forceinline__ void store_release(uint64_t *word, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

/* Two words at an address that is a multiple of 16, past all private caches. Each is whole, but not the pair.
 */
static __device__ __forceinline__ void store_pair(uint64_t *words, uint64_t low, uint64_t high) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" : : "l"(words), "l"(low), "l"(high));
}

static __device__ __forceinline__ void load_pair(const uint64_t *words, uint64_t &low, uint64_t &high) {
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(words));
}

/* Loads an integer or a uint4 past L1, which peers' writes do not reach. */
template <typename Raw>
static __device__ __forceinline__ Raw load_fresh(const Raw *address) {
    if constexpr (sizeof(Raw) == 1) /* not every compiler has the forms for signed char and long */
        return static_cast<Raw>(__ldcg(reinterpret_cast<const unsigned char *>(address)));
    else if constexpr (sizeof(Raw) == 8)
        return static_cast<Raw>(__ldcg(reinterpret_cast<const unsigned long long *>(address)));
    else
        return __ldcg(address);
}

/* 1 / sqrt(value), with the same bits on every architecture of a vendor. */
static __device__ __forceinline__ float reciprocal_root(float value) {
    return __frsqrt_rn(value);
}

/* Conversions round to nearest even, and keep subnormals. Callers deal with NaN. */
static __device__ __forceinline__ float f16_to_float(uint16_t code) {
    return __half2float(__ushort_as_half(code));
}

static __device__ __forceinline__ uint16_t float_to_f16(float value) {
    return __half_as_ushort(__float2half_rn(value));
}

static __device__ __forceinline__ uint16_t float_to_bf16(float value) {
    return __bfloat16_as_ushort(__floats2bfloat162_rn(value, 0).x); /* quicker than the single form */
}
