#include "memory/reach.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/machine.h"
#include "boot/meet.h"
#include "memory/lookout.h"

struct row {
    unsigned char uuid[16];
    uint64_t process;
    uint32_t granularity;
    bool has_vmm, has_multicast, has_fabric;
};

/* Ranks in different pid namespaces may have the same pid, and a forked child has the same secret. */
static cliq_status name_process(uint64_t *name) {
    static _Atomic uint64_t secret;
    uint64_t fresh;
    CQ_TRY(cq_random_bytes(&fresh, sizeof fresh));
    atomic_compare_exchange_strong(&secret, &(uint64_t){0}, fresh);
    *name = atomic_load(&secret) ^ (uint64_t)getpid();
    return CLIQ_OK;
}

static bool share_gpu(const struct row *a, const struct row *b) {
    return memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

static cliq_status rule_on_multicast(const struct cq_reach *reach, const struct row *rows) {
    const struct cq_group *group = cq_reach_group(reach);
    if (group->seat.settings.value[CQ_SET_MULTICAST] == CQ_MULTICAST_OFF)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "CLIQ_MULTICAST is off");
    if (group->seat.settings.value[CQ_SET_GPU_STAGING] == CQ_STAGE_ON_HOST)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "CLIQ_GPU_STAGING is host");
    for (int rank = 0; rank < reach->size; rank++) {
        if (!rows[rank].has_multicast)
            return CQ_FAIL(
                CLIQ_ERR_UNSUPPORTED,
                "the GPU of rank %d does not support it; that takes NVSwitches, sm_90 and CUDA 12.3 "
                "or later",
                rank);
        for (int other = 0; other < rank; other++) {
            if (share_gpu(&rows[rank], &rows[other]))
                return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                               "rank %d and rank %d share a GPU, which can join a multicast object only once",
                               other, rank);
        }
    }
    return reach->size > 1 ? CLIQ_OK : CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "the communicator has only one rank");
}

static void read_rows(struct cq_reach *reach, const struct row *rows) {
    reach->has_vmm = reach->has_fabric = true;
    for (int rank = 0; rank < reach->size; rank++) {
        reach->granularity = cq_max(reach->granularity, rows[rank].granularity);
        reach->has_vmm &= rows[rank].has_vmm;
        reach->has_fabric &= rows[rank].has_fabric;
        reach->on_gpu |= share_gpu(&rows[rank], &rows[reach->rank]) ? cq_rank_bit(rank) : 0;
        reach->in_process |= rows[rank].process == rows[reach->rank].process ? cq_rank_bit(rank) : 0;
        for (int other = 0; other < rank; other++)
            reach->has_threads |= rows[rank].process == rows[other].process;
    }
    const cliq_status ruling = rule_on_multicast(reach, rows);
    reach->findings->may_multicast = ruling == CLIQ_OK;
    cq_reach_note_multicast(reach, ruling);
}

cliq_status cq_reach_create(struct cq_reach *reach, struct cq_mailbox *mailbox, struct cq_gpu *gpu) {
    *reach = (struct cq_reach){mailbox, mailbox->group->rank, mailbox->group->size, .gpu = gpu};
    return cq_reach_survey(reach);
}

cliq_status cq_reach_survey(struct cq_reach *reach) {
    const struct cq_gpu *gpu = reach->gpu;
    struct row rows[CQ_MAX_RANKS] = {0};
    struct row row = {.granularity = (uint32_t)gpu->granularity,
                      .has_vmm = gpu->facts.has_vmm,
                      .has_multicast = gpu->facts.has_multicast,
                      .has_fabric = gpu->facts.has_fabric};
    memcpy(row.uuid, gpu->facts.uuid, sizeof row.uuid);
    reach->findings = malloc(sizeof *reach->findings);
    const cliq_status own = reach->findings ? name_process(&row.process) : cq_fail_memory("a communicator");
    const cliq_status verdict = cq_reach_gather(reach, own, &row, sizeof row, rows);
    if (verdict != CLIQ_OK || !reach->findings) {
        free(reach->findings);
        reach->findings = NULL;
        return verdict;
    }
    *reach->findings = (struct cq_findings){.lock = PTHREAD_MUTEX_INITIALIZER};
    read_rows(reach, rows);
    return CLIQ_OK;
}

void cq_reach_stop_kernels(const struct cq_reach *reach) {
    if (reach->findings && reach->findings->lookout)
        cq_lookout_stop_kernels(reach->findings->lookout);
}

void cq_reach_destroy(struct cq_reach *reach) {
    cq_reach_stop_kernels(reach);
    if (reach->findings)
        cq_lookout_leave(reach->findings->lookout);
    free(reach->findings);
    *reach = (struct cq_reach){0};
}

cliq_status cq_reach_note_multicast(const struct cq_reach *reach, cliq_status verdict) {
    const struct cq_group *group = cq_reach_group(reach);
    struct cq_findings *findings = reach->findings;
    pthread_mutex_lock(&findings->lock);
    snprintf(findings->why_no_multicast, CQ_MESSAGE_MAX, "%s", verdict == CLIQ_OK ? "" : cq_error());
    pthread_mutex_unlock(&findings->lock);
    if (verdict != CLIQ_OK)
        cq_log(&group->seat.settings, group->rank, "no multicast: %s", cq_error());
    return cq_reach_shrug(reach, verdict);
}

cliq_status cq_reach_check_multicast(const struct cq_reach *reach) {
    struct cq_findings *findings = reach->findings;
    pthread_mutex_lock(&findings->lock);
    const cliq_status status = *findings->why_no_multicast ? CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "no multicast: %s",
                                                                     findings->why_no_multicast)
                                                           : CLIQ_OK;
    pthread_mutex_unlock(&findings->lock);
    return status;
}

cliq_status cq_reach_gather(const struct cq_reach *reach, cliq_status status, const void *own, size_t bytes,
                            void *all) {
    struct cq_group *group = cq_reach_group(reach);
    if (reach->gather_widely)
        return reach->gather_widely(reach->context, status, own, bytes, all);
    CQ_TRY(cq_agree(group, status));
    for (size_t done = 0; done < bytes; done += CQ_PACKET_BYTES) {
        unsigned char pieces[CQ_MAX_RANKS * CQ_PACKET_BYTES];
        const size_t piece = cq_min(bytes - done, CQ_PACKET_BYTES);
        CQ_TRY(cq_gather_small(group, (const char *)own + done, piece, pieces));
        for (size_t rank = 0; rank < (size_t)group->size; rank++)
            memcpy((char *)all + rank * bytes + done, pieces + rank * piece, piece);
    }
    return CLIQ_OK;
}

cliq_status cq_reach_agree(const struct cq_reach *reach, cliq_status own) {
    const cliq_status verdict = cq_reach_gather(reach, own, NULL, 0, NULL);
    return verdict == CLIQ_OK ? own : verdict;
}

cliq_status cq_reach_all_say(const struct cq_reach *reach, bool own, bool *all) {
    bool votes[CQ_MAX_RANKS];
    if (!reach->gather_widely)
        return cq_all_say(cq_reach_group(reach), own, all);
    CQ_TRY(cq_reach_gather(reach, CLIQ_OK, &own, sizeof own, votes));
    *all = !memchr(votes, false, (size_t)reach->size);
    return CLIQ_OK;
}

cliq_status cq_reach_shrug(const struct cq_reach *reach, cliq_status verdict) {
    return verdict == CLIQ_OK ? CLIQ_OK : cq_fault_check(cq_reach_group(reach));
}
