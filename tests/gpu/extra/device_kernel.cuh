/* The body of the kernel that device_kernel.h describes. */
#pragma once

#include "gpu/extra/device_kernel.h"

static __device__ int *slot_of(const device_work &work, int rank, unsigned index) {
    return static_cast<int *>(cliq_device_ptr(work.window, rank)) + index;
}

static __device__ void check_value(const device_work &work, int value, int wanted) {
    if (value != wanted)
        atomicAdd(&work.outcome->wrong_values, 1U);
}

static __device__ bool pass_through_barriers(const device_work &work, int next, int previous) {
    const cliq_device window = work.window;
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    for (int round = 1; round <= work.rounds; round++) {
        *slot_of(work, next, index) = round * 100 + window.rank;
        if (!cliq_device_barrier(window, blockIdx.x))
            return false;
        check_value(work, *slot_of(work, window.rank, index), round * 100 + previous);
        *slot_of(work, window.rank, index) = 0;
        if (!cliq_device_barrier(window, blockIdx.x))
            return false;
    }
    return true;
}

static __device__ bool pass_through_signals(const device_work &work, int next, int previous) {
    const cliq_device window = work.window;
    const int channel = CLIQ_DEVICE_CHANNELS - 1 - blockIdx.x;
    const unsigned first = blockIdx.x * work.rounds;
    for (int round = 0; round < work.rounds; round++) {
        *slot_of(work, next, first + round) = round * 100 + window.rank + 1;
        if (!cliq_device_signal(window, next, channel))
            return false;
    }
    for (int round = 0; round < work.rounds; round++) {
        if (!cliq_device_wait(window, previous, channel))
            return false;
        check_value(work, *slot_of(work, window.rank, first + round), round * 100 + previous + 1);
        *slot_of(work, window.rank, first + round) = 0;
    }
    return true;
}

static __device__ bool meet_until_stopped(const device_work &work) {
    for (int round = 0; round < work.rounds; round++) {
        if (!cliq_device_barrier(work.window, blockIdx.x))
            return false;
    }
    return true;
}

static __device__ bool do_task(const device_work &work) {
    const cliq_device window = work.window;
    const int next = (window.rank + 1) % window.size;
    const int previous = (window.rank + window.size - 1) % window.size;
    switch (work.task) {
    case PASS_THROUGH_BARRIERS: return pass_through_barriers(work, next, previous);
    case PASS_THROUGH_SIGNALS: return threadIdx.x != 0 || pass_through_signals(work, next, previous);
    case MEET_UNTIL_STOPPED: return meet_until_stopped(work);
    case WAIT_ONCE: return cliq_device_wait(window, work.peer, work.channel);
    default: return cliq_device_signal(window, work.peer, work.channel);
    }
}

static __device__ void do_work(const device_work &work) {
    check_value(work, cliq_device_ptr(work.window, -1) || cliq_device_ptr(work.window, work.window.size), 0);
    const bool has_finished = do_task(work);
    if (threadIdx.x == 0)
        atomicAdd(has_finished ? &work.outcome->finished_blocks : &work.outcome->stopped_blocks, 1U);
}
