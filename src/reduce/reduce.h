/* Element-wise reductions, with the best instructions that the processor has. */
#pragma once

#include "base/settings.h"
#include "reduce/kernel.h"

/* CLIQ_ERR_UNSUPPORTED if the processor lacks the instructions asked for. */
cliq_status cq_instruction_set_choose(enum cq_simd wanted, const struct cq_instruction_set **set);

static inline cq_reduce_fn *cq_reducer(const struct cq_instruction_set *set, cliq_type type, cliq_op op) {
    cq_reduce_fn *reduce = set->reduce[type][op];
    return reduce ? reduce : cq_portable.reduce[type][op];
}

/* Between a float narrower than 32 bits and f32, as reductions convert. */
void cq_widen(cliq_type type, const void *from, float *to, size_t count);
void cq_narrow(cliq_type type, const float *from, void *to, size_t count);
/* The division that ends an average. */
void cq_divide(cliq_type type, void *sums, size_t count, int divisor);

/* Reductions need IEEE arithmetic: round to nearest, subnormals kept, no traps. The caller's thread may have
 * chosen otherwise (-ffast-math does), so its mode is set aside meanwhile. */
#if defined(__x86_64__)

typedef uint32_t cq_float_mode;
#define CQ_IEEE_MODE 0x1f80U
#define CQ_MODE_BITS 0xffc0U /* the rest of MXCSR records past exceptions */

CQ_INLINE cq_float_mode cq_float_mode_get(void) {
    return __builtin_ia32_stmxcsr();
}

CQ_INLINE void cq_float_mode_set(cq_float_mode mode) {
    __builtin_ia32_ldmxcsr(mode);
}

#elif defined(__aarch64__)

typedef uint64_t cq_float_mode;
#define CQ_IEEE_MODE 0U
#define CQ_MODE_BITS UINT64_MAX

CQ_INLINE cq_float_mode cq_float_mode_get(void) {
    cq_float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

CQ_INLINE void cq_float_mode_set(cq_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "cliq runs on x86-64 and AArch64"
#endif

CQ_INLINE cq_float_mode cq_ieee_begin(void) {
    const cq_float_mode callers = cq_float_mode_get();
    if (CQ_UNLIKELY((callers & CQ_MODE_BITS) != CQ_IEEE_MODE))
        cq_float_mode_set(CQ_IEEE_MODE);
    return callers;
}

CQ_INLINE void cq_ieee_end(cq_float_mode callers) {
    if (CQ_UNLIKELY((callers & CQ_MODE_BITS) != CQ_IEEE_MODE))
        cq_float_mode_set(callers);
}
