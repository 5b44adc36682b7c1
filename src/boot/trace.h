/* CLIQ_TRACE: a timeline of calls, in Chrome's JSON format. All ranks add to one file, which is whole after
 * each addition. Every function accepts the NULL trace of a rank that keeps none. */
#pragma once

#include "boot/diary.h"
#include "boot/star.h"

struct cq_traced {
    enum cq_traced_kind {
        CQ_TRACED_COLLECTIVE,
        CQ_TRACED_QUEUEING, /* of a collective on a stream */
        CQ_TRACED_MESSAGE,
        CQ_TRACED_POSTING, /* of a message in the background or on a stream; it has no end */
        CQ_TRACED_ACCESS,
        CQ_TRACED_POSTED_ACCESS, /* in the background or on a stream; it has no end */
        CQ_TRACED_SHRINK,
        CQ_TRACED_END,
    } kind;
    struct cq_signature call; /* for a message, its bytes and its cq_diary_message; an access is alike */
    uint64_t number;          /* for an end, the status */
};

/* `what` is an enum cq_access_kind; a put with a signal, and one with a notice, follow those. `peer` is -1
 * for all ranks. */
CQ_INLINE uint64_t cq_traced_access(unsigned what, int peer) {
    return (uint64_t)what << 32 | (uint32_t)peer;
}

struct cq_trace;

cliq_status cq_trace_open(const struct cq_seat *seat, struct cq_trace **result);
void cq_trace_flush(struct cq_trace *trace);
void cq_trace_close(struct cq_trace *trace);
CQ_COLD void cq_trace_record(struct cq_trace *trace, enum cq_traced_kind kind, struct cq_signature call,
                             uint64_t number);

CQ_INLINE void cq_trace_begin(struct cq_trace *trace, struct cq_traced what) {
    if (CQ_UNLIKELY(trace))
        cq_trace_record(trace, what.kind, what.call, what.number);
}

/* Ends the calling thread's latest call, and returns `status`. */
CQ_INLINE cliq_status cq_trace_end(struct cq_trace *trace, cliq_status status) {
    cq_trace_begin(trace, (struct cq_traced){CQ_TRACED_END, .number = status});
    return status;
}
