/* The part of RMSNorm that all instruction sets share, so that they give the same bits.
 *
 * Squares are summed in a float for each place in a run of 64 bytes. Sets hold those in different orders. */
#pragma once

#include <math.h>

#include "reduce/minifloat.h"

enum { CQ_NORM_RUN = 64, CQ_MOST_NORM_SUMS = CQ_NORM_RUN / 2 };

/* Adds the sums in fixed point, where their order does not matter. */
static inline float cq_norm_factor(const float *sums, size_t count, size_t width, float epsilon) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (isnan(sums[i]))
            return cq_bits_float(CQ_F32_NAN);
        largest = sums[i] > largest ? sums[i] : largest;
    }
    double squares = largest;
    if (largest > 0 && largest < INFINITY) {
        const double scale = 0x1p52 / largest;
        int64_t total = 0;
        for (size_t i = 0; i < count; i++)
            total += (int64_t)(sums[i] * scale);
        squares = (double)total / scale;
    }
    return 1 / sqrtf((float)squares / (float)width + epsilon);
}

/* For a file that defines normalize(type, ...). */
#define CQ_DEFINE_NORMALIZE(type)                                                                            \
    static void normalize_##type(void *sum, void *residual, const void *weight, size_t width,                \
                                 float epsilon) {                                                            \
        normalize(type, sum, residual, weight, width, epsilon);                                              \
    }
#define CQ_LIST_NORMALIZE(type) [type] = normalize_##type,
