/* What all parts of the driver share: its one lock, the way into a call, and the way out after a misuse. */
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <stdnoreturn.h>

#pragma GCC visibility push(default)
#include <cuda.h>

#include "stand_in/stand_in.h"
#pragma GCC visibility pop

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
#define PAGE (4 * KIB)
#define GRANULE (2 * MIB)
#define MICROSECOND UINT64_C(1000)
#define SECOND UINT64_C(1000000000)
#define PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

enum { MOST_DEVICES = 16 };

/* Guards everything in this process's driver. Functions expect it to be held, unless they say otherwise. */
extern pthread_mutex_t driver_lock;
/* Lets go of the lock until announce_change. */
void await_change(void);
void announce_change(void);

enum call_traits {
    PLAIN = 0,
    BEFORE_INIT = 1,
    IN_CONTEXT = 2,
    UNDOES = 4,
    UPSETS_CAPTURE = 8, /* unless the thread's capture mode is relaxed */
    FAILS_LATE = 16,    /* does its work, then returns caller.planned_error */
};

/* Starts each driver function. The lock is held until it returns. */
#define ENTER(traits)                                                                                        \
    __attribute__((cleanup(leave_call))) const CUresult entered = enter_call(__func__, traits);              \
    if (entered != CUDA_SUCCESS)                                                                             \
    return entered
CUresult enter_call(const char *function, unsigned traits);
void leave_call(const CUresult *entered);

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        const CUresult tried = (call);                                                                       \
        if (tried != CUDA_SUCCESS)                                                                           \
            return tried;                                                                                    \
    } while (0)

struct caller {
    const char *activity;    /* for messages: the call, or what the engine is running */
    const char *instruction; /* for messages: the access that is being judged, if any */
    CUresult planned_error;
    bool is_in_runtime;
    bool is_in_callback;
    bool is_engine;
};
extern _Thread_local struct caller caller;

PRINTF(1) void say(const char *format, ...);
PRINTF(1) noreturn void misuse(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : misuse(__VA_ARGS__))
/* For what the stand-in itself needs of the system. */
#define MUST(condition) REQUIRE(condition, "%s failed: errno %d", #condition, errno)

/* A handle points to a struct that starts with one of these. It is never freed, so a stale one is noticed. */
enum tag { DESTROYED = 0x5a1d0000, EVENT, GRAPH, EXECUTABLE, USER_OBJECT, MODULE, KERNEL, HANDLE };
void *checked(const void *handle, enum tag tag, const char *noun);
/* Zeroed memory for such a struct, which leak checkers know to be kept on purpose. */
void *undying(size_t bytes);

void count(enum stand_in_resource resource, long change);
void check_leaks_at_exit(void);
/* Counts the call, and returns the error planned for it, if any. */
CUresult consult_plan(const char *function, bool undoes);

/* These need no lock. */
void *zeroed(size_t bytes);
uint64_t now(void);
void start_thread(void *(*run)(void *), const char *name);

static inline size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

static inline size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline bool fits(size_t offset, size_t bytes, size_t within) {
    return offset <= within && bytes <= within - offset;
}
