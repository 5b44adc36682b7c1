/* What `cliq bench` loads at run time: another library to measure beside cliq, and its own use of a GPU.
 * A plugin ends the process if anything fails. */
#pragma once

#include <stdbool.h>

#include "cliq.h"

#ifdef __cplusplus
extern "C" {
#endif

enum bench_collective {
    BENCH_ALLREDUCE,
    BENCH_REDUCE,
    BENCH_REDUCE_SCATTER,
    BENCH_BROADCAST,
    BENCH_ALLGATHER,
    BENCH_ALLGATHERV,
    BENCH_GATHER,
    BENCH_SCATTER,
    BENCH_ALLTOALL,
    BENCH_ALLTOALLV,
    BENCH_PINGPONG, /* rank 0 sends `in` to rank 1, which sends it back from its `out` */
    BENCH_BARRIER,
    BENCH_COLLECTIVES
};

/* `count` is that of one block. The root is rank 0; it broadcasts `in`, which the others get in `out`. */
struct bench_call {
    enum bench_collective collective;
    const void *in;
    void *out;
    size_t count;
    cliq_type type;
    cliq_op op;
    void *stream;
    const size_t *counts; /* `count` for each rank */
    ptrdiff_t distance;   /* between two ranks, from buffers in a window to the other's; else 0 */
};

enum { BENCH_SHARED_BYTES = 1 << 20 };

/* Exported under the name "bench_peer". Functions that a peer does not need are NULL. */
struct bench_peer {
    const char *(*name)(void);
    /* For a peer whose own launcher started the ranks: gives the rank and size, and passes on rank 0's id. */
    void (*join)(cliq_id *id, int *rank, int *size);
    /* For a peer on the GPU, once that is current. `share` copies rank 0's bytes to all ranks. */
    void (*attach)(int rank, int size, void (*share)(void *bytes, size_t count));
    bool (*supports)(const struct bench_call *call);
    void (*call)(const struct bench_call *call);
    void (*leave)(void);
    /* For a peer between two ranks that has no means of its own to share memory. It is given
     * BENCH_SHARED_BYTES of zeros that both map, and is timed on windows too. */
    void (*settle)(int rank, void *shared);
};

enum { BENCH_NORM_WIDTH = 8192 };

/* Exported under the name "bench_gpu". Functions act on the calling thread's device. */
struct bench_gpu {
    int (*count)(void);                 /* 0 without a driver */
    const char *(*select)(int ordinal); /* returns its name */
    void *(*allocate)(size_t bytes);
    void (*release)(void *memory);
    void *(*allocate_pinned)(size_t bytes);
    void (*release_pinned)(void *memory);
    void *(*create_stream)(void);
    void (*destroy_stream)(void *stream);
    void (*synchronize)(void *stream);
    void (*copy)(void *to, const void *from, size_t bytes, void *stream);
    /* Repeats `period` bytes of device memory over a buffer. */
    void (*tile)(void *buffer, size_t bytes, const void *pattern, size_t period, void *stream);
    /* Whether a buffer repeats them, starting at byte `phase`. Synchronises. Then spoils the buffer. */
    bool (*check_and_spoil)(void *buffer, size_t bytes, const void *pattern, size_t period, size_t phase,
                            void *stream);
    /* A short kernel that stands for the program's own work. */
    void (*compute)(void *stream);
    /* What a program would run after an all-reduce into `out`, on rows of BENCH_NORM_WIDTH bf16. */
    void (*add_and_normalize)(void *out, void *residual, const void *weight, size_t rows, float epsilon,
                              void *stream);
    void (*start_timer)(void *stream);
    double (*stop_timer)(void *stream); /* synchronises; in microseconds */
    void (*begin_graph)(void *stream);
    void *(*end_graph)(void *stream);
    void (*launch_graph)(void *graph, void *stream);
    void (*destroy_graph)(void *graph);
};

#ifdef __cplusplus
}
#endif
