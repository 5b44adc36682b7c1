#include "memory/reach.h"

#include "boot/meet.h"

cliq_status cq_reach_create(struct cq_reach *reach, struct cq_mailbox *mailbox, struct cq_gpu *gpu) {
    size_t granularity[CQ_MAX_RANKS];
    *reach = (struct cq_reach){.mailbox = mailbox, .gpu = gpu};
    CQ_TRY(cq_gather_small(mailbox->group, &gpu->granularity, sizeof *granularity, granularity));
    for (int rank = 0; rank < mailbox->group->size; rank++)
        reach->granularity = cq_max(reach->granularity, granularity[rank]);
    return CLIQ_OK;
}

void cq_reach_destroy(struct cq_reach *reach) {
    *reach = (struct cq_reach){0};
}
