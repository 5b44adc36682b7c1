/* Collectives on device memory, in stream order. A call queues all its work at once, and waits for nobody. */
#pragma once

#include "boot/keeper.h"
#include "coll/call.h"

struct cq_streams {
    struct cq_group *group;
    struct cq_gpu *gpu;

    /* Agreed by all ranks. */
    bool is_delegated;    /* some ranks take turns on a GPU, so their kernels cannot wait for each other */
    int most_in_context;  /* the largest number of ranks that are threads in one context */
    int hardware_queues;  /* the fewest that any rank's context has */
    unsigned most_blocks; /* of a kernel that meets its peers, such that all are resident at once */
    size_t one_shot_most;
    size_t granularity;

    struct cq_region control;
    struct cq_stream_board *board;
    struct cq_launch launch; /* the fields that all calls share */

    /* What keeps calls on different streams in order. */
    void *latest_call; /* an event */
    void *latest_captured_call;
    uint64_t latest_stream, latest_captured_stream, latest_capture;
    struct cq_graph_ties *ties;
    void *own_stream; /* for calls that block */

    struct cq_chore watchdog;
    uint64_t waiting_since;  /* the watchdog's own */
    uint64_t complete_until; /* when it last saw no rank both gone and missing */
    uint64_t draining_until;
};

/* A step of set-up, for communicators in which every rank has a GPU. Returns a shared verdict; after an error
 * there is nothing to destroy. */
cliq_status cq_streams_create(struct cq_streams *streams, const struct cq_reach *reach);
/* Leaves the group, and returns once nothing that this rank queued can touch the communicator's memory. */
void cq_streams_drain(struct cq_streams *streams);
/* After the keeper has stopped. */
void cq_streams_destroy(struct cq_streams *streams);

/* Queues an all-reduce or a barrier on `stream`. */
cliq_status cq_streams_enqueue(struct cq_streams *streams, const struct cq_call *call, void *stream);
/* Runs it, and returns when it is done. */
cliq_status cq_streams_run(struct cq_streams *streams, const struct cq_call *call);
/* Whether every call that was queued outside a graph has finished. */
bool cq_streams_are_idle(const struct cq_streams *streams);

/* ---- gpu_watchdog.c ---- */

/* Raises the fault that a kernel has reported, if any, and returns the communicator's status. */
cliq_status cq_streams_check(struct cq_streams *streams);
/* The chore; `context` is the struct cq_streams. */
uint64_t cq_streams_watch(void *context);
struct cq_phrase cq_stream_call_phrase(uint64_t count, uint64_t what);

/* ---- gpu_delegated.c ---- */

cliq_status cq_delegated_enqueue(const struct cq_streams *streams, struct cq_launch *launch, void *kernel,
                                 void *stream);
/* Raises a fault if this rank's stream waits in vain; returns the time until it is worth looking again. */
uint64_t cq_delegated_watch(struct cq_streams *streams);
/* After a fault: lets the stream through; returns whether it was being held. */
bool cq_delegated_open_gates(const struct cq_streams *streams);
