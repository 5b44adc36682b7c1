/* Random cases of cliq_allreduce_rmsnorm, and what the manual says that they give. */
#pragma once

#include "support/reference.h"

struct norm_case {
    cliq_type type;
    size_t rows, width, bytes, row_bytes;
    float epsilon;
    char *in, *residual, *weight; /* one rank's */
    char *new_residual;
};

/* All ranks pass the same seed, and get the same residual and weight. */
struct norm_case draw_norm_case(uint64_t seed, size_t rows, size_t width, int rank, int size);
/* The residual must be exact, and `out` within the manual's tolerance. Frees the case. */
void check_norm_case(struct norm_case *drawn, const void *out, const void *residual);
