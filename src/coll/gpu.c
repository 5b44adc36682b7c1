/* Queueing one call: choosing its kernel, and ordering it after the communicator's other calls. */
#include "coll/gpu.h"

#include "boot/fault.h"

#define GPU_TYPES                                                                                            \
    (1U << CLIQ_U8 | 1U << CLIQ_I32 | 1U << CLIQ_I64 | 1U << CLIQ_F16 | 1U << CLIQ_BF16 | 1U << CLIQ_F32 |   \
     1U << CLIQ_F64)

static cliq_status check_support(const struct cq_streams *streams, const struct cq_call *call) {
    if (call->op && (!(GPU_TYPES & 1U << call->type) || call->op > CLIQ_AVG))
        return CQ_FAIL(
            CLIQ_ERR_UNSUPPORTED,
            "%s of %s does not run on a GPU; sum, prod, min, max and avg of u8, i32, i64, f16, bf16, "
            "f32 and f64 do",
            cq_op_name(call->op), cq_type_name(call->type));
    /* In a shared queue, one rank's next call would hold up the call of another that it is waiting for. */
    if (streams->most_in_context > streams->hardware_queues)
        return CQ_FAIL(CLIQ_ERR_LIMIT,
                       "%d ranks share a GPU context that has %d hardware queues; raise "
                       "CUDA_DEVICE_MAX_CONNECTIONS (32 at most), or use processes",
                       streams->most_in_context, streams->hardware_queues);
    return CLIQ_OK;
}

static enum cq_gpu_arithmetic arithmetic_of(const struct cq_call *call) {
    if (call->op != CLIQ_SUM)
        return CQ_GENERAL;
    switch (call->type) {
    case CLIQ_F32: return CQ_SUM_F32;
    case CLIQ_F16: return CQ_SUM_F16;
    case CLIQ_BF16: return CQ_SUM_BF16;
    default: return CQ_GENERAL;
    }
}

static void describe_buffer(const struct cq_window *window, const void *address,
                            struct cq_device_window *view, uint64_t *location) {
    if (!window)
        return;
    *view = (struct cq_device_window){window->region.base, window->origin, cq_region_bytes(&window->region)};
    *location = cq_location(window, address);
}

static cliq_status launch_call(const struct cq_streams *streams, const struct cq_call *call, void *stream) {
    struct cq_launch launch = streams->launch;
    launch.call.word[CQ_CALL_COUNT] = call->signature.count;
    launch.call.word[CQ_CALL_WHAT] = call->signature.what;
    describe_buffer(call->window[CQ_IN], call->in, &launch.in, &launch.call.word[CQ_CALL_IN]);
    describe_buffer(call->window[CQ_OUT], call->out, &launch.out, &launch.call.word[CQ_CALL_OUT]);
    launch.bytes = call->bytes;
    launch.type = (int32_t)call->type;
    launch.op = call->op;

    const struct cq_gpu *gpu = streams->gpu;
    const enum cq_gpu_arithmetic arithmetic = arithmetic_of(call);
    if (streams->is_delegated)
        return cq_delegated_enqueue(streams, &launch, gpu->kernel[CQ_DELEGATED][arithmetic], stream);

    const bool is_one_shot = call->bytes <= streams->one_shot_most;
    const size_t thread_bytes = is_one_shot ? CQ_UNIT_BYTES : CQ_VECTOR_BYTES * (size_t)launch.size;
    const size_t blocks = cq_max(cq_divide_up(call->bytes, thread_bytes * CQ_BLOCK_THREADS), 1);
    return gpu->driver->launch(gpu->kernel[is_one_shot ? CQ_ONE_SHOT : CQ_TWO_SHOT][arithmetic],
                               (unsigned)cq_min(blocks, streams->most_blocks), CQ_BLOCK_THREADS, stream,
                               &launch);
}

/* Calls share their flags, so each must follow the one before, whatever its stream. Kernels that run side by
 * side notice if a graph's replay breaks that rule. Delegated calls cannot, so their graphs keep the rule
 * themselves, by waiting for and marking the same event as calls outside a graph. */
static cliq_status follow_earlier_calls(struct cq_streams *streams, const struct cq_stream_state *state,
                                        void *stream) {
    const struct cq_driver *driver = streams->gpu->driver;
    if (!state->graph) {
        const bool graphs_mark_it = streams->is_delegated && streams->latest_capture != UINT64_MAX;
        return state->id != streams->latest_stream || graphs_mark_it
                   ? driver->await_event(streams->latest_call, stream, false)
                   : CLIQ_OK;
    }
    if (state->capture != streams->latest_capture)
        return streams->is_delegated ? driver->await_event(streams->latest_call, stream, true) : CLIQ_OK;
    return state->id != streams->latest_captured_stream
               ? driver->await_event(streams->latest_captured_call, stream, false)
               : CLIQ_OK;
}

static cliq_status mark_call(struct cq_streams *streams, const struct cq_stream_state *state, void *stream) {
    const struct cq_driver *driver = streams->gpu->driver;
    if (!state->graph) {
        streams->latest_stream = state->id;
        return driver->record_event(streams->latest_call, stream, false);
    }
    streams->latest_capture = state->capture;
    streams->latest_captured_stream = state->id;
    if (streams->is_delegated)
        CQ_TRY(driver->record_event(streams->latest_call, stream, true));
    return driver->record_event(streams->latest_captured_call, stream, false);
}

static cliq_status tie_to_graph(struct cq_streams *streams, const struct cq_call *call,
                                const struct cq_stream_state *state) {
    for (int i = CQ_IN; i <= CQ_OUT; i++) {
        if (call->window[i])
            CQ_TRY(cq_graph_ties_add(call->window[i]->ties, streams->gpu, state));
    }
    return cq_graph_ties_add(streams->ties, streams->gpu, state);
}

static cliq_status enqueue(struct cq_streams *streams, const struct cq_call *call, void *stream) {
    struct cq_stream_state state;
    CQ_TRY(streams->gpu->driver->inspect_stream(stream, streams->gpu->context, &state));
    if (state.is_shared && streams->most_in_context > 1)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "stream is the default stream, on which ranks that are threads would "
                       "wait for each other forever; give each rank a stream of its own");
    if (state.graph)
        CQ_TRY(tie_to_graph(streams, call, &state));
    CQ_TRY(follow_earlier_calls(streams, &state, stream));

    cliq_status status = launch_call(streams, call, stream);
    if (status == CLIQ_OK)
        status = mark_call(streams, &state, stream);
    /* The peers would wait for a call that is missing or half queued. A failed capture runs nothing. */
    if (status != CLIQ_OK && !state.graph)
        return cq_raise(streams->group, CLIQ_ERR_DEVICE, streams->group->rank, 0,
                        "rank %d could not queue %s: %s", streams->group->rank,
                        cq_signature_phrase(call->signature).text, cq_error());
    return status;
}

cliq_status cq_streams_enqueue(struct cq_streams *streams, const struct cq_call *call, void *stream) {
    CQ_TRY(check_support(streams, call));
    CQ_TRY(cq_streams_check(streams));
    if (cq_is_gone(streams->group,
                   streams->group->rank)) /* from a callback, after the streams have drained */
        return CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator is being freed");
    struct cq_visit visit;
    CQ_TRY(cq_gpu_enter(streams->gpu, &visit));
    const cliq_status status = enqueue(streams, call, stream);
    cq_gpu_leave(&visit);
    return status;
}

cliq_status cq_streams_run(struct cq_streams *streams, const struct cq_call *call) {
    const struct cq_driver *driver = streams->gpu->driver;
    struct cq_visit visit;
    CQ_TRY(cq_gpu_enter(streams->gpu, &visit));
    cliq_status status = streams->own_stream ? CLIQ_OK : driver->create_stream(&streams->own_stream);
    if (status == CLIQ_OK)
        status = cq_streams_enqueue(streams, call, streams->own_stream);
    if (status == CLIQ_OK)
        status = driver->synchronize_stream(streams->own_stream);
    cq_gpu_leave(&visit);
    return status == CLIQ_OK ? cq_streams_check(streams) : status;
}
