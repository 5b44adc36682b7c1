#include "base/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The rank that ought to ring may be stopped or killed first, so sleepers also look for themselves. */
#define LONGEST_SLEEP (100 * CQ_MILLISECOND)

void cq_futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t span) {
    struct timespec length = cq_timespec(span);
    syscall(SYS_futex, word, FUTEX_WAIT, expected, span == CQ_NEVER ? NULL : &length, NULL, 0);
}

void cq_futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void cq_bell_wake(cq_bell *bell, uint32_t seen) {
    /* If the exchange fails, another ringer has cleared the bit and wakes everybody. */
    if (atomic_compare_exchange_strong(&bell->word, &seen, seen + 1))
        cq_futex_wake(&bell->word);
}

cliq_status cq_wait(cq_bell *bell, const struct cq_patience *patience, uint64_t span, cq_poll_fn *poll,
                    void *context) {
    cliq_status status = poll(context);
    if (status != CLIQ_PENDING || span == 0)
        return status;

    const uint64_t start = cq_now();
    uint64_t waited = 0;
    uint64_t next_yield = patience->spin_until;
    /* The last poll follows the last look at the clock: a waiter that was itself stopped blames nobody. */
    while (waited < span) {
        if (waited >= patience->spin_until && patience->long_wait && !*patience->long_wait)
            atomic_store_explicit(patience->long_wait, start, memory_order_relaxed);
        if (waited < cq_min(next_yield, patience->yield_until) || waited < patience->spin_until) {
            cq_relax();
        } else if (waited < patience->yield_until) {
            /* A yield delays the answer, so it spins in between, unless another thread has taken that time.
             */
            next_yield = waited + patience->spin_until / 4;
            sched_yield();
        } else {
            uint32_t armed = atomic_fetch_or(&bell->word, 1) | 1;
            atomic_thread_fence(memory_order_seq_cst);
            if ((status = poll(context)) != CLIQ_PENDING)
                return status;
            cq_futex_wait(&bell->word, armed, span - waited < LONGEST_SLEEP ? span - waited : LONGEST_SLEEP);
        }
        waited = cq_now() - start;
        if ((status = poll(context)) != CLIQ_PENDING)
            return status;
    }
    return CLIQ_PENDING;
}
