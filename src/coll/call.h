/* A collective call whose arguments have been checked. */
#pragma once

#include "memory/directory.h"
#include "reduce/types.h"

enum { CQ_IN, CQ_OUT };

/* Where each rank's block lies in a buffer of an uneven call, in bytes. */
struct cq_blocks {
    size_t at[CQ_MAX_RANKS];
    size_t bytes[CQ_MAX_RANKS];
};

struct cq_call {
    struct cq_signature signature;
    const char *in;
    char *out;
    size_t bytes; /* of the whole message, or of one block */
    cliq_type type;
    cliq_op op;
    int root;
    double scale;
    const struct cq_blocks *blocks[2]; /* of `in` and `out`, where they are uneven */
    void **new_data;                   /* for cliq_broadcast_alloc */
    size_t *new_bytes;
    const struct cq_window *window[2]; /* in which `in` and `out` lie, if that matters and they do */
};
