/* Seeded programs that check every result, and that clean up after an error. */
#pragma once

#include "support/harness.h"

struct workload {
    uint64_t seed;
    int steps;
    int aborting_step; /* or -1 */
    bool only_sets_up; /* each step makes a window and a duplicate */
    double patience;   /* for waits that have no deadline of their own; 0 for none */
};

/* Collective. Returns the first error, after which the communicator has a fault. */
cliq_status run_workload(cliq_comm *comm, struct workload workload);
