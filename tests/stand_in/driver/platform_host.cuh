/* The kernels' primitives on the stand-in. platform_cuda.cuh and multimem.cuh explain them. */
#pragma once

#include <immintrin.h>
#include <time.h>

#include "cliq.h"
#include "stand_in/driver/built_ins.cuh"

#define CQ_KERNEL extern "C" __attribute__((visibility("default"))) KERNEL_CONVENTION void
#define CQ_ARGUMENT

/* A thread that loads much also ends its turn, so that its neighbours find the same lines still cached. */
constexpr unsigned LOADS_IN_TURN = 64;

static inline uint64_t nanoseconds() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return static_cast<uint64_t>(time.tv_sec) * 1000000000 + static_cast<uint64_t>(time.tv_nsec);
}

static inline void relax() {
    running.loads = 0;
    if (++running.polls >= running.most_polls)
        end_turn(true);
}

static inline void sync_lanes() {
    meet_lanes();
}

static inline float lane_xor(float value, int distance) {
    return __uint_as_float(swap_with_lane(__float_as_uint(value), static_cast<unsigned>(distance)));
}

/* ---- Memory ---- */

__attribute__((no_sanitize("kernel-address"))) static __noinline__ void check_access(const void *address,
                                                                                     size_t bytes) {
    if (reinterpret_cast<uintptr_t>(address) & (bytes - 1))
        __trap();
    check_reach(address, bytes);
}

static inline uint64_t load_acquire(const uint64_t *word) {
    check_access(word, sizeof *word);
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static inline void store_release(uint64_t *word, uint64_t value) {
    check_access(word, sizeof *word);
    running.has_advanced = true;
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static inline void store_pair(uint64_t *words, uint64_t low, uint64_t high) {
    check_access(words, 2 * sizeof *words);
    running.has_advanced = true;
    __atomic_store_n(&words[0], low, __ATOMIC_RELAXED);
    __atomic_store_n(&words[1], high, __ATOMIC_RELAXED);
}

static inline void load_pair(const uint64_t *words, uint64_t &low, uint64_t &high) {
    check_access(words, 2 * sizeof *words);
    low = __atomic_load_n(&words[0], __ATOMIC_RELAXED);
    high = __atomic_load_n(&words[1], __ATOMIC_RELAXED);
}

static inline void count_load() {
    if (++running.loads >= LOADS_IN_TURN)
        end_turn(false);
}

template <typename Raw>
static inline Raw load_fresh(const Raw *address) {
    count_load();
    check_access(address, sizeof(Raw));
    return *address;
}

/* ---- Arithmetic ---- */

static inline float reciprocal_root(float value) {
    return static_cast<float>(1 / __builtin_sqrt(value));
}

static inline float f16_to_float(uint16_t code) {
    return _cvtsh_ss(code);
}

/* A GPU turns every NaN into this one. */
constexpr uint16_t NARROW_NAN = 0x7fff;

static inline uint16_t float_to_f16(float value) {
    return isnan(value) ? NARROW_NAN : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

static inline uint16_t float_to_bf16(float value) {
    const unsigned bits = __float_as_uint(value);
    return isnan(value) ? NARROW_NAN : static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* ---- Multicast ---- */

static inline void multimem_store(void *address, uint4 bits) {
    char *parts[MOST_PARTS];
    running.has_advanced = true;
    for (int i = locate_parts(address, parts); i-- > 0;)
        memcpy(parts[i], &bits, sizeof bits);
}

/* Adds from the last device to the first: a switch has an order of its own. */
template <typename Stored, typename Widen, typename Narrow>
static inline uint4 sum_parts(const void *address, Widen widen, Narrow narrow) {
    char *parts[MOST_PARTS];
    const int last = locate_parts(address, parts) - 1;
    Stored sums[sizeof(uint4) / sizeof(Stored)];
    for (size_t lane = 0; lane < sizeof sums / sizeof *sums; lane++) {
        float sum = widen(reinterpret_cast<const Stored *>(parts[last])[lane]);
        for (int i = last; i-- > 0;)
            sum += widen(reinterpret_cast<const Stored *>(parts[i])[lane]);
        sums[lane] = narrow(sum);
    }
    uint4 bits;
    memcpy(&bits, sums, sizeof bits);
    return bits;
}

static inline uint4 multimem_sum(const void *address, cliq_type type) {
    count_load();
    if (type == CLIQ_F32)
        return sum_parts<unsigned>(address, __uint_as_float, __float_as_uint);
    if (type == CLIQ_F16)
        return sum_parts<uint16_t>(address, f16_to_float, float_to_f16);
    return sum_parts<uint16_t>(
        address, [](unsigned code) { return __uint_as_float(code << 16); }, float_to_bf16);
}

static inline void multimem_fence() {
    __threadfence_system();
}
