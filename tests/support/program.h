/* Seeded random programs of collectives, checked against a plain reference. */
#pragma once

#include "support/reference.h"

enum { MOST_PROGRAM_RANKS = 64, MOST_PENDING = 4 };

enum collective {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    BROADCAST_ALLOC,
    ALLGATHER,
    ALLGATHERV,
    GATHER,
    SCATTER,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    COLLECTIVES
};

/* Where the blocks of one buffer lie, in elements. */
struct layout {
    size_t count[MOST_PROGRAM_RANKS];
    size_t offset[MOST_PROGRAM_RANKS];
    size_t total;
};

/* One call, as one rank makes it. */
struct step {
    enum collective collective;
    cliq_type type;
    cliq_op op;
    int root;
    size_t count;
    struct layout in, out;
};

/* Another library that runs the same program, for its results to be compared too. */
struct twin {
    /* Returns false if that library does not define the result. A broadcast's data is in `out`. */
    bool (*run)(void *comm, const struct step *step, const void *in, void *out);
    void *(*split)(void *comm, int color, int key);
    void (*free)(void *comm);
};

/* Another place for buffers than the host. Each of the MOST_PENDING calls has a seat. */
struct device {
    /* Returns memory aligned like malloc's, which holds a copy of `image`. */
    char *(*lend)(void *context, int seat, const char *image, size_t bytes, bool is_for_stream,
                  uint64_t *own);
    void (*fetch)(void *context, char *image, const char *memory, size_t bytes);
    /* Bracket a call on a stream. */
    cliq_when (*begin)(void *context, uint64_t *shared);
    void (*end)(void *context, cliq_comm *comm);
    void *context;
};

struct program {
    uint64_t seed;
    int steps;
    size_t most_bytes; /* of a block */
    /* With a twin, inputs are small whole numbers, so that neither order nor overflow matters. */
    const struct twin *twin;
    void *twin_comm;
    const struct device *device;
};

/* Collective. Returns how many results were compared with the twin's. */
int run_program(cliq_comm *comm, struct program program);
