#include "api/grouping.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct noted_collective {
    struct noted_collective *next;
    void *stream;
    struct cq_device_buffer buffers[CQ_BUFFERS];
    struct cq_kept_call kept;
};

/* What a group has for one communicator. */
struct share {
    struct share *next;
    cliq_comm *comm;
    struct noted_collective *first, *last;
    struct cq_stream_message *messages;
    size_t count, capacity;
    size_t counts[2]; /* of receives, and of sends */
    uint64_t capture; /* in which its messages' streams are, or 0 */
};

_Atomic unsigned cq_open_groups;
static _Thread_local struct {
    unsigned depth;
    bool is_discarded;
    struct share *shares; /* in the order of their first calls */
} group;

cliq_status cq_check_may_block(void) {
    CQ_REQUIRE(group.depth == 0,
               "when is CLIQ_NOW, which would block this thread's open group; use cliq_async");
    return CLIQ_OK;
}

static struct share **find_share(const cliq_comm *comm) {
    struct share **link = &group.shares;
    while (*link && (*link)->comm != comm)
        link = &(*link)->next;
    return link;
}

bool cq_group_holds(const cliq_comm *comm) {
    return *find_share(comm);
}

/* A window that is freed meanwhile stays mapped, as it does for a graph. */
static void hold_window(const struct cq_device_buffer *buffer) {
    if (buffer->window)
        buffer->window->ties->references++;
}

static void let_window_go(const struct cq_device_buffer *buffer) {
    if (buffer->window)
        cq_graph_ties_release(buffer->window->ties);
}

/* Makes now the checks that queueing would make. */
static cliq_status admit(cliq_comm *comm, void *stream, struct cq_stream_state *state, struct share **share) {
    struct cq_visit visit;
    CQ_TRY(cq_streams_check(&comm->streams));
    CQ_TRY(cq_gpu_enter(comm->gpu, &visit));
    const cliq_status status = cq_streams_inspect(&comm->streams, stream, state);
    cq_gpu_leave(&visit);
    CQ_TRY(status);
    struct share **link = find_share(comm);
    if (!*link && !(*link = calloc(1, sizeof **link)))
        return cq_fail_memory("a group");
    (*share = *link)->comm = comm;
    return CLIQ_OK;
}

cliq_status cq_queue_collective(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                                const struct cq_device_buffer *buffers, void *stream) {
    if (group.depth == 0)
        return cq_streams_enqueue(&comm->streams, call, on_host, buffers, stream);
    struct share *share;
    CQ_TRY(admit(comm, stream, &(struct cq_stream_state){0}, &share));
    struct noted_collective *noted = malloc(sizeof *noted + cq_call_room(call));
    if (!noted)
        return cq_fail_memory("a group");
    noted->next = NULL;
    noted->stream = stream;
    memcpy(noted->buffers, buffers, sizeof noted->buffers);
    for (int i = 0; i < CQ_BUFFERS; i++)
        hold_window(&buffers[i]);
    cq_call_keep(&noted->kept, call, on_host, noted + 1);
    *(share->first ? &share->last->next : &share->first) = noted;
    share->last = noted;
    return CLIQ_OK;
}

cliq_status cq_queue_message(cliq_comm *comm, struct cq_stream_message *message) {
    if (group.depth == 0) {
        CQ_REQUIRE(message->peer != comm->rank,
                   "on a stream, a message to the rank itself needs its send and its receive in one group");
        return cq_batches_enqueue(&(struct cq_batch){{&comm->streams}, message, 1}, 1);
    }
    struct share *share;
    struct cq_stream_state state;
    CQ_TRY(admit(comm, message->stream, &state, &share));
    CQ_REQUIRE(share->count == 0 || share->capture == state.capture,
               "stream is not in the same graph capture as those of the group's other messages");
    if (share->counts[message->is_send] == CQ_MOST_MESSAGES)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "the group has %d %s on this communicator already", CQ_MOST_MESSAGES,
                       message->is_send ? "sends" : "receives");
    if (share->count == share->capacity) {
        struct cq_stream_message *grown = realloc(share->messages, (2 * share->count + 8) * sizeof *grown);
        if (!grown)
            return cq_fail_memory("a group");
        share->messages = grown;
        share->capacity = 2 * share->count + 8;
    }
    share->capture = state.capture;
    share->messages[share->count++] = *message;
    share->counts[message->is_send]++;
    hold_window(&message->buffer);
    return CLIQ_OK;
}

/* ---- The end of a group. Peers wait for all of it, so it goes on past an error, and reports the first. ----
 */

struct outcome {
    cliq_status status;
    char explanation[CQ_MESSAGE_MAX];
};

static void note(struct outcome *outcome, cliq_status status) {
    if (outcome->status == CLIQ_OK && (outcome->status = status) != CLIQ_OK)
        snprintf(outcome->explanation, sizeof outcome->explanation, "%s", cq_error());
}

/* In turn, so that no rank's queue fills up while its peers have nothing. */
static void queue_collectives(struct share *shares, struct outcome *outcome) {
    for (bool has_more = true; has_more;) {
        has_more = false;
        for (struct share *share = shares; share; share = share->next) {
            struct noted_collective *noted = share->first;
            if (!noted)
                continue;
            if (!group.is_discarded)
                note(outcome, cq_streams_enqueue(&share->comm->streams, &noted->kept.call,
                                                 noted->kept.on_host, noted->buffers, noted->stream));
            has_more |= (share->first = noted->next) != NULL;
            for (int i = 0; i < CQ_BUFFERS; i++)
                let_window_go(&noted->buffers[i]);
            free(noted);
        }
    }
}

static cliq_status queue_messages(const struct share *shares) {
    size_t count = 0;
    for (const struct share *share = shares; share; share = share->next)
        count += share->count > 0;
    if (count == 0)
        return CLIQ_OK;
    struct cq_batch *batches = calloc(count, sizeof *batches);
    if (!batches)
        return cq_fail_memory("a group");
    count = 0;
    for (const struct share *share = shares; share; share = share->next) {
        if (share->count)
            batches[count++] = (struct cq_batch){{&share->comm->streams}, share->messages, share->count};
    }
    const cliq_status status = cq_batches_enqueue(batches, count);
    free(batches);
    return status;
}

cliq_status cliq_group_begin(void) {
    if (group.depth++ == 0)
        cq_open_groups++;
    return CLIQ_OK;
}

static cliq_status end_group(bool discards) {
    CQ_REQUIRE(group.depth > 0, "this thread has no open group");
    group.is_discarded |= discards;
    if (--group.depth > 0)
        return CLIQ_OK;
    cq_open_groups--;
    struct outcome outcome = {CLIQ_OK};
    queue_collectives(group.shares, &outcome);
    if (!group.is_discarded)
        note(&outcome, queue_messages(group.shares));
    group.is_discarded = false;
    for (struct share *share; (share = group.shares); free(share)) {
        group.shares = share->next;
        for (size_t i = 0; i < share->count; i++)
            let_window_go(&share->messages[i].buffer);
        free(share->messages);
    }
    return outcome.status == CLIQ_OK ? CLIQ_OK : CQ_FAIL(outcome.status, "%s", outcome.explanation);
}

cliq_status cliq_group_end(void) {
    return CQ_RESULT(end_group(false));
}

cliq_status cliq_group_discard(void) {
    return CQ_RESULT(end_group(true));
}
