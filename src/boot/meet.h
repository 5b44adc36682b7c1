/* Meetings: the step of which every host collective is made. Each rank fills a slot, and waits for all the
 * others'.
 *
 * Invariant: what a rank wrote before it stamped its slot (release) is visible to those who see the stamp
 * (acquire), and stays untouched until they have entered the next meeting. A rank can be only one meeting
 * ahead of another, so two slots for each rank suffice. Steps have 64 bits, and never wrap. */
#pragma once

#include "boot/fault.h"

/* Where `rank` writes at `step`, among 2 * size places. Two ranks need only two places, since each can take
 * over the one that it has just read; it then writes to lines that are already in its cache. */
CQ_INLINE size_t cq_turn(const struct cq_group *group, int rank, uint64_t step) {
    return group->size == 2 ? ((size_t)rank + step) & 1 : 2 * (size_t)rank + (step & 1);
}

/* A rank's slot at the coming meeting. */
CQ_INLINE struct cq_slot *cq_next_slot(const struct cq_group *group, int rank) {
    return &group->board->slot[cq_turn(group, rank, group->step + 1)];
}

CQ_INLINE struct cq_slot *cq_own_slot(const struct cq_group *group) {
    return cq_next_slot(group, group->rank);
}

/* Another rank's slot at the latest meeting; valid until cq_own_slot() is written. */
CQ_INLINE const struct cq_slot *cq_peer_slot(const struct cq_group *group, int rank) {
    return &group->board->slot[cq_turn(group, rank, group->step)];
}

CQ_INLINE void cq_call_begin(struct cq_group *group, struct cq_signature call) {
    group->call.count = call.count;
    group->call.what = call.what;
    cq_diary_note(&group->diary->collectives, call);
}

CQ_INLINE bool cq_has_arrived(const struct cq_group *group, int rank) {
    return atomic_load_explicit(&cq_peer_slot(group, rank)->step, memory_order_acquire) == group->step;
}

/* The rest of a meeting at which a rank is late or disagrees. */
cliq_status cq_meet_slowly(struct cq_group *group);

/* The two halves of cq_meet. What a rank does between them hides behind the crossing of the slots. */
CQ_INLINE void cq_arrive(struct cq_group *group) {
    struct cq_slot *own = cq_own_slot(group);
    /* Word by word: a wider load would stall behind the stores that have just made the signature. */
    own->signature.count = group->call.count;
    own->signature.what = group->call.what;
    atomic_store_explicit(&own->step, ++group->step, memory_order_release);
}

/* As soon as a peer is there it asks for `bytes` at `data`, which then cross during the checks. */
CQ_INLINE cliq_status cq_await_others(struct cq_group *group, const char *data, size_t bytes) {
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        for (unsigned spin = 0; !cq_has_arrived(group, rank); spin++) {
            if (spin >= group->spins)
                return cq_meet_slowly(group);
            cq_relax();
        }
        for (size_t at = 0; at < bytes; at += CQ_LINE)
            __builtin_prefetch(data + at);
        if (CQ_UNLIKELY(!cq_signatures_equal(cq_peer_slot(group, rank)->signature, group->call)))
            return cq_meet_slowly(group);
    }
    /* Sleepers wait for everybody, so only a rank that has seen everybody need ring. */
    cq_bell_ring(&group->board->bell);
    return CLIQ_OK;
}

/* Returns once every rank has arrived with the same signature. Any error is a fault. */
CQ_INLINE cliq_status cq_meet(struct cq_group *group) {
    cq_arrive(group);
    return cq_await_others(group, NULL, 0);
}

/* The last meeting of a call in which ranks read each other's own buffers. It also fails if a rank has given
 * up on it, since that rank may have reused its buffer while it was being read. */
cliq_status cq_meet_last(struct cq_group *group);

/* A meeting that ends in a shared verdict: the status and message of the lowest rank whose `own` is an error.
 * That is no fault; the communicator stays usable. */
cliq_status cq_agree(struct cq_group *group, cliq_status own);

/* A meeting at which each rank gives `bytes` (at most CQ_PACKET_BYTES), and gets all ranks' in `all`. */
cliq_status cq_gather_small(struct cq_group *group, const void *own, size_t bytes, void *all);

/* A meeting that tells whether `own` is true on every rank. It ends as cq_meet_last does. */
cliq_status cq_all_say(struct cq_group *group, bool own, bool *all);
/* Its two halves. */
void cq_say(struct cq_group *group, bool own);
cliq_status cq_hear_all(struct cq_group *group, bool own, bool *all);

/* Whether `rank` is at the coming meeting with this rank's signature, so that what it brought can be read
 * before this rank arrives. It may be waiting likewise, so this gives up rather than sleep. */
bool cq_comes_first(struct cq_group *group, int rank);
