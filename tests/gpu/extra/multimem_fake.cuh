/* Takes the place of multimem.cuh: the same effects, by loads and stores over peer pointers. */
#pragma once

#include "cliq.h"
#include "gpu/extra/multimem_suite.h"

class FakedParts {
  public:
    __device__ explicit FakedParts(const void *address)
        : count(static_cast<int>(reinterpret_cast<uint64_t>(address) >> FAKE_PARTS_SHIFT)),
          first(reinterpret_cast<uint64_t>(address) & ((UINT64_C(1) << FAKE_PARTS_SHIFT) - 1)) {
        if (count == 0 || first % sizeof(uint4))
            __trap();
        const uint64_t start = first - first % MULTIMEM_PART_BYTES;
        atomicAdd(reinterpret_cast<unsigned long long *>(start + FAKE_COUNTER_AT), 1ULL);
    }

    __device__ uint4 *operator[](int part) const {
        return reinterpret_cast<uint4 *>(first + part * MULTIMEM_PART_BYTES);
    }

    const int count;

  private:
    const uint64_t first;
};

static __device__ __forceinline__ void multimem_store(void *address, uint4 bits) {
    const FakedParts parts(address);
    for (int part = 0; part < parts.count; part++)
        *parts[part] = bits;
}

template <typename Element>
static __device__ uint4 sum_faked_parts(const FakedParts &parts) {
    constexpr int LANES = sizeof(uint4) / sizeof(Element);
    Element elements[LANES];
    float sums[LANES] = {};
    uint4 bits;
    for (int part = parts.count - 1; part >= 0; part--) {
        bits = __ldcg(parts[part]);
        memcpy(static_cast<void *>(elements), &bits, sizeof bits);
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += static_cast<float>(elements[lane]);
    }
    for (int lane = 0; lane < LANES; lane++)
        elements[lane] = static_cast<Element>(sums[lane]);
    memcpy(&bits, elements, sizeof bits);
    return bits;
}

static __device__ __noinline__ uint4 multimem_sum(const void *address, cliq_type type) {
    const FakedParts parts(address);
    if (type == CLIQ_F32)
        return sum_faked_parts<float>(parts);
    return type == CLIQ_F16 ? sum_faked_parts<__half>(parts) : sum_faked_parts<__nv_bfloat16>(parts);
}

/* The real instruction, which every GPU has. */
static __device__ __forceinline__ void multimem_fence() {
    asm volatile("fence.proxy.alias;" : : : "memory");
}
