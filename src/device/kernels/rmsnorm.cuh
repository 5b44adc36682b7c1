/* Adding a sum to the residual and normalising it, with one block for each row. Both kernels give each unit
 * to the same thread, so they give the same bits. */
#pragma once

#include "device/kernels/packets.cuh"

template <typename Format>
struct Lanes {
    using Stored = typename Format::Stored;
    static constexpr int COUNT = CQ_UNIT_BYTES / sizeof(Stored);

    CQ_DEVICE float get(uint64_t unit, int lane) {
        return Format::widen(static_cast<Stored>(unit >> 8 * sizeof(Stored) * lane));
    }
    CQ_DEVICE uint64_t put(float value, int lane) {
        return static_cast<uint64_t>(Format::narrow(value)) << 8 * sizeof(Stored) * lane;
    }

    /* Returns the new residual, and adds its squares. */
    CQ_DEVICE uint64_t add(uint64_t sum, uint64_t residual, float &squares) {
        uint64_t unit = 0;
#pragma unroll
        for (int lane = 0; lane < COUNT; lane++) {
            unit |= put(get(sum, lane) + get(residual, lane), lane);
            squares += get(unit, lane) * get(unit, lane);
        }
        return unit;
    }

    CQ_DEVICE uint64_t normalize(uint64_t residual, float factor, uint64_t weight) {
        uint64_t unit = 0;
#pragma unroll
        for (int lane = 0; lane < COUNT; lane++)
            unit |= put(get(residual, lane) * factor * get(weight, lane), lane);
        return unit;
    }
};

/* The first half of a sum over the block; a barrier must follow. */
CQ_DEVICE void offer_squares(Notes &notes, float squares) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        squares += lane_xor(squares, distance);
    if (threadIdx.x % 32 == 0)
        notes.partial_sums[threadIdx.x / 32] = squares;
}

CQ_DEVICE float norm_factor(const cq_norm_launch &norm, const Notes &notes) {
    float squares = 0;
#pragma unroll
    for (const float partial : notes.partial_sums)
        squares += partial;
    return 1 / sqrtf(squares / norm.width + norm.epsilon);
}

CQ_DEVICE uint64_t place_in_row(uint64_t turn) {
    return (turn * CQ_BLOCK_THREADS + threadIdx.x) * CQ_UNIT_BYTES;
}

/* After an all-reduce into `out`. */
template <typename Format>
CQ_DEVICE void normalize_rows(const cq_norm_launch &norm, Notes &notes) {
    const uint64_t bytes = norm.launch.bytes;
    for (uint64_t row = blockIdx.x; row < norm.rows; row += gridDim.x) {
        char *out = norm.launch.out + row * bytes;
        char *residual = norm.residual + row * bytes;
        float squares = 0;
        for (uint64_t turn = 0, at; (at = place_in_row(turn)) < bytes; turn++)
            store_unit(
                residual, at, bytes,
                Lanes<Format>::add(load_unit(out, at, bytes), load_unit(residual, at, bytes), squares));
        offer_squares(notes, squares);
        __syncthreads();
        const float factor = norm_factor(norm, notes);
        for (uint64_t turn = 0, at; (at = place_in_row(turn)) < bytes; turn++)
            store_unit(out, at, bytes,
                       Lanes<Format>::normalize(load_unit(residual, at, bytes), factor,
                                                load_unit(norm.weight, at, bytes)));
        __syncthreads();
    }
}

struct Units {
    uint64_t of[CQ_THREAD_UNITS];
};

CQ_DEVICE Units load_units(const char *row, uint64_t bytes) {
    Units units;
#pragma unroll
    for (int turn = 0; turn < CQ_THREAD_UNITS; turn++)
        units.of[turn] = load_unit(row, place_in_row(turn), bytes);
    return units;
}

/* The sum of all ranks' rows, of which this thread has `count` units. */
template <typename Format>
CQ_DEVICE Units sum_units(const cq_launch &launch, Notes &notes, const Units &own, int count) {
    Accumulator<Format, uint64_t> total[CQ_THREAD_UNITS];
    Units units;
#pragma unroll 1
    for (int rank = 0; rank < launch.size; rank++) {
        units = own;
        if (rank != launch.rank && !receive_units<CQ_THREAD_UNITS>(launch, notes, rank, 0, count, units.of))
            break;
#pragma unroll
        for (int turn = 0; turn < CQ_THREAD_UNITS; turn++)
            total[turn].take(CLIQ_SUM, rank == 0, units.of[turn], notes.scale[0]);
    }
#pragma unroll
    for (int turn = 0; turn < CQ_THREAD_UNITS; turn++)
        units.of[turn] = total[turn].result(CLIQ_SUM, launch.size);
    return units;
}

/* The all-reduce too, through packets, for rows that a block can hold in its registers. */
template <typename Format>
CQ_DEVICE void fused_norm(const cq_norm_launch &norm, Notes &notes) {
    const cq_launch &launch = norm.launch;
    const uint64_t bytes = launch.bytes;
    const uint64_t row = blockIdx.x * bytes;
    const Units own = load_units(launch.in + row, bytes);
    if (!begin_round(launch, notes))
        return;
    announce_call(launch, notes);
    int count = 0;
#pragma unroll
    for (int turn = 0; turn < CQ_THREAD_UNITS; turn++) {
        count += place_in_row(turn) < bytes;
#pragma unroll 1
        for (int rank = 0; rank < launch.size && turn < count; rank++) {
            if (rank != launch.rank)
                send_unit(launch, notes, rank, turn, own.of[turn]);
        }
    }
    Units residual = load_units(norm.residual + row, bytes);
    if (!hear_calls<false>(launch, notes))
        return;
    const Units sum = sum_units<Format>(launch, notes, own, count);
    const Units weight = load_units(norm.weight, bytes);

    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < CQ_THREAD_UNITS; turn++)
        residual.of[turn] = Lanes<Format>::add(sum.of[turn], residual.of[turn], squares);
    offer_squares(notes, squares);
    if (!all_is_well(launch, notes))
        return;
    const float factor = norm_factor(norm, notes);
#pragma unroll
    for (int turn = 0; turn < CQ_THREAD_UNITS; turn++) {
        store_unit(norm.residual + row, place_in_row(turn), bytes, residual.of[turn]);
        store_unit(launch.out + row, place_in_row(turn), bytes,
                   Lanes<Format>::normalize(residual.of[turn], factor, weight.of[turn]));
    }
    end_round(launch, notes);
}
