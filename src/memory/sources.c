#include "memory/sources.h"

#include "base/log.h"

bool cq_source_may_map(const struct cq_reach *reach) {
    return cq_reach_group(reach)->seat.settings.value[CQ_SET_GPU_STAGING] != CQ_STAGE_ON_HOST;
}

/* The driver cannot be asked beforehand: a peer's GPU may be hidden from this process, or be a MIG instance.
 */
cliq_status cq_source_excuse(const struct cq_reach *reach, int rank, cliq_status status) {
    const struct cq_group *group = cq_reach_group(reach);
    if (status == CLIQ_OK)
        reach->findings->reached |= cq_rank_bit(rank);
    if (status != CLIQ_ERR_DEVICE || ((reach->on_gpu | reach->findings->reached) & cq_rank_bit(rank)))
        return status;
    cq_log(&group->seat.settings, group->rank, "the memory of rank %d is out of reach: %s", rank, cq_error());
    return CLIQ_OK;
}

cliq_status cq_source_conclude(struct cq_region *region, const struct cq_reach *reach, cliq_status own) {
    bool has_all = cq_source_may_map(reach);
    for (int rank = 0; rank < region->parts; rank++)
        has_all = has_all && region->part[rank];
    CQ_TRY(cq_reach_agree(reach, own));
    return cq_reach_all_say(reach, has_all, &region->is_whole);
}
