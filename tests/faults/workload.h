/* Seeded programs that check every result, and that clean up after an error. */
#pragma once

#include <stdatomic.h>

#include "support/harness.h"

struct workload {
    uint64_t seed;
    int steps;
    int aborting_step;    /* or -1 */
    int disagreeing_step; /* or -1: a sum, to which the odd rank brings one more element */
    bool is_odd;
    bool only_sets_up;    /* each step makes a window and a duplicate */
    double patience;      /* for waits that have no deadline of their own; 0 for none */
    atomic_int *progress; /* counts the steps; may be NULL */
};

/* Collective. Returns the first error, after which the communicator has a fault. */
cliq_status run_workload(cliq_comm *comm, struct workload workload);

/* ---- For other kinds of workload ---- */

struct step {
    cliq_comm *comm;
    uint32_t salt;
    size_t count; /* of a block */
    int root;
    int action; /* 0 must be a sum */
    double patience;
};

struct step draw_step(cliq_comm *comm, struct workload *workload, int number, size_t most_count, int actions);
void begin_step(cliq_comm *comm, const struct workload *workload, int number);
/* A rank's input. */
uint32_t element(const struct step *step, int rank, size_t index);
/* `block` must be what `from` has from `first` on, or with -1 the sum of all ranks'. Returns CLIQ_OK. */
cliq_status check_block(const struct step *step, const uint32_t *block, int from, size_t first);
/* Likewise for a block from each rank. */
cliq_status check_blocks(const struct step *step, const uint32_t *blocks, size_t first);
