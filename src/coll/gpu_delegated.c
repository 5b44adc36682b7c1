/* Collectives for processes that share a GPU. They take turns on it, so kernels that wait for each other
 * would cost a time slice. Instead the streams meet through memory operations, and rank 0's kernel works for
 * all.
 *
 *   another rank:  writes its ticket to rank 0's device memory; fills its gate; waits until that is empty
 *   rank 0:        fills its own gate; waits until all others are full; runs the kernel
 * The kernel voids the tickets, and empties the gates. Invariant: a gate is full exactly while its rank's
 * stream is in a call, and a ticket is valid for one kernel only. No word counts calls, so graphs can be
 * replayed. Two ranks may also take turns at the work: see gpu_turns.c.
 *
 * Ranks in a blocking call can meet on the host, so they queue each wait only once it is over. Their streams
 * are the library's own, and one that waited might hold up another that shares its hardware queue. */
#include "coll/gpu.h"

/* The gates are emptied one by one. For this long, a full gate beside an empty one may mean just that. */
#define RELEASE_TIME CQ_SECOND

#define HAS_ARRIVED (CQ_FULL | CQ_GATE_DONE)

/* The call in a full gate serves only to name it in an error. It has room for a root, but not for a width. */
enum {
    WHAT_SHIFT = 8,
    WHAT_BITS = CQ_ROOT_SHIFT + 6,
    COUNT_SHIFT = WHAT_SHIFT + WHAT_BITS,
    COUNT_BITS = 62 - COUNT_SHIFT
};

static _Atomic uint64_t *gate(const struct cq_streams *streams, int rank) {
    return cq_gate(&streams->board->member[rank].gate);
}

static uint64_t full_gate(const struct cq_device_call *call) {
    const uint64_t what = call->word[CQ_CALL_WHAT];
    return CQ_FULL | cq_bits(call->word[CQ_CALL_COUNT], 0, COUNT_BITS) << COUNT_SHIFT |
           cq_bits(what, 0, what >> WHAT_BITS ? CQ_ROOT_SHIFT : WHAT_BITS) << WHAT_SHIFT;
}

static cliq_status drain_and_meet(const struct cq_queueing *queueing) {
    struct cq_streams *streams = queueing->streams;
    CQ_TRY(streams->gpu->driver->synchronize_stream(queueing->stream));
    CQ_TRY(cq_streams_check(streams));
    return cq_meet(streams->group);
}

static cliq_status hand_over_pairs(const struct cq_queueing *queueing,
                                   const struct cq_uneven_launch *uneven) {
    enum { WORDS = sizeof(struct cq_pair) / sizeof(uint64_t) };
    const struct cq_launch *launch = &uneven->launch;
    struct cq_pair *row =
        (struct cq_pair *)(cq_region_part(&queueing->streams->control, 0) + launch->layout.pairs) +
        (size_t)launch->rank * (size_t)launch->size;
    struct cq_stream_op ops[CQ_MOST_STREAM_OPS];
    size_t count = 0;
    for (int peer = 0; peer < launch->size; peer++) {
        const struct cq_pair *pair = &uneven->pair[peer];
        ops[count++] = (struct cq_stream_op){CQ_WRITE, &row[peer].in_at, pair->in_at};
        ops[count++] = (struct cq_stream_op){CQ_WRITE, &row[peer].in_bytes, pair->in_bytes};
        ops[count++] = (struct cq_stream_op){CQ_WRITE, &row[peer].out_at, pair->out_at};
        ops[count++] = (struct cq_stream_op){CQ_WRITE, &row[peer].out_bytes, pair->out_bytes};
        if (count + WORDS > CQ_MOST_STREAM_OPS || peer == launch->size - 1) {
            CQ_TRY(queueing->streams->gpu->driver->stream_ops(queueing->stream, ops, count));
            count = 0;
        }
    }
    return CLIQ_OK;
}

/* Returns the number of operations. Rank 1 may look at any time, so for it the first word goes last. */
static size_t write_ticket(const struct cq_streams *streams, int reader, struct cq_ticket ticket,
                           struct cq_stream_op *ops) {
    uint64_t *words =
        ((struct cq_control *)cq_region_part(&streams->control, reader))->ticket[streams->launch.rank].word;
    const int length = cq_ticket_length(ticket.word[0]);
    for (int i = reader; i < reader + length; i++)
        *ops++ = (struct cq_stream_op){CQ_WRITE, &words[i % length], ticket.word[i % length]};
    return (size_t)length;
}

static cliq_status hand_over(const struct cq_queueing *queueing, const struct cq_launch *launch) {
    const struct cq_streams *streams = queueing->streams;
    uint64_t *own_gate = &launch->board->member[launch->rank].gate;
    struct cq_stream_op ops[CQ_TICKET_WORDS + 2];
    size_t count = write_ticket(streams, 0, cq_ticket_pack(launch->call, streams->anchor), ops);
    ops[count++] = (struct cq_stream_op){CQ_WRITE, own_gate, launch->gate};
    ops[count++] = (struct cq_stream_op){CQ_AWAIT_TOP_CLEAR, own_gate, 0};
    if (!streams->is_for_blocking_calls)
        return streams->gpu->driver->stream_ops(queueing->stream, ops, count);

    CQ_TRY(streams->gpu->driver->stream_ops(queueing->stream, ops, count - 1));
    cliq_status status = drain_and_meet(queueing);
    if (status == CLIQ_OK)
        status = cq_meet(streams->group);
    if (status == CLIQ_OK || cq_fault(streams->group)) /* rank 0's kernel may yet be running */
        CQ_TRY(streams->gpu->driver->stream_ops(queueing->stream, ops + count - 1, 1));
    return status;
}

cliq_status cq_delegated_enqueue(const struct cq_queueing *queueing, struct cq_uneven_launch *uneven,
                                 bool is_uneven, bool takes_turns, void *kernel, unsigned blocks) {
    const struct cq_driver *driver = queueing->streams->gpu->driver;
    struct cq_launch *launch = &uneven->launch;
    launch->gate = full_gate(&launch->call) | (takes_turns && launch->rank == 0 ? CQ_GATE_OFFERED : 0);
    if (launch->rank != 0 && takes_turns) {
        CQ_TRY(driver->launch(kernel, blocks, CQ_BLOCK_THREADS, queueing->stream, uneven));
        return driver->stream_ops(
            queueing->stream, &(struct cq_stream_op){CQ_AWAIT_TOP_CLEAR, &launch->board->member[1].gate}, 1);
    }
    if (launch->rank != 0 && is_uneven)
        CQ_TRY(hand_over_pairs(queueing, uneven));
    if (launch->rank != 0)
        return hand_over(queueing, launch);

    struct cq_stream_op ops[CQ_MOST_STREAM_OPS];
    size_t count = 0;
    ops[count++] = (struct cq_stream_op){CQ_WRITE, &launch->board->member[0].gate, launch->gate};
    if (takes_turns)
        count += write_ticket(queueing->streams, 1, cq_wide_ticket(launch->call), ops + count);
    for (int rank = 1; rank < launch->size; rank++)
        ops[count++] = (struct cq_stream_op){CQ_AWAIT_ANY_BIT, &launch->board->member[rank].gate,
                                             HAS_ARRIVED | CQ_FAULTED};
    const bool meets = queueing->streams->is_for_blocking_calls;
    if (meets)
        CQ_TRY(cq_meet(queueing->streams->group));
    CQ_TRY(driver->stream_ops(queueing->stream, ops, count));
    CQ_TRY(driver->launch(kernel, blocks, CQ_BLOCK_THREADS, queueing->stream, uneven));
    return meets ? drain_and_meet(queueing) : CLIQ_OK;
}

static cq_ranks find_missing(const struct cq_streams *streams) {
    cq_ranks missing = 0;
    for (int rank = 0; rank < streams->group->size; rank++)
        missing |= atomic_load(gate(streams, rank)) & HAS_ARRIVED ? 0 : cq_rank_bit(rank);
    return missing;
}

bool cq_delegated_open_gates(const struct cq_streams *streams, uint64_t now) {
    const struct cq_group *group = streams->group;
    /* A kernel that begins from now on sees the fault. None has begun without full gates, or an offer. One
     * that has begun may outlive its process. */
    const bool may_be_running = !find_missing(streams) || *gate(streams, 0) & CQ_GATE_OFFERED;
    if (may_be_running && now - streams->faulted_since < CQ_KERNEL_GRACE)
        return true;
    bool was_holding = false;
    for (int rank = 1; rank < group->size; rank++) {
        if (group->rank == 0 || group->rank == rank)
            was_holding |= atomic_exchange(gate(streams, rank), CQ_FAULTED) != CQ_FAULTED;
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

uint64_t cq_delegated_watch(struct cq_streams *streams, uint64_t now) {
    struct cq_group *group = streams->group;
    /* In this order: who is gone, then the others' gates, and this rank's own last. If that is still full,
     * the others' state is no mere trace of a call that has since ended. */
    cq_ranks gone = 0;
    for (int rank = 0; rank < group->size; rank++)
        gone |= cq_is_gone(group, rank) ? cq_rank_bit(rank) : 0;
    const cq_ranks missing = find_missing(streams);
    const uint64_t own =
        cq_gate_watch(&streams->board->member[group->rank].gate, now, &streams->waiting_since);
    if (!own) {
        streams->complete_until = now;
        return gone && streams->waiting_since == now ? 100 * CQ_MICROSECOND : CQ_NEVER;
    }

    const struct cq_phrase call =
        cq_stream_call_phrase(cq_bits(own, COUNT_SHIFT, COUNT_BITS), cq_bits(own, WHAT_SHIFT, WHAT_BITS));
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
