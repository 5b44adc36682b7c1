/* Calls on device memory, in stream order. A call queues all its work at once, and waits for nobody. */
#pragma once

#include "boot/keeper.h"
#include "coll/host.h"
#include "device/reaper.h"
#include "link/messages.h"
#include "memory/exchange.h"

enum cq_gpu_plan {
    CQ_SIDE_BY_SIDE,  /* kernels that wait for each other */
    CQ_BY_DELEGATION, /* some ranks take turns on a GPU, so their kernels cannot */
    CQ_BY_RELAY,      /* some GPUs cannot map each other's memory */
};

/* Agreed by all ranks. */
struct cq_gpu_limits {
    int most_in_context;      /* the largest number of ranks that are threads in one context */
    int hardware_queues;      /* the fewest that any rank's context has */
    unsigned blocks;          /* of a kernel that meets its peers, such that all are resident at once */
    unsigned packet_blocks;   /* those of them that have room for packets */
    unsigned lone_blocks;     /* of a kernel that waits for no other */
    unsigned lone_sum_blocks; /* one for each multiprocessor fills the memory, and more only get in its way */
    size_t one_shot_most;
};

/* One series of calls, which run in order. */
struct cq_streams {
    struct cq_group *group;
    struct cq_gpu *gpu;
    enum cq_gpu_plan plan;
    struct cq_gpu_limits limits;
    bool is_for_blocking_calls;
    int ranks;       /* on all hosts */
    uint64_t anchor; /* where rank 0's kernels see the board; see cq_location_pack */

    struct cq_region control;
    struct cq_stream_board *board;
    struct cq_launch launch; /* the fields that all calls share */
    struct cq_exchange exchange;
    struct cq_queuer queuer;
    struct cq_relay *_Atomic relay;

    /* What keeps calls on different streams in order. */
    pthread_mutex_t lock;
    struct cq_progress progress;
    void *latest_captured_call, *junction; /* events */
    uint64_t latest_stream, latest_captured_stream, latest_capture;
    const void *latest_node; /* of the latest captured call */
    struct cq_graph_ties *ties;
    void *own_stream; /* for calls that block */

    /* The watchdog's own. */
    struct cq_chore watchdog;
    uint64_t waiting_since, receiving_since, sending_since[CQ_MAX_RANKS];
    uint64_t complete_until; /* when it last saw no rank both gone and missing */
    uint64_t faulted_since, draining_until;
};

/* ---- gpu_setup.c ---- */

struct cq_stream_options {
    size_t multiprocessors; /* 0 for no cap */
    bool is_for_blocking_calls;
    int ranks_on_all_hosts; /* 0 on one host; else the plan is CQ_BY_RELAY */
};

/* A step of a collective call. Returns a shared verdict; after an error there is nothing to destroy. If the
 * plan is CQ_BY_RELAY, cq_relay_start must follow. */
cliq_status cq_streams_create(struct cq_streams *streams, const struct cq_reach *reach,
                              struct cq_stream_options options);
/* Leaves the group, and returns once nothing that this rank queued can touch the communicator's memory. */
void cq_streams_drain(struct cq_streams *streams);
/* After the keeper has stopped. */
void cq_streams_destroy(struct cq_streams *streams);
/* Whether every call that was queued outside a graph has finished. */
bool cq_streams_are_idle(struct cq_streams *streams);

/* ---- gpu_plan.c ---- */

/* A step of a collective call: fills in the plan, the limits, and who is in this rank's context and process.
 */
cliq_status cq_streams_choose_plan(struct cq_streams *streams, const struct cq_reach *reach,
                                   struct cq_stream_options options);
void cq_streams_log_plan(const struct cq_streams *streams);

/* ---- gpu_order.c ---- */

/* The place of one call in the series. */
struct cq_queueing {
    struct cq_streams *streams;
    void *stream;
    struct cq_stream_state state;
};

/* Refuses a stream that the communicator cannot use. Needs the GPU's context. */
cliq_status cq_streams_inspect(const struct cq_streams *streams, void *stream, struct cq_stream_state *state);
/* Gives this thread the series, unless it can take no more calls. */
cliq_status cq_streams_lock(struct cq_streams *streams);
void cq_streams_unlock(struct cq_streams *streams);
/* These need that and the GPU's context. The first makes the stream wait for the earlier calls. The second
 * takes the status of what was queued between: peers would wait for a call that is missing, so an error is a
 * fault. */
cliq_status cq_queueing_begin(struct cq_queueing *queueing);
cliq_status cq_queueing_end(const struct cq_queueing *queueing, cliq_status status, struct cq_signature call);
/* Keeps a window mapped for a graph that uses it. */
cliq_status cq_queueing_hold(const struct cq_queueing *queueing, const struct cq_device_buffer *buffer);
/* Copies to or from staging memory. */
cliq_status cq_queueing_copy(const struct cq_queueing *queueing, char *to, const char *from, size_t bytes);
/* For the reaper; `context` is the struct cq_streams. */
bool cq_streams_allow_release(void *context);

/* Room in staging memory for a buffer, misaligned as that is. `*at` runs from 0 to the total. */
static inline size_t cq_staging_place(size_t *at, const struct cq_device_buffer *buffer) {
    const size_t place = *at + (uintptr_t)buffer->address % CQ_VECTOR_BYTES;
    *at = cq_round_up(place + buffer->bytes, CQ_SEGMENT_ALIGNMENT);
    return place;
}

static inline unsigned cq_blocks_for(size_t bytes, size_t thread_bytes, size_t most) {
    return (unsigned)cq_min(cq_max(cq_divide_up(bytes, thread_bytes * CQ_BLOCK_THREADS), 1), most);
}

/* ---- gpu.c ---- */

/* CLIQ_ERR_UNSUPPORTED unless kernels can do the call. */
cliq_status cq_streams_check_call(const struct cq_streams *streams, const struct cq_call *call);
/* Queues a collective on `stream`. `buffers` describes all its CQ_BUFFERS. */
cliq_status cq_streams_enqueue(struct cq_streams *streams, const struct cq_call *call,
                               cq_host_collective *on_host, const struct cq_device_buffer *buffers,
                               void *stream);
/* Runs it, and returns when it is done. Any error is a fault. */
cliq_status cq_streams_run(struct cq_streams *streams, const struct cq_call *call,
                           cq_host_collective *on_host, const struct cq_device_buffer *buffers);

/* ---- gpu_messages.c ---- */

struct cq_stream_message {
    struct cq_device_buffer buffer;
    void *stream;
    int peer, tag;
    bool is_send;
    char *staged; /* set while it is being queued */
    uint64_t location;
};

/* Messages of one communicator that go on together. */
struct cq_batch {
    struct cq_queueing queueing; /* the caller gives the streams */
    struct cq_stream_message *messages;
    size_t count;
    bool is_locked, has_begun;
    cliq_status status;
};

/* Queues all batches' sends before any of their receives, so that exchanges cannot deadlock. */
cliq_status cq_batches_enqueue(struct cq_batch *batches, size_t count);
/* Raises a fault if this rank's stream waits in vain for a message or a receiver. */
void cq_messages_watch(struct cq_streams *streams, uint64_t now);
/* After a fault: lets the stream through; returns whether it was being held. */
bool cq_messages_open_gates(const struct cq_streams *streams, uint64_t now);

/* ---- gpu_delegated.c ---- */

/* `uneven->pair` is read only if `is_uneven`. If rank 0 `takes_turns`, its call must name its buffers. */
cliq_status cq_delegated_enqueue(const struct cq_queueing *queueing, struct cq_uneven_launch *uneven,
                                 bool is_uneven, bool takes_turns, void *kernel, unsigned blocks);
/* Raises a fault if this rank's stream waits in vain; returns the time until it is worth looking again. */
uint64_t cq_delegated_watch(struct cq_streams *streams, uint64_t now);
/* As cq_messages_open_gates. */
bool cq_delegated_open_gates(const struct cq_streams *streams, uint64_t now);

/* ---- gpu_turns.c ---- */

/* Whether this rank should take turns in the even call that it is about to queue. */
bool cq_turns_pay(const struct cq_queueing *queueing);
/* After each captured call. */
cliq_status cq_turns_note_capture(const struct cq_queueing *queueing);

/* ---- gpu_relay.c ---- */

/* `host` and `messages` belong to a twin of the communicator, which nothing else uses. */
cliq_status cq_relay_start(struct cq_streams *streams, struct cq_host *host, struct cq_messages *messages);
void cq_relay_stop(struct cq_streams *streams);
/* These have the relay do a call whose data has been staged. The stream goes on until cq_relay_await. */
cliq_status cq_relay_collective(const struct cq_queueing *queueing, const struct cq_call *call,
                                cq_host_collective *on_host);
cliq_status cq_relay_batch(const struct cq_batch *batch);
cliq_status cq_relay_await(const struct cq_queueing *queueing);
/* Tells the twin of the communicator's fault, or of this rank's leaving. */
void cq_relay_watch(const struct cq_streams *streams);

/* ---- gpu_watchdog.c ---- */

/* Gates are words in host memory at which a stream waits, and where a keeper can reach them whatever the GPU
 * is doing. After a fault, keepers store CQ_FAULTED, which ends the waits for a full gate and for an empty
 * one. */
#define CQ_FAULTED (UINT64_C(1) << 62)
/* A kernel that may have begun before the fault gets this long before the buffers' owners move on. */
#define CQ_KERNEL_GRACE (100 * CQ_MILLISECOND)

static inline _Atomic uint64_t *cq_gate(uint64_t *word) {
    return (_Atomic uint64_t *)word;
}

/* Returns a gate's value if it has been full, for the same call, since the last look; else 0. `*since` is
 * when that was first seen. */
uint64_t cq_gate_watch(uint64_t *gate, uint64_t now, uint64_t *since);
/* Raises the fault that a kernel has reported, if any, and returns the communicator's status. */
cliq_status cq_streams_check(struct cq_streams *streams);
/* The chore; `context` is the struct cq_streams. */
uint64_t cq_streams_watch(void *context);
struct cq_phrase cq_stream_call_phrase(uint64_t count, uint64_t what);
CQ_COLD cliq_status cq_raise_messages_differ(struct cq_group *group, int sender, struct cq_signature sent,
                                             int receiver, struct cq_signature wanted);

static inline struct cq_signature cq_message_signature(size_t bytes, int tag) {
    return cq_with_root(cq_signature(CQ_MESSAGE, bytes, 0, 0), tag);
}
