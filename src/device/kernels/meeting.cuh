/* How one block of a kernel meets the same block of the other ranks' kernels, and how it gives up.
 *
 * Ranks write into each other's control memory and poll their own. Invariant: a word is 0 until its one
 * writer fills it, and its one reader empties it again, so no flag carries a number that could wrap or go
 * stale. Calls alternate between two sets of words. A rank that refills a set has met its reader in the call
 * between, and the reader's stream began that call only after the emptying kernel had ended. */
#pragma once

#include "device/kernels/platform.cuh"
#include "device/kernels/protocol.h"

template <typename T>
static __device__ __forceinline__ T peek(const T *word) {
    return *static_cast<const volatile T *>(word);
}

template <typename T>
static __device__ __forceinline__ void poke(T *word, T value) {
    *static_cast<volatile T *>(word) = value;
}

/* A block's shared memory. */
struct Notes {
    cq_device_call call[CLIQ_MAX_HOST_RANKS];
    const char *in[CLIQ_MAX_HOST_RANKS];
    char *out[CLIQ_MAX_HOST_RANKS];
    unsigned long long missing;
    uint32_t round;
    uint32_t trouble_to_report; /* set in the one block that was first to give up */
    int32_t culprit;
    uint32_t has_given_up;
};

static __device__ __forceinline__ char *control_of(const cq_launch &launch, int rank) {
    return launch.control + rank * launch.control_stride;
}

static __device__ __forceinline__ cq_control *own_control(const cq_launch &launch) {
    return reinterpret_cast<cq_control *>(control_of(launch, launch.rank));
}

static __device__ __forceinline__ char *address_in(const cq_device_window &window, uint64_t location) {
    return window.base + (location - window.origin);
}

static __device__ void give_up(const cq_launch &launch, Notes &notes, cq_trouble trouble, int culprit) {
    atomicOr(&notes.missing, 1ULL << culprit);
    poke(&notes.has_given_up, 1U);
    if (atomicCAS(&own_control(launch)->trouble, CQ_NO_TROUBLE, trouble) == CQ_NO_TROUBLE) {
        notes.trouble_to_report = trouble;
        notes.culprit = culprit;
    }
}

static __device__ __noinline__ void report(const cq_launch &launch, const Notes &notes) {
    cq_stream_member *own = &launch.board->member[launch.rank];
    own->peer = notes.culprit;
    own->missing = notes.missing;
    own->own_call = launch.call;
    own->peer_call = notes.call[notes.culprit];
    __threadfence_system();
    poke(&own->trouble, notes.trouble_to_report);
    __threadfence_system();
    poke(&launch.board->stop, 1U);
}

/* A block-wide barrier. Returns false, to all threads, if any has given up. Shared memory starts out with
 * another kernel's leavings, so until a barrier has followed clear_notes, only the thread that cleared them
 * may look. */
static __device__ __forceinline__ bool all_is_well(const cq_launch &launch, const Notes &notes,
                                                   bool may_look = true) {
    if (!__syncthreads_or(may_look && peek(&notes.has_given_up)))
        return true;
    if (threadIdx.x == 0 && notes.trouble_to_report > CQ_STOPPED)
        report(launch, notes);
    return false;
}

/* Why to stop waiting for `peer`, if at all. Reads of host memory are slow and queue up behind each other, so
 * all but the first block make them rarely, and learn of trouble through the control memory. */
static __device__ __noinline__ cq_trouble look_around(const cq_launch &launch, int peer, uint64_t waited,
                                                      uint64_t &next_host_check, int &culprit) {
    culprit = peer;
    if (waited >= launch.timeout)
        return CQ_PEER_LATE;
    if (peek(&own_control(launch)->trouble))
        return CQ_STOPPED;
    if (waited < next_host_check)
        return CQ_NO_TROUBLE;
    next_host_check = waited + (blockIdx.x == 0 ? 100000 : 4000000);
    if (peek(&launch.board->stop))
        return CQ_STOPPED;
    if (peek(&launch.board->gone[peer]))
        return CQ_PEER_GONE;
    culprit = launch.rank;
    return peek(&launch.board->gone[launch.rank]) ? CQ_PEER_GONE : CQ_NO_TROUBLE;
}

/* Polls until `has_arrived()`, or gives up and returns false. */
template <typename Test>
static __device__ __forceinline__ bool await(const cq_launch &launch, Notes &notes, int peer,
                                             Test has_arrived) {
    uint64_t start = 0;
    uint64_t next_host_check = blockIdx.x == 0 ? 0 : 4000000;
    for (;;) {
#pragma unroll 1
        for (int polls = 0; polls < 256; polls++) {
            if (has_arrived())
                return true;
            relax();
        }
        const uint64_t now = nanoseconds();
        start = start ? start : now;
        int culprit;
        const cq_trouble trouble = look_around(launch, peer, now - start, next_host_check, culprit);
        if (trouble == CQ_NO_TROUBLE)
            continue;
        __threadfence_system(); /* a peer may have done its part just before it went */
        if (has_arrived())
            return true;
        give_up(launch, notes, trouble, culprit);
        return false;
    }
}

static __device__ __forceinline__ void clear_notes(Notes &notes) {
    notes.missing = 0;
    notes.trouble_to_report = CQ_NO_TROUBLE;
    notes.has_given_up = 0;
}

/* Starts this block's next call. */
static __device__ __forceinline__ bool begin_round(const cq_launch &launch, Notes &notes) {
    if (threadIdx.x == 0) {
        cq_control *control = own_control(launch);
        const uint32_t trouble = peek(&control->trouble);
        const uint32_t round = atomicOr(&control->rounds[blockIdx.x], 1U);
        clear_notes(notes);
        notes.round = round;
        if (trouble || (round & 1))
            give_up(launch, notes, trouble ? CQ_STOPPED : CQ_CALLS_OVERLAP, launch.rank);
    }
    return all_is_well(launch, notes, threadIdx.x == 0);
}

static __device__ __forceinline__ void end_round(const cq_launch &launch, const Notes &notes) {
    if (threadIdx.x == 0)
        poke(&own_control(launch)->rounds[blockIdx.x], notes.round + 2);
}

static __device__ __forceinline__ unsigned parity(const Notes &notes) {
    return notes.round >> 1 & 1;
}

static __device__ __forceinline__ bool lies_in(const cq_device_window &window, uint64_t location,
                                               uint64_t bytes) {
    return location - window.origin <= window.bytes - bytes;
}

/* Checks one rank's call against this rank's, and notes where its buffers are. */
static __device__ __forceinline__ void accept_call(const cq_launch &launch, Notes &notes, int rank) {
    const uint64_t *theirs = notes.call[rank].word;
    const uint64_t *ours = launch.call.word;
    if (theirs[CQ_CALL_COUNT] != ours[CQ_CALL_COUNT] || theirs[CQ_CALL_WHAT] != ours[CQ_CALL_WHAT] ||
        !lies_in(launch.in, theirs[CQ_CALL_IN], launch.bytes) ||
        !lies_in(launch.out, theirs[CQ_CALL_OUT], launch.bytes))
        give_up(launch, notes, CQ_CALLS_DIFFER, rank);
    notes.in[rank] = address_in(launch.in, theirs[CQ_CALL_IN]);
    notes.out[rank] = address_in(launch.out, theirs[CQ_CALL_OUT]);
}

static __device__ __forceinline__ uint64_t *call_word(const cq_launch &launch, const Notes &notes,
                                                      int receiver, int sender) {
    auto *calls = reinterpret_cast<cq_device_call *>(control_of(launch, receiver) + launch.layout.calls);
    return &calls[(blockIdx.x * 2 + parity(notes)) * launch.size + sender].word[threadIdx.x % CQ_CALL_WORDS];
}

/* One thread carries each word of the call to each rank. The kernel's start has already made this rank's
 * earlier writes visible, so there is nothing to release. */
static __device__ __forceinline__ void announce_call(const cq_launch &launch, const Notes &notes) {
    const int rank = threadIdx.x / CQ_CALL_WORDS;
    if (rank < launch.size && rank != launch.rank)
        poke(call_word(launch, notes, rank, launch.rank),
             launch.call.word[threadIdx.x % CQ_CALL_WORDS] | CQ_FULL);
}

/* Waits for all ranks' calls, and returns whether they agree. ACQUIRE is for kernels that go on to read the
 * peers' buffers. */
template <bool ACQUIRE>
static __device__ __forceinline__ bool hear_calls(const cq_launch &launch, Notes &notes) {
    const int rank = threadIdx.x / CQ_CALL_WORDS;
    uint64_t value = launch.call.word[threadIdx.x % CQ_CALL_WORDS];
    if (rank < launch.size && rank != launch.rank) {
        uint64_t *word = call_word(launch, notes, launch.rank, rank);
        await(launch, notes, rank, [&] { return (value = ACQUIRE ? load_acquire(word) : peek(word)) != 0; });
        poke<uint64_t>(word, 0);
    }
    if (rank < launch.size)
        notes.call[rank].word[threadIdx.x % CQ_CALL_WORDS] = value & ~CQ_FULL;
    sync_lanes();
    if (rank < launch.size && threadIdx.x % CQ_CALL_WORDS == 0 && !peek(&notes.has_given_up))
        accept_call(launch, notes, rank);
    return all_is_well(launch, notes);
}

/* Returns once this block has finished on every rank, with its writes visible. One set of words is enough,
 * since the next call begins with a meeting. */
static __device__ __forceinline__ bool meet_when_done(const cq_launch &launch, Notes &notes) {
    const auto flag = [&](int receiver, int sender) {
        return reinterpret_cast<uint64_t *>(control_of(launch, receiver) + launch.layout.done) +
               blockIdx.x * launch.size + sender;
    };
    const int rank = threadIdx.x;
    __syncthreads();
    if (rank < launch.size && rank != launch.rank) {
        uint64_t *word = flag(launch.rank, rank);
        store_release(flag(rank, launch.rank), CQ_FULL);
        await(launch, notes, rank, [&] { return load_acquire(word) != 0; });
        poke<uint64_t>(word, 0);
    }
    return all_is_well(launch, notes);
}
