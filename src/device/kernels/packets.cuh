/* Small collectives between ranks that run side by side: data travels in packets, and one meeting is enough.
 *
 * Each half of a packet holds four bytes of data under CQ_FULL and is written whole, so data needs no flag of
 * its own. A packet always belongs to the same thread, and follows the rules of meeting.cuh. */
#pragma once

#include "device/kernels/meeting.cuh"
#include "device/kernels/ranges.cuh"

/* This thread's packet number `turn`. */
CQ_DEVICE uint64_t *packet_at(const cq_launch &launch, const Notes &notes, int receiver, int sender,
                              int turn) {
    const unsigned lane = (blockIdx.x * 2 + parity(notes)) * launch.size + sender;
    return part_of<uint64_t>(notes.control[receiver], launch.layout.packets) +
           2 * (lane * CQ_BLOCK_UNITS + turn * CQ_BLOCK_THREADS + threadIdx.x);
}

CQ_DEVICE void send_unit(const cq_launch &launch, const Notes &notes, int to, int turn, uint64_t unit) {
    store_pair(packet_at(launch, notes, to, launch.rank, turn), CQ_FULL | (unit & UINT32_MAX),
               CQ_FULL | unit >> 32);
}

/* Takes `count` units, of at most MOST, from turn `first` on. */
template <int MOST>
CQ_DEVICE bool receive_units(const cq_launch &launch, Notes &notes, int from, int first, int count,
                             uint64_t *units) {
    uint64_t *packets = packet_at(launch, notes, launch.rank, from, first);
    uint64_t low[MOST] = {};
    uint64_t high[MOST] = {};
    const bool have_arrived = await(launch, notes, from, [&] {
        bool are_full = true;
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            if (i < count)
                load_pair(packets + 2 * i * CQ_BLOCK_THREADS, low[i], high[i]);
        }
#pragma unroll
        for (int i = 0; i < MOST; i++)
            are_full = are_full && (i >= count || (low[i] && high[i]));
        return are_full;
    });
#pragma unroll
    for (int i = 0; i < MOST; i++) {
        if (i < count)
            store_pair(packets + 2 * i * CQ_BLOCK_THREADS, 0, 0);
        units[i] = (low[i] & UINT32_MAX) | high[i] << 32;
    }
    return have_arrived;
}

CQ_DEVICE bool is_whole_unit(const char *buffer, uint64_t at, uint64_t bytes) {
    return reinterpret_cast<uintptr_t>(buffer) % CQ_UNIT_BYTES == 0 && at + CQ_UNIT_BYTES <= bytes;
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

CQ_DEVICE void store_unit(char *buffer, uint64_t at, uint64_t bytes, uint64_t unit) {
    if (is_whole_unit(buffer, at, bytes)) {
        *reinterpret_cast<uint64_t *>(buffer + at) = unit;
        return;
    }
#pragma unroll 1
    for (int i = 0; i < CQ_UNIT_BYTES && at + i < bytes; i++)
        buffer[at + i] = static_cast<char>(unit >> 8 * i);
}

CQ_DEVICE uint64_t start_of_turn(int turn) {
    const Team grid = whole_grid();
    return static_cast<uint64_t>(turn * grid.threads + grid.thread) * CQ_UNIT_BYTES;
}

/* What this rank has for `receiver` in a turn. `first` is what it has for itself in the first. */
CQ_DEVICE uint64_t unit_for(const cq_launch &launch, int receiver, int turn, uint64_t first) {
    if (turn == 0 && (launch.shape.in_step == 0 || receiver == launch.rank))
        return first;
    return load_unit(launch.in + receiver * launch.shape.in_step, start_of_turn(turn), launch.bytes);
}

CQ_DEVICE void send_units(const cq_launch &launch, const Notes &notes, uint64_t first) {
#pragma unroll 1
    for (int turn = 0; start_of_turn(turn) < launch.bytes; turn++) {
#pragma unroll 1
        for (int rank = 0; rank < launch.size; rank++) {
            if (rank != launch.rank && has(launch.shape.receivers, rank))
                send_unit(launch, notes, rank, turn, unit_for(launch, rank, turn, first));
        }
    }
}

/* Calls take(sender, unit) for each sender in order, and then finish(), for each of this thread's turns. */
template <typename Take, typename Finish>
CQ_DEVICE void for_each_unit(const cq_launch &launch, Notes &notes, uint64_t first, Take take,
                             Finish finish) {
#pragma unroll 1
    for (int turn = 0; start_of_turn(turn) < launch.bytes; turn++) {
#pragma unroll 1
        for (int rank = 0; rank < launch.size; rank++) {
            uint64_t unit;
            if (!has(launch.shape.senders, rank))
                continue;
            if (rank == launch.rank)
                unit = unit_for(launch, rank, turn, first);
            else if (!receive_units<1>(launch, notes, rank, turn, 1, &unit))
                return;
            take(rank, start_of_turn(turn), unit);
        }
        finish(start_of_turn(turn));
    }
}

template <typename Arithmetic>
CQ_DEVICE void use_units(const cq_launch &launch, Notes &notes, uint64_t first) {
    if constexpr (Arithmetic::REDUCES) {
        Arithmetic::apply(launch, [&](auto format, cliq_op op) {
            Accumulator<decltype(format), uint64_t> total;
            for_each_unit(
                launch, notes, first,
                [&](int rank, uint64_t, uint64_t unit) {
                    total.take(op, rank == 0, unit, notes.scale[rank]);
                },
                [&](uint64_t at) {
                    store_unit(launch.out, at, launch.bytes, total.result(op, launch.size));
                });
        });
    } else {
        const auto keep = [&](int rank, uint64_t at, uint64_t unit) {
            store_unit(launch.out + rank * launch.shape.out_step, at, launch.bytes, unit);
        };
        for_each_unit(launch, notes, first, keep, [](uint64_t) {});
    }
}

template <typename Arithmetic>
CQ_DEVICE void one_shot(const cq_launch &launch, Notes &notes) {
    const bool sends = has(launch.shape.senders, launch.rank);
    /* Loaded first, so that its latency hides behind that of begin_round. */
    const uint64_t first =
        load_unit(launch.in + launch.rank * launch.shape.in_step, start_of_turn(0), sends ? launch.bytes : 0);
    if (!begin_round(launch, notes))
        return;
    announce_call(launch, notes);
    if (sends)
        send_units(launch, notes, first);
    if (!hear_calls<false>(launch, notes))
        return;
    if (has(launch.shape.receivers, launch.rank))
        use_units<Arithmetic>(launch, notes, first);
    if (all_is_well(launch, notes))
        end_round(launch, notes);
}
