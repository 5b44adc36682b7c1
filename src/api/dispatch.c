#include "api/dispatch.h"

/* ---- In the background ---- */

struct queued_call {
    cliq_request request;
    struct cq_call call;
    cq_host_collective *collective;
    struct cq_blocks blocks[]; /* copies of those that the call has */
};

static void run_queued(struct cq_task *task) {
    struct queued_call *queued = (struct queued_call *)task;
    cliq_comm *comm = queued->request.comm;
    cliq_status status = cq_fault_check(&comm->group);
    if (status == CLIQ_OK && cq_is_gone(&comm->group, comm->group.rank))
        status = CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator was freed first");
    if (status == CLIQ_OK)
        status = cq_host_run(&comm->host, queued->collective, &queued->call);
    cq_request_complete(&queued->request, status, cq_error());
}

static cliq_status submit(cliq_comm *comm, const struct cq_call *call, cq_host_collective *collective,
                          cliq_request **request) {
    const size_t uneven_sides = call->blocks[CQ_OUT] ? 2 : 0;
    CQ_TRY(cq_worker_start(&comm->collectives, "cliq-collective"));
    CQ_TRY(cq_request_create(comm, CQ_COLLECTIVE_REQUEST,
                             sizeof(struct queued_call) + uneven_sides * sizeof(struct cq_blocks), request));
    struct queued_call *queued = (struct queued_call *)*request;
    queued->request.task.run = run_queued;
    queued->call = *call;
    queued->collective = collective;
    for (size_t side = 0; side < uneven_sides; side++) {
        if (call->blocks[side]) {
            queued->blocks[side] = *call->blocks[side];
            queued->call.blocks[side] = &queued->blocks[side];
        }
    }
    cq_worker_post(&comm->collectives, &queued->request.task);
    return CLIQ_OK;
}

cliq_status cq_submit(cliq_comm *comm, const struct cq_call *call, cq_host_collective *collective,
                      cliq_request **request) {
    CQ_TRY(cq_collective_enter(comm));
    return cq_collective_end(comm, submit(comm, call, collective, request));
}

/* ---- On the host or on the GPU ---- */

/* Fills in the call's windows, and says whether its buffers are on the GPU. */
static cliq_status locate(cliq_comm *comm, struct cq_call *call, bool is_on_stream, bool *is_on_device) {
    static const char *const names[] = {"in", "out"};
    const void *const buffers[] = {call->in, call->out};
    bool on_device[2];
    cq_directory_find(&comm->windows, buffers, call->window);
    for (int i = CQ_IN; i <= CQ_OUT; i++) {
        const struct cq_window *window = call->window[i];
        CQ_REQUIRE(!window || call->bytes <= cq_room_in_part(window, buffers[i]),
                   "%s needs %zu bytes, but its part of the window ends after %zu", names[i], call->bytes,
                   cq_room_in_part(window, buffers[i]));
        on_device[i] = window && window->region.gpu;
        CQ_REQUIRE(on_device[i] || (!is_on_stream && (window || !cq_is_on_gpu(comm, buffers[i]))),
                   "%s (%p) is not in a device window of this communicator; make one with cliq_win_create",
                   names[i], buffers[i]);
    }
    CQ_REQUIRE(on_device[CQ_IN] == on_device[CQ_OUT], "%s is device memory, but %s is host memory",
               names[on_device[CQ_OUT]], names[on_device[CQ_IN]]);
    *is_on_device = on_device[CQ_IN];
    if (!*is_on_device && call->bytes < comm->host.zero_copy_from)
        call->window[CQ_IN] = call->window[CQ_OUT] = NULL;
    return CLIQ_OK;
}

cliq_status cq_dispatch_located(cliq_comm *comm, struct cq_call *call, cq_host_collective *collective,
                                cliq_when when) {
    const bool is_on_stream = when.kind == CLIQ_WHEN_STREAM;
    bool is_on_device = is_on_stream;
    if (is_on_stream && !comm->has_streams)
        return cq_fail_no_streams(comm);
    if (call->bytes)
        CQ_TRY(locate(comm, call, is_on_stream, &is_on_device));
    if (!is_on_device)
        return cq_dispatch(comm, call, collective, when);
    if (when.kind == CLIQ_WHEN_ASYNC)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "cliq_async does not take device memory; use cliq_on(stream)");

    CQ_TRY(cq_collective_enter(comm));
    return cq_collective_end(comm, is_on_stream ? cq_streams_enqueue(&comm->streams, call, when.arg)
                                                : cq_streams_run(&comm->streams, call));
}
