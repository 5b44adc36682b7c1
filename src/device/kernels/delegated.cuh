/* One rank's kernel does a collective for all ranks, whose streams have already met: see
 * coll/gpu_delegated.c.
 *
 * After a fault the peers' streams move on, and leave tickets that name buffers which are in other use. So
 * no block begins until the first has seen, in host memory, that there is no fault, and has set `may_begin`.
 * Blocks count themselves twice. The last to have begun voids the tickets; each then fences its writes, and
 * the last to finish opens the gates. So only one fence stands between the work and the peers' release. */
#pragma once

#include "device/kernels/ranges.cuh"
#include "device/kernels/turns.cuh"

CQ_DEVICE void await_permission(const cq_launch &launch, Notes &notes, bool has_stopped) {
    if (has_stopped)
        give_up(launch, notes, CQ_STOPPED, 0);
    else if (blockIdx.x != 0)
        await(launch, notes, 0, [&] { return peek(&launch.control->may_begin) != 0; });
    else
        poke(&launch.control->may_begin, 1U);
}

CQ_DEVICE bool take_tickets(const cq_launch &launch, Notes &notes) {
    cq_control *control = launch.control;
    const int rank = threadIdx.x;
    const bool asks_permission = threadIdx.x == CQ_BLOCK_THREADS - 1;
    /* All loads start before the first barrier, so that their latencies overlap. */
    uint32_t trouble = 0;
    cq_ticket ticket = {};
    if (rank < launch.size) {
        trouble = peek(&control->trouble);
#pragma unroll
        for (int i = 0; i < CQ_TICKET_WORDS; i += 2)
            load_pair(&control->ticket[rank % CLIQ_MAX_HOST_RANKS].word[i], ticket.word[i],
                      ticket.word[i + 1]);
    } else if (asks_permission) {
        trouble = peek(blockIdx.x == 0 ? &launch.board->stop : &control->trouble);
    }
    if (rank == 0)
        clear_notes(notes);
    __syncthreads();

    if (rank < launch.size) {
        const bool is_own = rank == launch.rank;
        notes.call[rank] =
            is_own ? launch.call : cq_ticket_unpack(ticket, reinterpret_cast<uintptr_t>(launch.board));
        if (trouble || (!is_own && !(ticket.word[0] & CQ_FULL)))
            give_up(launch, notes, trouble ? CQ_STOPPED : CQ_CALLS_OVERLAP, rank);
        else
            accept_call(launch, notes, rank);
    } else if (asks_permission) {
        await_permission(launch, notes, trouble);
    } else if (threadIdx.x == CQ_BLOCK_THREADS / 2 && blockIdx.x == 0 && launch.may_take_turns) {
        judge_gap(launch);
    }
    return all_is_well(launch, notes);
}

/* The number of blocks that began before this one, to its first thread. Nothing looks at it until the work is
 * done, so no load waits behind it. */
CQ_DEVICE uint32_t count_as_begun(const cq_launch &launch) {
    return threadIdx.x == 0 && gridDim.x > 1 ? atomicInc(&launch.control->blocks_begun, gridDim.x - 1) : 0;
}

CQ_DEVICE void conclude(const cq_launch &launch, uint32_t begun_before) {
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    if (begun_before == gridDim.x - 1) {
        launch.control->may_begin = 0;
#pragma unroll 1
        for (int rank = 0; rank < launch.size; rank++)
            launch.control->ticket[rank].word[0] = 0;
        if (takes_turns(launch))
            tell_other_rank(launch);
    }
    __threadfence();
    if (!is_last_block(&launch.control->blocks_finished))
        return;
    if (!launch.is_on_one_gpu) /* else whatever the peers do next goes through this GPU's own L2 */
        __threadfence_system();
#pragma unroll 1
    for (int rank = launch.rank; rank < launch.size; rank++)
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it takes a rank to be any number */
        poke<uint64_t>(&launch.board->member[rank].gate, launch.rank == 0 ? 0 : CQ_GATE_DONE);
    if (launch.bytes >= LONG_CALL_BYTES)
        launch.control->last_seen = nanoseconds();
}

template <typename Arithmetic>
CQ_DEVICE void reduce_for_all(const cq_launch &launch, const Notes &notes) {
    const bool scatters = launch.shape.in_step != 0;
    if (try_plain_allreduce<Arithmetic>(launch, notes, 0, launch.bytes))
        return;
    const auto reduce = [&](int rank, Team team) {
        const ToRanks to = scatters ? ToRanks{notes, rank, rank + 1, 0} : to_receivers(launch, notes, 0);
        reduce_range<Arithmetic>(launch, team, rank * launch.shape.in_step, to, launch.bytes);
    };
    for_each_job(scatters ? launch.size : 1, reduce);
}

CQ_DEVICE void move_for_all(const cq_launch &launch, const Notes &notes) {
    const cq_shape &shape = launch.shape;
    const int senders = __popcll(shape.senders);
    /* What goes to all receivers alike is read once. */
    for_each_job(senders * (shape.in_step ? launch.size : 1), [&](int job, Team team) {
        const int sender = senders == 1 ? lowest(shape.senders) : job % senders;
        const int receiver = job / senders;
        const uint64_t offset = sender * shape.out_step;
        const char *from = notes.in[sender] + receiver * shape.in_step;
        ToRanks to = shape.in_step ? ToRanks{notes, receiver, receiver + 1, offset}
                                   : to_receivers(launch, notes, offset);
        if (has(shape.receivers, sender) && notes.out[sender] + offset == from)
            to.skipped = sender;
        copy_range(team, from, to, launch.bytes);
    });
}

template <typename Arithmetic>
CQ_DEVICE void delegated(const cq_launch &launch, Notes &notes) {
    if ((takes_turns(launch) && !has_turn(launch, notes)) || !take_tickets(launch, notes))
        return;
    const uint32_t begun_before = count_as_begun(launch);
    if constexpr (Arithmetic::REDUCES)
        reduce_for_all<Arithmetic>(launch, notes);
    else
        move_for_all(launch, notes);
    conclude(launch, begun_before);
}

CQ_DEVICE cq_pair pair_of(const cq_uneven_launch &uneven, int rank, int peer) {
    const cq_launch &launch = uneven.launch;
    if (rank == 0)
        return uneven.pair[peer];
    const cq_pair *pair = part_of<cq_pair>(launch.control, launch.layout.pairs) + rank * launch.size + peer;
    return {peek(&pair->in_at), peek(&pair->in_bytes), peek(&pair->out_at), peek(&pair->out_bytes)};
}

CQ_DEVICE void delegated_uneven(const cq_uneven_launch &uneven, Notes &notes) {
    const cq_launch &launch = uneven.launch;
    const int pairs = launch.size * launch.size;
    if (!take_tickets(launch, notes))
        return;
    for (int pair = threadIdx.x; pair < pairs; pair += CQ_BLOCK_THREADS) {
        const int sender = pair % launch.size;
        const int receiver = pair / launch.size;
        const uint64_t given = pair_of(uneven, sender, receiver).in_bytes;
        const uint64_t wanted = pair_of(uneven, receiver, sender).out_bytes;
        if (given != wanted)
            give_up_on_counts(launch, notes, sender, given, receiver, wanted);
    }
    if (!all_is_well(launch, notes))
        return;
    for_each_job(pairs, [&](int pair, Team team) {
        const int sender = pair % launch.size;
        const int receiver = pair / launch.size;
        const cq_pair given = pair_of(uneven, sender, receiver);
        const char *from = notes.in[sender] + given.in_at;
        char *to = notes.out[receiver] + pair_of(uneven, receiver, sender).out_at;
        if (from != to)
            copy_range(team, from, ToBuffer{to}, given.in_bytes);
    });
    conclude(launch, count_as_begun(launch));
}
