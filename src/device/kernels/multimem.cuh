/* NVLS instructions, on 16 aligned bytes at a multicast address. Before sm_90 no window has such an address.
 */
#pragma once

#include "cliq.h"

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define CQ_MULTIMEM(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define CQ_MULTIMEM(...) __trap()
#endif

/* Stores to every part. The bits are kept, whatever the type that the instruction names. */
static __device__ __forceinline__ void multimem_store(void *address, uint4 bits) {
    CQ_MULTIMEM("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" : : "l"(address), "r"(bits.x),
                "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

#define CQ_MULTIMEM_SUM(form)                                                                                \
    CQ_MULTIMEM("multimem.ld_reduce.relaxed.sys.global.add." form " {%0, %1, %2, %3}, [%4];" : "=r"(sum.x),  \
                "=r"(sum.y), "=r"(sum.z), "=r"(sum.w) : "l"(address))

/* The sum of all parts, as F32, F16 or BF16, accumulated in float in the switch's order. */
static __device__ __forceinline__ uint4 multimem_sum(const void *address, cliq_type type) {
    uint4 sum = {};
    if (type == CLIQ_F32)
        CQ_MULTIMEM_SUM("v4.f32");
    else if (type == CLIQ_F16)
        CQ_MULTIMEM_SUM("acc::f32.v4.f16x2");
    else
        CQ_MULTIMEM_SUM("acc::f32.v4.bf16x2");
    return sum;
}

/* Orders accesses through a multicast address with those to the same memory through its other addresses. */
static __device__ __forceinline__ void multimem_fence() {
    CQ_MULTIMEM("fence.proxy.alias;" : :);
}
