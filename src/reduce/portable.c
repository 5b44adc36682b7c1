/* Reductions in plain C, an element at a time. These define the bits that every other path must give. */
#include <math.h>
#include <string.h>

#include "reduce/kernel.h"
#include "reduce/norm.h"
#include "reduce/reduce.h"

union element {
    int8_t i8;
    uint8_t u8;
    uint16_t u16;
    int32_t i32;
    uint32_t u32;
    uint64_t u64;
    float f32;
    double f64;
    struct {
        int32_t value, index;
    } narrow_pair;
    struct {
        int64_t value;
        int32_t index, padding;
    } wide_pair;
};

CQ_INLINE union element load(cliq_type type, const void *buffer, size_t at) {
    union element element;
    memcpy(&element, (const char *)buffer + at * cq_types[type].size, cq_types[type].size);
    return element;
}

/* ---- Integers: computed in 64 bits, which wrap like the narrower type ---- */

CQ_INLINE bool is_signed(cliq_type type) {
    return type == CLIQ_I8 || type == CLIQ_I32 || type == CLIQ_I64;
}

CQ_INLINE uint64_t widen_integer(cliq_type type, union element element) {
    switch (cq_types[type].size) {
    case 1: return is_signed(type) ? (uint64_t)(int64_t)element.i8 : element.u8;
    case 4: return is_signed(type) ? (uint64_t)(int64_t)element.i32 : element.u32;
    default: return element.u64;
    }
}

CQ_INLINE union element narrow_integer(cliq_type type, uint64_t value) {
    switch (cq_types[type].size) {
    case 1: return (union element){.u8 = (uint8_t)value};
    case 4: return (union element){.u32 = (uint32_t)value};
    default: return (union element){.u64 = value};
    }
}

CQ_INLINE uint64_t integer_term(cliq_type type, cliq_op op, const struct cq_reduction *r, int in, size_t at) {
    uint64_t value = widen_integer(type, load(type, r->in[in], at));
    if (op == CQ_SCALED_SUM)
        return value * (uint64_t)(int64_t)r->scale[in];
    return CQ_OP_BIT(op) & CQ_LOGICAL_OPS ? value != 0 : value;
}

CQ_INLINE uint64_t combine_integers(cliq_type type, cliq_op op, uint64_t a, uint64_t b) {
    const bool a_is_less = is_signed(type) ? (int64_t)a < (int64_t)b : a < b;
    switch (op) {
    case CLIQ_PROD: return a * b;
    case CLIQ_MIN: return a_is_less ? a : b;
    case CLIQ_MAX: return a_is_less ? b : a;
    case CLIQ_LAND:
    case CLIQ_BAND: return a & b;
    case CLIQ_LOR:
    case CLIQ_BOR: return a | b;
    case CLIQ_LXOR:
    case CLIQ_BXOR: return a ^ b;
    default: return a + b;
    }
}

CQ_INLINE union element reduce_integers(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t at) {
    uint64_t total = integer_term(type, op, r, 0, at);
    for (int in = 1; in < r->ins; in++)
        total = combine_integers(type, op, total, integer_term(type, op, r, in, at));
    if (op == CLIQ_AVG) {
        uint64_t sum = widen_integer(type, narrow_integer(type, total));
        total = is_signed(type) ? (uint64_t)((int64_t)sum / r->ins) : sum / (uint64_t)r->ins;
    }
    return narrow_integer(type, total);
}

/* ---- Floats ---- */

/* For neither a NaN; -0 is below +0. */
CQ_INLINE bool is_below(double a, double b) {
    return a < b || (a == b && signbit(a) && !signbit(b));
}

CQ_INLINE double extreme(cliq_op op, double a, double b) {
    if (isnan(a) || isnan(b))
        return NAN;
    return is_below(a, b) == (op == CLIQ_MIN) ? a : b;
}

#define COMBINE_FLOATS(T, op, a, b)                                                                          \
    ((op) == CLIQ_MIN || (op) == CLIQ_MAX ? (T)extreme(op, a, b) : (op) == CLIQ_PROD ? (a) * (b) : (a) + (b))

CQ_INLINE float float_term(cliq_type type, cliq_op op, const struct cq_reduction *r, int in, size_t at) {
    const union element element = load(type, r->in[in], at);
    float value = type == CLIQ_F32 ? element.f32
                                   : cq_minifloat_widen(cq_minifloat_of(type),
                                                        cq_types[type].size == 1 ? element.u8 : element.u16);
    return op == CQ_SCALED_SUM ? value * (float)r->scale[in] : value;
}

CQ_INLINE union element narrow_float(cliq_type type, float value) {
    if (type == CLIQ_F32)
        return (union element){.u32 = isnan(value) ? CQ_F32_NAN : cq_float_bits(value)};
    uint32_t code = cq_minifloat_narrow(cq_minifloat_of(type), value);
    return cq_types[type].size == 1 ? (union element){.u8 = (uint8_t)code}
                                    : (union element){.u16 = (uint16_t)code};
}

CQ_INLINE union element reduce_floats(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t at) {
    float total = float_term(type, op, r, 0, at);
    for (int in = 1; in < r->ins; in++) {
        float term = float_term(type, op, r, in, at);
        total = COMBINE_FLOATS(float, op, total, term);
    }
    if (op == CLIQ_AVG)
        total /= (float)r->ins;
    return narrow_float(type, total);
}

CQ_INLINE double double_term(cliq_op op, const struct cq_reduction *r, int in, size_t at) {
    double value = load(CLIQ_F64, r->in[in], at).f64;
    return op == CQ_SCALED_SUM ? value * r->scale[in] : value;
}

CQ_INLINE union element reduce_doubles(cliq_op op, const struct cq_reduction *r, size_t at) {
    double total = double_term(op, r, 0, at);
    for (int in = 1; in < r->ins; in++) {
        double term = double_term(op, r, in, at);
        total = COMBINE_FLOATS(double, op, total, term);
    }
    if (op == CLIQ_AVG)
        total /= r->ins;
    return isnan(total) ? (union element){.u64 = CQ_F64_NAN} : (union element){.f64 = total};
}

/* ---- Value-index pairs ---- */

CQ_INLINE double pair_float(cliq_type type, union element pair) {
    return type == CLIQ_F32_INDEX ? pair.f32 : pair.f64;
}

/* Whether a's value wins over b's. A NaN wins over every number, as in min and max. */
CQ_INLINE bool value_wins(cliq_type type, cliq_op op, union element a, union element b) {
    if (type == CLIQ_I32_INDEX || type == CLIQ_I64_INDEX) {
        int64_t x = type == CLIQ_I32_INDEX ? a.narrow_pair.value : a.wide_pair.value;
        int64_t y = type == CLIQ_I32_INDEX ? b.narrow_pair.value : b.wide_pair.value;
        return op == CLIQ_MINLOC ? x < y : y < x;
    }
    double x = pair_float(type, a);
    double y = pair_float(type, b);
    if (isnan(x) || isnan(y))
        return !isnan(y);
    return op == CLIQ_MINLOC ? is_below(x, y) : is_below(y, x);
}

CQ_INLINE int32_t pair_index(cliq_type type, union element pair) {
    return cq_types[type].size == sizeof pair.narrow_pair ? pair.narrow_pair.index : pair.wide_pair.index;
}

CQ_INLINE union element reduce_pairs(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t at) {
    union element best = load(type, r->in[0], at);
    for (int in = 1; in < r->ins; in++) {
        union element next = load(type, r->in[in], at);
        if (value_wins(type, op, next, best) ||
            (!value_wins(type, op, best, next) && pair_index(type, next) < pair_index(type, best)))
            best = next;
    }
    if (type == CLIQ_F32_INDEX && isnan(best.f32))
        best.narrow_pair.value = CQ_F32_NAN;
    if (type == CLIQ_F64_INDEX && isnan(best.f64))
        best.wide_pair.value = CQ_F64_NAN;
    best.wide_pair.padding = 0;
    return best;
}

CQ_INLINE union element reduce_element(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t at) {
    if (CQ_OP_BIT(op) & CQ_LOCATING_OPS)
        return reduce_pairs(type, op, r, at);
    if (type == CLIQ_F64)
        return reduce_doubles(op, r, at);
    return cq_is_float(type) ? reduce_floats(type, op, r, at) : reduce_integers(type, op, r, at);
}

CQ_INLINE void reduce_range(cliq_type type, cliq_op op, struct cq_reduction r, size_t begin, size_t end) {
    const size_t size = cq_types[type].size;
    for (size_t at = begin; at < end; at++) {
        union element result = reduce_element(type, op, &r, at);
        for (int out = 0; out < r.outs; out++)
            memcpy((char *)r.out[out] + at * size, &result, size);
    }
}

#define DEFINE(type, op)                                                                                     \
    static void reduce_##type##_##op(const struct cq_reduction *reduction, size_t begin, size_t end) {       \
        reduce_range(type, op, *reduction, begin, end);                                                      \
    }
#define LIST(type, op) [type][op] = reduce_##type##_##op,

CQ_EACH_SCALAR_REDUCTION(DEFINE)
CQ_EACH_PAIR_REDUCTION(DEFINE)

/* ---- RMSNorm ---- */

CQ_INLINE float load_float(cliq_type type, const void *buffer, size_t at) {
    return float_term(type, CLIQ_SUM, &(struct cq_reduction){.in = &buffer}, 0, at);
}

CQ_INLINE void store_float(cliq_type type, void *buffer, size_t at, float value) {
    const union element element = narrow_float(type, value);
    memcpy((char *)buffer + at * cq_types[type].size, &element, cq_types[type].size);
}

CQ_INLINE void normalize(cliq_type type, void *sum, void *residual, const void *weight, size_t width,
                         float epsilon) {
    const size_t run = CQ_NORM_RUN / cq_types[type].size;
    float squares[CQ_MOST_NORM_SUMS] = {0};
    for (size_t at = 0; at < width; at++) {
        store_float(type, residual, at, load_float(type, sum, at) + load_float(type, residual, at));
        squares[at % run] += load_float(type, residual, at) * load_float(type, residual, at);
    }
    const float factor = cq_norm_factor(squares, run, width, epsilon);
    for (size_t at = 0; at < width; at++)
        store_float(type, sum, at, load_float(type, residual, at) * factor * load_float(type, weight, at));
}

CQ_EACH_NORMALIZED(CQ_DEFINE_NORMALIZE)

/* ---- Steps of a reduction that is spread over hosts ---- */

void cq_widen(cliq_type type, const void *from, float *to, size_t count) {
    for (size_t at = 0; at < count; at++)
        to[at] = load_float(type, from, at);
}

void cq_narrow(cliq_type type, const float *from, void *to, size_t count) {
    for (size_t at = 0; at < count; at++)
        store_float(type, to, at, from[at]);
}

CQ_INLINE void divide(cliq_type type, char *sums, size_t count, int divisor) {
    for (size_t at = 0; at < count; at++) {
        union element sum = load(type, sums, at);
        if (type == CLIQ_F64)
            sum.f64 /= divisor; /* a NaN is canonical already, and stays so */
        else if (cq_is_float(type))
            sum = narrow_float(type, load_float(type, sums, at) / (float)divisor);
        else if (is_signed(type))
            sum.u64 = (uint64_t)((int64_t)widen_integer(type, sum) / divisor);
        else
            sum.u64 = widen_integer(type, sum) / (uint64_t)divisor;
        memcpy(sums + at * cq_types[type].size, &sum, cq_types[type].size);
    }
}

void cq_divide(cliq_type type, void *sums, size_t count, int divisor) {
    if (type == CLIQ_F32) /* with a constant type, the loops that matter are quick */
        divide(CLIQ_F32, sums, count, divisor);
    else if (type == CLIQ_BF16)
        divide(CLIQ_BF16, sums, count, divisor);
    else
        divide(type, sums, count, divisor);
}

static void copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

const struct cq_instruction_set cq_portable = {"portable",
                                               copy,
                                               {CQ_EACH_SCALAR_REDUCTION(LIST) CQ_EACH_PAIR_REDUCTION(LIST)},
                                               {CQ_EACH_NORMALIZED(CQ_LIST_NORMALIZE)}};
