/* A collective call whose arguments have been checked. */
#pragma once

#include "memory/directory.h"
#include "reduce/types.h"

enum { CQ_IN, CQ_OUT, CQ_RESIDUAL, CQ_WEIGHT, CQ_BUFFERS };

struct cq_extent {
    size_t at, bytes;
};

struct cq_norm {
    char *residual;
    const char *weight;
    size_t width;
    float epsilon;
};

/* Where each rank's block lies in a buffer of an uneven call, in bytes. */
struct cq_blocks {
    size_t *at, *bytes;
    size_t count;
};

struct cq_call {
    struct cq_signature signature;
    const char *in;
    char *out;
    size_t bytes;             /* of the whole message, or of one block */
    struct cq_extent used[2]; /* what this rank reads of `in`, and what spans its writes to `out` */
    cliq_type type;
    cliq_op op;
    int root;
    double scale;
    const struct cq_blocks *blocks[2]; /* of `in` and `out`, where they are uneven */
    const struct cq_norm *norm;
    void **new_data; /* for cliq_broadcast_alloc */
    size_t *new_bytes;
    const struct cq_window *window[2]; /* in which `in` and `out` lie, if that matters and they do */
    const char *scale_at;              /* where the GPU reads `scale` when the call runs, or NULL */
};

struct cq_host;
typedef cliq_status cq_host_collective(struct cq_host *host, const struct cq_call *call);

/* A call with copies of what it points to, for running later. */
struct cq_kept_call {
    struct cq_call call;
    cq_host_collective *on_host;
    struct cq_norm norm;
    struct cq_blocks blocks[2];
};

/* The bytes that a call's tables take when it is kept, in `room`. */
size_t cq_call_room(const struct cq_call *call);
void cq_call_keep(struct cq_kept_call *kept, const struct cq_call *call, cq_host_collective *on_host,
                  void *room);

/* The first byte that this rank uses of one of the CQ_BUFFERS, and their number. */
char *cq_call_buffer(const struct cq_call *call, int buffer, size_t *bytes);
/* Has the call use copies of its used bytes, where those are not NULL. */
void cq_call_redirect(struct cq_call *call, char *in, char *out);
/* Steps through the runs of bytes that the call writes, counted from the first. `*rank` starts at 0. */
bool cq_call_next_written(const struct cq_call *call, int size, int *rank, struct cq_extent *run);
