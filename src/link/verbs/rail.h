/* A rail's insides. Its memory is a ring, through which unregistered data goes, and then the slots of its
 * receives. */
#pragma once

#include "link/verbs/library.h"

enum { CQ_BATCH = 64, CQ_RECEIVES = 32 };

/* Of one work request, until it has completed. */
struct cq_work_record {
    uint64_t ring_end;
    void *owner;
    char *result; /* gets `bytes` from `kept` */
    const char *kept;
    size_t bytes;
};

struct cq_rail {
    struct cq_adapter *adapter;
    struct ibv_cq *completions;
    bool is_armed; /* the completion queue's context */
    struct ibv_qp *pair;
    struct ibv_mr *region;
    char *memory;
    size_t ring_bytes, slot_bytes, inline_most, longest_message;
    uint32_t first_packet;

    /* Counts of requests, and of the ring's bytes. */
    uint64_t staged, signalled, completed;
    uint64_t ring_taken, ring_signalled, ring_freed;

    struct ibv_send_wr batch[CQ_BATCH];
    struct ibv_sge pieces[CQ_BATCH];
    int batched;
    bool wants_signal, wants_fence;

    int post_error; /* an errno value */
    enum ibv_wc_status work_error;
    struct cq_work_record records[]; /* as many as the adapter's depth */
};

/* Returns 0 or an errno value. */
int cq_rail_post_receive(const struct cq_rail *rail, size_t slot);
