/* Each rank's keeper: a sleeping thread whose existence shows that the rank is alive.
 *
 * It owns the rank's `life`, a robust futex, which the kernel marks as the thread dies. That happens before a
 * process's memory is torn down, long before its sockets close, and needs no process ids. Each keeper sleeps
 * on the life of the next living rank, and rouses everybody when that ends. */
#pragma once

#include "boot/group.h"

/* A job that the keeper does whenever it is roused; returns the time until it is due again. */
struct cq_chore {
    uint64_t (*run)(void *context);
    void *context;
    const struct cq_chore *next; /* the keeper's own */
};

/* Returns once the rank counts as alive. */
cliq_status cq_keeper_start(struct cq_group *group);
/* Adds a chore, which must stay valid until the keeper has stopped. */
void cq_keeper_assign(struct cq_group *group, struct cq_chore *chore);
/* Has the keeper raise the overseer's error as a fault. After the second call it is no longer asked. */
void cq_keeper_oversee(struct cq_group *group, struct cq_overseer overseer);
void cq_keeper_end_oversight(struct cq_group *group);
void cq_keeper_stop(struct cq_group *group);
