/* Calls that go on in the background. */
#pragma once

#include "api/grouping.h"
#include "boot/trace.h"

enum cq_request_kind { CQ_COLLECTIVE_REQUEST, CQ_SEND_REQUEST, CQ_RECEIVE_REQUEST, CQ_ONE_SIDED_REQUEST };

/* The thread that completes a request sets `is_done` under the lock and touches it no further; a thread that
 * frees it takes the lock first. */
struct cliq_request {
    struct cq_task task; /* first that of a collective, then that of the callback */
    struct cq_transfer transfer;
    void *device_data; /* for which the transfer has a copy in host memory */
    uint64_t message;  /* the transfer, for the diary */
    enum cq_request_kind kind;
    cliq_comm *comm;

    pthread_mutex_t lock;
    atomic_bool is_done;
    cliq_status status;
    int fd;
    cliq_callback *callback;
    void *context;
    char explanation[CQ_MESSAGE_MAX];
};

/* `bytes` is the size of a struct that starts with the request. */
cliq_status cq_request_create(cliq_comm *comm, enum cq_request_kind kind, size_t bytes,
                              cliq_request **request);
void cq_request_destroy(cliq_request *request);
void cq_request_complete(cliq_request *request, cliq_status status, const char *explanation);

/* Checks `comm` and `when`, and clears the request that `when` may name. */
CQ_INLINE cliq_status cq_check_when(const cliq_comm *comm, cliq_when when) {
    if (when.kind == CLIQ_WHEN_ASYNC) {
        CQ_REQUIRE(when.arg, "when is cliq_async(NULL); give the address of a request");
        *(cliq_request **)when.arg = NULL;
    }
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(when.flags == 0 && when.kind <= CLIQ_WHEN_STREAM,
               "when has kind %u and flags %#x; give CLIQ_NOW, cliq_async(&request) or cliq_on(stream)",
               when.kind, when.flags);
    if (CQ_UNLIKELY(atomic_load_explicit(&cq_open_groups, memory_order_relaxed)) &&
        when.kind == CLIQ_WHEN_NOW)
        return cq_check_may_block();
    return CLIQ_OK;
}

/* 0 ends the wait. In shared memory, only a long wait looks at the clock: see cq_patience. */
CQ_INLINE void cq_note_wait(cliq_comm *comm, uint64_t message) {
    struct cq_diary *diary = comm->group.diary;
    if (message)
        CQ_NOTE(diary->message_since, CQ_UNLIKELY(comm->spread) ? cq_roughly_now() : 0);
    CQ_NOTE(diary->message, message);
}

/* Bracket a call that may wait for a message or a signal. */
CQ_INLINE void cq_wait_begin(cliq_comm *comm, enum cq_message_call what, int peer, int tag, size_t bytes) {
    const uint64_t message = cq_diary_message(what, peer, tag);
    cq_note_wait(comm, message);
    cq_trace_begin(comm->group.trace, (struct cq_traced){CQ_TRACED_MESSAGE, {bytes, message}});
}

CQ_INLINE cliq_status cq_wait_end(cliq_comm *comm, cliq_status status) {
    cq_note_wait(comm, 0);
    return cq_trace_end(comm->group.trace, status);
}
