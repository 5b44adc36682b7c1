/* Small collectives between ranks that run side by side: data travels in packets, and one meeting is enough.
 *
 * Each half of a packet holds four bytes of data under CQ_FULL and is written whole, so data needs no flag of
 * its own. A packet always belongs to the same thread, and follows the rules of meeting.cuh. */
#pragma once

#include "device/kernels/meeting.cuh"
#include "device/kernels/ranges.cuh"

CQ_DEVICE uint64_t *packet_at(const cq_launch &launch, const Notes &notes, int receiver, int sender) {
    const unsigned lane = (blockIdx.x * 2 + parity(notes)) * launch.size + sender;
    return part_of<uint64_t>(notes.control[receiver], launch.layout.packets) +
           2 * (lane * CQ_BLOCK_THREADS + threadIdx.x);
}

CQ_DEVICE void send_unit(const cq_launch &launch, const Notes &notes, int to, uint64_t unit) {
    store_pair(packet_at(launch, notes, to, launch.rank), CQ_FULL | (unit & UINT32_MAX),
               CQ_FULL | unit >> 32);
}

CQ_DEVICE bool receive_unit(const cq_launch &launch, Notes &notes, int from, uint64_t &unit) {
    uint64_t *packet = packet_at(launch, notes, launch.rank, from);
    uint64_t low;
    uint64_t high;
    const bool has_arrived = await(launch, notes, from, [&] {
        load_pair(packet, low, high);
        return low && high;
    });
    store_pair(packet, 0, 0);
    unit = (low & UINT32_MAX) | high << 32;
    return has_arrived;
}

/* Reduces all ranks' units; false if this gave up. */
template <typename Format>
CQ_DEVICE bool reduce_units(const cq_launch &launch, Notes &notes, cliq_op op, uint64_t own,
                            uint64_t &result) {
    Accumulator<Format, uint64_t> total;
#pragma unroll 1
    for (int rank = 0; rank < launch.size; rank++) {
        uint64_t unit = own;
        if (rank != launch.rank && !receive_unit(launch, notes, rank, unit))
            return false;
        total.take(op, rank == 0, unit, notes.scale[rank]);
    }
    result = total.result(op, launch.size);
    return true;
}

/* A short kernel's time goes into its instructions and its trips to memory, so a sum among at most MOST ranks
 * first tries with few of either: the calls and all packets are polled together, for some microseconds.
 * Returns false to all threads, and leaves all words as they were, unless everything came and the calls
 * agree. Waiting longer is left to hear_calls, which loads the cache less and names the fault. */
template <typename Format, int MOST>
CQ_DEVICE bool sum_promptly(const cq_launch &launch, const Notes &notes, bool receives, uint64_t own,
                            uint64_t &sum) {
    constexpr int POLLS = 32;
    const bool listens = carried_rank() < launch.size && carried_rank() != launch.rank;
    const uint32_t peers = receives ? static_cast<uint32_t>(launch.shape.senders) & ~(1U << launch.rank) : 0;
    const uint64_t expected = launch.call.word[carried_word()] | CQ_FULL;
    uint64_t *word = call_word(launch, notes, launch.rank, carried_rank());
    uint64_t *packets = packet_at(launch, notes, launch.rank, 0);
    uint64_t heard = expected;
    uint64_t low[MOST];
    uint64_t high[MOST];
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        low[rank] = CQ_FULL | own;
        high[rank] = CQ_FULL | own >> 32;
    }
    uint64_t filled = 0;
#pragma unroll 1
    for (int polls = 0; polls < POLLS && !(filled & CQ_FULL); polls++) {
        if (listens)
            heard = peek(word);
#pragma unroll
        for (int rank = 0; rank < MOST; rank++) {
            if (peers >> rank & 1)
                load_pair(packets + 2 * rank * CQ_BLOCK_THREADS, low[rank], high[rank]);
        }
        filled = heard;
#pragma unroll
        for (int rank = 0; rank < MOST; rank++)
            filled &= low[rank] & high[rank];
    }
    if (__syncthreads_or(!(filled & CQ_FULL) || (carried_word() <= CQ_CALL_WHAT && heard != expected)))
        return false;

    Accumulator<Format, uint64_t> total;
#pragma unroll
    for (int rank = 0; rank < MOST; rank++) {
        if (rank < launch.size)
            total.take(CLIQ_SUM, rank == 0, (low[rank] & UINT32_MAX) | high[rank] << 32, 0);
        if (peers >> rank & 1)
            store_pair(packets + 2 * rank * CQ_BLOCK_THREADS, 0, 0);
    }
    if (listens)
        poke<uint64_t>(word, 0);
    sum = total.result(CLIQ_SUM, launch.size);
    return true;
}

template <typename Format>
CQ_DEVICE bool sum_promptly(const cq_launch &launch, const Notes &notes, bool receives, uint64_t own,
                            uint64_t &sum) {
    if (launch.size <= 2)
        return sum_promptly<Format, 2>(launch, notes, receives, own, sum);
    if (launch.size <= 4)
        return sum_promptly<Format, 4>(launch, notes, receives, own, sum);
    return launch.size <= 8 && sum_promptly<Format, 8>(launch, notes, receives, own, sum);
}

CQ_DEVICE bool is_whole_unit(const char *buffer, uint64_t at, uint64_t bytes) {
    return CQ_LIKELY(reinterpret_cast<uintptr_t>(buffer) % CQ_UNIT_BYTES == 0 && at + CQ_UNIT_BYTES <= bytes);
}

static __device__ __noinline__ uint64_t load_bytes(const char *buffer, uint64_t at, uint64_t bytes) {
    uint64_t unit = 0;
#pragma unroll
    for (int i = 0; i < CQ_UNIT_BYTES; i++) {
        if (at + i < bytes)
            unit |= static_cast<uint64_t>(static_cast<uint8_t>(buffer[at + i])) << 8 * i;
    }
    return unit;
}

/* What lies beyond `bytes` reads as zero. */
CQ_DEVICE uint64_t load_unit(const char *buffer, uint64_t at, uint64_t bytes) {
    if (is_whole_unit(buffer, at, bytes))
        return *reinterpret_cast<const uint64_t *>(buffer + at);
    return at < bytes ? load_bytes(buffer, at, bytes) : 0;
}

static __device__ __noinline__ void store_bytes(char *buffer, uint64_t at, uint64_t bytes, uint64_t unit) {
#pragma unroll 1
    for (int i = 0; i < CQ_UNIT_BYTES && at + i < bytes; i++)
        buffer[at + i] = static_cast<char>(unit >> 8 * i);
}

CQ_DEVICE void store_unit(char *buffer, uint64_t at, uint64_t bytes, uint64_t unit) {
    if (is_whole_unit(buffer, at, bytes))
        *reinterpret_cast<uint64_t *>(buffer + at) = unit;
    else if (at < bytes)
        store_bytes(buffer, at, bytes, unit);
}

/* `own` is what this rank has for itself. */
CQ_DEVICE void send_units(const cq_launch &launch, const Notes &notes, uint64_t at, uint64_t own) {
    const cq_shape &shape = launch.shape;
#pragma unroll 1
    for (int rank = 0; rank < launch.size; rank++) {
        if (rank != launch.rank && has(shape.receivers, rank))
            send_unit(launch, notes, rank,
                      shape.in_step ? load_unit(launch.in + rank * shape.in_step, at, launch.bytes) : own);
    }
}

template <typename Arithmetic>
CQ_DEVICE void use_units(const cq_launch &launch, Notes &notes, uint64_t at, uint64_t own) {
    if constexpr (Arithmetic::REDUCES) {
        Arithmetic::apply(launch, [&](auto format, cliq_op op) {
            if (uint64_t result; reduce_units<decltype(format)>(launch, notes, op, own, result))
                store_unit(launch.out, at, launch.bytes, result);
        });
    } else {
#pragma unroll 1
        for (int rank = 0; rank < launch.size; rank++) {
            uint64_t unit = own;
            if (has(launch.shape.senders, rank) &&
                (rank == launch.rank || receive_unit(launch, notes, rank, unit)))
                store_unit(launch.out + rank * launch.shape.out_step, at, launch.bytes, unit);
        }
    }
}

/* Each thread has one unit of each block. */
template <typename Arithmetic>
CQ_DEVICE void one_shot(const cq_launch &launch, Notes &notes) {
    const uint64_t at = whole_grid().thread * CQ_UNIT_BYTES;
    const bool sends = at < launch.bytes && has(launch.shape.senders, launch.rank);
    uint64_t own = 0;
    if (!begin_round(launch, notes, [&] {
            if (sends)
                own = load_unit(launch.in + launch.rank * launch.shape.in_step, at, launch.bytes);
        }))
        return;
    announce_call_with_factor<Arithmetic>(launch, notes);
    if (sends)
        send_units(launch, notes, at, own);
    const bool receives = at < launch.bytes && has(launch.shape.receivers, launch.rank);
    if constexpr (Arithmetic::IS_SUM) {
        if (uint64_t sum;
            CQ_LIKELY(sum_promptly<typename Arithmetic::Format>(launch, notes, receives, own, sum))) {
            if (receives)
                store_unit(launch.out, at, launch.bytes, sum);
            return end_round(launch, notes);
        }
    }
    if (!hear_calls<false>(launch, notes))
        return;
    if (receives)
        use_units<Arithmetic>(launch, notes, at, own);
    if (all_is_well(launch, notes))
        end_round(launch, notes);
}
