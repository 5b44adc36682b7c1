/* What the collectives' public calls share: checking buffers, and running a call now, in the background or on
 * a stream. */
#pragma once

#include "api/request.h"

/* A caller's buffer, with its name for messages. */
struct cq_buffer {
    const char *name;
    const void *address;
    size_t bytes; /* 0 if this rank does not use it */
};

CQ_INLINE cliq_status cq_check_type(cliq_type type) {
    CQ_REQUIRE(cq_is_type(type), "type is %d, which is not a cliq_type", (int)type);
    return CLIQ_OK;
}

CQ_INLINE cliq_status cq_check_count(const char *name, size_t count, cliq_type type, size_t *bytes) {
    CQ_REQUIRE(!__builtin_mul_overflow(count, cq_types[type].size, bytes) && *bytes < CQ_BEYOND_ANY_MEMORY,
               "%s is %zu, more than any memory holds", name, count);
    return CLIQ_OK;
}

CQ_INLINE cliq_status cq_check_buffer(struct cq_buffer buffer, cliq_type type) {
    CQ_REQUIRE(buffer.address || buffer.bytes == 0, "%s is NULL, but count is not 0", buffer.name);
    CQ_REQUIRE(((uintptr_t)buffer.address & (cq_types[type].alignment - 1U)) == 0 || buffer.bytes == 0,
               "%s (%p) is not aligned to the %d bytes that %s needs", buffer.name, buffer.address,
               cq_types[type].alignment, cq_type_name(type));
    return CLIQ_OK;
}

CQ_INLINE bool cq_overlap(uintptr_t a, size_t a_bytes, uintptr_t b, size_t b_bytes) {
    return a < b + b_bytes && b < a + a_bytes && a_bytes && b_bytes;
}

/* Checks `in` and `out`, which may overlap only if in - out is `in_place_offset`, and notes their sizes. */
CQ_INLINE cliq_status cq_check_buffers(struct cq_call *call, size_t in_bytes, size_t out_bytes,
                                       size_t in_place_offset) {
    const uintptr_t in = (uintptr_t)call->in;
    const uintptr_t out = (uintptr_t)call->out;
    call->used[CQ_IN].bytes = in_bytes;
    call->used[CQ_OUT].bytes = out_bytes;
    CQ_TRY(cq_check_buffer((struct cq_buffer){"in", call->in, in_bytes}, call->type));
    CQ_TRY(cq_check_buffer((struct cq_buffer){"out", call->out, out_bytes}, call->type));
    CQ_REQUIRE(in - out == in_place_offset || !cq_overlap(in, in_bytes, out, out_bytes),
               "in and out overlap, but not as the call's form in place; keep them apart");
    return CLIQ_OK;
}

/* Notes the host windows in which an all-reduce's buffers lie. */
cliq_status cq_find_host_windows(cliq_comm *comm, struct cq_call *call);

cliq_status cq_dispatch_slowly(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                               cliq_when when);

CQ_INLINE cliq_status cq_dispatch(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                                  cliq_when when) {
    /* As cq_collective_begin, but whatever is unusual is left to the slow way. */
    if (CQ_LIKELY(when.kind == CLIQ_WHEN_NOW && CQ_PEEK(comm->group.is_plain) &&
                  !atomic_exchange_explicit(&comm->is_in_collective, true, memory_order_acquire))) {
        if (CQ_LIKELY(!atomic_load_explicit(&comm->collectives.unfinished, memory_order_acquire) &&
                      !cq_fault(&comm->group)))
            return cq_collective_end(comm, cq_host_run(&comm->host, on_host, call));
        cq_collective_end(comm, CLIQ_OK);
    }
    return cq_dispatch_slowly(comm, call, on_host, when);
}
