#include "boot/launcher.h"

#include <stdlib.h>

#include "base/parse.h"
#include "boot/job.h"

static cliq_status seat_from_cliq_run(struct cq_seat *seat) {
    const uint64_t rank = seat->settings.value[CQ_SET_RANK];
    const uint64_t size = seat->settings.value[CQ_SET_SIZE];
    if (!cq_job_id(&seat->id) || rank == CQ_UNSET || size == CQ_UNSET || rank >= size)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "CLIQ_JOB, CLIQ_RANK and CLIQ_SIZE do not describe a job; leave them to `cliq run`");
    seat->rank = (int)rank;
    seat->size = (int)size;
    return CLIQ_OK;
}

/* Each of several processes taking itself for the whole job would be a silently wrong answer. */
static cliq_status refuse_other_launchers(void) {
    static const char *const sizes[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS",
                                        "WORLD_SIZE"};
    for (size_t i = 0; i < CQ_COUNT_OF(sizes); i++) {
        const char *text = getenv(sizes[i]);
        uint64_t size;
        if (text && cq_parse_number(text, &size) && size > 1)
            return CQ_FAIL(
                CLIQ_ERR_UNSUPPORTED,
                "%s shows another launcher; use `cliq run`, or cliq_id_create and cliq_comm_create",
                sizes[i]);
    }
    return CLIQ_OK;
}

cliq_status cq_launcher_find_seat(struct cq_seat *seat) {
    if (cq_setting_text(CQ_SET_JOB) || cq_setting_text(CQ_SET_RANK) || cq_setting_text(CQ_SET_SIZE))
        return seat_from_cliq_run(seat);
    CQ_TRY(refuse_other_launchers());
    seat->rank = 0;
    seat->size = 1;
    return cq_id_random(&seat->id);
}
