#include "engine.h"

#include <stdlib.h>
#include <sys/prctl.h>
#include <xmmintrin.h>

#include "callbacks.h"
#include "contexts.h"
#include "faults.h"
#include "ranges.h"
#include "settings.h"
#include "streams.h"

enum { MOST_STEPS_IN_TURN = 4, DEFAULT_MXCSR = 0x1f80 };

static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static bool is_dozing;

uint64_t draw_lot(void) {
    static uint64_t state;
    state = state * 6364136223846793005U + 2 * settings.seed + 1442695040888963407U;
    return state >> 33;
}

void wake_engine(void) {
    if (is_dozing)
        ring_bell();
    is_dozing = false;
    pthread_cond_signal(&has_work);
}

static bool advance(CUstream stream) {
    bool has_advanced = false;
    for (int steps = 0; stream->first && steps < MOST_STEPS_IN_TURN; steps++) {
        caller.activity = stream->first->name;
        const enum progress progress = stream->first->step(stream->first);
        has_advanced |= progress != STUCK;
        if (progress != FINISHED)
            break;
        retire_first_task(stream);
    }
    return has_advanced;
}

/* Returns whether any stream has work. */
static bool free_closed_streams(void) {
    bool is_busy = false;
    for (CUstream *link = &all_streams, stream; (stream = *link);) {
        is_busy |= stream->first != NULL;
        if (stream->is_closed && !stream->first) {
            *link = stream->next;
            free(stream);
        } else {
            link = &stream->next;
        }
    }
    return is_busy;
}

static void report_stall(void) {
    caller.activity = "a stall";
    for (CUstream stream = all_streams; stream; stream = stream->next) {
        const struct task *task = stream->first;
        if (!task)
            continue;
        say("stream %p of device %d holds %u launches, and is at %s", (void *)stream,
            stream->context->ordinal, stream->launches, task->name);
        if (task->awaited && find_range(task->awaited))
            say("  it waits for the word at %p, which is %#lx", task->awaited,
                *(const uint64_t *)((uintptr_t)task->awaited / 8 * 8));
    }
    for (int ordinal = 0; context_of(ordinal); ordinal++) {
        if (context_of(ordinal)->obstruction)
            say("a thread waits in %s, and holds up all launches on device %d",
                context_of(ordinal)->obstruction, ordinal);
    }
}

/* The host's stores ring no bell, so the engine also looks again by itself: soon at first, then less often.
 */
static void doze(uint32_t rings_heard, uint64_t stuck_for) {
    is_dozing = true;
    pthread_mutex_unlock(&driver_lock);
    await_bell(rings_heard, least(30 * MICROSECOND + stuck_for / 4, 1000 * MICROSECOND));
    pthread_mutex_lock(&driver_lock);
    is_dozing = false;
}

/* Hiding and showing much memory is slow, so it gets about a twentieth of the time. */
static void await_work(void) {
    static uint64_t next_hiding;
    const struct timespec until = {(time_t)(next_hiding / SECOND), (long)(next_hiding % SECOND)};
    while (now() < next_hiding) {
        pthread_cond_clockwait(&has_work, &driver_lock, CLOCK_MONOTONIC, &until);
        if (free_closed_streams())
            return;
    }
    const uint64_t start = now();
    hide_device_memory(true);
    next_hiding = start + 40 * (now() - start);
    while (!free_closed_streams())
        pthread_cond_wait(&has_work, &driver_lock);
    hide_device_memory(false);
}

static void *run_engine(void *unused) {
    uint64_t stuck_since = 0;
    bool has_reported = false;
    caller.is_engine = true;
    _mm_setcsr(DEFAULT_MXCSR);
    prctl(PR_SET_TIMERSLACK, 10 * MICROSECOND);
    explain_faults();
    pthread_mutex_lock(&driver_lock);

    for (;;) {
        if (!free_closed_streams())
            await_work();
        const uint32_t rings_heard = count_rings();
        bool has_advanced = false;
        for (CUstream stream = all_streams; stream; stream = stream->next)
            has_advanced |= advance(stream);
        if (has_advanced) {
            ring_bell();
            stuck_since = 0;
            has_reported = false;
        } else if (!stuck_since) {
            stuck_since = now();
        } else {
            if (!has_reported && (has_reported = now() - stuck_since > settings.patience))
                report_stall();
            doze(rings_heard, now() - stuck_since);
        }
    }
    return unused;
}

void start_engine(void) {
    start_thread(run_engine, "stand-in engine");
    start_callbacks();
}
