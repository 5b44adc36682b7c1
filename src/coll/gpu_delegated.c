/* All-reduce for processes that share a GPU. They take turns on it, so kernels that wait for each other would
 * cost a time slice. Instead the streams meet through memory operations, and rank 0's kernel reduces for all.
 *
 * Each rank has a gate: a word in host memory, where a keeper can reach it whatever the GPU is doing.
 *   another rank:  writes its ticket to rank 0's device memory; fills its gate; waits until that is empty
 *   rank 0:        fills its own gate; waits until all others are full; runs the kernel; empties the others
 * The kernel empties rank 0's gate, and voids the tickets. Invariant: a gate is full exactly while its rank's
 * stream waits in a call, and a ticket is valid for one kernel only. No word counts calls, so graphs can be
 * replayed. After a fault, keepers store FAULTED, which ends both kinds of wait; a kernel that is let through
 * in that way does nothing unless it has every rank's ticket. */
#include "boot/fault.h"
#include "coll/gpu.h"

#define FAULTED (UINT64_C(1) << 62)
/* Set by the watchdog and overwritten by the next call, which tells a long wait from many short ones. */
#define SEEN UINT64_C(1)

/* Rank 0 empties the gates one by one. For this long, a full gate beside an empty one may mean just that. */
#define RELEASE_TIME CQ_SECOND

/* The call in a full gate serves only to name it in an error. */
enum { WHAT_SHIFT = 1, COUNT_SHIFT = WHAT_SHIFT + CQ_ROOT_SHIFT, COUNT_BITS = 62 - COUNT_SHIFT };

static _Atomic uint64_t *gate(const struct cq_streams *streams, int rank) {
    return (_Atomic uint64_t *)&streams->board->member[rank].gate;
}

static uint64_t full_gate(const struct cq_device_call *call) {
    return CQ_FULL | cq_bits(call->word[CQ_CALL_COUNT], 0, COUNT_BITS) << COUNT_SHIFT |
           call->word[CQ_CALL_WHAT] << WHAT_SHIFT;
}

static cliq_status hand_over(const struct cq_driver *driver, const struct cq_launch *launch, void *stream) {
    const struct cq_ticket ticket = cq_ticket_pack(launch->call);
    uint64_t *words = ((struct cq_control *)launch->control)->ticket[launch->rank].word;
    uint64_t *own_gate = &launch->board->member[launch->rank].gate;
    const struct cq_stream_op ops[] = {
        {CQ_WRITE, &words[2], ticket.word[2]}, {CQ_WRITE, &words[1], ticket.word[1]},
        {CQ_WRITE, &words[0], ticket.word[0]}, {CQ_WRITE, own_gate, full_gate(&launch->call)},
        {CQ_AWAIT_TOP_CLEAR, own_gate, 0},
    };
    const size_t skipped = ticket.word[0] & CQ_TICKET_IS_WIDE ? 0 : 1;
    return driver->stream_ops(stream, ops + skipped, CQ_COUNT_OF(ops) - skipped);
}

static cliq_status reduce_for_all(const struct cq_gpu *gpu, struct cq_launch *launch, void *kernel,
                                  void *stream) {
    const size_t size = (size_t)launch->size;
    struct cq_stream_op ops[CQ_MOST_STREAM_OPS];
    ops[0] = (struct cq_stream_op){CQ_WRITE, &launch->board->member[0].gate, full_gate(&launch->call)};
    for (size_t rank = 1; rank < size; rank++)
        ops[rank] =
            (struct cq_stream_op){CQ_AWAIT_ANY_BIT, &launch->board->member[rank].gate, CQ_FULL | FAULTED};
    CQ_TRY(gpu->driver->stream_ops(stream, ops, size));

    const size_t blocks = cq_max(cq_divide_up(launch->bytes, (size_t)CQ_VECTOR_BYTES * CQ_BLOCK_THREADS), 1);
    const size_t resident = (size_t)gpu->facts.multiprocessors * CQ_RESIDENT_BLOCKS;
    CQ_TRY(gpu->driver->launch(kernel, (unsigned)cq_min(blocks, resident), CQ_BLOCK_THREADS, stream, launch));

    for (size_t rank = 1; rank < size; rank++)
        ops[rank] = (struct cq_stream_op){CQ_WRITE, ops[rank].word, 0};
    return gpu->driver->stream_ops(stream, ops + 1, size - 1);
}

cliq_status cq_delegated_enqueue(const struct cq_streams *streams, struct cq_launch *launch, void *kernel,
                                 void *stream) {
    return launch->rank == 0 ? reduce_for_all(streams->gpu, launch, kernel, stream)
                             : hand_over(streams->gpu->driver, launch, stream);
}

bool cq_delegated_open_gates(const struct cq_streams *streams) {
    const struct cq_group *group = streams->group;
    bool was_holding = false;
    for (int rank = 1; rank < group->size; rank++) {
        if (group->rank == 0 || group->rank == rank)
            was_holding |= atomic_exchange(gate(streams, rank), FAULTED) != FAULTED;
    }
    return was_holding;
}

/* The rank whose absence dooms this rank's wait, or CQ_NOBODY. A rank that went after it had filled its gate
 * has done its part, unless it is rank 0. */
static int find_deserter(const struct cq_group *group, cq_ranks gone, cq_ranks missing,
                         bool is_past_release) {
    const cq_ranks own = cq_rank_bit(group->rank);
    cq_ranks deserters = gone & (cq_rank_bit(0) | own);
    if (group->rank == 0 || is_past_release)
        deserters |= gone & missing;
    if (deserters & ~own)
        deserters &= ~own;
    return deserters ? cq_lowest_rank(deserters) : CQ_NOBODY;
}

uint64_t cq_delegated_watch(struct cq_streams *streams) {
    struct cq_group *group = streams->group;
    const uint64_t now = cq_now();
    /* In this order: who is gone, then the others' gates, and this rank's own last. If that is still full,
     * the others' state is no mere trace of a call that has since ended. */
    cq_ranks gone = 0;
    cq_ranks missing = 0;
    for (int rank = 0; rank < group->size; rank++) {
        gone |= cq_is_gone(group, rank) ? cq_rank_bit(rank) : 0;
        missing |= atomic_load(gate(streams, rank)) & CQ_FULL ? 0 : cq_rank_bit(rank);
    }
    uint64_t own = atomic_load(gate(streams, group->rank));
    if (!(own & CQ_FULL))
        return gone ? CQ_MILLISECOND : CQ_NEVER;
    if (!(own & SEEN)) {
        atomic_compare_exchange_strong(gate(streams, group->rank), &own, own | SEEN);
        streams->waiting_since = streams->complete_until = now;
        return gone ? 100 * CQ_MICROSECOND : CQ_NEVER;
    }

    const struct cq_phrase call =
        cq_stream_call_phrase(cq_bits(own, COUNT_SHIFT, COUNT_BITS), cq_bits(own, WHAT_SHIFT, CQ_ROOT_SHIFT));
    const uint64_t waited = now - streams->waiting_since;
    if (!(gone & missing))
        streams->complete_until = now;
    const int deserter = find_deserter(group, gone, missing, now - streams->complete_until >= RELEASE_TIME);
    if (deserter != CQ_NOBODY)
        cq_raise_gone(group, deserter, call.text);
    else if (waited >= group->seat.timeout)
        cq_raise_late(group, missing ? missing : cq_rank_bit(0), call.text);
    return CQ_NEVER;
}
