/* A window as one-sided operations see it, and one such operation, on any link. */
#pragma once

#include "link/matching.h"
#include "link/rdma.h"
#include "memory/parts.h"

/* What every rank knows of each part, in a communicator on several hosts. */
struct cq_far_part {
    uint64_t address, bytes;
    uint32_t key[CQ_MOST_RAILS];
    uint8_t rails; /* its owner's adapters that know it */
    uint8_t fabric;
    uint8_t is_on_device, has_atomics;
    uint32_t unused;
};

struct cq_exposure {
    uint32_t id; /* the same on all ranks */
    struct cq_parts parts;
    struct cq_far_part *far; /* by rank; NULL on one host */
    struct cq_registration registration;
    /* A card's atomics are not atomic with a processor's, so either all go through the target's card, or
     * none. */
    bool cards_do_atomics;
    _Atomic int users; /* operations that still need it */
    bool is_freed;     /* so no new one may */
    struct cq_exposure *next;

    /* The wire's. */
    struct cq_exposure *next_on_wire;
    uint64_t **signals; /* not yet taken, by sender and channel; NULL until needed */
};

static inline const struct cq_part *cq_own_part(const struct cq_exposure *exposure) {
    return &exposure->parts.part[exposure->parts.control.rank];
}

/* A rank may send this many notices beyond those that it knows to have been taken. */
enum { CQ_MOST_NOTICES = 1024 };

enum cq_access_kind { CQ_PUT, CQ_GET, CQ_FETCH_ADD, CQ_REPLACE, CQ_FLUSH, CQ_AWAIT_SIGNAL };
enum cq_trailer { CQ_NO_TRAILER, CQ_SIGNAL, CQ_NOTICE };

/* The caller fills the first group of fields, and zeroes the rest. An atomic has one piece, which gets the
 * old value unless its data is NULL. */
struct cq_access {
    struct cq_transfer transfer; /* its `peer` is the target */
    enum cq_access_kind kind;
    struct cq_exposure *exposure;
    struct cq_piece *pieces;
    size_t count;
    enum cq_trailer trailer; /* what follows a put */
    uint32_t label;          /* the channel or the notice */
    uint64_t operand;
    /* Makes it run in the background. Perhaps called at once, and perhaps under the wire's lock. */
    void (*on_done)(struct cq_access *access, cliq_status status, const char *explanation);
    void *context;

    struct cq_piece *originals; /* while `pieces` have copies in host memory in place of device memory */
    uint64_t before, expected;
    size_t piece, at;  /* how far it has been issued */
    size_t unfinished; /* frames, answers and work requests */
    bool has_asked, is_issued;
};

static inline bool cq_is_atomic(const struct cq_access *access) {
    return access->kind == CQ_FETCH_ADD || access->kind == CQ_REPLACE;
}

/* The rails on which a card can move the piece from where it lies. */
static inline unsigned cq_direct_rails(const struct cq_exposure *exposure, int own_rank, int target,
                                       const struct cq_piece *piece) {
    const struct cq_far_part *far = exposure->far;
    return far && piece->home && far[target].fabric == far[own_rank].fabric
               ? far[target].rails & piece->home->registration.rails
               : 0;
}
