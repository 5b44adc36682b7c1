/* Adding a sum to the residual, and normalising it. Both kernels add a row's squares in the same order, so
 * they give the same bits: each warp has a sum for every chunk number modulo CQ_ROW_CHUNKS. */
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

CQ_DEVICE float sum_over_warp(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value += lane_xor(value, distance);
    return value;
}

CQ_DEVICE unsigned row_sum_of(unsigned chunk) {
    return chunk * (CQ_BLOCK_THREADS / 32) + threadIdx.x / 32;
}

CQ_DEVICE float norm_factor(const cq_norm_launch &norm, const Notes &notes) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < CQ_ROW_SUMS; i += 32)
        squares += notes.row_sums[i + threadIdx.x % 32];
    return reciprocal_root(sum_over_warp(squares) * norm.reciprocal_width + norm.epsilon);
}

/* ---- After an all-reduce into `out`, with a block for each row ---- */

constexpr int NORM_DEPTH = 4;

/* Calls use(chunk, at, unit of a, unit of b) for this thread's units, with the loads of several in flight. */
template <typename Use>
CQ_DEVICE void for_each_pair(const char *a, const char *b, uint64_t bytes, Use use) {
#pragma unroll 1
    for (uint64_t begin = 0; begin < bytes; begin += CQ_ROW_CHUNKS * CQ_CHUNK_BYTES) {
#pragma unroll
        for (int first = 0; first < CQ_ROW_CHUNKS; first += NORM_DEPTH) {
            const uint64_t at = begin + first * CQ_CHUNK_BYTES + threadIdx.x * CQ_UNIT_BYTES;
            uint64_t units[NORM_DEPTH][2];
            if (at >= bytes)
                break;
#pragma unroll
            for (int i = 0; i < NORM_DEPTH; i++) {
                units[i][0] = load_unit(a, at + i * CQ_CHUNK_BYTES, bytes);
                units[i][1] = load_unit(b, at + i * CQ_CHUNK_BYTES, bytes);
            }
#pragma unroll
            for (int i = 0; i < NORM_DEPTH; i++)
                use(first + i, at + i * CQ_CHUNK_BYTES, units[i][0], units[i][1]);
        }
    }
}

/* Takes this thread's squares of the first COUNT chunk numbers, and returns the row's factor. */
template <int COUNT>
CQ_DEVICE float pool_in_block(const cq_norm_launch &norm, Notes &notes, const float (&squares)[COUNT]) {
#pragma unroll
    for (int chunk = 0; chunk < CQ_ROW_CHUNKS; chunk++) {
        const float sum = chunk < COUNT ? sum_over_warp(squares[chunk % COUNT]) : 0;
        if (threadIdx.x % 32 == 0)
            notes.row_sums[row_sum_of(chunk)] = sum;
    }
    __syncthreads();
    return norm_factor(norm, notes);
}

template <typename Format>
CQ_DEVICE void normalize_long_row(const cq_norm_launch &norm, Notes &notes, char *out, char *residual) {
    const uint64_t bytes = norm.launch.bytes;
    float squares[CQ_ROW_CHUNKS] = {};
    for_each_pair(out, residual, bytes, [&](int chunk, uint64_t at, uint64_t sum, uint64_t old) {
        store_unit(residual, at, bytes, Lanes<Format>::add(sum, old, squares[chunk]));
    });
    const float factor = pool_in_block(norm, notes, squares);
    for_each_pair(residual, norm.weight, bytes, [&](int, uint64_t at, uint64_t added, uint64_t weight) {
        store_unit(out, at, bytes, Lanes<Format>::normalize(added, factor, weight));
    });
}

/* A row of whole units in at most NORM_DEPTH chunks stays in registers. */
template <typename Format>
CQ_DEVICE void normalize_short_row(const cq_norm_launch &norm, Notes &notes, char *out, char *residual) {
    const auto is_in_row = [&](int chunk) {
        return chunk * CQ_CHUNK_BYTES + threadIdx.x * CQ_UNIT_BYTES <
               static_cast<uint32_t>(norm.launch.bytes);
    };
    uint64_t *outs = reinterpret_cast<uint64_t *>(out) + threadIdx.x;
    uint64_t *residuals = reinterpret_cast<uint64_t *>(residual) + threadIdx.x;
    const uint64_t *weights = reinterpret_cast<const uint64_t *>(norm.weight) + threadIdx.x;
    uint64_t sum[NORM_DEPTH] = {};
    uint64_t added[NORM_DEPTH] = {};
    uint64_t weight[NORM_DEPTH] = {};
    float squares[NORM_DEPTH] = {};
#pragma unroll
    for (int i = 0; i < NORM_DEPTH; i++) {
        if (is_in_row(i)) {
            sum[i] = outs[i * CQ_BLOCK_THREADS];
            added[i] = residuals[i * CQ_BLOCK_THREADS];
            weight[i] = weights[i * CQ_BLOCK_THREADS];
        }
    }
#pragma unroll
    for (int i = 0; i < NORM_DEPTH; i++) {
        added[i] = Lanes<Format>::add(sum[i], added[i], squares[i]);
        if (is_in_row(i))
            residuals[i * CQ_BLOCK_THREADS] = added[i];
    }
    const float factor = pool_in_block(norm, notes, squares);
#pragma unroll
    for (int i = 0; i < NORM_DEPTH; i++) {
        if (is_in_row(i))
            outs[i * CQ_BLOCK_THREADS] = Lanes<Format>::normalize(added[i], factor, weight[i]);
    }
}

template <typename Format>
CQ_DEVICE void normalize_rows(const cq_norm_launch &norm, Notes &notes) {
    const uint64_t bytes = norm.launch.bytes;
    const bool is_short =
        bytes <= NORM_DEPTH * CQ_CHUNK_BYTES &&
        (low_bits(norm.launch.out) | low_bits(norm.residual) | low_bits(norm.weight) | bytes) %
                CQ_UNIT_BYTES ==
            0;
#pragma unroll 1
    for (uint64_t row = blockIdx.x; row < norm.rows; row += gridDim.x) {
        if (CQ_LIKELY(is_short))
            normalize_short_row<Format>(norm, notes, norm.launch.out + row * bytes,
                                        norm.residual + row * bytes);
        else
            normalize_long_row<Format>(norm, notes, norm.launch.out + row * bytes,
                                       norm.residual + row * bytes);
        __syncthreads();
    }
}

/* ---- With the all-reduce, through packets, and with a block for each chunk ---- */

/* Gives each warp's sum to the row's other blocks, and takes theirs. Each word has one writer, and one reader
 * that empties it within the same kernel. */
CQ_DEVICE void pool_row_sums(const cq_norm_launch &norm, Notes &notes, unsigned chunk, float own) {
    const cq_launch &launch = norm.launch;
    const auto word_of = [&](unsigned block, unsigned sum) {
        return part_of<uint64_t>(launch.control, launch.layout.row_sums) + block * CQ_ROW_SUMS + sum;
    };
    const unsigned lane = threadIdx.x % 32;
    if (lane == chunk)
        notes.row_sums[row_sum_of(chunk)] = own;
    else if (lane < norm.chunks)
        poke(word_of(blockIdx.x - chunk + lane, row_sum_of(chunk)), CQ_FULL | __float_as_uint(own));

    const unsigned their_chunk = threadIdx.x / (CQ_BLOCK_THREADS / 32);
    uint64_t theirs = 0;
    if (their_chunk < norm.chunks && their_chunk != chunk) {
        uint64_t *word = word_of(blockIdx.x, threadIdx.x);
        await(launch, notes, launch.rank, [&] { return (theirs = peek(word)) != 0; });
        poke<uint64_t>(word, 0);
    }
    if (their_chunk < CQ_ROW_CHUNKS && their_chunk != chunk)
        notes.row_sums[threadIdx.x] = __uint_as_float(static_cast<uint32_t>(theirs));
}

template <typename Format>
CQ_DEVICE void fused_norm(const cq_norm_launch &norm, Notes &notes) {
    const cq_launch &launch = norm.launch;
    const uint64_t bytes = launch.bytes;
    unsigned chunk;
    uint64_t row, at, own, old, weight;
    if (!begin_round(launch, notes, [&] {
            const unsigned row_number = blockIdx.x * norm.reciprocal_chunks >> 16;
            chunk = blockIdx.x - row_number * norm.chunks;
            row = row_number * static_cast<uint32_t>(bytes);
            at = chunk * CQ_CHUNK_BYTES + threadIdx.x * CQ_UNIT_BYTES;
            own = load_unit(launch.in + row, at, bytes);
            old = load_unit(norm.residual + row, at, bytes);
            weight = load_unit(norm.weight, at, bytes);
        }))
        return;
    announce_call(launch, notes);
    if (at < bytes)
        send_units(launch, notes, at, own);
    uint64_t sum = 0;
    if (!CQ_LIKELY(sum_promptly<Format>(launch, notes, at < bytes, own, sum))) {
        if (!hear_calls<false>(launch, notes))
            return;
        if (at < bytes)
            reduce_units<Format>(launch, notes, CLIQ_SUM, own, sum);
    }

    float squares = 0;
    const uint64_t added = Lanes<Format>::add(sum, old, squares);
    pool_row_sums(norm, notes, chunk, sum_over_warp(squares));
    if (!all_is_well(launch, notes))
        return;
    const float factor = norm_factor(norm, notes);
    store_unit(norm.residual + row, at, bytes, added);
    store_unit(launch.out + row, at, bytes, Lanes<Format>::normalize(added, factor, weight));
    end_round(launch, notes);
}
