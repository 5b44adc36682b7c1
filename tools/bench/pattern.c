/* Inputs are small whole numbers, so every order of reduction gives the same result, in any library. */
#include <math.h>
#include <string.h>

#include "bench/bench.h"

struct float_format {
    cliq_type type;
    int mantissa_bits;
    int least_exponent; /* of a normal number */
};

static const struct float_format narrow_floats[] = {{CLIQ_F8E4M3, 3, -6},
                                                    {CLIQ_F8E5M2, 2, -14},
                                                    {CLIQ_F16, 10, -14},
                                                    {CLIQ_BF16, 7, -126},
                                                    {CLIQ_F32, 23, -126}};

bool can_check(cliq_type type, cliq_op op) {
    return type >= CLIQ_I8 && type <= CLIQ_F64 && op >= CLIQ_SUM && op <= CLIQ_AVG;
}

static double input(cliq_op op, int rank, size_t at) {
    const uint32_t noise = (uint32_t)((at + 1) * (2 * (size_t)rank + 1) * 2654435761U) >> 16;
    if (op == CLIQ_PROD)
        return rank < 6 ? 1 + noise % 2 : 1;
    return noise % (rank < 16 ? 5 : 2); /* 64 ranks add up to less than 128 */
}

/* For a value that is not negative, and within the type's range. */
static void encode(cliq_type type, double value, unsigned char *element) {
    uint64_t code = (uint64_t)value;
    if (type == CLIQ_F64)
        memcpy(&code, &value, sizeof code);
    for (size_t i = 0; value > 0 && i < CQ_COUNT_OF(narrow_floats); i++) {
        const struct float_format *format = &narrow_floats[i];
        const int exponent = ilogb(value) > format->least_exponent ? ilogb(value) : format->least_exponent;
        if (format->type == type)
            code = ((uint64_t)(exponent - format->least_exponent) << format->mantissa_bits) +
                   (uint64_t)nearbyint(ldexp(value, format->mantissa_bits - exponent));
    }
    memcpy(element, &code, cliq_type_size(type));
}

static double combine(cliq_op op, double a, double b) {
    switch (op) {
    case CLIQ_PROD: return a * b;
    case CLIQ_MIN: return fmin(a, b);
    case CLIQ_MAX: return fmax(a, b);
    default: return a + b;
    }
}

static void make_pattern(struct pattern *pattern, cliq_type type, cliq_op op, int first_rank, int ranks) {
    const size_t size = cliq_type_size(type);
    pattern->period_bytes = PERIOD * size;
    for (size_t at = 0; at < PERIOD; at++) {
        double total = input(op, first_rank, at);
        for (int rank = first_rank + 1; rank < first_rank + ranks; rank++)
            total = combine(op, total, input(op, rank, at));
        encode(type, op == CLIQ_AVG ? total / ranks : total, pattern->bytes + at * size);
    }
    memcpy(pattern->bytes + pattern->period_bytes, pattern->bytes, pattern->period_bytes);
}

void pattern_of_rank(struct pattern *pattern, cliq_type type, cliq_op op, int rank) {
    make_pattern(pattern, type, op, rank, 1);
}

void pattern_of_result(struct pattern *pattern, cliq_type type, cliq_op op, int ranks) {
    make_pattern(pattern, type, op, 0, ranks);
}

void pattern_write(const struct pattern *pattern, size_t phase, void *buffer, size_t bytes) {
    const size_t period = pattern->period_bytes;
    for (size_t at = 0; at < bytes; at += period)
        memcpy((char *)buffer + at, pattern->bytes + phase % period, cq_min(period, bytes - at));
}

bool pattern_matches(const struct pattern *pattern, size_t phase, const void *buffer, size_t bytes) {
    const size_t period = pattern->period_bytes;
    for (size_t at = 0; at < bytes; at += period) {
        if (memcmp((const char *)buffer + at, pattern->bytes + phase % period, cq_min(period, bytes - at)) !=
            0)
            return false;
    }
    return true;
}
