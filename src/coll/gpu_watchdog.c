/* Carries bad news between the host and the GPU: the keeper's chore on a communicator with a GPU. */
#include <inttypes.h>

#include "coll/gpu.h"

/* Nothing tells the host when a graph is replayed, so the watchdog keeps looking. */
#define WATCH_PERIOD (10 * CQ_MILLISECOND)
/* After a fault each queued call closes its gate again, so gates are watched closely while they move. */
#define DRAIN_PERIOD (20 * CQ_MICROSECOND)

static uint32_t load_acquire(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* Set in a full gate by the watchdog and overwritten by the next call, which tells a long wait from many
 * short ones. */
#define SEEN UINT64_C(1)

uint64_t cq_gate_watch(uint64_t *gate, uint64_t now, uint64_t *since) {
    uint64_t value = *cq_gate(gate);
    if (!(value & CQ_FULL) || value & SEEN)
        return value & CQ_FULL ? value : 0;
    atomic_compare_exchange_strong(cq_gate(gate), &value, value | SEEN);
    *since = now;
    return 0;
}

struct cq_phrase cq_stream_call_phrase(uint64_t count, uint64_t what) {
    return cq_phrase("%s on a stream", cq_signature_phrase((struct cq_signature){count, what}).text);
}

cliq_status cq_raise_messages_differ(struct cq_group *group, int sender, struct cq_signature sent,
                                     int receiver, struct cq_signature wanted) {
    return cq_raise(group, CLIQ_ERR_MISMATCH, sender, 0,
                    "on a stream, rank %d sent %s, but rank %d expected %s", sender,
                    cq_signature_phrase(sent).text, receiver, cq_signature_phrase(wanted).text);
}

static void raise_counts_differ(struct cq_group *group, const struct cq_stream_member *report,
                                const char *call) {
    const uint64_t type = cq_bits(report->own_call[1], CQ_TYPE_SHIFT, CQ_KIND_SHIFT - CQ_TYPE_SHIFT);
    const uint64_t element = cq_is_type((unsigned)type) ? cq_types[type].size : 1;
    cq_raise(group, CLIQ_ERR_MISMATCH, report->sender, 0,
             "ranks disagree in %s: rank %d sends count %" PRIu64 " to rank %d, which expects count %" PRIu64,
             call, report->sender, report->peer_call[0] / element, report->peer,
             report->peer_call[1] / element);
}

static void raise_report(const struct cq_streams *streams, int rank) {
    struct cq_group *group = streams->group;
    const struct cq_stream_member *report = &streams->board->member[rank];
    const struct cq_signature own = {report->own_call[0], report->own_call[1]};
    const struct cq_signature theirs = {report->peer_call[0], report->peer_call[1]};
    const struct cq_phrase call = cq_kind_of(own) == CQ_MESSAGE ? cq_phrase("a receive on a stream")
                                                                : cq_stream_call_phrase(own.count, own.what);
    const int peer = (int)((unsigned)report->peer % (unsigned)group->size);
    switch (report->trouble) {
    case CQ_PEER_GONE: cq_raise_gone(group, peer, call.text); break;
    case CQ_PEER_LATE: cq_raise_late(group, report->missing | cq_rank_bit(peer), call.text); break;
    case CQ_COUNTS_DIFFER: raise_counts_differ(group, report, call.text); break;
    case CQ_MESSAGES_DIFFER:
        cq_raise_messages_differ(group, peer, theirs, rank,
                                 (struct cq_signature){own.count, own.what ? own.what : theirs.what});
        break;
    case CQ_CALLS_OVERLAP:
        cq_raise(group, CLIQ_ERR_MISMATCH, peer, 0,
                 "rank %d ran %s at the same time as another call; order a graph's launch with the "
                 "communicator's other calls",
                 peer, call.text);
        break;
    case CQ_FACTOR_INEXACT:
        cq_raise(group, CLIQ_ERR_LIMIT, rank, 0,
                 "rank %d scaled a sum by a 64-bit integer that no double holds; keep it within 2^53",
                 group->name[rank]);
        break;
    case CQ_NOT_MAPPED:
        cq_raise(
            group, CLIQ_ERR_DEVICE, rank, 0,
            "in %s, rank %d could not map a buffer of rank %d, which CLIQ_GPU_STAGING=always would avoid: %s",
            call.text, rank, peer, streams->exchange.member[rank].failure);
        break;
    default: cq_raise_mismatch(group, "a call on a stream", rank, own, peer, theirs);
    }
}

cliq_status cq_streams_check(struct cq_streams *streams) {
    struct cq_group *group = streams->group;
    for (int rank = 0; load_acquire(&streams->board->stop) && !cq_fault(group) && rank < group->size;
         rank++) {
        if (load_acquire(&streams->board->member[rank].trouble))
            raise_report(streams, rank);
    }
    return cq_fault_check(group);
}

static uint64_t watch_gates(struct cq_streams *streams, uint64_t now) {
    const struct cq_group *group = streams->group;
    uint64_t rest = WATCH_PERIOD;
    for (int rank = 0; rank < group->size; rank++) {
        if (cq_is_gone(group, rank)) {
            __atomic_store_n(&streams->board->gone[rank], 1, __ATOMIC_RELEASE);
            rest = CQ_MILLISECOND;
        }
    }
    if (cq_streams_check(streams) == CLIQ_OK && streams->plan == CQ_BY_DELEGATION)
        rest = cq_min(rest, cq_delegated_watch(streams, now));
    if (!cq_fault(group))
        cq_messages_watch(streams, now);
    return rest;
}

uint64_t cq_streams_watch(void *context) {
    struct cq_streams *streams = context;
    if (streams->plan == CQ_BY_RELAY) {
        cq_relay_watch(streams);
        return WATCH_PERIOD;
    }
    const uint64_t now = cq_now();
    const uint64_t rest = watch_gates(streams, now);
    if (!cq_fault(streams->group))
        return rest;

    /* Streams are let through only once the fault stands, so no spoilt output can pass for valid. */
    __atomic_store_n(&streams->board->stop, 1, __ATOMIC_SEQ_CST);
    if (!streams->faulted_since)
        streams->faulted_since = now;
    bool was_holding = cq_messages_open_gates(streams, now);
    if (streams->plan == CQ_BY_DELEGATION)
        was_holding |= cq_delegated_open_gates(streams, now);
    if (was_holding)
        streams->draining_until = now + WATCH_PERIOD;
    return now < streams->draining_until ? DRAIN_PERIOD : WATCH_PERIOD;
}
