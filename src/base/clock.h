/* Monotonic time and deadlines, in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define CQ_MICROSECOND UINT64_C(1000)
#define CQ_MILLISECOND UINT64_C(1000000)
#define CQ_SECOND UINT64_C(1000000000)
#define CQ_NEVER UINT64_MAX

static inline uint64_t cq_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * CQ_SECOND + (uint64_t)now.tv_nsec;
}

/* A few milliseconds behind cq_now at most, and much cheaper. */
static inline uint64_t cq_roughly_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * CQ_SECOND + (uint64_t)now.tv_nsec;
}

/* Negative seconds, and spans too long to matter, give CQ_NEVER. */
static inline uint64_t cq_span(double seconds) {
    return seconds < 0 || seconds > 4e9 ? CQ_NEVER : (uint64_t)(seconds * 1e9);
}

static inline double cq_seconds(uint64_t span) {
    return (double)span / 1e9;
}

static inline uint64_t cq_deadline(uint64_t span) {
    return span == CQ_NEVER ? CQ_NEVER : cq_now() + span;
}

static inline uint64_t cq_time_left(uint64_t deadline) {
    if (deadline == CQ_NEVER)
        return CQ_NEVER;
    const uint64_t now = cq_now();
    return deadline > now ? deadline - now : 0;
}

static inline struct timespec cq_timespec(uint64_t span) {
    return (struct timespec){.tv_sec = (time_t)(span / CQ_SECOND), .tv_nsec = (long)(span % CQ_SECOND)};
}

/* May end early, when a signal arrives. */
static inline void cq_nap(uint64_t span) {
    struct timespec length = cq_timespec(span);
    nanosleep(&length, NULL);
}
