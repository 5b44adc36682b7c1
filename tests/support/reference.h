/* What reductions must give, worked out from the manual. Shares no code with the library: narrow floats are
 * rounded by searching a list of their values. */
#pragma once

#include "support/harness.h"

/* Stands for any scaled sum. */
enum { SCALED_SUM = CLIQ_MAXLOC + 1 };

bool makes_sense(cliq_type type, cliq_op op);
size_t alignment_of(cliq_type type);
bool is_float(cliq_type type);

/* Draws a pair that makes sense; `ops` has a bit for each operation to draw from. */
void random_reduction(uint64_t *state, uint32_t ops, cliq_type *type, cliq_op *op);
/* Fills a buffer with a mix of plain numbers, special values and random bits, as a function of `seed`. */
void random_elements(uint64_t seed, cliq_type type, void *buffer, size_t count);
/* Small whole numbers, whose reduction over a dozen ranks is exact in any order. */
void tame_elements(uint64_t seed, cliq_type type, cliq_op op, void *buffer, size_t count);

/* `scale` has a factor for each input, or is NULL. */
void reference_reduce(cliq_type type, cliq_op op, const void *const *in, const double *scale, int ins,
                      void *out, size_t count);

/* Fails the test at the first element that differs. */
void check_elements(const char *what, cliq_type type, const void *got, const void *wanted, size_t count);
