#include "device/reaper.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/shared.h"
#include "base/worker.h"

/* A rank that always runs ahead is never idle, so after a while new calls are held back for its streams to
 * drain. That is in vain if a call is waiting for one of those, so each try doubles the wait before the next.
 */
#define FIRST_WAIT (300 * CQ_MILLISECOND)
#define HOLD_TIME (250 * CQ_MILLISECOND)

struct cq_reaper {
    const struct cq_gpu *gpu;
    struct cq_worker worker;
    pthread_rwlock_t queueing;
    pthread_mutex_t lock; /* for the queuers, and for numbering */
    struct cq_queuer *queuers;
    uint64_t posted;
    _Atomic uint64_t done;
};

struct release {
    struct cq_task task;
    struct cq_reaper *reaper;
    void (*release)(void *);
    void *address;
    size_t host_bytes;
};

cliq_status cq_reaper_create(const struct cq_gpu *gpu, struct cq_reaper **reaper) {
    if (!(*reaper = malloc(sizeof **reaper)))
        return cq_fail_memory("a GPU's record");
    **reaper = (struct cq_reaper){gpu, CQ_IDLE_WORKER, PTHREAD_RWLOCK_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
    return CLIQ_OK;
}

void cq_reaper_destroy(struct cq_reaper *reaper) {
    if (reaper)
        cq_worker_stop(&reaper->worker);
    free(reaper);
}

void cq_reaper_add_queuer(struct cq_reaper *reaper, struct cq_queuer *queuer) {
    pthread_mutex_lock(&reaper->lock);
    queuer->next = reaper->queuers;
    reaper->queuers = queuer;
    pthread_mutex_unlock(&reaper->lock);
}

void cq_reaper_remove_queuer(struct cq_reaper *reaper, const struct cq_queuer *queuer) {
    pthread_mutex_lock(&reaper->lock);
    struct cq_queuer **link = &reaper->queuers;
    while (*link && *link != queuer)
        link = &(*link)->next;
    if (*link)
        *link = queuer->next;
    pthread_mutex_unlock(&reaper->lock);
}

void cq_reaper_hold(struct cq_reaper *reaper) {
    pthread_rwlock_rdlock(&reaper->queueing);
}

void cq_reaper_let_go(struct cq_reaper *reaper) {
    pthread_rwlock_unlock(&reaper->queueing);
}

static bool all_idle_within(struct cq_reaper *reaper, uint64_t span) {
    for (const uint64_t deadline = cq_deadline(span);; cq_nap(CQ_MILLISECOND)) {
        bool do_all = true;
        pthread_mutex_lock(&reaper->lock);
        for (const struct cq_queuer *queuer = reaper->queuers; do_all && queuer; queuer = queuer->next)
            do_all = queuer->is_idle(queuer->context);
        pthread_mutex_unlock(&reaper->lock);
        if (do_all || cq_now() >= deadline)
            return do_all;
    }
}

static void release_when_safe(const struct release *release) {
    struct cq_reaper *reaper = release->reaper;
    uint64_t wait = FIRST_WAIT;
    for (bool is_safe = false; !is_safe;) {
        const bool seems_safe = all_idle_within(reaper, wait);
        wait *= seems_safe ? 1 : 2;
        pthread_rwlock_wrlock(&reaper->queueing);
        is_safe = all_idle_within(reaper, seems_safe ? CQ_MILLISECOND : HOLD_TIME);
        if (is_safe)
            release->release(release->address);
        pthread_rwlock_unlock(&reaper->queueing);
    }
}

static void run_release(struct cq_task *task) {
    struct release *release = (struct release *)task;
    struct cq_visit visit;
    if (cq_gpu_enter(release->reaper->gpu, &visit) == CLIQ_OK) {
        release_when_safe(release);
        cq_gpu_leave(&visit);
    }
    if (release->host_bytes)
        cq_shared_unmap(release->address, release->host_bytes);
    release->reaper->done++;
    free(release);
}

uint64_t cq_reaper_post(struct cq_reaper *reaper, void (*release)(void *), void *address, size_t host_bytes) {
    struct release *task =
        cq_worker_start(&reaper->worker, "cliq-reaper") == CLIQ_OK ? malloc(sizeof *task) : NULL;
    if (!task)
        return 0;
    *task = (struct release){{.run = run_release}, reaper, release, address, host_bytes};
    pthread_mutex_lock(&reaper->lock);
    const uint64_t number = ++reaper->posted;
    cq_worker_post(&reaper->worker, &task->task);
    pthread_mutex_unlock(&reaper->lock);
    return number;
}

bool cq_reaper_has_done(const struct cq_reaper *reaper, uint64_t number) {
    return atomic_load(&reaper->done) >= number;
}

void cq_release_later(const struct cq_gpu *gpu, void (*release)(void *), void *address) {
    struct cq_visit visit;
    if (!cq_reaper_post(gpu->reaper, release, address, 0) && cq_gpu_enter(gpu, &visit) == CLIQ_OK) {
        release(address);
        cq_gpu_leave(&visit);
    }
}
