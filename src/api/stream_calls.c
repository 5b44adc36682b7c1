/* The calls that only streams have. */
#include "api/dispatch.h"

static cliq_status broadcast_from(cliq_comm *comm, struct cq_call *call, size_t count, cliq_when when) {
    CQ_TRY(cq_check_when(comm, when));
    CQ_REQUIRE(when.kind == CLIQ_WHEN_STREAM, "when is not a stream; use cliq_broadcast");
    if (comm->rank != call->root || call->in == call->out)
        return cliq_broadcast(comm, call->out, count, call->type, call->root, when);
    CQ_TRY(cq_check_type(call->type));
    CQ_TRY(cq_check_count("count", count, call->type, &call->bytes));
    CQ_TRY(cq_check_buffers(call, call->bytes, call->bytes, 0));
    call->signature = cq_with_root(cq_signature(CQ_BROADCAST, count, call->type, 0), call->root);
    return cq_dispatch(comm, call, cq_host_broadcast, when);
}

cliq_status cliq_broadcast_from(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                                int root, cliq_when when) {
    return CQ_RESULT(broadcast_from(comm, &(struct cq_call){.in = in, .out = out, .type = type, .root = root},
                                    count, when));
}

static cliq_status drain(cliq_comm *comm, double seconds) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_TRY(cq_check_seconds(seconds));
    const uint64_t start = cq_now();
    const uint64_t deadline = cq_deadline(cq_span(seconds));
    while (!cq_device_calls_are_idle(comm)) {
        if (cq_now() >= deadline)
            return CLIQ_PENDING;
        cq_nap(cq_min((cq_now() - start) / 8 + 20 * CQ_MICROSECOND, CQ_MILLISECOND));
    }
    return comm->has_streams ? cq_streams_check(&comm->streams) : cq_fault_check(&comm->group);
}

cliq_status cliq_comm_drain(cliq_comm *comm, double seconds) {
    return CQ_RESULT(drain(comm, seconds));
}
