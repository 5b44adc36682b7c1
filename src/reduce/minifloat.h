/* Floats narrower than 32 bits, and their exact conversion to and from float, one at a time. */
#pragma once

#include <string.h>

#include "base/common.h"

#define CQ_F32_SIGN 0x80000000U
#define CQ_F32_INFINITY 0x7f800000U
#define CQ_F32_NAN 0x7fc00000U
#define CQ_F32_MANTISSA_BITS 23U
#define CQ_F32_BIAS 127U
#define CQ_F64_SIGN UINT64_C(0x8000000000000000)
#define CQ_F64_NAN UINT64_C(0x7ff8000000000000)

/* Codes are given without their sign. */
struct cq_minifloat {
    unsigned bits, mantissa_bits, bias;
    uint32_t largest;  /* finite code */
    uint32_t infinity; /* 0 if there is none */
    uint32_t overflow; /* what a value beyond the largest becomes */
    uint32_t nan;      /* the canonical one */
};

CQ_INLINE struct cq_minifloat cq_minifloat_of(cliq_type type) {
    switch (type) {
    case CLIQ_F8E4M3: return (struct cq_minifloat){8, 3, 7, 0x7e, 0, 0x7e, 0x7f};
    case CLIQ_F8E5M2: return (struct cq_minifloat){8, 2, 15, 0x7b, 0x7c, 0x7b, 0x7e};
    case CLIQ_F16: return (struct cq_minifloat){16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7e00};
    default: return (struct cq_minifloat){16, 7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fc0};
    }
}

CQ_INLINE uint32_t cq_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

CQ_INLINE float cq_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

CQ_INLINE unsigned cq_minifloat_shift(struct cq_minifloat format) {
    return CQ_F32_MANTISSA_BITS - format.mantissa_bits;
}

/* What turns the format's exponent into a float's. */
CQ_INLINE uint32_t cq_minifloat_rebias(struct cq_minifloat format) {
    return (CQ_F32_BIAS - format.bias) << CQ_F32_MANTISSA_BITS;
}

/* The bits of the float whose last place is the format's smallest subnormal. Added to a small value, it
 * rounds that value to a subnormal code, which is left in the low bits. */
CQ_INLINE uint32_t cq_minifloat_anchor(struct cq_minifloat format) {
    return cq_minifloat_rebias(format) + ((cq_minifloat_shift(format) + 1) << CQ_F32_MANTISSA_BITS);
}

CQ_INLINE uint32_t cq_minifloat_least_normal(struct cq_minifloat format) {
    return cq_minifloat_rebias(format) + (1U << CQ_F32_MANTISSA_BITS);
}

CQ_INLINE float cq_minifloat_widen(struct cq_minifloat format, uint32_t code) {
    const uint32_t anchor = cq_minifloat_anchor(format);
    const uint32_t magnitude = code & ((1U << (format.bits - 1)) - 1);
    uint32_t bits;
    if (magnitude > format.largest)
        bits = magnitude == format.infinity ? CQ_F32_INFINITY : CQ_F32_NAN;
    else if (magnitude >> format.mantissa_bits)
        bits = (magnitude << cq_minifloat_shift(format)) + cq_minifloat_rebias(format);
    else
        bits = cq_float_bits(cq_bits_float(anchor + magnitude) - cq_bits_float(anchor));
    return cq_bits_float(bits | (code << (32 - format.bits) & CQ_F32_SIGN));
}

/* Rounds to nearest, ties to even. */
CQ_INLINE uint32_t cq_minifloat_narrow(struct cq_minifloat format, float value) {
    const uint32_t anchor = cq_minifloat_anchor(format);
    const unsigned shift = cq_minifloat_shift(format);
    const uint32_t magnitude = cq_float_bits(value) & ~CQ_F32_SIGN;
    uint32_t code;
    if (magnitude > CQ_F32_INFINITY)
        return format.nan;
    if (magnitude < cq_minifloat_least_normal(format)) {
        code = cq_float_bits(cq_bits_float(magnitude) + cq_bits_float(anchor)) - anchor;
    } else {
        uint32_t rebased = magnitude - cq_minifloat_rebias(format);
        code = (rebased + (1U << (shift - 1)) - 1 + (rebased >> shift & 1)) >> shift;
    }
    if (code > format.largest)
        code = format.overflow;
    return code | (cq_float_bits(value) & CQ_F32_SIGN) >> (32 - format.bits);
}
