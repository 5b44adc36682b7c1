/* A thread that makes one-sided operations for streams, and waits for signals in the background.
 *
 * Each stream has a lane, and so has each stream of a capture. The stream fills the lane's gate with the
 * address of an errand, and waits until the thread has emptied it; the thread raises any fault before that.
 * Device memory that the thread must touch is copied by the stream, through the lane's pinned memory. The
 * thread never waits for one lane, so a stream that waits for a signal holds up no other.
 *
 * The thread may be held up inside the driver, behind the very stream that waits for it. So the keeper
 * watches the gates too, takes no lock, and opens them after a fault. */
#pragma once

#include "boot/keeper.h"
#include "coll/one_sided.h"
#include "device/reaper.h"

enum { CQ_MOST_LANES = 1024 };

struct cq_lane_words {
    alignas(CQ_LINE) _Atomic uint64_t gate;
    _Atomic uint64_t finished; /* the latest call whose work the stream has left behind */
};

struct cq_errand {
    struct cq_access access;
    struct cq_errand *next;
    uint64_t call;
    bool is_in_graph;
    atomic_bool is_done;
    struct cq_piece pieces[];
};

struct cq_lane {
    /* Under the proxy's lock. A lane is free once it has neither errands nor queuers. */
    uint64_t stream, capture;
    int queuers;
    struct cq_errand *first, *last;
    struct cq_graph_ties *ties; /* NULL outside a graph */

    pthread_mutex_t lock; /* the queuer's */
    uint64_t calls;
    void *latest; /* an event after the latest call */
    char *bounce;

    /* The thread's. */
    struct cq_errand *_Atomic running; /* set under the proxy's lock, so that it is not freed */
    uint64_t deadline;
    _Atomic uint64_t served;

    /* The keeper's. */
    uint64_t served_seen, full_since;
};

struct cq_proxy {
    struct cq_one_sided *one_sided;
    struct cq_gpu *gpu;
    pthread_t thread;
    atomic_bool is_stopping;
    cq_bell bell;
    _Atomic size_t duties; /* errands outside graphs, lanes of graphs, and background waits */

    pthread_mutex_t lock;
    struct cq_list waits;
    struct cq_lane_words *words, *words_on_gpu;
    struct cq_queuer queuer;
    struct cq_chore chore;
    bool is_stuck; /* the keeper's */
    _Atomic size_t lanes;
    struct cq_lane *lane[CQ_MOST_LANES];
};

/* ---- proxy.c ---- */

/* `gpu` may be NULL. */
cliq_status cq_proxy_create(struct cq_one_sided *one_sided, struct cq_gpu *gpu, struct cq_proxy **result);
/* The steps of its end, after the rank has left its group, which makes all that is pending fail. They accept
 * NULL. The second waits for the streams, and the third needs the keeper to have stopped. */
void cq_proxy_end_waits(struct cq_proxy *proxy);
void cq_proxy_stop(struct cq_proxy *proxy);
void cq_proxy_destroy(struct cq_proxy *proxy);
/* Calls the wait's on_done once it is over, unless this fails. */
cliq_status cq_proxy_await_signal(struct cq_proxy *proxy, struct cq_access *wait);

/* ---- proxy_lanes.c ---- */

/* The access is only read. */
cliq_status cq_proxy_enqueue(struct cq_proxy *proxy, const struct cq_access *access, void *stream);
/* Frees the errands that are over, which lets go of their windows. */
void cq_proxy_tidy(struct cq_proxy *proxy);
/* Whether all calls outside graphs have finished. Needs the GPU's context. */
bool cq_proxy_is_idle(void *proxy);
/* Once no stream and no thread uses them. */
void cq_proxy_free_lanes(struct cq_proxy *proxy);
