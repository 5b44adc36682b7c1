/* One-sided operations: through memory where the target's part can be reached from this host, and else on a
 * wire. */
#pragma once

#include "coll/hosts.h"

struct cq_one_sided {
    struct cq_group *group;
    int rank;
    const struct cq_rank_map *map; /* NULL on one host */
    /* The communicator's, or on one host a wire over loopback, once some part has needed that. */
    struct cq_wire *_Atomic wire;
    struct cq_region notices; /* made with the first window */
    atomic_bool has_notices;
    _Atomic unsigned notice_turn;
    pthread_mutex_t sending; /* a notice */

    pthread_mutex_t lock; /* for the rest */
    struct cq_exposure *exposures;
    uint32_t windows_begun;
};

/* A rank's place on this host, or CQ_NOBODY. */
static inline int cq_neighbour(const struct cq_one_sided *one_sided, int rank) {
    const struct cq_rank_map *map = one_sided->map;
    return !map ? rank : map->host_of[rank] == map->host_of[map->rank] ? map->local_rank[rank] : CQ_NOBODY;
}

/* Finds the window in whose own part all of a piece lies, if any, and counts a use of it. */
void cq_find_home(struct cq_one_sided *one_sided, struct cq_exposure *likeliest, struct cq_piece *piece);
/* Counts one use more, or one fewer, of the windows that an access needs. */
void cq_count_use(const struct cq_access *access, int change);

/* For any but CQ_AWAIT_SIGNAL. Returns when it is done, or has begun if it is a background one; after an
 * error from the latter, on_done is not called. */
cliq_status cq_access_start(struct cq_one_sided *one_sided, struct cq_access *access);
/* A `patient` wait is not in vain merely because its source has ended well. */
cliq_status cq_signal_await(struct cq_one_sided *one_sided, const struct cq_access *wait, uint64_t span,
                            bool is_patient);
cliq_status cq_check_still_open(const struct cq_one_sided *one_sided);

/* ---- notices.c ---- */

/* A step of a collective call; returns this host's verdict. Does nothing after its first success. */
cliq_status cq_notices_create(struct cq_one_sided *one_sided, struct cq_mailbox *mailbox, cliq_status own);
/* To a rank of this host. Waits while that has too many. */
cliq_status cq_notice_send(struct cq_one_sided *one_sided, int neighbour, uint32_t notice);
cliq_status cq_notice_await(struct cq_one_sided *one_sided, uint64_t span, int *from, uint32_t *notice);
