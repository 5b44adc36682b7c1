#include "support/norm.h"

#include <math.h>
#include <stdlib.h>

static double value_at(cliq_type type, const void *buffer, size_t at) {
    float value;
    uint16_t code;
    if (type == CLIQ_F32) {
        memcpy(&value, (const char *)buffer + 4 * at, sizeof value);
        return value;
    }
    memcpy(&code, (const char *)buffer + 2 * at, sizeof code);
    const int mantissa_bits = type == CLIQ_F16 ? 10 : 7;
    const int bias = type == CLIQ_F16 ? 15 : 127;
    const int exponent = (code & 0x7fff) >> mantissa_bits;
    const int mantissa = (code & ((1 << mantissa_bits) - 1)) + (exponent ? 1 << mantissa_bits : 0);
    return ldexp(code >> 15 ? -mantissa : mantissa, (exponent ? exponent : 1) - bias - mantissa_bits);
}

/* Either sign, from 1/16 to 16. */
static char *random_values(uint64_t state, cliq_type type, size_t count) {
    const unsigned mantissa_bits = type == CLIQ_F32 ? 23 : type == CLIQ_F16 ? 10 : 7;
    const size_t size = cliq_type_size(type);
    char *buffer = allocate(count * size);
    for (size_t at = 0; at < count; at++) {
        const uint64_t bits = random_next(&state);
        const uint64_t code = ((type == CLIQ_F16 ? 11U : 123U) << mantissa_bits) +
                              bits % (8U << mantissa_bits) + (bits >> 63 << (8 * size - 1));
        memcpy(buffer + at * size, &code, size);
    }
    return buffer;
}

struct norm_case draw_norm_case(uint64_t seed, size_t rows, size_t width, int rank, int size) {
    const cliq_type type = (cliq_type)(CLIQ_F16 + seed % 3);
    const size_t count = rows * width;
    struct norm_case drawn = {type,
                              rows,
                              width,
                              count * cliq_type_size(type),
                              width * cliq_type_size(type),
                              seed % 5 ? 1e-5F : 3,
                              random_values(seed + (uint64_t)rank, type, count),
                              random_values(seed - 1, type, count),
                              random_values(seed - 2, type, width)};
    void *inputs[CLIQ_MAX_HOST_RANKS];
    for (int other = 0; other < size; other++)
        inputs[other] = random_values(seed + (uint64_t)other, type, count);
    char *sum = allocate(drawn.bytes);
    drawn.new_residual = allocate(drawn.bytes);
    reference_reduce(type, CLIQ_SUM, (const void *const *)inputs, NULL, size, sum, count);
    reference_reduce(type, CLIQ_SUM, (const void *[]){sum, drawn.residual}, NULL, 2, drawn.new_residual,
                     count);
    for (int other = 0; other < size; other++)
        free(inputs[other]);
    free(sum);
    return drawn;
}

void check_norm_case(struct norm_case *drawn, const void *out, const void *residual) {
    const cliq_type type = drawn->type;
    const double rounding = type == CLIQ_F32 ? 0x1p-24 : type == CLIQ_F16 ? 0x1p-11 : 0x1p-8;
    check_elements("the residual", type, residual, drawn->new_residual, drawn->rows * drawn->width);
    for (size_t first = 0; first < drawn->rows * drawn->width; first += drawn->width) {
        double squares = 0;
        for (size_t at = first; at < first + drawn->width; at++)
            squares += pow(value_at(type, residual, at), 2);
        const double factor = 1 / sqrt(squares / (double)drawn->width + drawn->epsilon);
        for (size_t at = first; at < first + drawn->width; at++) {
            const double exact =
                value_at(type, residual, at) * factor * value_at(type, drawn->weight, at - first);
            CHECK_THAT(fabs(value_at(type, out, at) - exact) <=
                           fabs(exact) * (rounding + 5e-6) + (type == CLIQ_F16) * 0x1p-25,
                       "%s, width %zu: element %zu is %.9g, not %.9g", cliq_type_name(type), drawn->width, at,
                       value_at(type, out, at), exact);
        }
    }
    free(drawn->in);
    free(drawn->residual);
    free(drawn->weight);
    free(drawn->new_residual);
}
