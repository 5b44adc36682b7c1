/* What kernels do when two ranks take turns at the work: see coll/gpu_turns.c.
 *
 * It is kept out of line: a short kernel spends much of its time in fetching instructions. */
#pragma once

#include "device/kernels/waiting.cuh"

/* By one thread of each block. The counter is back at 0 afterwards. */
CQ_DEVICE bool is_last_block(uint32_t *counter) {
    return gridDim.x == 1 || atomicInc(counter, gridDim.x - 1) == gridDim.x - 1;
}

/* ---- Rank 1 ---- */

CQ_DEVICE void hand_over(const cq_launch &launch) {
    const cq_ticket ticket = cq_wide_ticket(launch.call);
#pragma unroll
    for (int i = 0; i < CQ_TICKET_WORDS; i++)
        launch.control->of[0]->ticket[1].word[i] = ticket.word[i];
    __threadfence_system();
    poke(&launch.board->member[1].gate, launch.gate);
}

/* Whether rank 0 has come first, and has offered the work. If not, the call has been handed over to it. The
 * offer may come at any moment, so the first block decides for all. */
CQ_DEVICE bool finds_offer(const cq_launch &launch, Notes &notes) {
    enum : uint32_t { UNDECIDED, TAKEN, MISSED };
    cq_control *control = launch.control;
    uint32_t verdict = UNDECIDED;
    if (threadIdx.x == 0) {
        clear_notes(notes);
        if (blockIdx.x == 0)
            poke(&control->verdict, verdict = peek(&control->ticket[0].word[0]) & CQ_FULL ? TAKEN : MISSED);
        else
            await(launch, notes, 0, [&] { return (verdict = peek(&control->verdict)) != UNDECIDED; });
        __threadfence_system(); /* the rest of the offer, and `stop`, are read after its first word */
        if (verdict == MISSED && is_last_block(&control->blocks_finished)) {
            control->verdict = UNDECIDED;
            hand_over(launch);
        }
    }
    return all_is_well(launch, notes, threadIdx.x == 0) && __syncthreads_or(verdict == TAKEN);
}

/* ---- Rank 0 ---- */

/* Rank 1 may have filled its gate for the next call by now, so only the low byte is cleared. It comes last,
 * since a full gate beside an empty one would tell the watchdog that rank 1 is missing. */
CQ_DEVICE bool finds_call_done(const cq_launch &launch) {
    cq_control *control = launch.control;
    if (!__syncthreads_or(threadIdx.x == 0 && peek(&control->is_done)))
        return false;
    if (threadIdx.x == 0 && is_last_block(&control->blocks_finished)) {
        control->is_done = 0;
        control->last_seen = 0;
        poke<uint64_t>(&launch.board->member[0].gate, 0);
        __threadfence_system();
        poke<uint8_t>(reinterpret_cast<uint8_t *>(&launch.board->member[1].gate), 0);
    }
    return true;
}

/* A pause between two calls that it has both done is far shorter than this, unless contexts were switched. */
constexpr uint64_t LONG_GAP = 100000; /* nanoseconds */
constexpr uint64_t TELLING_GAPS = 8;
/* Reading the clock would delay the end of a kernel, so a shorter call counts as part of the gap. */
constexpr uint64_t LONG_CALL_BYTES = 8 << 20;

static __device__ __noinline__ void judge_gap(const cq_launch &launch) {
    uint64_t last_seen;
    uint64_t before;
    if (launch.rank != 0)
        return;
    load_pair(&launch.control->last_seen, last_seen, before);
    const uint64_t now = nanoseconds();
    uint64_t long_gaps = before;
    if (last_seen)
        long_gaps = now - last_seen > LONG_GAP ? before + (before < TELLING_GAPS) : 0;
    store_pair(&launch.control->last_seen, now, long_gaps);
    if ((long_gaps == TELLING_GAPS) != (before == TELLING_GAPS))
        poke<uint32_t>(&launch.board->ranks_compute, long_gaps == TELLING_GAPS);
}

/* ---- Both ---- */

CQ_DEVICE bool takes_turns(const cq_launch &launch) {
    return launch.rank != 0 || launch.gate & CQ_GATE_OFFERED;
}

static __device__ __noinline__ bool has_turn(const cq_launch &launch, Notes &notes) {
    return launch.rank == 0 ? !finds_call_done(launch) : finds_offer(launch, notes);
}

/* By the rank that has the turn, once all its blocks have begun. */
static __device__ __noinline__ void tell_other_rank(const cq_launch &launch) {
    launch.control->verdict = 0;
    if (launch.rank == 0)
        launch.control->of[1]->ticket[0].word[0] = 0;
    else
        launch.control->of[0]->is_done = 1;
}
