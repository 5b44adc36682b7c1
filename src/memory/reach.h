/* How the GPUs of a communicator reach each other's memory: facts on which all ranks agree. */
#pragma once

#include "base/settings.h"
#include "boot/mailbox.h"
#include "device/gpu.h"

/* What is found out, or made, only when a window first needs it. */
struct cq_findings {
    cq_ranks reached; /* this rank has mapped their memory before */
    bool has_tried_fabric;
    bool uses_fabric;
    struct cq_lookout *lookout;

    bool may_multicast;   /* else no window tries */
    pthread_mutex_t lock; /* any thread may ask for the reason */
    char why_no_multicast[CQ_MESSAGE_MAX];
};

/* As cq_reach_gather, among the ranks of all hosts. */
typedef cliq_status cq_wide_gather(void *context, cliq_status status, const void *own, size_t bytes,
                                   void *all);

struct cq_reach {
    struct cq_mailbox *mailbox;
    /* Those of this host, unless it is wide: then of the whole communicator, and only fabric handles serve.
     */
    int rank, size;
    cq_wide_gather *gather_widely;
    void *context;

    struct cq_gpu *gpu;
    size_t granularity;
    bool has_vmm, has_fabric;    /* on every rank */
    bool has_threads;            /* some process holds several ranks */
    cq_ranks on_gpu, in_process; /* the ranks that share this one's, itself included */
    struct cq_findings *findings;
};

/* A step of set-up, for communicators in which every rank has a GPU. Returns a shared verdict; after an error
 * there is nothing to destroy. */
cliq_status cq_reach_create(struct cq_reach *reach, struct cq_mailbox *mailbox, struct cq_gpu *gpu);
/* The same for a wide one, whose first fields the caller has set. */
cliq_status cq_reach_survey(struct cq_reach *reach);
/* Ends the waits of the program's own kernels, which freeing device memory would wait for. A zeroed reach is
 * accepted. */
void cq_reach_stop_kernels(const struct cq_reach *reach);
/* After the keeper has stopped. Windows may outlive it. */
void cq_reach_destroy(struct cq_reach *reach);

/* Records the verdict on the latest try for multicast, and returns as cq_reach_shrug does. */
cliq_status cq_reach_note_multicast(const struct cq_reach *reach, cliq_status verdict);
/* As cliq_multicast_support. */
cliq_status cq_reach_check_multicast(const struct cq_reach *reach);

/* As cq_gather_small, for any number of bytes, after a shared verdict on `status`. */
cliq_status cq_reach_gather(const struct cq_reach *reach, cliq_status status, const void *own, size_t bytes,
                            void *all);

/* As cq_agree and cq_all_say. */
cliq_status cq_reach_agree(const struct cq_reach *reach, cliq_status own);
cliq_status cq_reach_all_say(const struct cq_reach *reach, bool own, bool *all);

static inline struct cq_group *cq_reach_group(const struct cq_reach *reach) {
    return reach->mailbox->group;
}

/* For a step that ranks can do without: its failure matters only if the communicator has failed with it. */
cliq_status cq_reach_shrug(const struct cq_reach *reach, cliq_status verdict);
