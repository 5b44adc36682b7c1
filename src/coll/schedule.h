/* Algorithms as schedules: pure functions from a rank and a size to steps. In a step a rank sends at most one
 * block and receives at most one, at the same time; it goes on when both are done. */
#pragma once

#include <stdbool.h>

enum cq_algorithm {
    CQ_DOUBLING,    /* all-reduce of the whole buffer, in about log2(size) steps */
    CQ_RING_REDUCE, /* leaves rank r with the reduction of block r */
    CQ_RING_GATHER, /* gives every rank the block r of each rank r's output */
    CQ_TREE,        /* broadcast of the root's whole output */
    CQ_PAIRWISE,    /* all-to-all, but for each rank's own block */
    CQ_TO_ROOT,     /* gather, likewise */
    CQ_FROM_ROOT,   /* scatter, likewise */
    CQ_ALGORITHMS
};

struct cq_schedule {
    enum cq_algorithm algorithm;
    int rank, size, root;
};

enum { CQ_NO_PEER = -1, CQ_WHOLE_BUFFER = -1 };

/* What is received goes to that block of the output: as it is, or combined with the input's or the output's.
 */
enum cq_use { CQ_STORE, CQ_WITH_INPUT, CQ_WITH_OUTPUT };

struct cq_step {
    int to, sent;
    int from, received;
    bool sends_input; /* else from the output */
    enum cq_use use;
};

int cq_schedule_length(const struct cq_schedule *schedule);
struct cq_step cq_schedule_step(const struct cq_schedule *schedule, int index);
