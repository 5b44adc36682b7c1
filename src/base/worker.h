/* A queue of tasks that run one at a time, in order, on a thread that is started when first needed. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/common.h"

struct cq_task {
    struct cq_task *next;
    void (*run)(struct cq_task *task); /* may free the task */
};

struct cq_worker {
    _Atomic size_t unfinished; /* seeing 0 (acquire) shows all that the tasks did */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct cq_task *first, *last;
    bool is_busy, has_thread, is_stopping;
    pthread_t thread;
};

#define CQ_IDLE_WORKER                                                                                       \
    ((struct cq_worker){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER})

/* Does nothing the second time. Fails once the worker has been stopped. */
cliq_status cq_worker_start(struct cq_worker *worker, const char *name);
/* After a successful start. */
void cq_worker_post(struct cq_worker *worker, struct cq_task *task);
/* Runs tasks on the calling thread, which saves waking the worker's, until `*is_done` or none is free to run.
 */
void cq_worker_help(struct cq_worker *worker, const atomic_bool *is_done);
/* Helps until no task is left. */
void cq_worker_drain(struct cq_worker *worker);
/* Lets the queued tasks run, then ends the thread. */
void cq_worker_stop(struct cq_worker *worker);
bool cq_is_worker_thread(struct cq_worker *worker);
