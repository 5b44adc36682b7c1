#include "device/progress.h"

#include "base/clock.h"

enum { CALLS_BETWEEN_MILESTONES = 32 };
#define TIME_BETWEEN_MILESTONES (50 * CQ_MILLISECOND)

cliq_status cq_progress_create(struct cq_progress *progress, const struct cq_driver *driver) {
    *progress = (struct cq_progress){.driver = driver, .lock = PTHREAD_MUTEX_INITIALIZER};
    return driver->create_event(&progress->latest);
}

void cq_progress_destroy(struct cq_progress *progress) {
    if (progress->latest)
        progress->driver->destroy_event(progress->latest);
    for (int i = 0; i < CQ_MILESTONES && progress->milestone[i].event; i++)
        progress->driver->destroy_event(progress->milestone[i].event);
}

/* Called under the lock. */
static void pass_milestones(struct cq_progress *progress) {
    for (; progress->milestones_passed < progress->milestones_set; progress->milestones_passed++) {
        const size_t oldest = progress->milestones_passed % CQ_MILESTONES;
        if (progress->driver->is_event_pending(progress->milestone[oldest].event))
            return;
        progress->finished = cq_max(progress->finished, progress->milestone[oldest].call);
    }
}

static cliq_status set_milestone(struct cq_progress *progress, uint64_t call, void *stream) {
    pthread_mutex_lock(&progress->lock);
    pass_milestones(progress);
    const bool has_room = progress->milestones_set - progress->milestones_passed < CQ_MILESTONES;
    pthread_mutex_unlock(&progress->lock);
    if (!has_room)
        return CLIQ_OK;

    const size_t next = progress->milestones_set % CQ_MILESTONES;
    if (!progress->milestone[next].event)
        CQ_TRY(progress->driver->create_event(&progress->milestone[next].event));
    CQ_TRY(progress->driver->record_event(progress->milestone[next].event, stream, false));
    pthread_mutex_lock(&progress->lock);
    progress->milestone[next].call = call;
    progress->milestones_set++;
    pthread_mutex_unlock(&progress->lock);
    return CLIQ_OK;
}

cliq_status cq_progress_mark(struct cq_progress *progress, void *stream) {
    CQ_TRY(progress->driver->record_event(progress->latest, stream, false));
    const uint64_t call = ++progress->queued;
    const uint64_t now = cq_now();
    if (call < progress->next_milestone_call && now < progress->next_milestone_time)
        return CLIQ_OK;
    progress->next_milestone_call = call + CALLS_BETWEEN_MILESTONES;
    progress->next_milestone_time = now + TIME_BETWEEN_MILESTONES;
    return set_milestone(progress, call, stream);
}

uint64_t cq_progress_update(struct cq_progress *progress) {
    const uint64_t queued = progress->queued;
    if (progress->finished == queued)
        return queued;
    pthread_mutex_lock(&progress->lock);
    if (progress->driver->is_event_pending(progress->latest))
        pass_milestones(progress);
    else
        progress->finished = cq_max(progress->finished, queued);
    pthread_mutex_unlock(&progress->lock);
    return progress->finished;
}
