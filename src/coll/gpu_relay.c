/* Calls between GPUs that cannot map each other's memory. The stream copies its data to pinned memory, and a
 * thread makes the call on the host, on a twin of the communicator.
 *
 * The stream fills the rank's gate with the address of an errand, and waits until the thread has emptied it.
 * The thread raises any fault before that, so no spoilt output can pass for valid. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "coll/gpu.h"

struct cq_relay {
    struct cq_streams *streams;
    struct cq_host *host;
    struct cq_messages *messages;
    pthread_t thread;
    cq_bell bell;
    _Atomic uint64_t expected; /* errands that have been queued outside graphs */
    atomic_bool is_stopping;
};

struct errand {
    bool is_in_graph; /* which then owns it; else the thread frees it */
    struct cq_kept_call kept;
    size_t count; /* of messages; 0 for a collective */
    struct relayed_message {
        struct cq_stream_message message;
        struct cq_transfer transfer;
    } messages[];
};

static uint64_t *gate_in(struct cq_stream_board *board, const struct cq_streams *streams) {
    return &board->member[streams->group->rank].gate;
}

/* ---- The thread ---- */

static void ignore_completion(struct cq_transfer *transfer, cliq_status status, const char *explanation) {
    (void)transfer, (void)status, (void)explanation;
}

static void start_transfer(const struct cq_relay *relay, struct relayed_message *relayed) {
    const struct cq_stream_message *message = &relayed->message;
    struct cq_transfer *transfer = &relayed->transfer;
    *transfer = (struct cq_transfer){.data = message->staged,
                                     message->buffer.bytes,
                                     message->peer,
                                     message->is_send ? message->tag : CLIQ_ANY_TAG,
                                     .on_done = ignore_completion};
    const cliq_status status =
        message->is_send ? cq_send(relay->messages, transfer) : cq_receive(relay->messages, transfer, NULL);
    if (status != CLIQ_OK)
        transfer->status =
            cq_raise(relay->host->group, status, relay->host->group->rank, 0, "%s", cq_error());
}

static void finish_transfer(const struct cq_relay *relay, struct relayed_message *relayed,
                            uint64_t deadline) {
    struct cq_group *twin = relay->host->group;
    const struct cq_stream_message *message = &relayed->message;
    struct cq_transfer *transfer = &relayed->transfer;
    if (!cq_transfer_await(relay->messages, transfer, cq_time_left(deadline))) {
        cq_raise_named_late(twin, message->peer, cq_phrase("rank %d", message->peer).text,
                            message->is_send ? "a send on a stream" : "a receive on a stream");
        cq_transfer_await(relay->messages, transfer, CQ_NEVER);
    }
    const cliq_envelope *got = &transfer->envelope;
    const bool takes_any_tag = message->tag == CLIQ_ANY_TAG;
    if (transfer->status != CLIQ_OK && transfer->status != CLIQ_ERR_TRUNCATED)
        cq_raise_gone(twin, twin->rank, "a message on a stream"); /* any other cause is a fault already */
    else if (!message->is_send &&
             (got->bytes != message->buffer.bytes || (!takes_any_tag && got->tag != message->tag)))
        cq_raise_messages_differ(
            twin, message->peer, cq_message_signature(got->bytes, got->tag), twin->name[twin->rank],
            cq_message_signature(message->buffer.bytes, takes_any_tag ? got->tag : message->tag));
}

static void run_errand(const struct cq_relay *relay, struct errand *errand) {
    struct cq_group *group = relay->streams->group;
    struct cq_group *twin = relay->host->group;
    if (cq_streams_check(relay->streams) != CLIQ_OK)
        return;
    if (errand->kept.call.scale_at)
        memcpy(&errand->kept.call.scale, &relay->streams->board->member[group->rank].factor, sizeof(double));
    if (errand->count == 0 && !cq_fault(twin))
        cq_host_run(relay->host, errand->kept.on_host, &errand->kept.call);
    const uint64_t deadline = cq_deadline(group->seat.timeout);
    for (size_t i = 0; i < errand->count; i++)
        start_transfer(relay, &errand->messages[i]);
    for (size_t i = 0; i < errand->count; i++)
        finish_transfer(relay, &errand->messages[i], deadline);
    const cliq_fault *fault = cq_fault(twin);
    if (fault)
        cq_raise(group, fault->status, fault->rank, fault->code, "%.*s", (int)sizeof fault->message - 1,
                 fault->message);
}

struct vigil {
    const struct cq_relay *relay;
    uint64_t served;
};

/* Nothing tells the host when a graph is replayed. */
static cliq_status may_have_errands(void *context) {
    const struct vigil *vigil = context;
    const struct cq_relay *relay = vigil->relay;
    return relay->expected != vigil->served || cq_graph_ties_hold(relay->streams->ties) || relay->is_stopping
               ? CLIQ_OK
               : CLIQ_PENDING;
}

static void *serve(void *argument) {
    struct cq_relay *relay = argument;
    _Atomic uint64_t *gate = cq_gate(gate_in(relay->streams->board, relay->streams));
    struct vigil vigil = {relay};
    for (uint64_t idle_since = 0; !relay->is_stopping;) {
        const uint64_t value = *gate;
        if (value & CQ_FULL) {
            struct errand *errand = (struct errand *)(uintptr_t)(value & ~CQ_FULL); /* NOLINT(*int-to-ptr) */
            run_errand(relay, errand);
            if (!errand->is_in_graph) {
                free(errand);
                vigil.served++;
            }
            *gate = 0;
            idle_since = cq_now();
        } else if (may_have_errands(&vigil) != CLIQ_OK) {
            cq_wait(&relay->bell, &(struct cq_patience){0, 0}, CQ_NEVER, may_have_errands, &vigil);
            idle_since = cq_now();
        } else if (cq_now() - idle_since < relay->streams->group->patience.yield_until) {
            sched_yield();
        } else { /* late by at most an eighth of the wait so far */
            cq_nap(cq_min((cq_now() - idle_since) / 8, CQ_MILLISECOND));
        }
    }
    return NULL;
}

cliq_status cq_relay_start(struct cq_streams *streams, struct cq_host *host, struct cq_messages *messages) {
    struct cq_relay *relay = malloc(sizeof *relay);
    if (!relay)
        return cq_fail_memory("a thread");
    *relay = (struct cq_relay){streams, host, messages};
    const cliq_status status = cq_thread_start("cliq-relay", serve, relay, &relay->thread);
    if (status == CLIQ_OK)
        streams->relay = relay;
    else
        free(relay);
    return status;
}

void cq_relay_stop(struct cq_streams *streams) {
    struct cq_relay *relay = streams->relay;
    if (!relay)
        return;
    relay->is_stopping = true;
    cq_bell_ring(&relay->bell);
    pthread_join(relay->thread, NULL);
    free(relay);
    streams->relay = NULL;
}

void cq_relay_watch(const struct cq_streams *streams) {
    const struct cq_relay *relay = streams->relay;
    if (!relay)
        return;
    struct cq_group *twin = relay->host->group;
    const cliq_fault *fault = cq_fault(streams->group);
    if (fault)
        cq_raise(twin, fault->status, fault->rank, fault->code, "%.*s", (int)sizeof fault->message - 1,
                 fault->message);
    else if (cq_is_gone(streams->group, twin->rank) && *cq_gate(gate_in(streams->board, streams)) & CQ_FULL)
        cq_raise_gone(twin, twin->rank, "a call on a stream");
}

/* ---- Queueing ---- */

static cliq_status hand_over(const struct cq_queueing *queueing, struct errand *errand) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_driver *driver = streams->gpu->driver;
    const bool is_in_graph = errand->is_in_graph = queueing->state.graph;
    if (is_in_graph)
        CQ_TRY(driver->tie_to_graph(queueing->state.graph, free, errand));
    const struct cq_stream_op fill = {CQ_WRITE, gate_in(streams->launch.board, streams),
                                      CQ_FULL | (uintptr_t)errand};
    streams->relay->expected += !is_in_graph;
    const cliq_status status = driver->stream_ops(queueing->stream, &fill, 1);
    if (status != CLIQ_OK && !is_in_graph) {
        streams->relay->expected--;
        free(errand);
    }
    cq_bell_ring(&streams->relay->bell);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): it has gone by way of the stream */
}

cliq_status cq_relay_collective(const struct cq_queueing *queueing, const struct cq_call *call,
                                cq_host_collective *on_host) {
    struct errand *errand = calloc(1, sizeof *errand + cq_call_room(call));
    if (!errand)
        return cq_fail_memory("a call");
    cq_call_keep(&errand->kept, call, on_host, errand->messages);
    return hand_over(queueing, errand);
}

cliq_status cq_relay_batch(const struct cq_batch *batch) {
    struct errand *errand = calloc(1, sizeof *errand + batch->count * sizeof *errand->messages);
    if (!errand)
        return cq_fail_memory("a call");
    for (; errand->count < batch->count; errand->count++)
        errand->messages[errand->count].message = batch->messages[errand->count];
    return hand_over(&batch->queueing, errand);
}

cliq_status cq_relay_await(const struct cq_queueing *queueing) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_stream_op wait = {CQ_AWAIT_TOP_CLEAR, gate_in(streams->launch.board, streams), 0};
    return streams->gpu->driver->stream_ops(queueing->stream, &wait, 1);
}
