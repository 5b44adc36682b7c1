/* Waiting for memory to change: spin, then yield, then sleep. Works between processes. */
#pragma once

#include <stdatomic.h>

#include "base/clock.h"
#include "base/common.h"

/* Sleeps while `*word` is `expected`, for at most `span`; may end early. */
void cq_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t span);
void cq_futex_wake(_Atomic uint32_t *word);

CQ_INLINE void cq_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* Where waiters sleep. Bit 0 says that one may be asleep; the other bits count rings.
 *
 * Invariant: no waiter sleeps through the change that it waits for. A waiter sets the bit, fences, and tests
 * its condition again; a ringer changes the condition, fences, and tests the bit. One sees the other. */
typedef struct {
    _Atomic uint32_t word;
} cq_bell;

void cq_bell_wake(cq_bell *bell, uint32_t seen);

CQ_INLINE void cq_bell_ring(cq_bell *bell) {
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t seen = atomic_load_explicit(&bell->word, memory_order_relaxed);
    if (CQ_UNLIKELY(seen & 1))
        cq_bell_wake(bell, seen);
}

/* How long a wait keeps the processor, counted from its start. */
struct cq_patience {
    uint64_t spin_until;
    uint64_t yield_until;
    _Atomic uint64_t *long_wait; /* if not NULL and 0, gets the start of a wait that outlasts the spinning */
};

/* Returns CLIQ_PENDING to go on waiting; anything else ends the wait with that status. */
typedef cliq_status cq_poll_fn(void *context);

/* Polls until there is an answer, or returns CLIQ_PENDING after `span`. Polls at least once. */
cliq_status cq_wait(cq_bell *bell, const struct cq_patience *patience, uint64_t span, cq_poll_fn *poll,
                    void *context);
