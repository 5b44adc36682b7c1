/* `cliq run`, which gives each rank the job's random id in its environment. */
#include "boot/job.h"
#include "boot/launchers/kind.h"

static bool applies(const struct cq_origin *marker) {
    return !cq_came_through_slurm(marker);
}

static cliq_status find_seat(struct cq_seat *seat) {
    if (!cq_job_id(&seat->id) || cq_seat_from_variables(seat, "", "CLIQ_RANK", "CLIQ_SIZE") != CLIQ_OK)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "CLIQ_JOB, CLIQ_RANK and CLIQ_SIZE do not describe a job; leave them to `cliq run`");
    return CLIQ_OK;
}

static cliq_status end_job(const struct cq_ending *ending) {
    struct cq_settings settings;
    cq_settings_read(&settings);
    const struct cq_job_rank own = cq_job_own_rank(&settings);
    if (!cq_job_notify(CQ_ABORTED_JOB, &own, ending->code))
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "`cliq run` cannot be reached");
    return CLIQ_OK;
}

const struct cq_launcher cq_cliq_run = {"CLIQ_JOB", {"CLIQ_RANK"}, applies, find_seat, end_job};
