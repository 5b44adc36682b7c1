/* How one block of a kernel meets the same block of the other ranks' kernels, and how it gives up.
 *
 * Ranks write into each other's control memory and poll their own. Invariant: a word is 0 until its one
 * writer fills it, and its one reader empties it again, so no flag carries a number that could wrap or go
 * stale. Calls alternate between two sets of words. A rank that refills a set has met its reader in the call
 * between, and the reader's stream began that call only after the emptying kernel had ended. */
#pragma once

#include "device/kernels/waiting.cuh"

/* Starts this block's next call. The time that `meanwhile()` takes hides behind that of the loads. */
template <typename Meanwhile>
CQ_DEVICE bool begin_round(const cq_launch &launch, Notes &notes, Meanwhile meanwhile) {
    cq_control *control = launch.control;
    const int rank = CQ_BLOCK_THREADS - 1 - threadIdx.x;
    cq_control *theirs = nullptr;
    uint32_t trouble = 0;
    uint32_t round = 0;
    if (threadIdx.x == 0) {
        trouble = peek(&control->trouble);
        round = atomicOr(&control->rounds[blockIdx.x], 1U);
    }
    if (rank < launch.size)
        theirs = control->of[rank];
    meanwhile();
    if (threadIdx.x == 0) {
        clear_notes(notes);
        notes.round = round;
        if (!CQ_LIKELY(!trouble && !(round & 1)))
            give_up(launch, notes, trouble ? CQ_STOPPED : CQ_CALLS_OVERLAP, launch.rank);
    }
    if (rank < launch.size)
        notes.control[rank] = theirs;
    return all_is_well(launch, notes, threadIdx.x == 0);
}

CQ_DEVICE bool begin_round(const cq_launch &launch, Notes &notes) {
    return begin_round(launch, notes, [] {});
}

CQ_DEVICE void end_round(const cq_launch &launch, const Notes &notes) {
    if (threadIdx.x == 0)
        poke(&launch.control->rounds[blockIdx.x], notes.round + 2);
}

CQ_DEVICE unsigned parity(const Notes &notes) {
    return notes.round >> 1 & 1;
}

/* One thread carries each word of the call to each rank. */
CQ_DEVICE int carried_rank() {
    return threadIdx.x / CQ_CALL_WORDS;
}

CQ_DEVICE int carried_word() {
    return threadIdx.x % CQ_CALL_WORDS;
}

CQ_DEVICE uint64_t *call_word(const cq_launch &launch, const Notes &notes, int receiver, int sender) {
    auto *calls = part_of<cq_device_call>(notes.control[receiver], launch.layout.calls);
    return &calls[(blockIdx.x * 2 + parity(notes)) * launch.size + sender].word[carried_word()];
}

/* The kernel's start has already made this rank's earlier writes visible, so there is nothing to release. */
CQ_DEVICE void announce_call(const cq_launch &launch, const Notes &notes, uint64_t word) {
    if (carried_rank() < launch.size && carried_rank() != launch.rank)
        poke(call_word(launch, notes, carried_rank(), launch.rank), word | CQ_FULL);
}

CQ_DEVICE void announce_call(const cq_launch &launch, const Notes &notes) {
    if (carried_rank() < launch.size)
        announce_call(launch, notes, launch.call.word[carried_word()]);
}

/* Peers get the factor itself, since this rank may be in its next call before they have looked. */
template <typename Arithmetic>
CQ_DEVICE void announce_call_with_factor(const cq_launch &launch, const Notes &notes) {
    const int half = carried_word() - CQ_CALL_LOW;
    if (Arithmetic::MAY_SCALE && carried_rank() < launch.size && (half == 0 || half == 1))
        announce_call(launch, notes, cq_bits(factor_of(launch, launch.call, launch.rank), 32 * half, 32));
    else
        announce_call(launch, notes);
}

/* Waits for all ranks' calls, and returns whether they agree. ACQUIRE is for kernels that go on to read the
 * peers' buffers. */
template <bool ACQUIRE>
CQ_DEVICE bool hear_calls(const cq_launch &launch, Notes &notes) {
    const int rank = carried_rank();
    if (rank < launch.size) {
        uint64_t value = launch.call.word[carried_word()];
        if (rank != launch.rank) {
            uint64_t *word = call_word(launch, notes, launch.rank, rank);
            await(launch, notes, rank,
                  [&] { return (value = ACQUIRE ? load_acquire(word) : peek(word)) != 0; });
            poke<uint64_t>(word, 0);
        }
        notes.call[rank].word[carried_word()] = value & ~CQ_FULL;
    }
    sync_lanes();
    if (rank < launch.size && carried_word() == 0 && !peek(&notes.has_given_up))
        accept_call(launch, notes, rank);
    return all_is_well(launch, notes);
}

/* Returns once this block has finished on every rank, with its writes visible. One set of words is enough,
 * since the next call begins with a meeting. */
CQ_DEVICE bool meet_when_done(const cq_launch &launch, Notes &notes) {
    /* After a fault, peers get time to finish writing to buffers that the caller is about to reuse. So does a
     * dead one, whose kernel may outlive it. */
    constexpr uint64_t GRACE = 50000000;
    const auto flag = [&](int receiver, int sender) {
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it takes threadIdx.x to be any number */
        return part_of<uint64_t>(notes.control[receiver], launch.layout.done) + blockIdx.x * launch.size +
               sender;
    };
    const int rank = threadIdx.x;
    __syncthreads();
    if (rank < launch.size && rank != launch.rank) {
        uint64_t *word = flag(launch.rank, rank);
        store_release(flag(rank, launch.rank), CQ_FULL);
        await(launch, notes, rank, [&] { return load_acquire(word) != 0; }, GRACE);
        poke<uint64_t>(word, 0);
    }
    return all_is_well(launch, notes);
}
