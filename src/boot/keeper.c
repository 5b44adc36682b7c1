#include "boot/keeper.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/thread.h"
#include "boot/fault.h"

#define OVERSIGHT_PERIOD (10 * CQ_MILLISECOND)

enum state { STARTING, RUNNING, FAILED, STOPPING, STOPPED };

struct cq_keeper {
    struct cq_group *group;
    pthread_t thread;
    _Atomic uint32_t state;
    int start_error;
    _Atomic(const struct cq_chore *) chores;
    _Atomic(_Atomic uint32_t *) watched; /* the life on which it sleeps */
    _Atomic uint32_t laps;

    pthread_mutex_t overseer_lock;
    struct cq_overseer overseer;
    struct cq_chore oversight;

    /* The kernel reads these as the thread exits. The futex is used directly, not through a pthread mutex, so
     * that a peer can test it with one load and can be woken from waiting on it. */
    struct robust_list_head robust_head;
    struct robust_list robust_entry;
};

static int claim_life(struct cq_keeper *keeper, _Atomic uint32_t *life) {
    keeper->robust_entry.next = &keeper->robust_head.list;
    keeper->robust_head.list.next = &keeper->robust_entry;
    keeper->robust_head.futex_offset = (long)((uintptr_t)life - (uintptr_t)&keeper->robust_entry);
    if (syscall(SYS_set_robust_list, &keeper->robust_head, sizeof keeper->robust_head) != 0)
        return errno;
    atomic_store(life, (uint32_t)syscall(SYS_gettid) | FUTEX_WAITERS);
    return 0;
}

/* The next rank that has not died, which may be the keeper's own. Counts the dead that it passes. */
static _Atomic uint32_t *next_life(const struct cq_group *group, uint32_t *value, int *passed) {
    for (*passed = 0;; ++*passed) {
        _Atomic uint32_t *life = &cq_member(group, (group->rank + 1 + *passed) % group->size)->life;
        *value = atomic_load(life);
        if (!(*value & FUTEX_OWNER_DIED))
            return life;
    }
}

static void *keep(void *argument) {
    struct cq_keeper *keeper = argument;
    const struct cq_group *group = keeper->group;
    _Atomic uint32_t *own_life = &cq_member(group, group->rank)->life;
    atomic_store(&keeper->watched, own_life);
    keeper->start_error = claim_life(keeper, own_life);
    atomic_store(&keeper->state, keeper->start_error ? FAILED : RUNNING);
    cq_futex_wake(&keeper->state);

    for (int announced = 0; atomic_load(&keeper->state) == RUNNING;) {
        uint32_t value;
        int dead;
        _Atomic uint32_t *life = next_life(group, &value, &dead);
        atomic_store(&keeper->watched, life);
        if (dead > announced)
            cq_group_rouse(group);
        announced = dead;
        uint64_t rest = CQ_NEVER;
        for (const struct cq_chore *chore = atomic_load(&keeper->chores); chore; chore = chore->next)
            rest = cq_min(rest, chore->run(chore->context));
        cq_futex_wait(life, value, rest);
        atomic_fetch_add(&keeper->laps, 1);
    }
    atomic_store(&keeper->state, STOPPED);
    return NULL;
}

/* A wake-up is lost if it comes just before the keeper sleeps, so it is repeated until the keeper stirs. */
static void nudge(struct cq_keeper *keeper) {
    const uint32_t laps = atomic_load(&keeper->laps);
    while (atomic_load(&keeper->laps) == laps && atomic_load(&keeper->state) != STOPPED) {
        cq_futex_wake(atomic_load(&keeper->watched));
        cq_nap(10 * CQ_MICROSECOND);
    }
}

cliq_status cq_keeper_start(struct cq_group *group) {
    struct cq_keeper *keeper = calloc(1, sizeof *keeper);
    if (!keeper)
        return cq_fail_memory("a thread");
    keeper->group = group;
    pthread_mutex_init(&keeper->overseer_lock, NULL);
    cliq_status status = cq_thread_start("cliq-keeper", keep, keeper, &keeper->thread);
    while (status == CLIQ_OK && atomic_load(&keeper->state) == STARTING)
        cq_futex_wait(&keeper->state, STARTING, CQ_NEVER);
    if (status == CLIQ_OK && keeper->start_error) {
        pthread_join(keeper->thread, NULL);
        status = cq_fail_system(keeper->start_error, "register a robust futex");
    }
    if (status == CLIQ_OK)
        group->keeper = keeper;
    else
        free(keeper);
    return status;
}

void cq_keeper_assign(struct cq_group *group, struct cq_chore *chore) {
    chore->next = atomic_load(&group->keeper->chores);
    while (!atomic_compare_exchange_weak(&group->keeper->chores, &chore->next, chore)) {
    }
    nudge(group->keeper);
}

static uint64_t oversee(void *context) {
    struct cq_keeper *keeper = context;
    pthread_mutex_lock(&keeper->overseer_lock);
    const struct cq_overseer overseer = keeper->overseer;
    const cliq_status status = overseer.check ? overseer.check(overseer.context) : CLIQ_OK;
    if (status != CLIQ_OK)
        cq_raise(keeper->group, status, -1, 0, "%s", cq_error());
    pthread_mutex_unlock(&keeper->overseer_lock);
    return overseer.check && status == CLIQ_OK ? OVERSIGHT_PERIOD : CQ_NEVER;
}

void cq_keeper_oversee(struct cq_group *group, struct cq_overseer overseer) {
    group->keeper->overseer = overseer;
    group->keeper->oversight = (struct cq_chore){oversee, group->keeper};
    cq_keeper_assign(group, &group->keeper->oversight);
}

void cq_keeper_end_oversight(struct cq_group *group) {
    pthread_mutex_lock(&group->keeper->overseer_lock);
    group->keeper->overseer = (struct cq_overseer){0};
    pthread_mutex_unlock(&group->keeper->overseer_lock);
}

void cq_keeper_stop(struct cq_group *group) {
    struct cq_keeper *keeper = group->keeper;
    if (!keeper)
        return;
    atomic_store(&keeper->state, STOPPING);
    while (atomic_load(&keeper->state) != STOPPED)
        nudge(keeper);
    pthread_join(keeper->thread, NULL);
    free(keeper);
    group->keeper = NULL;
}
