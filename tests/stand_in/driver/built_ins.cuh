/* As much of CUDA C as the kernels use, for a host compiler. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

#include "stand_in/driver/kernel_calls.h"

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))

/* The variable gets a section to itself, so that the linker tells where it starts and ends. */
#define __shared__ SHARED_NUMBERED(__COUNTER__)
#define SHARED_NUMBERED(number) SHARED_IN_SECTION(number)
#define SHARED_IN_SECTION(number)                                                                            \
    extern char shared_start_##number[] __asm__("__start_shared_" #number);                                  \
    extern char shared_end_##number[] __asm__("__stop_shared_" #number);                                     \
    declare_shared(shared_start_##number, shared_end_##number);                                              \
    static __attribute__((section("shared_" #number)))

#define threadIdx (running.thread)
#define blockIdx (running.block)
#define blockDim (running.threads)
#define gridDim (running.blocks)

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static inline uint2 make_uint2(unsigned x, unsigned y) {
    return {x, y};
}

static inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}

static inline void __syncthreads() {
    meet_block(false);
}

static inline int __syncthreads_or(int vote) {
    return meet_block(vote != 0);
}

static inline int __syncthreads_and(int vote) {
    return !meet_block(vote == 0);
}

static inline void __threadfence_system() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static inline void __threadfence() {
    __threadfence_system();
}

[[noreturn]] static inline void __trap() {
    __builtin_trap();
}

/* ---- Atomics. The word alone decides the type, as among CUDA's overloads. ---- */

template <typename Word>
using Operand = std::common_type_t<Word>;

#define ATOMIC(name, built_in)                                                                               \
    template <typename Word>                                                                                 \
    static inline Word name(Word *word, Operand<Word> value) {                                               \
        return built_in(word, value, __ATOMIC_SEQ_CST);                                                      \
    }
ATOMIC(atomicAdd, __atomic_fetch_add)
ATOMIC(atomicSub, __atomic_fetch_sub)
ATOMIC(atomicAnd, __atomic_fetch_and)
ATOMIC(atomicOr, __atomic_fetch_or)
ATOMIC(atomicExch, __atomic_exchange_n)
#undef ATOMIC

template <typename Word>
static inline Word atomicCAS(Word *word, Operand<Word> expected, Operand<Word> value) {
    return __sync_val_compare_and_swap(word, expected, value);
}

template <typename Word, typename Change>
static inline Word change_atomically(Word *word, Change change) {
    Word old = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(word, &old, change(old), false, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
    }
    return old;
}

static inline unsigned atomicInc(unsigned *word, unsigned last) {
    return change_atomically(word, [=](unsigned old) { return old >= last ? 0 : old + 1; });
}

template <typename Word>
static inline Word atomicMax(Word *word, Operand<Word> value) {
    return change_atomically(word, [=](Word old) { return old > value ? old : value; });
}

template <typename Word>
static inline Word atomicMin(Word *word, Operand<Word> value) {
    return change_atomically(word, [=](Word old) { return old < value ? old : value; });
}

/* ---- Arithmetic ---- */

template <typename A, typename B, typename Both = std::common_type_t<A, B>>
static inline Both min(A a, B b) {
    return static_cast<Both>(b) < static_cast<Both>(a) ? b : a;
}

template <typename A, typename B, typename Both = std::common_type_t<A, B>>
static inline Both max(A a, B b) {
    return static_cast<Both>(a) < static_cast<Both>(b) ? b : a;
}

template <typename To, typename From>
static inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static inline float __uint_as_float(unsigned bits) {
    return same_bits<float>(bits);
}

static inline unsigned __float_as_uint(float value) {
    return same_bits<unsigned>(value);
}

static inline double __longlong_as_double(long long bits) {
    return same_bits<double>(bits);
}

static inline long long __double_as_longlong(double value) {
    return same_bits<long long>(value);
}

static inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

static inline int __popcll(unsigned long long bits) {
    return __builtin_popcountll(bits);
}

static inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

static inline int __ffsll(long long bits) {
    return __builtin_ffsll(bits);
}
