/* How far the GPU has come through a series of calls, told by events, which cost it nothing. All functions
 * need the GPU's context. */
#pragma once

#include <pthread.h>

#include "device/gpu.h"

enum { CQ_MILESTONES = 64 };

struct cq_progress {
    const struct cq_driver *driver;
    void *latest;            /* an event after the latest call */
    _Atomic uint64_t queued; /* raised once that has been recorded */
    _Atomic uint64_t finished;

    /* A busy stream may never reach its latest call, so some calls get an event of their own. */
    pthread_mutex_t lock;
    struct {
        void *event;
        uint64_t call;
    } milestone[CQ_MILESTONES];
    uint64_t milestones_set, milestones_passed;
    uint64_t next_milestone_call, next_milestone_time;
};

/* It must be destroyed in any case. */
cliq_status cq_progress_create(struct cq_progress *progress, const struct cq_driver *driver);
void cq_progress_destroy(struct cq_progress *progress);

/* Counts a call that has just been queued on `stream`, after all earlier ones. One thread at a time. */
cliq_status cq_progress_mark(struct cq_progress *progress, void *stream);
/* Updates `finished`, and returns it. Calls are numbered from 1. */
uint64_t cq_progress_update(struct cq_progress *progress);
