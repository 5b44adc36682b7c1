/* Small helpers that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "cliq.h"

#define CQ_MAX_RANKS CLIQ_MAX_HOST_RANKS

#define CQ_LINE 64
/* Prefetchers fetch cache lines in pairs, so words with different writers stay this far apart. */
#define CQ_APART 128

#define CQ_KIB ((size_t)1024)
#define CQ_MIB (CQ_KIB * CQ_KIB)

#define CQ_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CQ_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define CQ_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define CQ_INLINE static inline __attribute__((always_inline))
#define CQ_COLD __attribute__((cold))
#define CQ_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the calling function unless `call` gives CLIQ_OK. */
#define CQ_TRY(call)                                                                                         \
    do {                                                                                                     \
        cliq_status tried_ = (call);                                                                         \
        if (CQ_UNLIKELY(tried_ != CLIQ_OK))                                                                  \
            return tried_;                                                                                   \
    } while (0)

static inline size_t cq_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t cq_max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t cq_divide_up(size_t value, size_t unit) {
    return value / unit + (value % unit != 0);
}

static inline size_t cq_round_up(size_t value, size_t unit) {
    return cq_divide_up(value, unit) * unit;
}

/* A set of the ranks of one host. */
typedef uint64_t cq_ranks;

static inline cq_ranks cq_rank_bit(int rank) {
    return (cq_ranks)1 << (rank & (CQ_MAX_RANKS - 1));
}

static inline int cq_lowest_rank(cq_ranks ranks) {
    return __builtin_ctzll(ranks);
}

static inline cq_ranks cq_all_ranks(int size) {
    return UINT64_MAX >> (CQ_MAX_RANKS - size);
}
