/* What kernels do when two ranks take turns at the work: see coll/gpu_turns.c. */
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
static __device__ __noinline__ bool finds_offer(const cq_launch &launch, Notes &notes) {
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

/* A pause between two calls that it has both done is far shorter than this, unless contexts were switched. */
constexpr uint64_t LONG_GAP = 100000; /* nanoseconds */
constexpr uint64_t TELLING_GAPS = 8;
/* Reading the clock would delay the end of a kernel, so a shorter call counts as part of the gap. */
constexpr uint64_t LONG_CALL_BYTES = 8 << 20;

CQ_DEVICE void judge_gap(const cq_launch &launch, bool is_done, uint64_t last_seen, uint64_t before) {
    const uint64_t now = nanoseconds();
    uint64_t long_gaps = before;
    if (last_seen && !is_done)
        long_gaps = now - last_seen > LONG_GAP ? before + (before < TELLING_GAPS) : 0;
    store_pair(&launch.control->last_seen, is_done ? 0 : now, long_gaps);
    if ((long_gaps == TELLING_GAPS) != (before == TELLING_GAPS))
        poke<uint32_t>(&launch.board->ranks_compute, long_gaps == TELLING_GAPS);
}

/* Rank 1 may have filled its gate for the next call by now, so only the low byte is cleared. It comes last,
 * since a full gate beside an empty one would tell the watchdog that rank 1 is missing. */
CQ_DEVICE void acknowledge(const cq_launch &launch) {
    poke<uint64_t>(&launch.board->member[0].gate, 0);
    __threadfence_system();
    poke<uint8_t>(reinterpret_cast<uint8_t *>(&launch.board->member[1].gate), 0);
}
