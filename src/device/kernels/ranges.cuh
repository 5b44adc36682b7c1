/* Reducing and copying ranges of bytes, straight from and to the ranks' buffers. */
#pragma once

#include "device/kernels/arithmetic.cuh"
#include "device/kernels/waiting.cuh"

/* A thread's place among those that share a job. */
struct Team {
    uint32_t thread, threads;
};

CQ_DEVICE Team whole_grid() {
    return {blockIdx.x * CQ_BLOCK_THREADS + threadIdx.x, gridDim.x * CQ_BLOCK_THREADS};
}

/* Shares the blocks among the jobs, so that short ones overlap. Calls work(job, team). */
template <typename Work>
CQ_DEVICE void for_each_job(unsigned jobs, Work work) {
    if (jobs == 0)
        return;
    const unsigned blocks_each = gridDim.x > jobs ? gridDim.x / jobs : 1;
#pragma unroll 1
    for (unsigned seat = blockIdx.x; seat < jobs * blocks_each; seat += gridDim.x)
        work(static_cast<int>(seat % jobs),
             Team{seat / jobs * CQ_BLOCK_THREADS + threadIdx.x, blocks_each * CQ_BLOCK_THREADS});
}

CQ_DEVICE unsigned low_bits(const char *address) {
    return reinterpret_cast<uintptr_t>(address) % CQ_VECTOR_BYTES;
}

/* ---- Where results go. `misfit` gives the low bits in which any target differs from an address. ---- */

struct ToBuffer {
    char *buffer;

    __device__ unsigned misfit(const char *address) const {
        return low_bits(buffer) ^ low_bits(address);
    }
    template <typename Raw>
    __device__ void store(uint64_t at, Raw value) const {
        *reinterpret_cast<Raw *>(buffer + at) = value;
    }
};

struct ToRanks {
    const Notes &notes;
    int first, end;
    uint64_t offset;
    char *multicast = nullptr; /* stands for all the ranks' buffers, if they take whole vectors only */
    int skipped = -1;

    __device__ unsigned misfit(const char *address) const {
        unsigned bits = 0;
#pragma unroll 1
        for (int rank = first; rank < end && !multicast; rank++)
            bits |= rank == skipped ? 0 : low_bits(notes.out[rank] + offset) ^ low_bits(address);
        return bits;
    }
    template <typename Raw>
    __device__ void store(uint64_t at, Raw value) const {
        if constexpr (sizeof(Raw) == CQ_VECTOR_BYTES) {
            if (multicast)
                return multimem_store(multicast + offset + at, value);
        }
#pragma unroll 1
        for (int rank = first; rank < end; rank++) {
            if (rank != skipped)
                *reinterpret_cast<Raw *>(notes.out[rank] + offset + at) = value;
        }
    }
};

/* ---- Copying ---- */

/* Stores load(at) for the items of type Raw from byte `begin` to `end`, with several loads in flight. */
template <typename Raw, typename Target, typename Load>
CQ_DEVICE void pass_items(Team team, const Target &to, uint64_t begin, uint64_t end, Load load) {
    constexpr int DEPTH = 4;
    const uint64_t stride = team.threads * sizeof(Raw);
#pragma unroll 1
    for (uint64_t at = begin + team.thread * sizeof(Raw); at < end; at += DEPTH * stride) {
        Raw raw[DEPTH] = {};
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (at + d * stride < end)
                raw[d] = load(at + d * stride);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (at + d * stride < end)
                to.store(at + d * stride, raw[d]);
        }
    }
}

template <typename Raw, typename Target>
CQ_DEVICE void copy_items(Team team, const char *from, const Target &to, uint64_t begin, uint64_t end) {
    pass_items<Raw>(team, to, begin, end,
                    [&](uint64_t at) { return load_fresh(reinterpret_cast<const Raw *>(from + at)); });
}

/* The bytes before the first multiple of `width`, which is a power of two. */
CQ_DEVICE uint64_t head_of(const char *address, uint64_t bytes, unsigned width) {
    const uint64_t head = -low_bits(address) & (width - 1);
    return head < bytes ? head : bytes;
}

/* Uses the widest items for which source and targets are misaligned alike. */
template <typename Target>
CQ_DEVICE void copy_range(Team team, const char *from, const Target &to, uint64_t bytes) {
    const unsigned misfit = to.misfit(from);
    const unsigned width = misfit == 0 ? CQ_VECTOR_BYTES : sizeof(uint32_t);
    const uint64_t head = misfit % width ? bytes : head_of(from, bytes, width);
    const uint64_t tail = bytes - ((bytes - head) & (width - 1));
    if (misfit == 0)
        copy_items<uint4>(team, from, to, head, tail);
    else
        copy_items<uint32_t>(team, from, to, head, tail);
#pragma unroll 1
    for (int is_tail = 0; is_tail < 2; is_tail++)
        copy_items<uint8_t>(team, from, to, is_tail ? tail : 0, is_tail ? bytes : head);
}

/* ---- Reducing ---- */

/* Reduces the items of type Raw from byte `begin` to `end`, counted from `offset` in every rank's input. Each
 * thread has the loads of DEPTH items from two ranks in flight together. */
template <typename Format, typename Raw, int DEPTH>
CQ_DEVICE void reduce_items(Team team, int size, cliq_op op, uint64_t offset, const ToRanks &to,
                            uint64_t begin, uint64_t end) {
    constexpr int BATCH = 2;
    const Notes &notes = to.notes;
    const uint64_t stride = team.threads * sizeof(Raw);
#pragma unroll 1
    for (uint64_t at = begin + team.thread * sizeof(Raw); at < end; at += DEPTH * stride) {
        Accumulator<Format, Raw> total[DEPTH];
#pragma unroll 1
        for (int first = 0; first < size; first += BATCH) {
            Raw raw[BATCH][DEPTH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
#pragma unroll
                for (int d = 0; d < DEPTH; d++) {
                    if (first + i < size && at + d * stride < end)
                        raw[i][d] = load_fresh(
                            reinterpret_cast<const Raw *>(notes.in[first + i] + offset + at + d * stride));
                }
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
#pragma unroll
                for (int d = 0; d < DEPTH; d++) {
                    if (first + i < size)
                        total[d].take(op, first + i == 0, raw[i][d], notes.scale[first + i]);
                }
            }
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            if (at + d * stride < end)
                to.store(at + d * stride, total[d].result(op, size));
        }
    }
}

template <typename Arithmetic>
CQ_DEVICE void reduce_range(const cq_launch &launch, Team team, uint64_t offset, const ToRanks &to,
                            uint64_t bytes) {
    const char *first = to.notes.in[0] + offset;
    unsigned misfit = to.misfit(first);
#pragma unroll 1
    for (int rank = 1; rank < launch.size; rank++)
        misfit |= low_bits(to.notes.in[rank] + offset) ^ low_bits(first);
    const uint64_t head = misfit ? bytes : head_of(first, bytes, CQ_VECTOR_BYTES);
    const uint64_t tail = bytes - (bytes - head) % CQ_VECTOR_BYTES;

    Arithmetic::apply(launch, [&](auto format, cliq_op op) {
        using Format = decltype(format);
        reduce_items<Format, uint4, Arithmetic::DEPTH>(team, launch.size, op, offset, to, head, tail);
        if (head == 0 && tail == bytes)
            return;
#pragma unroll 1
        for (int is_tail = 0; is_tail < 2; is_tail++)
            reduce_items<Format, typename Format::Stored, Arithmetic::DEPTH>(
                team, launch.size, op, offset, to, is_tail ? tail : 0, is_tail ? bytes : head);
    });
}

/* Reduces from byte `begin` to `end` if the call is the usual one: an all-reduce that sums whole vectors. It
 * is spared the planning of reduce_range, which takes longer than a short call's work. */
template <typename Arithmetic>
CQ_DEVICE bool try_plain_allreduce(const cq_launch &launch, const Notes &notes, uint64_t begin,
                                   uint64_t end) {
    if constexpr (Arithmetic::IS_SUM) {
        if (CQ_LIKELY(!notes.is_ragged && launch.shape.in_step == 0 &&
                      launch.shape.receivers == launch.shape.senders)) {
            reduce_items<typename Arithmetic::Format, uint4, Arithmetic::DEPTH>(
                whole_grid(), launch.size, CLIQ_SUM, 0, {notes, 0, launch.size, 0}, begin, end);
            return true;
        }
    }
    return false;
}

/* The call's receivers are one rank, or all, or all but the sender of a broadcast. */
CQ_DEVICE ToRanks to_receivers(const cq_launch &launch, const Notes &notes, uint64_t offset) {
    const uint64_t receivers = launch.shape.receivers;
    if (__popcll(receivers) == 1)
        return {notes, lowest(receivers), lowest(receivers) + 1, offset};
    return {notes, 0, launch.size, offset, nullptr, lowest(~receivers)};
}
