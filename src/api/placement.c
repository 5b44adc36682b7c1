#include "api/placement.h"

#include <stdlib.h>

#include "device/copier.h"

enum { NEEDS_HOST = 1, HAS_DEVICE_DATA = 2 };

static unsigned survey(const cliq_comm *comm, const struct cq_device_buffer *buffers) {
    unsigned findings = 0;
    for (int i = 0; i < CQ_BUFFERS; i++) {
        const bool is_on_device = buffers[i].facts.kind == CQ_DEVICE_MEMORY;
        findings |= is_on_device ? HAS_DEVICE_DATA : 0;
        if (buffers[i].bytes && (!is_on_device || cq_buffer_is_foreign(&buffers[i], comm->gpu)))
            findings |= NEEDS_HOST;
    }
    return findings;
}

/* ---- On the host, with copies of what lies on a GPU ---- */

static cliq_status copy_in(const cliq_comm *comm, const struct cq_device_buffer *buffers, char **copies) {
    for (int i = 0; i < CQ_BUFFERS; i++) {
        if (buffers[i].facts.kind != CQ_DEVICE_MEMORY)
            continue;
        if (!(copies[i] = malloc(buffers[i].bytes)))
            return cq_fail_memory("a copy of device memory");
        if (i != CQ_OUT)
            CQ_TRY(cq_gpu_download(comm->gpu, copies[i], buffers[i].address, buffers[i].bytes));
    }
    return CLIQ_OK;
}

static cliq_status copy_back(const cliq_comm *comm, const struct cq_call *call,
                             const struct cq_device_buffer *buffers, char *const *copies) {
    struct cq_extent run;
    for (int rank = 0; copies[CQ_OUT] && cq_call_next_written(call, comm->size, &rank, &run);)
        CQ_TRY(
            cq_gpu_upload(comm->gpu, buffers[CQ_OUT].address + run.at, copies[CQ_OUT] + run.at, run.bytes));
    const struct cq_device_buffer *residual = &buffers[CQ_RESIDUAL];
    return cq_gpu_upload(comm->gpu, residual->address, copies[CQ_RESIDUAL],
                         copies[CQ_RESIDUAL] ? residual->bytes : 0);
}

static cliq_status run_on_copies(cliq_comm *comm, struct cq_call call, cq_host_collective *on_host,
                                 const struct cq_device_buffer *buffers) {
    char *copies[CQ_BUFFERS] = {0};
    struct cq_norm norm;
    cliq_status status = copy_in(comm, buffers, copies);
    if (status != CLIQ_OK) /* the peers are already in the call */
        status = cq_raise(&comm->group, status, comm->rank, 0, "rank %d could not fetch its data for %s: %s",
                          comm->rank, cq_signature_phrase(call.signature).text, cq_error());
    cq_call_redirect(&call, copies[CQ_IN], copies[CQ_OUT]);
    if (call.norm) {
        norm = (struct cq_norm){copies[CQ_RESIDUAL], copies[CQ_WEIGHT], call.norm->width, call.norm->epsilon};
        call.norm = &norm;
    }
    if (status == CLIQ_OK)
        status = on_host(&comm->host, &call);
    if (status == CLIQ_OK)
        status = copy_back(comm, &call, buffers, copies);
    for (int i = 0; i < CQ_BUFFERS; i++)
        free(copies[i]);
    return status;
}

/* ---- On the GPUs ---- */

/* If this fails without a fault, all ranks go through the host from then on. */
static cliq_status make_blocking_series(cliq_comm *comm) {
    struct cq_streams *streams = malloc(sizeof *streams);
    cliq_status verdict = cq_agree(&comm->group, streams ? CLIQ_OK : cq_fail_memory("a communicator"));
    if (verdict == CLIQ_OK && streams)
        verdict =
            cq_streams_create(streams, &comm->reach, (struct cq_stream_options){comm->multiprocessors, true});
    if (verdict == CLIQ_OK && streams)
        comm->blocking = streams;
    else
        free(streams);
    comm->blocks_through_host = !comm->blocking || comm->blocking->plan == CQ_BY_RELAY;
    return cq_reach_shrug(&comm->reach, verdict);
}

/* Gives the same answer on all ranks. */
static cliq_status choose_gpus(cliq_comm *comm, const struct cq_call *call, unsigned own, bool *runs_there) {
    unsigned all[CQ_MAX_RANKS];
    *runs_there = false;
    const enum cq_kind kind = cq_kind_of(call->signature);
    if (!comm->has_streams || comm->blocks_through_host || kind == CQ_BARRIER || kind == CQ_BROADCAST_ALLOC)
        return CLIQ_OK;
    CQ_TRY(cq_gather_small(&comm->group, &own, sizeof own, all));
    for (int rank = 0; rank < comm->group.size; rank++)
        own |= all[rank];
    if (own != HAS_DEVICE_DATA || cq_streams_check_call(&comm->streams, call) != CLIQ_OK)
        return CLIQ_OK;
    if (!comm->blocking)
        CQ_TRY(make_blocking_series(comm));
    *runs_there = !comm->blocks_through_host;
    return CLIQ_OK;
}

cliq_status cq_run_where_it_lies(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                                 const struct cq_device_buffer *buffers) {
    const unsigned own = survey(comm, buffers);
    bool runs_on_gpus;
    cq_call_begin(&comm->group, call->signature);
    CQ_TRY(choose_gpus(comm, call, own, &runs_on_gpus));
    if (runs_on_gpus)
        return cq_streams_run(comm->blocking, call, on_host, buffers);
    return own & HAS_DEVICE_DATA ? run_on_copies(comm, *call, on_host, buffers) : on_host(&comm->host, call);
}
