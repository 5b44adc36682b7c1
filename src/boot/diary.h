/* What a rank is doing, kept on the board for timeouts and `cliq status`, which can read it even while the
 * rank is stopped. It is only ever shown, so its words are not ordered, and may be of different moments.
 * Nobody else touches its cache lines while all goes well. */
#pragma once

#include <stdatomic.h>

#include "boot/signature.h"

#define CQ_PEEK(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define CQ_NOTE(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)

/* One thread at a time writes it, with plain stores, which cost the least; others read it in cq_diary_read.
 */
struct cq_diary_series {
    uint64_t count;
    struct cq_signature latest;
};

/* Times are cq_roughly_now's, or 0. */
struct cq_diary {
    struct cq_diary_series collectives;
    _Atomic uint64_t waits_since;  /* in the latest of those */
    _Atomic uint64_t awaited_step; /* if that wait is at a meeting */
    _Atomic uint64_t message; /* the blocking call that a thread is in, or 0; the last to come or go counts */
    _Atomic uint64_t message_since;
    struct cq_diary_series queued; /* collectives on streams */
    _Atomic uint64_t shrinks_since;
};

CQ_INLINE void cq_diary_note(struct cq_diary_series *series, struct cq_signature call) {
    series->count++;
    series->latest = call;
}

struct cq_diary_series cq_diary_read(const struct cq_diary_series *series);

/* Set-up is collective 0. */
static inline uint64_t cq_collective_number(const struct cq_diary *diary) {
    const uint64_t count = *(const volatile uint64_t *)&diary->collectives.count;
    return count ? count - 1 : 0;
}

/* A signal has its channel for a tag, and a notice has neither source nor tag. */
enum cq_message_call { CQ_AWAITS_SIGNAL, CQ_SENDS, CQ_RECEIVES, CQ_PROBES };

CQ_INLINE uint64_t cq_diary_message(enum cq_message_call what, int peer, int tag) {
    return (uint64_t)(uint32_t)tag << 32 | (uint32_t)(peer + 1) << 2 | what;
}

/* A rank, or CLIQ_ANY_SOURCE. */
static inline int cq_message_peer(uint64_t message) {
    return (int)((uint32_t)message >> 2) - 1;
}

/* "recv(from rank 1, tag 7)" */
struct cq_phrase cq_message_phrase(uint64_t message);

/* What is known of a rank. It also travels between hosts. */
enum { CQ_FROM_NOWHERE, CQ_FROM_HEARSAY, CQ_FROM_BOARD };
struct cq_diary_page {
    int32_t rank;   /* in the whole communicator */
    uint8_t source; /* hearsay has only `collectives` */
    uint8_t is_silent, is_shrinking, unused;
    uint64_t message;
    struct cq_diary_series collectives, queued;
};

struct cq_diary_page cq_diary_copy(const struct cq_diary *diary, int rank);
/* "was last in collective 3, barrier"; empty if nothing is known. */
struct cq_phrase cq_diary_phrase(const struct cq_diary_page *page);
