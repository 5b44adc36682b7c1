/* What identifies a collective call. Ranks compare signatures before they use each other's data. */
#pragma once

#include "base/error.h"

enum cq_kind {
    CQ_SET_UP = 1,
    CQ_SPLIT,
    CQ_HOST_WINDOW,
    CQ_DEVICE_WINDOW,
    CQ_BARRIER,
    CQ_ALLREDUCE,
    CQ_REDUCE,
    CQ_REDUCE_SCATTER,
    CQ_BROADCAST,
    CQ_BROADCAST_ALLOC,
    CQ_ALLGATHER,
    CQ_ALLGATHERV,
    CQ_GATHER,
    CQ_SCATTER,
    CQ_ALLTOALL,
    CQ_ALLTOALLV,
    CQ_ALLREDUCE_RMSNORM, /* has the width of a row in place of a root */
    CQ_MESSAGE,           /* on a stream; has the tag there */
    CQ_KIND_END
};

struct cq_signature {
    uint64_t count;
    uint64_t what; /* from the low end: 4 bits of operation, 5 of type, 5 of kind, and the root */
};

enum { CQ_TYPE_SHIFT = 4, CQ_KIND_SHIFT = 9, CQ_ROOT_SHIFT = 14 };

CQ_INLINE struct cq_signature cq_signature(enum cq_kind kind, size_t count, unsigned type, unsigned op) {
    return (struct cq_signature){count, op | type << CQ_TYPE_SHIFT | (unsigned)kind << CQ_KIND_SHIFT};
}

CQ_INLINE struct cq_signature cq_with_root(struct cq_signature signature, int root) {
    return (struct cq_signature){signature.count, signature.what | (uint64_t)root << CQ_ROOT_SHIFT};
}

/* In the place of a root, CQ_DEVICE_WINDOW has the window's flags, or this for cliq_win_get_device. */
enum { CQ_VIEW_OF_WINDOW = 1 << 16 };
/* There, CQ_HOST_WINDOW has this for cliq_win_register. */
enum { CQ_OWN_MEMORY = 1 };

CQ_INLINE enum cq_kind cq_kind_of(struct cq_signature signature) {
    return (enum cq_kind)(signature.what >> CQ_KIND_SHIFT & ((1U << (CQ_ROOT_SHIFT - CQ_KIND_SHIFT)) - 1));
}

CQ_INLINE bool cq_signatures_equal(struct cq_signature a, struct cq_signature b) {
    return ((a.count ^ b.count) | (a.what ^ b.what)) == 0;
}

/* "allreduce(count 8, f32, sum)" */
struct cq_phrase cq_signature_phrase(struct cq_signature signature);
