#include "support/reference.h"

#include <math.h>

struct format {
    int bits, fraction_bits;
    uint64_t nan;
};

static struct format format_of(cliq_type type) {
    switch (type) {
    case CLIQ_F8E4M3: return (struct format){8, 3, 0x7f};
    case CLIQ_F8E5M2: return (struct format){8, 2, 0x7e};
    case CLIQ_F16: return (struct format){16, 10, 0x7e00};
    case CLIQ_BF16: return (struct format){16, 7, 0x7fc0};
    case CLIQ_F32: return (struct format){32, 23, 0x7fc00000};
    default: return (struct format){64, 52, 0x7ff8000000000000};
    }
}

static bool is_pair(cliq_type type) {
    return type >= CLIQ_I32_INDEX;
}

static cliq_type value_type(cliq_type type) {
    static const cliq_type of_pair[] = {CLIQ_I32, CLIQ_I64, CLIQ_F32, CLIQ_F64};
    return is_pair(type) ? of_pair[type - CLIQ_I32_INDEX] : type;
}

bool is_float(cliq_type type) {
    return type >= CLIQ_F8E4M3 && type <= CLIQ_F64;
}

size_t alignment_of(cliq_type type) {
    return cliq_type_size(value_type(type));
}

bool makes_sense(cliq_type type, cliq_op op) {
    if (is_pair(type) || op == CLIQ_MINLOC || op == CLIQ_MAXLOC)
        return is_pair(type) && (op == CLIQ_MINLOC || op == CLIQ_MAXLOC);
    if (op >= CLIQ_LAND && op <= CLIQ_LXOR)
        return !is_float(type) && type != CLIQ_BYTE;
    if (op >= CLIQ_BAND && op <= CLIQ_BXOR)
        return !is_float(type) && type != CLIQ_BOOL;
    return type != CLIQ_BYTE && type != CLIQ_BOOL;
}

void random_reduction(uint64_t *state, uint32_t ops, cliq_type *type, cliq_op *op) {
    do {
        *type = (cliq_type)(CLIQ_BYTE + random_below(state, CLIQ_F64_INDEX));
        *op = (cliq_op)(CLIQ_SUM + random_below(state, SCALED_SUM));
    } while (!makes_sense(*type, *op) || !(ops >> *op & 1));
}

/* ---- Floats ---- */

/* The value of a code without its sign, as if the top exponent were like any other. */
static double magnitude_of(struct format format, uint64_t code) {
    const int bias = (1 << (format.bits - format.fraction_bits - 2)) - 1;
    const int exponent = (int)(code >> format.fraction_bits);
    const uint64_t one = UINT64_C(1) << format.fraction_bits;
    return ldexp((double)(code % one + (exponent ? one : 0)),
                 (exponent ? exponent : 1) - bias - format.fraction_bits);
}

static uint64_t first_special_code(cliq_type type) {
    const struct format format = format_of(type);
    const uint64_t all_ones = UINT64_MAX >> (65 - format.bits);
    return type == CLIQ_F8E4M3 ? all_ones : all_ones >> format.fraction_bits << format.fraction_bits;
}

static double decode(cliq_type type, uint64_t code) {
    const struct format format = format_of(type);
    const uint64_t sign = UINT64_C(1) << (format.bits - 1);
    const uint64_t special = first_special_code(type);
    if ((code & ~sign) > special || ((code & ~sign) == special && type == CLIQ_F8E4M3))
        return NAN;
    const double magnitude = (code & ~sign) == special ? INFINITY : magnitude_of(format, code & ~sign);
    return code & sign ? -magnitude : magnitude;
}

static uint64_t encode(cliq_type type, double value) {
    const struct format format = format_of(type);
    uint64_t code = 0;
    if (isnan(value))
        return format.nan;
    if (format.bits >= 32) {
        const float narrow = (float)value;
        memcpy(&code, format.bits == 32 ? (const void *)&narrow : &value, (size_t)format.bits / 8);
        return code;
    }
    const uint64_t top = first_special_code(type) - (format.bits == 8); /* fp8 saturates */
    for (uint64_t step = UINT64_C(1) << format.bits; step; step /= 2) {
        if (code + step <= top && magnitude_of(format, code + step) <= fabs(value))
            code += step;
    }
    const double midpoint = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
    if (code < top && (fabs(value) > midpoint || (fabs(value) == midpoint && code % 2)))
        code++;
    return code | (signbit(value) ? UINT64_C(1) << (format.bits - 1) : 0);
}

/* A double holds the result of one float operation closely enough that rounding it again changes nothing. */
static double rounded(cliq_type type, double value) {
    return type == CLIQ_F64 ? value : (double)(float)value;
}

/* Negative if a comes first, for numbers. */
static int order_floats(double a, double b) {
    return a == b ? !!signbit(b) - !!signbit(a) : (a > b) - (a < b);
}

static uint64_t reduce_floats(cliq_type type, cliq_op op, const uint64_t *codes, const double *scale,
                              int ins) {
    double total = 0;
    for (int i = 0; i < ins; i++) {
        double term = decode(type, codes[i]);
        if (op == SCALED_SUM)
            term = rounded(type, term * rounded(type, scale[i]));
        if (i == 0 || isnan(term))
            total = term;
        else if (op != CLIQ_MIN && op != CLIQ_MAX)
            total = rounded(type, op == CLIQ_PROD ? total * term : total + term);
        else if (!isnan(total) && (order_floats(term, total) < 0) == (op == CLIQ_MIN))
            total = term;
    }
    return encode(type, op == CLIQ_AVG ? rounded(type, total / ins) : total);
}

/* ---- Integers and pairs ---- */

__extension__ typedef __int128 huge;

static huge integer_of(cliq_type type, uint64_t code) {
    const huge range = (huge)1 << 8 * cliq_type_size(type);
    const huge value = (huge)code % range;
    const bool is_signed = type == CLIQ_I8 || type == CLIQ_I32 || type == CLIQ_I64;
    return is_signed && value >= range / 2 ? value - range : value;
}

static uint64_t combine_integers(cliq_type type, cliq_op op, uint64_t a, uint64_t b) {
    switch (op) {
    case CLIQ_PROD: return a * b;
    case CLIQ_MIN: return integer_of(type, b) < integer_of(type, a) ? b : a;
    case CLIQ_MAX: return integer_of(type, b) > integer_of(type, a) ? b : a;
    case CLIQ_LAND: return a && b;
    case CLIQ_LOR: return a || b;
    case CLIQ_LXOR: return !a != !b;
    case CLIQ_BAND: return a & b;
    case CLIQ_BOR: return a | b;
    case CLIQ_BXOR: return a ^ b;
    default: return a + b;
    }
}

static uint64_t reduce_integers(cliq_type type, cliq_op op, const uint64_t *codes, const double *scale,
                                int ins) {
    uint64_t total = 0;
    for (int i = 0; i < ins; i++) {
        const uint64_t term = op == SCALED_SUM ? codes[i] * (uint64_t)(int64_t)scale[i] : codes[i];
        total = i == 0 ? term : combine_integers(type, op, total, term);
    }
    if (op >= CLIQ_LAND && op <= CLIQ_LXOR)
        return total != 0;
    return op == CLIQ_AVG ? (uint64_t)(integer_of(type, total) / ins) : total;
}

static uint64_t reduce_values(cliq_type type, cliq_op op, const uint64_t *codes, const double *scale,
                              int ins) {
    return is_float(type) ? reduce_floats(type, op, codes, scale, ins)
                          : reduce_integers(type, op, codes, scale, ins);
}

void reference_reduce(cliq_type type, cliq_op op, const void *const *in, const double *scale, int ins,
                      void *out, size_t count) {
    const cliq_type plain = value_type(type);
    const size_t size = cliq_type_size(type);
    const size_t value_size = cliq_type_size(plain);
    const cliq_op extreme = op == CLIQ_MINLOC ? CLIQ_MIN : CLIQ_MAX;
    for (size_t at = 0; at < count * size; at += size) {
        uint64_t codes[CLIQ_MAX_HOST_RANKS];
        for (int i = 0; i < ins; i++) {
            codes[i] = 0;
            memcpy(&codes[i], (const char *)in[i] + at, value_size);
        }
        const uint64_t result = reduce_values(plain, is_pair(type) ? extreme : op, codes, scale, ins);
        memset((char *)out + at, 0, size);
        memcpy((char *)out + at, &result, value_size);
        if (!is_pair(type))
            continue;
        int32_t least_index = INT32_MAX; /* among those that hold the winning value */
        for (int i = 0; i < ins; i++) {
            int32_t index;
            memcpy(&index, (const char *)in[i] + at + value_size, sizeof index);
            if (reduce_values(plain, extreme, &codes[i], NULL, 1) == result && index < least_index)
                least_index = index;
        }
        memcpy((char *)out + at + value_size, &least_index, sizeof least_index);
    }
}

/* ---- Test data ---- */

static uint64_t random_code(uint64_t *state, cliq_type type) {
    const uint64_t bits = random_next(state);
    const uint64_t sign = (bits >> 60 & 1) << (8 * cliq_type_size(type) - 1);
    const size_t kind = random_below(state, 16);
    if (kind < 2)
        return bits;
    if (kind < 4)
        return sign | bits % 3; /* zeros and subnormals, or the ends of an integer's range */
    if (!is_float(type))
        return kind < 10 ? bits : bits % 7 - 3;
    if (kind == 4)
        return sign | (first_special_code(type) - bits % 3);
    const struct format format = format_of(type);
    const uint64_t unit = UINT64_C(1) << format.fraction_bits;
    const uint64_t one = (UINT64_C(1) << (format.bits - 2)) - unit;
    return sign | (kind == 5 ? one : one - 2 * unit + bits % (4 * unit));
}

void random_elements(uint64_t seed, cliq_type type, void *buffer, size_t count) {
    const size_t size = cliq_type_size(type);
    const size_t value_size = alignment_of(type);
    seed = random_next(&seed);
    for (char *element = buffer; count > 0; count--, element += size) {
        const uint64_t code = random_code(&seed, value_type(type));
        const uint64_t index_and_padding = is_pair(type) ? random_next(&seed) : 0;
        memcpy(element, &code, value_size);
        memcpy(element + value_size, &index_and_padding, size - value_size);
    }
}

void tame_elements(uint64_t seed, cliq_type type, cliq_op op, void *buffer, size_t count) {
    const size_t size = cliq_type_size(type);
    const size_t value_size = alignment_of(type);
    for (char *element = buffer; count > 0; count--, element += size) {
        const uint64_t bits = random_next(&seed);
        const uint64_t number = op == CLIQ_PROD || type == CLIQ_BOOL ? bits % 8 != 0 : bits % 6;
        const uint64_t code = is_float(value_type(type)) ? encode(value_type(type), (double)number) : number;
        const uint64_t index = bits >> 40;
        memcpy(element, &code, value_size);
        memcpy(element + value_size, &index, size - value_size);
    }
}

void check_elements(const char *what, cliq_type type, const void *got, const void *wanted, size_t count) {
    const size_t size = cliq_type_size(type);
    if (count == 0 || memcmp(got, wanted, count * size) == 0)
        return;
    for (size_t i = 0;; i++) {
        unsigned long long a[2] = {0};
        unsigned long long b[2] = {0};
        memcpy(a, (const char *)got + i * size, size);
        memcpy(b, (const char *)wanted + i * size, size);
        CHECK_THAT(memcmp(a, b, size) == 0, "%s: %s element %zu of %zu is %#llx (%#llx), not %#llx (%#llx)",
                   what, cliq_type_name(type), i, count, a[0], a[1], b[0], b[1]);
    }
}
