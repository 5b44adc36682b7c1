/* The kernels' primitives on an AMD GPU; platform_cuda.cuh explains them. */
#pragma once

#include <hip/hip_runtime.h>
#include <stdint.h>

#include "cliq.h"

/* HIP's second bound counts waves of 64 threads on each of a compute unit's four SIMDs. */
#define CQ_KERNEL                                                                                            \
    extern "C" __global__ void __launch_bounds__(CQ_BLOCK_THREADS, CQ_RESIDENT_BLOCKS *CQ_BLOCK_THREADS / 256)
#define CQ_ARGUMENT

/* The counter runs at 25 MHz on these GPUs, and at 100 MHz on later ones. */
static __device__ __forceinline__ uint64_t nanoseconds() {
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
    return 40 * __builtin_amdgcn_s_memrealtime();
#else
    return 10 * static_cast<uint64_t>(wall_clock64());
#endif
}

static __device__ __forceinline__ void relax() {
    __builtin_amdgcn_s_sleep(1);
}

/* A wave runs in lockstep, so only the compiler needs holding back. */
static __device__ __forceinline__ void sync_lanes() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

static __device__ __forceinline__ float lane_xor(float value, int distance) {
    return __shfl_xor(value, distance, 32);
}

/* Atomics without a scope have that of the whole system. */
static __device__ __forceinline__ uint64_t load_acquire(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static __device__ __forceinline__ void store_release(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static __device__ __forceinline__ void store_pair(uint64_t *words, uint64_t low, uint64_t high) {
    __atomic_store_n(&words[0], low, __ATOMIC_RELAXED);
    __atomic_store_n(&words[1], high, __ATOMIC_RELAXED);
}

static __device__ __forceinline__ void load_pair(const uint64_t *words, uint64_t &low, uint64_t &high) {
    low = __atomic_load_n(&words[0], __ATOMIC_RELAXED);
    high = __atomic_load_n(&words[1], __ATOMIC_RELAXED);
}

template <typename Raw>
static __device__ __forceinline__ Raw load_fresh(const Raw *address) {
    return __builtin_nontemporal_load(address);
}

static __device__ __forceinline__ uint4 load_fresh(const uint4 *address) {
    using Vector = uint32_t __attribute__((ext_vector_type(4)));
    const Vector bits = __builtin_nontemporal_load(reinterpret_cast<const Vector *>(address));
    return {bits.x, bits.y, bits.z, bits.w};
}

static __device__ __forceinline__ float reciprocal_root(float value) {
    return 1 / sqrtf(value);
}

static __device__ __forceinline__ float f16_to_float(uint16_t code) {
    return static_cast<float>(__builtin_bit_cast(_Float16, code));
}

static __device__ __forceinline__ uint16_t float_to_f16(float value) {
    /* Keeps the compiler from fusing this with a multiplication before it, which would round only once. */
    asm("" : "+v"(value));
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

static __device__ __forceinline__ uint16_t float_to_bf16(float value) {
    const uint32_t bits = __float_as_uint(value);
    return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* No window has a multicast address here, so these are never reached. */
static __device__ __forceinline__ void multimem_store(void *, uint4) {
    __builtin_trap();
}

static __device__ __forceinline__ uint4 multimem_sum(const void *, cliq_type) {
    __builtin_trap();
}

static __device__ __forceinline__ void multimem_fence() {
    __builtin_trap();
}
