#include "api/dispatch.h"

#include <string.h>

#include "api/placement.h"
#include "boot/trace.h"

static const char *name_of(const struct cq_call *call, int buffer) {
    static const char *const names[CQ_BUFFERS] = {"in", "out", "residual", "weight"};
    const enum cq_kind kind = cq_kind_of(call->signature);
    return kind == CQ_BROADCAST || kind == CQ_BROADCAST_ALLOC ? "data" : names[buffer];
}

cliq_status cq_find_host_windows(cliq_comm *comm, struct cq_call *call) {
    const void *const buffers[] = {call->in, call->out};
    cq_directory_find(&comm->windows, buffers, call->window);
    for (int i = CQ_IN; i <= CQ_OUT; i++) {
        const struct cq_window *window = call->window[i];
        CQ_REQUIRE(!window || call->bytes <= cq_room_in_part(window, buffers[i]),
                   "%s needs %zu bytes, but its part of the window ends after %zu", name_of(call, i),
                   call->bytes, cq_room_in_part(window, buffers[i]));
        if (window && (window->region.gpu || comm->spread))
            call->window[i] = NULL;
    }
    return CLIQ_OK;
}

static cliq_status inspect(cliq_comm *comm, const struct cq_call *call, struct cq_device_buffer *buffers) {
    for (int i = 0; i < CQ_BUFFERS; i++) {
        size_t bytes;
        const char *address = cq_call_buffer(call, i, &bytes);
        if (i == CQ_OUT && bytes && address == buffers[CQ_IN].address && bytes == buffers[CQ_IN].bytes)
            buffers[i] = buffers[CQ_IN];
        else
            CQ_TRY(
                cq_buffer_inspect(comm->gpu, &comm->windows, name_of(call, i), address, bytes, &buffers[i]));
    }
    return CLIQ_OK;
}

/* ---- On a stream ---- */

static cliq_status queue(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                         void *stream) {
    struct cq_device_buffer buffers[CQ_BUFFERS];
    if (!comm->has_streams)
        return cq_fail_no_streams(comm);
    CQ_TRY(cq_streams_check_call(&comm->streams, call));
    CQ_TRY(inspect(comm, call, buffers));
    for (int i = 0; i < CQ_BUFFERS; i++)
        CQ_TRY(cq_buffer_check_reach(comm->gpu, name_of(call, i), &buffers[i], stream));
    CQ_TRY(cq_collective_enter(comm));
    struct cq_diary_series *queued = &comm->group.diary->queued;
    cq_trace_begin(comm->group.trace,
                   (struct cq_traced){CQ_TRACED_QUEUEING, call->signature, queued->count + 1});
    const cliq_status status = cq_queue_collective(comm, call, on_host, buffers, stream);
    if (status == CLIQ_OK)
        cq_diary_note(queued, call->signature);
    return cq_collective_end(comm, cq_trace_end(comm->group.trace, status));
}

/* ---- Now, or in the background ---- */

static cliq_status run(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                       const struct cq_device_buffer *buffers) {
    struct cq_group *group = &comm->group;
    cq_trace_begin(group->trace, (struct cq_traced){CQ_TRACED_COLLECTIVE, call->signature,
                                                    cq_collective_number(group->diary) + 1});
    CQ_NOTE(group->diary->waits_since, cq_roughly_now());
    const cliq_status status = cq_run_where_it_lies(comm, call, on_host, buffers);
    CQ_NOTE(group->diary->waits_since, 0);
    return cq_trace_end(group->trace, status);
}

struct queued_call {
    cliq_request request;
    struct cq_device_buffer buffers[CQ_BUFFERS];
    struct cq_kept_call kept;
};

static void run_queued(struct cq_task *task) {
    struct queued_call *queued = (struct queued_call *)task;
    cliq_comm *comm = queued->request.comm;
    cliq_status status = cq_fault_check(&comm->group);
    if (status == CLIQ_OK && cq_is_gone(&comm->group, comm->group.rank))
        status = CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator was freed first");
    if (status == CLIQ_OK)
        status = run(comm, &queued->kept.call, queued->kept.on_host, queued->buffers);
    cq_request_complete(&queued->request, status, cq_error());
}

static cliq_status submit(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                          const struct cq_device_buffer *buffers, cliq_request **request) {
    CQ_TRY(cq_worker_start(&comm->collectives, "cliq-collective"));
    CQ_TRY(cq_request_create(comm, CQ_COLLECTIVE_REQUEST, sizeof(struct queued_call) + cq_call_room(call),
                             request));
    struct queued_call *queued = (struct queued_call *)*request;
    queued->request.task.run = run_queued;
    memcpy(queued->buffers, buffers, sizeof queued->buffers);
    cq_call_keep(&queued->kept, call, on_host, queued + 1);
    cq_worker_post(&comm->collectives, &queued->request.task);
    return CLIQ_OK;
}

static cliq_status check_same_space(const struct cq_call *call, const struct cq_device_buffer *buffers) {
    for (int i = CQ_OUT; call->norm && i < CQ_BUFFERS; i++)
        CQ_REQUIRE((buffers[i].facts.kind == CQ_DEVICE_MEMORY) ==
                       (buffers[CQ_IN].facts.kind == CQ_DEVICE_MEMORY),
                   "of in and %s, one is device memory and the other is not", name_of(call, i));
    return CLIQ_OK;
}

cliq_status cq_dispatch_slowly(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                               cliq_when when) {
    if (comm->spread)
        on_host = cq_hosts_collective;
    else if (!comm->gpu && !comm->group.trace)
        CQ_NOTE(comm->group.is_plain, true);
    if (when.kind == CLIQ_WHEN_STREAM)
        return queue(comm, call, on_host, when.arg);
    struct cq_device_buffer buffers[CQ_BUFFERS] = {{0}};
    if (comm->gpu) {
        CQ_TRY(inspect(comm, call, buffers));
        CQ_TRY(check_same_space(call, buffers));
    }
    if (when.kind == CLIQ_WHEN_ASYNC) {
        CQ_TRY(cq_collective_enter(comm));
        return cq_collective_end(comm, submit(comm, call, on_host, buffers, when.arg));
    }
    CQ_TRY(cq_collective_begin(comm));
    return cq_collective_end(comm, run(comm, call, on_host, buffers));
}
