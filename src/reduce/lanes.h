/* The arithmetic of portable.c on whole vectors, in the compiler's generic vector types.
 *
 * The including file defines VECTOR_BYTES first, and afterwards the functions declared under "Provided". */
#pragma once

#include "reduce/kernel.h"
#include "reduce/minifloat.h"

typedef uint32_t vec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vec_u8 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vec_i8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vec_u16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vec_i16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vec_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vec_u64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vec_i64 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vec_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vec_f64 __attribute__((vector_size(VECTOR_BYTES)));

/* One vector of elements at the precision in which they accumulate: narrow floats take 2 or 4 vectors. Which
 * part holds which element is up to the type's own pair of conversions. */
typedef struct {
    vec part[4];
} wide;

/* ---- Provided by the instruction set ---- */

CQ_INLINE wide widen_f16(vec codes);
/* Rounds to nearest even; NaNs need not come out canonical. */
CQ_INLINE vec narrow_f16(wide values);
/* A store to an aligned address that bypasses the cache, and the fence that orders such stores. */
CQ_INLINE void stream_store(void *to, vec value);
CQ_INLINE void stream_fence(void);

/* ---- Lane-wise helpers ---- */

/* Applies a C operator to the lanes of `a` and `b`, seen as the vector type V. */
#define LANES(V, a, operator, b) ((vec)((V)(a) operator(V)(b)))

#define UNSIGNED_LANES(type, a, operator, b)                                                                 \
    (cq_types[type].size == 1   ? LANES(vec_u8, a, operator, b)                                              \
     : cq_types[type].size == 4 ? LANES(vec, a, operator, b)                                                 \
                                : LANES(vec_u64, a, operator, b))

#define INTEGER_LANES(type, a, operator, b)                                                                  \
    ((type) == CLIQ_I8    ? LANES(vec_i8, a, operator, b)                                                    \
     : (type) == CLIQ_I32 ? LANES(vec_i32, a, operator, b)                                                   \
     : (type) == CLIQ_I64 ? LANES(vec_i64, a, operator, b)                                                   \
                          : UNSIGNED_LANES(type, a, operator, b))

#define FLOAT_LANES(type, a, operator, b)                                                                    \
    ((type) == CLIQ_F64 ? LANES(vec_f64, a, operator, b) : LANES(vec_f32, a, operator, b))

CQ_INLINE vec splat(uint32_t value) {
    return (vec){0} + value;
}

CQ_INLINE vec choose(vec mask, vec if_set, vec if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

/* `number` in every lane, in the type's accumulating form. */
CQ_INLINE vec splat_number(cliq_type type, double number) {
    if (type == CLIQ_F64)
        return (vec)(((vec_f64){0} + 1.0) * number);
    if (cq_is_float(type))
        return splat(cq_float_bits((float)number));
    const uint64_t bits = (uint64_t)(int64_t)number;
    if (cq_types[type].size == 1)
        return (vec)((vec_u8){0} + (uint8_t)bits);
    return cq_types[type].size == 4 ? splat((uint32_t)bits) : (vec)((vec_u64){0} + bits);
}

CQ_INLINE int parts_of(cliq_type type) {
    return cq_is_float(type) && cq_types[type].size < 4 ? 4 / cq_types[type].size : 1;
}

/* ---- Conversions ---- */

/* Each 32-bit lane holds one code in its low bits. */
CQ_INLINE vec widen_fp8(struct cq_minifloat format, vec codes) {
    const vec anchor = splat(cq_minifloat_anchor(format));
    const vec magnitude = codes & 0x7f;
    vec bits = choose(LANES(vec_i32, magnitude, <, splat(1U << format.mantissa_bits)),
                      LANES(vec_f32, anchor + magnitude, -, anchor),
                      (magnitude << cq_minifloat_shift(format)) + cq_minifloat_rebias(format));
    vec special = choose((vec)(magnitude == format.infinity), splat(CQ_F32_INFINITY), splat(CQ_F32_NAN));
    bits = choose(LANES(vec_i32, magnitude, >, splat(format.largest)), special, bits);
    return bits | (codes << 24 & CQ_F32_SIGN);
}

CQ_INLINE vec narrow_fp8(struct cq_minifloat format, vec values) {
    const vec anchor = splat(cq_minifloat_anchor(format));
    const unsigned shift = cq_minifloat_shift(format);
    const vec magnitude = values & ~CQ_F32_SIGN;
    const vec rebased = magnitude - cq_minifloat_rebias(format);
    vec code = choose(LANES(vec_i32, magnitude, <, splat(cq_minifloat_least_normal(format))),
                      LANES(vec_f32, magnitude, +, anchor) - anchor,
                      (rebased + ((1U << (shift - 1)) - 1) + (rebased >> shift & 1)) >> shift);
    code = choose(LANES(vec_i32, code, >, splat(format.largest)), splat(format.overflow), code);
    return choose(LANES(vec_i32, magnitude, >, splat(CQ_F32_INFINITY)), splat(format.nan),
                  code | (values & CQ_F32_SIGN) >> 24);
}

/* Done in integers, because the processors' own conversions to bf16 flush subnormals. A NaN that came from a
 * bf16, or from arithmetic on one, has no low bits, so rounding cannot carry it into a number. */
CQ_INLINE vec narrow_bf16(wide values) {
    const vec even = values.part[0] + 0x7fff + (values.part[0] >> 16 & 1);
    const vec odd = values.part[1] + 0x7fff + (values.part[1] >> 16 & 1);
    return even >> 16 | (odd & 0xffff0000);
}

CQ_INLINE vec canonical_16(struct cq_minifloat format, vec codes) {
    const vec is_nan = LANES(vec_i16, codes & 0x7fff7fff, >, splat(format.infinity * 0x10001));
    return choose(is_nan, splat(format.nan * 0x10001), codes);
}

CQ_INLINE wide widen(cliq_type type, vec raw) {
    const struct cq_minifloat format = cq_minifloat_of(type);
    switch (type) {
    case CLIQ_F8E4M3:
    case CLIQ_F8E5M2:
        return (wide){{widen_fp8(format, raw), widen_fp8(format, raw >> 8), widen_fp8(format, raw >> 16),
                       widen_fp8(format, raw >> 24)}};
    case CLIQ_F16: return widen_f16(raw);
    case CLIQ_BF16: return (wide){{raw << 16, raw & 0xffff0000}};
    default: return (wide){{raw}};
    }
}

CQ_INLINE vec narrow(cliq_type type, wide values) {
    const struct cq_minifloat format = cq_minifloat_of(type);
    const vec first = values.part[0];
    switch (type) {
    case CLIQ_F8E4M3:
    case CLIQ_F8E5M2:
        return narrow_fp8(format, first) | narrow_fp8(format, values.part[1]) << 8 |
               narrow_fp8(format, values.part[2]) << 16 | narrow_fp8(format, values.part[3]) << 24;
    case CLIQ_F16: return canonical_16(format, narrow_f16(values));
    case CLIQ_BF16: return canonical_16(format, narrow_bf16(values));
    case CLIQ_F32: return choose(LANES(vec_f32, first, !=, first), splat(CQ_F32_NAN), first);
    case CLIQ_F64: return choose(LANES(vec_f64, first, !=, first), (vec)((vec_u64){0} + CQ_F64_NAN), first);
    default: return first;
    }
}

/* ---- Operations, on accumulating lanes ---- */

CQ_INLINE vec float_extreme(cliq_type type, cliq_op op, vec a, vec b) {
    const vec a_wins = op == CLIQ_MIN ? FLOAT_LANES(type, a, <, b) : FLOAT_LANES(type, a, >, b);
    /* Equal lanes differ at most in the sign of a zero. A NaN in b is taken because it wins no comparison. */
    const vec tie = op == CLIQ_MIN ? a | b : a & b;
    return choose(FLOAT_LANES(type, a, ==, b), tie, choose(a_wins | FLOAT_LANES(type, a, !=, a), a, b));
}

CQ_INLINE vec combine_floats(cliq_type type, cliq_op op, vec a, vec b) {
    switch (op) {
    case CLIQ_PROD: return FLOAT_LANES(type, a, *, b);
    case CLIQ_MIN:
    case CLIQ_MAX: return float_extreme(type, op, a, b);
    default: return FLOAT_LANES(type, a, +, b);
    }
}

CQ_INLINE vec combine_integers(cliq_type type, cliq_op op, vec a, vec b) {
    switch (op) {
    case CLIQ_PROD: return UNSIGNED_LANES(type, a, *, b);
    case CLIQ_MIN: return choose(INTEGER_LANES(type, a, <, b), a, b);
    case CLIQ_MAX: return choose(INTEGER_LANES(type, a, >, b), a, b);
    case CLIQ_LAND:
    case CLIQ_BAND: return a & b;
    case CLIQ_LOR:
    case CLIQ_BOR: return a | b;
    case CLIQ_LXOR:
    case CLIQ_BXOR: return a ^ b;
    default: return UNSIGNED_LANES(type, a, +, b);
    }
}

CQ_INLINE vec combine_lanes(cliq_type type, cliq_op op, vec a, vec b) {
    return cq_is_float(type) ? combine_floats(type, op, a, b) : combine_integers(type, op, a, b);
}

CQ_INLINE wide combine(cliq_type type, cliq_op op, wide a, wide b) {
#pragma GCC unroll 4
    for (int i = 0; i < parts_of(type); i++)
        a.part[i] = combine_lanes(type, op, a.part[i], b.part[i]);
    return a;
}

/* One input's share in the reduction; `scale` is read only by a scaled sum. */
CQ_INLINE wide term(cliq_type type, cliq_op op, vec raw, const double *scale, int in) {
    if (CQ_OP_BIT(op) & CQ_LOGICAL_OPS)
        raw = UNSIGNED_LANES(type, raw, !=, splat(0)) & splat_number(type, 1);
    if (op != CQ_SCALED_SUM)
        return widen(type, raw);
    const vec factor = splat_number(type, scale[in]);
    return combine(type, CLIQ_PROD, widen(type, raw), (wide){{factor, factor, factor, factor}});
}

CQ_INLINE vec finish(cliq_type type, cliq_op op, wide total, int ins) {
    if (op == CLIQ_AVG) {
        const vec divisor = splat_number(type, ins);
#pragma GCC unroll 4
        for (int i = 0; i < parts_of(type); i++)
            total.part[i] = cq_is_float(type) ? FLOAT_LANES(type, total.part[i], /, divisor)
                                              : INTEGER_LANES(type, total.part[i], /, divisor);
    }
    return narrow(type, total);
}
