/* Copying data into memory from which one other core will take it.
 *
 * Near cores pass lines quickest through the cache. Between chiplets or sockets, taking each line back from
 * the reader costs more than the whole way through memory. A virtual machine does not say which it has, and
 * may change it at any time, so the writer now and then times both ways. The reader need not know. */
#pragma once

#include "base/copy.h"

/* Zeroed at first; one thread at a time. */
struct cq_handover {
    uint64_t cost[2]; /* nanoseconds for a MiB: through the cache, and past it */
    uint32_t pieces;
    bool streams;
};

/* Stores past the cache, and fences. */
typedef void cq_stream_fn(void *to, const void *from, size_t bytes);

/* Shorter pieces cannot be timed, and would wait for memory's latency. */
#define CQ_LEAST_STREAMED_PIECE (16 * CQ_KIB)

void cq_hand_over_long(struct cq_handover *handover, cq_stream_fn *stream, void *to, const void *from,
                       size_t bytes);
/* Takes note of one timed piece. */
void cq_handover_learn(struct cq_handover *handover, bool has_streamed, uint64_t cost);

CQ_INLINE void cq_hand_over(struct cq_handover *handover, cq_stream_fn *stream, void *to, const void *from,
                            size_t bytes) {
    if (bytes < CQ_LEAST_STREAMED_PIECE)
        cq_copy(to, from, bytes);
    else
        cq_hand_over_long(handover, stream, to, from, bytes);
}
