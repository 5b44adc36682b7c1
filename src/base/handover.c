#include "base/handover.h"

#include "base/clock.h"

/* A trial first draws the target back into the cache, with pieces that it does not time. */
enum { CACHED_TRIAL = 2, STREAMED_TRIAL = CACHED_TRIAL + 1, PIECES_BETWEEN_TRIALS = 64 };

void cq_handover_learn(struct cq_handover *handover, bool has_streamed, uint64_t cost) {
    uint64_t *known = &handover->cost[has_streamed];
    /* An interrupt only ever adds time, so a cost falls at once and rises by steps. */
    *known = *known ? cq_min(cost, 2 * *known) : cost;
    /* The margin stands for the reader, who then has to go to memory. */
    handover->streams = handover->cost[true] && handover->cost[false] > 2 * handover->cost[true];
}

void cq_hand_over_long(struct cq_handover *handover, cq_stream_fn *stream, void *to, const void *from,
                       size_t bytes) {
    const uint32_t turn = handover->pieces++ % PIECES_BETWEEN_TRIALS;
    const bool is_trial = turn == CACHED_TRIAL || turn == STREAMED_TRIAL;
    const bool streams = turn <= STREAMED_TRIAL ? turn == STREAMED_TRIAL : handover->streams;
    const uint64_t start = is_trial ? cq_now() : 0;
    if (streams)
        stream(to, from, bytes);
    else
        cq_copy(to, from, bytes);
    if (is_trial)
        cq_handover_learn(handover, streams, (cq_now() - start) * CQ_MIB / bytes);
}
