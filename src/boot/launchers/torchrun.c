/* torchrun. Its own store listens on MASTER_PORT, and it has no secret to share. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>

#include "boot/launchers/kind.h"

static bool applies(const struct cq_origin *marker) {
    return !cq_came_through_slurm(marker);
}

static cliq_status find_seat(struct cq_seat *seat) {
    /* Jobs that share a store differ in their run id, and the others in their port. */
    static const char *const identity[] = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR",
                                           "MASTER_PORT", NULL};
    CQ_TRY(cq_seat_from_variables(seat, "torchrun", "RANK", "WORLD_SIZE"));
    if (cq_variable_number("LOCAL_WORLD_SIZE") != seat->size)
        return cq_seat_at_host("torchrun", identity, getenv("MASTER_ADDR") ? getenv("MASTER_ADDR") : "",
                               seat->rank == 0, seat);
    cq_id_from_variables(identity, &seat->id);
    return CLIQ_OK;
}

/* At SIGTERM the agent stops its workers, and does not restart them. */
static cliq_status end_job(const struct cq_ending *ending) {
    (void)ending;
    const pid_t agent = cq_origin_of(cq_torchrun.marker).giver;
    if (agent <= 0)
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "torchrun is not among this process's ancestors in /proc");
    return kill(agent, SIGTERM) == 0 ? CLIQ_OK : cq_fail_system(errno, "signal torchrun");
}

const struct cq_launcher cq_torchrun = {"TORCHELASTIC_RUN_ID", {"LOCAL_RANK"}, applies, find_seat, end_job};
