/* What every call on a stream goes through: taking its place after the communicator's other calls. */
#include "coll/gpu.h"

/* A thread that finds the driver's queue full waits there with a lock, which keeps the other ranks of its
 * context from queueing the calls that would empty it. So such ranks wait here first. */
enum { MOST_QUEUED_BY_A_THREAD = 256 };

enum { BLOCKS_THAT_FILL_PCIE = 16 };

cliq_status cq_streams_inspect(const struct cq_streams *streams, void *stream,
                               struct cq_stream_state *state) {
    CQ_TRY(streams->gpu->driver->inspect_stream(stream, streams->gpu->context, state));
    if (state->is_shared && streams->limits.most_in_context > 1)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "stream is the default stream, on which ranks that are threads would "
                       "wait for each other forever; give each rank a stream of its own");
    return CLIQ_OK;
}

static void await_room(struct cq_streams *streams) {
    struct cq_progress *progress = &streams->progress;
    struct cq_visit visit;
    if (streams->limits.most_in_context == 1 ||
        progress->finished + MOST_QUEUED_BY_A_THREAD > progress->queued ||
        cq_gpu_enter(streams->gpu, &visit) != CLIQ_OK)
        return;
    while (cq_progress_update(progress) + MOST_QUEUED_BY_A_THREAD <= progress->queued)
        cq_nap(20 * CQ_MICROSECOND);
    cq_gpu_leave(&visit);
}

cliq_status cq_streams_lock(struct cq_streams *streams) {
    await_room(streams);
    CQ_TRY(cq_streams_check(streams));
    if (cq_is_gone(streams->group,
                   streams->group->rank)) /* from a callback, after the streams have drained */
        return CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator is being freed");
    pthread_mutex_lock(&streams->lock);
    cq_reaper_hold(streams->gpu->reaper);
    return CLIQ_OK;
}

void cq_streams_unlock(struct cq_streams *streams) {
    cq_reaper_let_go(streams->gpu->reaper);
    pthread_mutex_unlock(&streams->lock);
}

/* Calls share their flags, so each must follow the one before, whatever its stream. Kernels that run side by
 * side notice if a graph's replay breaks that rule. Gates cannot, so other plans' graphs keep the rule
 * themselves, by waiting for and marking the same event as calls outside a graph. */
static bool graphs_keep_order(const struct cq_streams *streams) {
    return streams->plan != CQ_SIDE_BY_SIDE;
}

static cliq_status follow_earlier_calls(const struct cq_queueing *queueing) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_stream_state *state = &queueing->state;
    const struct cq_driver *driver = streams->gpu->driver;
    void *latest = streams->progress.latest;
    if (!state->graph) {
        const bool graphs_mark_it = graphs_keep_order(streams) && streams->latest_capture != UINT64_MAX;
        return state->id != streams->latest_stream || graphs_mark_it
                   ? driver->await_event(latest, queueing->stream, false)
                   : CLIQ_OK;
    }
    if (state->capture != streams->latest_capture)
        return graphs_keep_order(streams) ? driver->await_event(latest, queueing->stream, true) : CLIQ_OK;
    return state->id != streams->latest_captured_stream
               ? driver->await_event(streams->latest_captured_call, queueing->stream, false)
               : CLIQ_OK;
}

static cliq_status mark_call(const struct cq_queueing *queueing) {
    struct cq_streams *streams = queueing->streams;
    const struct cq_stream_state *state = &queueing->state;
    const struct cq_driver *driver = streams->gpu->driver;
    if (!state->graph) {
        streams->latest_stream = state->id;
        return cq_progress_mark(&streams->progress, queueing->stream);
    }
    streams->latest_capture = state->capture;
    streams->latest_captured_stream = state->id;
    if (graphs_keep_order(streams))
        CQ_TRY(driver->record_event(streams->progress.latest, queueing->stream, true));
    CQ_TRY(cq_turns_note_capture(queueing));
    return driver->record_event(streams->latest_captured_call, queueing->stream, false);
}

cliq_status cq_queueing_begin(struct cq_queueing *queueing) {
    const struct cq_streams *streams = queueing->streams;
    CQ_TRY(cq_streams_inspect(streams, queueing->stream, &queueing->state));
    if (queueing->state.graph)
        CQ_TRY(cq_graph_ties_add(streams->ties, streams->gpu, &queueing->state));
    return follow_earlier_calls(queueing);
}

cliq_status cq_queueing_end(const struct cq_queueing *queueing, cliq_status status,
                            struct cq_signature call) {
    struct cq_group *group = queueing->streams->group;
    if (status == CLIQ_OK)
        status = mark_call(queueing);
    if (status == CLIQ_OK || queueing->state.graph) /* a failed capture runs nothing */
        return status;
    cq_raise(group, status, group->rank, 0, "rank %d could not queue %s: %s", group->rank,
             cq_signature_phrase(call).text, cq_error());
    mark_call(queueing); /* so that what was queued is drained like the rest */
    return cq_fault_check(group);
}

cliq_status cq_queueing_hold(const struct cq_queueing *queueing, const struct cq_device_buffer *buffer) {
    return queueing->state.graph && buffer->window
               ? cq_graph_ties_add(buffer->window->ties, queueing->streams->gpu, &queueing->state)
               : CLIQ_OK;
}

static char *as_kernels_see(const struct cq_gpu *gpu, const char *address) {
    struct cq_pointer_facts facts;
    gpu->driver->describe_pointer(address, &facts);
    return facts.kind == CQ_PINNED_MEMORY ? facts.device_address : (char *)address;
}

/* By kernel. The driver's own copy would wait on the host if both ends are host memory; and behind a wait it
 * holds one of the few queues of the copy engines, which a peer's copy may need. */
cliq_status cq_queueing_copy(const struct cq_queueing *queueing, char *to, const char *from, size_t bytes) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_gpu *gpu = streams->gpu;
    struct cq_launch copy = {.in = from, .out = to, .bytes = bytes};
    unsigned blocks = cq_blocks_for(bytes, CQ_VECTOR_BYTES, streams->limits.lone_blocks);
    if (bytes == 0)
        return CLIQ_OK;
    if (streams->plan == CQ_BY_RELAY) {
        copy.in = as_kernels_see(gpu, from);
        copy.out = as_kernels_see(gpu, to);
        blocks = (unsigned)cq_min(blocks, BLOCKS_THAT_FILL_PCIE);
    }
    return gpu->driver->launch(gpu->kernel[CQ_STAGE][CQ_MOVE], blocks, CQ_BLOCK_THREADS, queueing->stream,
                               &copy);
}

bool cq_streams_allow_release(void *context) {
    const struct cq_streams *streams = context;
    /* Nothing holds a graph's launch back, and it may then wait for another thread's. */
    if (streams->limits.most_in_context > 1 && cq_graph_ties_hold(streams->ties))
        return false;
    return !streams->gpu->driver->is_event_pending(streams->progress.latest);
}
