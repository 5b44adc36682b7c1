#include "reduce/reduce.h"

/* NULL if this processor cannot run it. */
static const struct cq_instruction_set *usable(enum cq_simd simd) {
    switch (simd) {
    case CQ_SIMD_PORTABLE: return &cq_portable;
#if defined(__x86_64__)
    /* Every processor with AVX2 also has F16C, which older compilers cannot ask for. */
    case CQ_SIMD_AVX2: return __builtin_cpu_supports("avx2") ? &cq_avx2 : NULL;
    case CQ_SIMD_AVX512:
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
                   ? &cq_avx512
                   : NULL;
#elif defined(__aarch64__)
    case CQ_SIMD_NEON: return &cq_neon;
#endif
    default: return NULL;
    }
}

cliq_status cq_instruction_set_choose(enum cq_simd wanted, const struct cq_instruction_set **set) {
    static const enum cq_simd best_first[] = {CQ_SIMD_AVX512, CQ_SIMD_AVX2, CQ_SIMD_NEON, CQ_SIMD_PORTABLE};
    *set = usable(wanted);
    for (size_t i = 0; wanted == CQ_SIMD_AUTO && !*set && i < CQ_COUNT_OF(best_first); i++)
        *set = usable(best_first[i]);
    if (!*set)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "this processor lacks the instructions that CLIQ_SIMD names; unset it, or use auto");
    return CLIQ_OK;
}
