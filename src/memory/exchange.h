/* The export and import caches, through which ranks reach each other's own device buffers.
 *
 * A rank exports each allocation once, as a segment, and names it by a tag: a slot, below a count of that
 * slot's uses. It may give out locations in the segment at once. Its helper thread then writes to each
 * reader's helper, which maps the segment and says where in the shared table; a kernel that needs it sooner
 * waits for that.
 *
 * Invariant: a reader's mapping stands from before any kernel reads it in the table until the owner recalls
 * the segment, which it does only once no call or graph of its own names it. A call ends on the owner after
 * every peer has finished with its buffers; a fault voids that promise, so after one nothing is recalled. A
 * slot is used again only when all readers have answered the recall. */
#pragma once

#include "device/progress.h"
#include "memory/buffer.h"
#include "memory/staging.h"

enum cq_segment_state { CQ_FREE_SLOT, CQ_OFFERED, CQ_RECALLED };

struct cq_segment {
    enum cq_segment_state state;
    uint32_t tag;
    char *base;
    size_t bytes;
    enum cq_sharing sharing;
    struct cq_staging staging; /* if it is one */

    cq_ranks readers;
    cq_ranks to_write_to; /* of its offer, or of its recall */
    int fd;               /* open only while that needs it */
    struct cq_ipc_handle handle;

    uint64_t latest_call;
    struct cq_graph_ties *ties;
    uint64_t idle_since;  /* 0 unless a sweep has found it unused since its latest call */
    uint64_t rests_until; /* a free slot */
};

struct cq_import {
    void *address; /* NULL if there is nothing to undo */
    size_t bytes;
    enum cq_sharing sharing;
    uint32_t tag;
    uint64_t closing; /* the reaper's number for it, or 0 */
};

struct cq_letter_of_segment {
    uint32_t tag;
    uint32_t is_recall;
    uint64_t sharing; /* not shareable: the owner's `address` serves */
    uint64_t bytes;
    void *address;
    struct cq_ipc_handle handle;
};

/* Shared by all ranks, and followed by the table. */
struct cq_exchange_member {
    alignas(CQ_APART) cq_bell bell;
    _Atomic uint32_t knocks;
    _Atomic uint32_t has_withdrawn; /* it has left with all its calls done, which recalls everything */
    char failure[200];              /* why an import last failed; written before the table says so */
};

struct cq_exchange {
    struct cq_group *group;
    struct cq_mailbox *mailbox;
    enum cq_letter_channel channel;
    struct cq_gpu *gpu;
    struct cq_progress *progress;
    cq_ranks in_context, in_process; /* this rank among them */
    cq_ranks reachable_peers;        /* those of `in_process` that can use this context's plain allocations */
    bool stages_on_host;

    struct cq_exchange_member *member;
    _Atomic uint64_t *table; /* mappings, [reader][owner][slot] */
    const uint64_t *own_row; /* as kernels reach it */

    pthread_mutex_t lock; /* for the exports */
    struct cq_segment *segment;
    uint64_t buffer_id[CQ_SEGMENTS]; /* of each offered segment of the program's; else 0 */
    size_t slots_reached, slots_taken;
    struct cq_segment *staging; /* the current one */

    /* The helper's own. */
    struct cq_import *import; /* [owner][slot] */
    size_t imports_closing;
    cq_ranks owners; /* whose segments it may have mapped */
    bool has_helper;
    atomic_bool is_stopping;
    pthread_t helper;
};

/* A step of set-up; the caller has filled in the first group of fields, and zeroed the rest. `own` is this
 * rank's status so far, and the result is a shared verdict. It must be destroyed in any case, once no kernel
 * uses it. */
cliq_status cq_exchange_create(struct cq_exchange *exchange, cliq_status own);
void cq_exchange_destroy(struct cq_exchange *exchange);

/* These serve the call that is about to be queued on a stream in `state`, in the GPU's context, and wait for
 * nobody. */

/* Gives a location that serves `readers`, or CLIQ_PENDING if the buffer must be staged. */
cliq_status cq_exchange_declare(struct cq_exchange *exchange, const struct cq_device_buffer *buffer,
                                cq_ranks readers, const struct cq_stream_state *state, uint64_t *location);
/* Gives memory that the call has to itself, since calls run one after another. */
cliq_status cq_exchange_stage(struct cq_exchange *exchange, size_t bytes, cq_ranks readers,
                              const struct cq_stream_state *state, char **address, uint64_t *location);

/* ---- Between the exchange's own files ---- */

static inline _Atomic uint64_t *cq_table_entry(const struct cq_exchange *exchange, int reader, int owner,
                                               uint32_t tag) {
    return &exchange
                ->table[(size_t)(reader * exchange->group->size + owner) * CQ_SEGMENTS + tag % CQ_SEGMENTS];
}

/* What a reader's entry holds once it has answered a recall. */
static inline uint64_t cq_dropped(uint32_t tag) {
    return ~(uint64_t)tag;
}

static inline void cq_exchange_knock(const struct cq_exchange *exchange, int rank) {
    exchange->member[rank].knocks++;
    cq_bell_ring(&exchange->member[rank].bell);
}

/* The helper's rounds. Each returns whether it left something that is worth another look soon. */
bool cq_exports_tend(struct cq_exchange *exchange, bool sweeps);
bool cq_imports_tend(struct cq_exchange *exchange);
void cq_exports_destroy(struct cq_exchange *exchange);
void cq_imports_destroy(struct cq_exchange *exchange);
