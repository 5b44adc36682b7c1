/* The collectives: checks their arguments, finds out where the buffers are, and picks the host or the GPU. */
#include "api/comm.h"

typedef cliq_status host_collective(struct cq_host *host, const struct cq_call *call);

CQ_INLINE cliq_status check_when(const cliq_comm *comm, cliq_when when) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(when.flags == 0 && (when.kind == CLIQ_WHEN_NOW || when.kind == CLIQ_WHEN_STREAM),
               "when has kind %u and flags %#x; give CLIQ_NOW or cliq_on(stream)", when.kind, when.flags);
    return CLIQ_OK;
}

CQ_INLINE cliq_status check_reduction(cliq_type type, cliq_op op) {
    CQ_REQUIRE(cq_is_type(type), "type is %d, which is not a cliq_type", (int)type);
    CQ_REQUIRE(op >= CLIQ_SUM && op < CQ_SCALED_SUM, "op is %u, which is not a cliq_op", op);
    CQ_REQUIRE(cq_types[type].ops & CQ_OP_BIT(op), "op %s makes no sense for type %s", cq_op_name(op),
               cq_type_name(type));
    return CLIQ_OK;
}

CQ_INLINE cliq_status check_buffer(const char *name, const void *buffer, size_t bytes, cliq_type type) {
    CQ_REQUIRE(buffer || bytes == 0, "%s is NULL, but count is not 0", name);
    CQ_REQUIRE(((uintptr_t)buffer & (cq_types[type].alignment - 1U)) == 0,
               "%s (%p) is not aligned to the %d bytes that %s needs", name, buffer, cq_types[type].alignment,
               cq_type_name(type));
    return CLIQ_OK;
}

CQ_INLINE cliq_status check_count(size_t count, cliq_type type, size_t *bytes) {
    const size_t beyond_any_memory = (size_t)1 << 48;
    CQ_REQUIRE(!__builtin_mul_overflow(count, cq_types[type].size, bytes) && *bytes < beyond_any_memory,
               "count is %zu, more than any memory holds", count);
    return CLIQ_OK;
}

CQ_INLINE bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Fills in the call's windows, and says whether it belongs on the GPU. */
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
        CQ_REQUIRE(on_device[i] || (!is_on_stream && (window || !comm->gpu ||
                                                      !comm->gpu->driver->is_device_memory(buffers[i]))),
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

CQ_INLINE cliq_status dispatch(cliq_comm *comm, struct cq_call *call, cliq_when when,
                               host_collective *on_host) {
    const bool is_on_stream = when.kind == CLIQ_WHEN_STREAM;
    bool is_on_device = false;
    if (is_on_stream && !comm->has_streams)
        return cq_fail_no_streams(comm);
    if (call->bytes >= comm->host.zero_copy_from || (comm->gpu && call->bytes))
        CQ_TRY(locate(comm, call, is_on_stream, &is_on_device));

    CQ_TRY(cq_collective_begin(comm));
    if (is_on_stream)
        return cq_collective_end(comm, cq_streams_enqueue(&comm->streams, call, when.arg));
    return cq_collective_end(comm, is_on_device ? cq_streams_run(&comm->streams, call)
                                                : on_host(&comm->host, call));
}

static cliq_status allreduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                             cliq_op op, cliq_when when) {
    struct cq_call call = {
        cq_signature(CQ_ALLREDUCE, count, type, op), in, out, count, .type = type, .op = op};
    CQ_TRY(check_when(comm, when));
    CQ_TRY(check_reduction(type, op));
    CQ_TRY(check_count(count, type, &call.bytes));
    CQ_TRY(check_buffer("in", in, call.bytes, type));
    CQ_TRY(check_buffer("out", out, call.bytes, type));
    CQ_REQUIRE(in == out || !overlap(in, call.bytes, out, call.bytes),
               "in and out overlap; make them the same, or keep them apart");
    return dispatch(comm, &call, when, cq_host_allreduce);
}

cliq_status cliq_allreduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                           cliq_op op, cliq_when when) {
    return CQ_RESULT(allreduce(comm, in, out, count, type, op, when));
}

static cliq_status barrier(cliq_comm *comm, cliq_when when) {
    struct cq_call call = {.signature = cq_signature(CQ_BARRIER, 0, 0, 0)};
    CQ_TRY(check_when(comm, when));
    return dispatch(comm, &call, when, cq_host_barrier);
}

cliq_status cliq_barrier(cliq_comm *comm, cliq_when when) {
    return CQ_RESULT(barrier(comm, when));
}
