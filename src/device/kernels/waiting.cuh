/* How a block waits, gives up, and tells the host why. Every wait ends at the communicator's deadline. */
#pragma once

#include "device/kernels/platform.cuh"
#include "device/kernels/protocol.h"

template <typename T>
CQ_DEVICE T peek(const T *word) {
    return *static_cast<const volatile T *>(word);
}

template <typename T>
CQ_DEVICE void poke(T *word, T value) {
    *static_cast<volatile T *>(word) = value;
}

CQ_DEVICE bool has(uint64_t ranks, int rank) {
    return ranks >> rank & 1;
}

CQ_DEVICE int lowest(uint64_t ranks) {
    return __ffsll(static_cast<long long>(ranks)) - 1;
}

template <typename T>
CQ_DEVICE T *part_of(cq_control *control, uint32_t offset) {
    return reinterpret_cast<T *>(reinterpret_cast<char *>(control) + offset);
}

/* A block's shared memory. */
struct Notes {
    cq_device_call call[CLIQ_MAX_HOST_RANKS];
    cq_control *control[CLIQ_MAX_HOST_RANKS];
    const char *in[CLIQ_MAX_HOST_RANKS];
    char *out[CLIQ_MAX_HOST_RANKS];
    double scale[CLIQ_MAX_HOST_RANKS];
    float row_sums[CQ_ROW_SUMS];
    uint32_t round;
    uint32_t has_given_up;
    bool is_ragged; /* some rank's buffer is not whole vectors */
    unsigned long long missing;

    /* Set in the one block that was first to give up. */
    uint32_t trouble_to_report;
    int32_t culprit, sender;
    uint64_t own_call[2], peer_call[2];
};

CQ_DEVICE void clear_notes(Notes &notes) {
    notes.missing = 0;
    notes.trouble_to_report = CQ_NO_TROUBLE;
    notes.has_given_up = 0;
    notes.is_ragged = false;
}

/* Returns whether this thread is the rank's first to give up, and so may add to the report. */
static __device__ __noinline__ bool give_up(const cq_launch &launch, Notes &notes, cq_trouble trouble,
                                            int culprit) {
    atomicOr(&notes.missing, 1ULL << culprit);
    poke(&notes.has_given_up, 1U);
    if (atomicCAS(&launch.control->trouble, 0U, static_cast<uint32_t>(trouble)) != CQ_NO_TROUBLE)
        return false;
    notes.trouble_to_report = trouble;
    notes.culprit = culprit;
    notes.own_call[0] = launch.call.word[CQ_CALL_COUNT];
    notes.own_call[1] = launch.call.word[CQ_CALL_WHAT];
    return true;
}

CQ_DEVICE void give_up_on_counts(const cq_launch &launch, Notes &notes, int sender, uint64_t given,
                                 int receiver, uint64_t wanted) {
    if (!give_up(launch, notes, CQ_COUNTS_DIFFER, receiver))
        return;
    notes.sender = sender;
    notes.peer_call[0] = given;
    notes.peer_call[1] = wanted;
}

static __device__ __noinline__ void report(const cq_launch &launch, const Notes &notes) {
    if (notes.trouble_to_report != CQ_STOPPED) {
        cq_stream_member *own = &launch.board->member[launch.rank];
        own->peer = notes.culprit;
        own->sender = notes.sender;
        own->missing = notes.missing;
        for (int i = 0; i < 2; i++) {
            own->own_call[i] = notes.own_call[i];
            own->peer_call[i] = notes.peer_call[i];
        }
        __threadfence_system();
        poke(&own->trouble, notes.trouble_to_report);
        __threadfence_system();
        poke(&launch.board->stop, 1U);
    }
    /* Now that the host can see the fault, keep late peers from acting on this rank's abandoned call. */
    __threadfence_system();
    for (int rank = 0; rank < launch.size; rank++)
        poke<uint32_t>(&launch.control->of[rank]->trouble, CQ_STOPPED);
}

/* A block-wide barrier. Returns false, to all threads, if any has given up. Shared memory starts out with
 * another kernel's leavings, so until a barrier has followed clear_notes, only the thread that cleared them
 * may look. */
CQ_DEVICE bool all_is_well(const cq_launch &launch, const Notes &notes, bool may_look = true) {
    if (CQ_LIKELY(!__syncthreads_or(may_look && peek(&notes.has_given_up))))
        return true;
    if (threadIdx.x == 0 && notes.trouble_to_report != CQ_NO_TROUBLE)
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
    if (peek(&launch.control->trouble))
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

/* Polls until `has_arrived()`, or gives up and returns false. For the first `grace` nanoseconds it outwaits a
 * fault. POLLS is small where a poll reads host memory. */
template <int POLLS = 256, typename Test>
CQ_DEVICE bool await(const cq_launch &launch, Notes &notes, int peer, Test has_arrived, uint64_t grace = 0) {
    uint64_t start = 0;
    uint64_t next_host_check = blockIdx.x == 0 ? 0 : 4000000;
    for (;;) {
#pragma unroll 1
        for (int polls = 0; polls < POLLS; polls++) {
            if (CQ_LIKELY(has_arrived()))
                return true;
            relax();
        }
        const uint64_t now = nanoseconds();
        start = start ? start : now;
        int culprit;
        const cq_trouble trouble = look_around(launch, peer, now - start, next_host_check, culprit);
        if (trouble == CQ_NO_TROUBLE || (trouble != CQ_PEER_LATE && now - start < grace))
            continue;
        __threadfence_system(); /* a peer may have done its part just before it went */
        if (has_arrived())
            return true;
        give_up(launch, notes, trouble, culprit);
        return false;
    }
}

/* Where this rank has mapped a peer's segment. The helper thread says so in host memory, perhaps only after a
 * while; the answer is kept in device memory, which is quicker to read. */
static __device__ __noinline__ uint64_t find_segment(const cq_launch &launch, Notes &notes, int owner,
                                                     uint32_t tag) {
    const unsigned index = owner * CQ_SEGMENTS + tag % CQ_SEGMENTS;
    uint64_t *kept = part_of<uint64_t>(launch.control, launch.layout.mappings) + 2 * index;
    uint64_t mapping;
    uint64_t kept_since;
    load_pair(kept, mapping, kept_since);
    if (cq_mapped_at(mapping, tag) && nanoseconds() - kept_since < CQ_MAPPING_LIFE)
        return cq_mapped_at(mapping, tag);
    if (!await<8>(launch, notes, owner,
                  [&] { return cq_mapped_at(mapping = peek(&launch.mappings[index]), tag); }))
        return 0;
    if (cq_mapped_at(mapping, tag) == CQ_NOWHERE)
        give_up(launch, notes, CQ_NOT_MAPPED, owner);
    else
        store_pair(kept, mapping, nanoseconds());
    return cq_mapped_at(mapping, tag);
}

/* The address of a location that `owner` gave; meaningless if this gives up. */
CQ_DEVICE char *resolve(const cq_launch &launch, Notes &notes, int owner, uint64_t location) {
    uint64_t address = location >> 1;
    if (location & 1)
        address = find_segment(launch, notes, owner, static_cast<uint32_t>(address >> CQ_OFFSET_BITS)) +
                  cq_bits(address, 0, CQ_OFFSET_BITS);
    return reinterpret_cast<char *>(address); /* NOLINT(performance-no-int-to-ptr) */
}

CQ_DEVICE uint64_t halves_of(const cq_device_call &call) {
    return call.word[CQ_CALL_LOW] | call.word[CQ_CALL_HIGH] << 32;
}

/* The rank must still be in the call. */
CQ_DEVICE uint64_t factor_of(const cq_launch &launch, const cq_device_call &call, int rank) {
    return halves_of(call) == CQ_FACTOR_ON_BOARD ? peek(&launch.board->member[rank].factor) : halves_of(call);
}

/* Checks one rank's call against this rank's, and notes its factor and where its buffers are. */
CQ_DEVICE void accept_call(const cq_launch &launch, Notes &notes, int rank) {
    const uint64_t *theirs = notes.call[rank].word;
    const uint64_t *ours = launch.call.word;
    if (theirs[CQ_CALL_COUNT] != ours[CQ_CALL_COUNT] || theirs[CQ_CALL_WHAT] != ours[CQ_CALL_WHAT]) {
        if (give_up(launch, notes, CQ_CALLS_DIFFER, rank)) {
            notes.peer_call[0] = theirs[CQ_CALL_COUNT];
            notes.peer_call[1] = theirs[CQ_CALL_WHAT];
        }
        return;
    }
    const bool is_own = rank == launch.rank;
    notes.scale[rank] =
        __longlong_as_double(static_cast<long long>(factor_of(launch, notes.call[rank], rank)));
    const char *in = notes.in[rank] = is_own ? launch.in : resolve(launch, notes, rank, theirs[CQ_CALL_IN]);
    char *out = notes.out[rank] = is_own ? launch.out : resolve(launch, notes, rank, theirs[CQ_CALL_OUT]);
    if ((reinterpret_cast<uintptr_t>(in) | reinterpret_cast<uintptr_t>(out) | launch.bytes) % CQ_VECTOR_BYTES)
        notes.is_ragged = true;
}
