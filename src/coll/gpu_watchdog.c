/* Carries bad news between the host and the GPU: the keeper's chore on a communicator with a GPU. */
#include "boot/fault.h"
#include "coll/gpu.h"

/* Nothing tells the host when a graph is replayed, so the watchdog keeps looking. */
#define WATCH_PERIOD (10 * CQ_MILLISECOND)
/* After a fault each queued call closes its gate again, so gates are watched closely while they move. */
#define DRAIN_PERIOD (20 * CQ_MICROSECOND)

static uint32_t load_acquire(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static struct cq_signature signature_of(const struct cq_device_call *call) {
    return (struct cq_signature){call->word[CQ_CALL_COUNT], call->word[CQ_CALL_WHAT]};
}

struct cq_phrase cq_stream_call_phrase(uint64_t count, uint64_t what) {
    return cq_phrase("%s on a stream", cq_signature_phrase((struct cq_signature){count, what}).text);
}

static void raise_report(struct cq_group *group, int rank, const struct cq_stream_member *report) {
    const struct cq_signature own = signature_of(&report->own_call);
    const struct cq_signature theirs = signature_of(&report->peer_call);
    const struct cq_phrase call = cq_stream_call_phrase(own.count, own.what);
    const int peer = (int)((unsigned)report->peer % (unsigned)group->size);
    if (report->trouble == CQ_PEER_GONE)
        cq_raise_gone(group, peer, call.text);
    else if (report->trouble == CQ_PEER_LATE)
        cq_raise_late(group, report->missing | cq_rank_bit(peer), call.text);
    else if (report->trouble == CQ_CALLS_OVERLAP)
        cq_raise(group, CLIQ_ERR_MISMATCH, peer, 0,
                 "rank %d ran %s at the same time as another call; order a graph's launch with the "
                 "communicator's other calls",
                 peer, call.text);
    else if (cq_signatures_equal(own, theirs))
        cq_raise(group, CLIQ_ERR_MISMATCH, peer, 0,
                 "in %s, rank %d and rank %d passed buffers in different windows; all must use the same",
                 call.text, rank, peer);
    else
        cq_raise_mismatch(group, "a call on a stream", rank, own, peer, theirs);
}

cliq_status cq_streams_check(struct cq_streams *streams) {
    struct cq_group *group = streams->group;
    for (int rank = 0; load_acquire(&streams->board->stop) && !cq_fault(group) && rank < group->size;
         rank++) {
        if (load_acquire(&streams->board->member[rank].trouble))
            raise_report(group, rank, &streams->board->member[rank]);
    }
    return cq_fault_check(group);
}

uint64_t cq_streams_watch(void *context) {
    struct cq_streams *streams = context;
    const struct cq_group *group = streams->group;
    for (int rank = 0; rank < group->size; rank++) {
        if (cq_is_gone(group, rank))
            __atomic_store_n(&streams->board->gone[rank], 1, __ATOMIC_RELEASE);
    }
    uint64_t rest = WATCH_PERIOD;
    if (cq_streams_check(streams) == CLIQ_OK && streams->is_delegated)
        rest = cq_min(rest, cq_delegated_watch(streams));
    if (!cq_fault(group))
        return rest;

    /* Streams are let through only once the fault stands, so no spoilt output can pass for valid. */
    __atomic_store_n(&streams->board->stop, 1, __ATOMIC_RELEASE);
    const uint64_t now = cq_now();
    if (streams->is_delegated && cq_delegated_open_gates(streams))
        streams->draining_until = now + WATCH_PERIOD;
    return now < streams->draining_until ? DRAIN_PERIOD : WATCH_PERIOD;
}
