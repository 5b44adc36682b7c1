#include "boot/ending.h"

#include "base/clock.h"
#include "boot/fault.h"
#include "boot/launcher.h"

/* Most launchers kill at once, so the other ranks first get this long to report the reason. */
#define LAST_WORDS CQ_SECOND

static void await_last_words(const struct cq_group *group) {
    const uint64_t deadline = cq_deadline(LAST_WORDS);
    for (int rank = 0; rank < group->size; rank++) {
        while (rank != group->rank && !cq_is_gone(group, rank) && cq_now() < deadline)
            cq_nap(CQ_MILLISECOND);
    }
}

cliq_status cq_end_job(const struct cq_group *group, int code) {
    if (!cq_launcher_gives_grace())
        await_last_words(group);
    const cliq_status status = cq_launcher_end_job(code, cq_fault(group)->message);
    if (status != CLIQ_OK)
        return CQ_FAIL(status, "the communicator is aborted, but the job goes on: %s", cq_error());
    return CLIQ_OK;
}
