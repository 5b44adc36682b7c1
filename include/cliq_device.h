/* cliq inside a program's own kernels, for CUDA (sm_70 and later) and HIP. The host part also compiles as C.
 *
 * No wait here lasts for ever. It gives up when the rank that it needs dies or leaves, when the communicator
 * has a fault or is freed, and after the communicator's timeout. It then returns false, as do all later
 * calls; the kernel should return, and cliq_comm_status() says what happened. A rank or channel that does not
 * exist is a fault too, since a kernel has no other way to report it.
 *
 * The rules at the top of cliq.h hold here too. */
#ifndef CLIQ_DEVICE_H
#define CLIQ_DEVICE_H

#include "cliq.h"

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* A window has this many independent barriers, and as many signals from each rank to each other. These
 * signals are a series apart from those of cliq_put_signal. */
#define CLIQ_DEVICE_CHANNELS 1024

/* A device window as a kernel sees it. Pass it by value. It is valid until the window is freed. */
typedef struct cliq_device {
    int rank;
    int size;
    size_t bytes;    /* of each part */
    void *multicast; /* as cliq_win_multicast() */
    struct cliq_device_state_ *state_;
} cliq_device;

/* Collective over the window's communicator the first time; later calls give the same again.
 * CLIQ_ERR_UNSUPPORTED if some GPU cannot map another's memory. */
cliq_status cliq_win_get_device(cliq_win *win, cliq_device *device);

/* ---- What kernels and the library share ----
 *
 * Programs must not name these, but their kernels are compiled against them. So later releases keep the
 * layouts and the protocol, and add only at the end of the state and the news. */

/* One rank's counts of the signals on one channel between it and one peer. Invariant: each has one writer,
 * and only grows; 64 bits never wrap, and living on the GPU they survive a graph's replay. The peer stores
 * its `sent` to `arrived` with release, so a wait that acquires it sees what the peer wrote before. */
struct cliq_device_counters_ {
    uint64_t arrived, awaited, sent;
};

enum { CLIQ_DEVICE_FOR_SIGNALS_, CLIQ_DEVICE_FOR_BARRIERS_, CLIQ_DEVICE_USES_ };
enum { CLIQ_DEVICE_PEER_GONE_ = 1, CLIQ_DEVICE_PEER_LATE_, CLIQ_DEVICE_BAD_RANK_, CLIQ_DEVICE_BAD_CHANNEL_ };

/* In host memory. A kernel that gives up stores `report`, and waits for `stop`. Invariant: the host stores
 * `stop`, with release, only once the fault stands or the communicator is being freed. So spoilt output never
 * passes for valid. */
struct cliq_device_news_ {
    uint64_t stop;
    uint64_t gone;   /* a bit for each rank */
    uint64_t report; /* the reason in the low half, and the rank or channel in the high half */
};

struct cliq_device_state_ {
    uint64_t has_stopped; /* a copy of `stop` that is cheap to read */
    uint64_t timeout;     /* nanoseconds */
    struct cliq_device_news_ *news;
    void *part[CLIQ_MAX_HOST_RANKS];
    struct cliq_device_counters_ *counters[CLIQ_MAX_HOST_RANKS]; /* each is [use][channel][peer] */
};

#ifdef __cplusplus
}
#endif

#if defined(__CUDACC__) || defined(__HIP__)

#define CLIQ_DEVICE_FUNCTION_ static inline __device__

/* ---- In a kernel ---- */

/* The start of that rank's part; NULL if there is no such rank. */
CLIQ_DEVICE_FUNCTION_ void *cliq_device_ptr(cliq_device device, int rank);

/* Called by all threads of a block, which meets the block that names the same channel on every other rank.
 * What those blocks wrote before is then visible to all of them. One block of a rank uses a channel at a
 * time. Blocks that meet must all be running, so launch no more than fit on the GPU at once. */
CLIQ_DEVICE_FUNCTION_ bool cliq_device_barrier(cliq_device device, int channel);

/* Called by one thread, and never waits. Signals are counted: each ends one wait of rank `to` on that
 * channel. That wait's thread then sees what this thread wrote before, and what it had seen, as after
 * __syncthreads(). For one channel and peer, one thread signals at a time, and one waits. Barriers have
 * channels of their own. */
CLIQ_DEVICE_FUNCTION_ bool cliq_device_signal(cliq_device device, int to, int channel);
CLIQ_DEVICE_FUNCTION_ bool cliq_device_wait(cliq_device device, int from, int channel);

/* ---- The two platforms ---- */

#ifdef __HIP__

CLIQ_DEVICE_FUNCTION_ uint64_t cliq_device_load_(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

CLIQ_DEVICE_FUNCTION_ void cliq_device_store_(uint64_t *word, uint64_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

/* The counter runs at 25 MHz on these GPUs, and at 100 MHz on later ones. */
CLIQ_DEVICE_FUNCTION_ uint64_t cliq_device_nanoseconds_() {
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
    return 40 * __builtin_amdgcn_s_memrealtime();
#elif defined(__HIP_DEVICE_COMPILE__)
    return 10 * (uint64_t)wall_clock64();
#else
    return 0; /* the compiler's pass for the host, in which HIP 5 declares no clock */
#endif
}

CLIQ_DEVICE_FUNCTION_ void cliq_device_order_aliases_(cliq_device) {}

#else

CLIQ_DEVICE_FUNCTION_ uint64_t cliq_device_load_(const uint64_t *word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

CLIQ_DEVICE_FUNCTION_ void cliq_device_store_(uint64_t *word, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

CLIQ_DEVICE_FUNCTION_ uint64_t cliq_device_nanoseconds_() {
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

/* Release and acquire alone do not order the multicast address with the same memory's other addresses. */
CLIQ_DEVICE_FUNCTION_ void cliq_device_order_aliases_(cliq_device device) {
    if (device.multicast)
        asm volatile("fence.proxy.alias;" : : : "memory");
}

#endif

/* ---- Giving up ---- */

/* Reads of host memory are slow, and many threads may be waiting. */
#define CLIQ_DEVICE_LOOK_PERIOD_ UINT64_C(1000000)

CLIQ_DEVICE_FUNCTION_ bool cliq_device_has_stopped_(const cliq_device_state_ *state) {
    return *(const volatile uint64_t *)&state->has_stopped != 0;
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_must_stop_(cliq_device_state_ *state) {
    if (!cliq_device_has_stopped_(state) && cliq_device_load_(&state->news->stop))
        cliq_device_store_(&state->has_stopped, 1);
    return cliq_device_has_stopped_(state);
}

/* The host answers within milliseconds, unless the whole process has been stopped. */
CLIQ_DEVICE_FUNCTION_ void cliq_device_give_up_(cliq_device_state_ *state, uint32_t reason, int value) {
    const uint64_t patience = 5000 * CLIQ_DEVICE_LOOK_PERIOD_;
    const uint64_t start = cliq_device_nanoseconds_();
    cliq_device_store_(&state->news->report, (uint64_t)(uint32_t)value << 32 | reason);
    for (uint64_t look = 0; look < patience && !cliq_device_must_stop_(state);
         look += CLIQ_DEVICE_LOOK_PERIOD_) {
        while (cliq_device_nanoseconds_() - start < look + CLIQ_DEVICE_LOOK_PERIOD_) {
        }
    }
    cliq_device_store_(&state->has_stopped, 1);
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_check_(cliq_device device, int peer, int channel) {
    if (peer < 0 || peer >= device.size)
        cliq_device_give_up_(device.state_, CLIQ_DEVICE_BAD_RANK_, peer);
    else if (channel < 0 || channel >= CLIQ_DEVICE_CHANNELS)
        cliq_device_give_up_(device.state_, CLIQ_DEVICE_BAD_CHANNEL_, channel);
    else
        return !cliq_device_has_stopped_(device.state_);
    return false;
}

/* ---- Counting ---- */

/* The counters that `owner` keeps about `peer`. */
CLIQ_DEVICE_FUNCTION_ cliq_device_counters_ *cliq_device_counters_at_(cliq_device device, int owner, int use,
                                                                      int channel, int peer) {
    return device.state_->counters[owner] + (use * CLIQ_DEVICE_CHANNELS + channel) * device.size + peer;
}

/* Counts one more. A kernel whose waits all end at once must still hear of an abort, so now and then it asks.
 */
CLIQ_DEVICE_FUNCTION_ bool cliq_device_count_(cliq_device device, volatile uint64_t *counter,
                                              uint64_t *count) {
    *count = *counter + 1;
    *counter = *count;
    return *count % 256 != 0 || !cliq_device_must_stop_(device.state_);
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_post_(cliq_device device, int use, int channel, int to) {
    uint64_t count;
    if (!cliq_device_check_(device, to, channel) ||
        !cliq_device_count_(device, &cliq_device_counters_at_(device, device.rank, use, channel, to)->sent,
                            &count))
        return false;
    cliq_device_store_(&cliq_device_counters_at_(device, to, use, channel, device.rank)->arrived, count);
    return true;
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_await_(cliq_device device, int use, int channel, int from) {
    if (!cliq_device_check_(device, from, channel))
        return false;
    cliq_device_state_ *state = device.state_;
    cliq_device_counters_ *own = cliq_device_counters_at_(device, device.rank, use, channel, from);
    uint64_t count;
    if (!cliq_device_count_(device, &own->awaited, &count))
        return false;
    const uint64_t start = cliq_device_nanoseconds_();
    for (uint64_t look = CLIQ_DEVICE_LOOK_PERIOD_; cliq_device_load_(&own->arrived) < count;) {
        const uint64_t waited = cliq_device_nanoseconds_() - start;
        if (waited < look)
            continue;
        look = waited + CLIQ_DEVICE_LOOK_PERIOD_;
        if (cliq_device_must_stop_(state))
            return false;
        const bool is_gone = cliq_device_load_(&state->news->gone) >> from & 1;
        /* The peer may have done its part just before it went. */
        if ((is_gone || waited >= state->timeout) && cliq_device_load_(&own->arrived) < count) {
            cliq_device_give_up_(state, is_gone ? CLIQ_DEVICE_PEER_GONE_ : CLIQ_DEVICE_PEER_LATE_, from);
            return false;
        }
    }
    return true;
}

/* ---- The interface ---- */

CLIQ_DEVICE_FUNCTION_ void *cliq_device_ptr(cliq_device device, int rank) {
    return rank >= 0 && rank < device.size ? device.state_->part[rank] : NULL;
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_signal(cliq_device device, int to, int channel) {
    cliq_device_order_aliases_(device);
    return cliq_device_post_(device, CLIQ_DEVICE_FOR_SIGNALS_, channel, to);
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_wait(cliq_device device, int from, int channel) {
    const bool has_arrived = cliq_device_await_(device, CLIQ_DEVICE_FOR_SIGNALS_, channel, from);
    cliq_device_order_aliases_(device);
    return has_arrived;
}

CLIQ_DEVICE_FUNCTION_ bool cliq_device_barrier(cliq_device device, int channel) {
    const int threads = (int)(blockDim.x * blockDim.y * blockDim.z);
    const int thread = (int)(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z));
    bool is_well = true;
    cliq_device_order_aliases_(device);
    __syncthreads();
    for (int rank = thread; is_well && rank < device.size; rank += threads)
        is_well = cliq_device_post_(device, CLIQ_DEVICE_FOR_BARRIERS_, channel, rank);
    /* Threads that run in lockstep must all have posted before any of them waits. */
    __syncthreads();
    for (int rank = thread; is_well && rank < device.size; rank += threads)
        is_well = cliq_device_await_(device, CLIQ_DEVICE_FOR_BARRIERS_, channel, rank);
    is_well = !__syncthreads_or(!is_well);
    cliq_device_order_aliases_(device);
    return is_well;
}

#endif

#endif
