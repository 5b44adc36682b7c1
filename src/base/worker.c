#include "base/worker.h"

#include "base/error.h"
#include "base/thread.h"

/* Called under the lock, which it drops meanwhile. */
static bool run_next(struct cq_worker *worker) {
    struct cq_task *task = worker->first;
    if (!task || worker->is_busy)
        return false;
    worker->first = task->next;
    worker->is_busy = true;
    pthread_mutex_unlock(&worker->lock);
    task->run(task);
    pthread_mutex_lock(&worker->lock);
    worker->is_busy = false;
    worker->unfinished--;
    pthread_cond_broadcast(&worker->changed);
    return true;
}

static void *work(void *argument) {
    struct cq_worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    while (!worker->is_stopping || worker->unfinished) {
        if (!run_next(worker))
            pthread_cond_wait(&worker->changed, &worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

cliq_status cq_worker_start(struct cq_worker *worker, const char *name) {
    cliq_status status = CLIQ_OK;
    pthread_mutex_lock(&worker->lock);
    if (worker->is_stopping)
        status = CQ_FAIL(CLIQ_ERR_ARGUMENT, "the communicator has been freed");
    else if (!worker->has_thread)
        worker->has_thread = (status = cq_thread_start(name, work, worker, &worker->thread)) == CLIQ_OK;
    pthread_mutex_unlock(&worker->lock);
    return status;
}

void cq_worker_post(struct cq_worker *worker, struct cq_task *task) {
    task->next = NULL;
    pthread_mutex_lock(&worker->lock);
    *(worker->first ? &worker->last->next : &worker->first) = task;
    worker->last = task;
    worker->unfinished++;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_broadcast(&worker->changed);
}

void cq_worker_help(struct cq_worker *worker, const atomic_bool *is_done) {
    pthread_mutex_lock(&worker->lock);
    while (!atomic_load(is_done) && run_next(worker)) { /* tested under the lock, so no later task is begun */
    }
    pthread_mutex_unlock(&worker->lock);
}

void cq_worker_drain(struct cq_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    while (worker->unfinished) {
        if (!run_next(worker))
            pthread_cond_wait(&worker->changed, &worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
}

void cq_worker_stop(struct cq_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    worker->is_stopping = true;
    const bool has_thread = worker->has_thread;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_broadcast(&worker->changed);
    if (has_thread)
        pthread_join(worker->thread, NULL);
}

bool cq_is_worker_thread(struct cq_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    const bool is_it = worker->has_thread && pthread_equal(worker->thread, pthread_self());
    pthread_mutex_unlock(&worker->lock);
    return is_it;
}
