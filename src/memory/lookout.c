#include "memory/lookout.h"

#include <stdlib.h>

#include "base/machine.h"
#include "base/shared.h"
#include "boot/fault.h"
#include "boot/keeper.h"

/* A kernel cannot wake the keeper, which therefore keeps looking. */
#define WATCH_PERIOD (10 * CQ_MILLISECOND)

struct cq_lookout {
    struct cq_group *group;
    struct cq_chore chore;
    struct cq_gpu *gpu;
    _Atomic unsigned users;
    struct cliq_device_news_ *news, *news_on_gpu;
};

static void raise_report(struct cq_group *group, uint64_t report) {
    const int value = (int)(uint32_t)(report >> 32);
    const int peer = (int)((unsigned)value % (unsigned)group->size);
    const struct cq_phrase wait = cq_phrase("a kernel's barrier or wait on rank %d", group->rank);
    switch ((uint32_t)report) {
    case CLIQ_DEVICE_PEER_GONE_: cq_raise_gone(group, peer, wait.text); break;
    case CLIQ_DEVICE_PEER_LATE_: cq_raise_late(group, cq_rank_bit(peer), wait.text); break;
    case CLIQ_DEVICE_BAD_RANK_:
        cq_raise(group, CLIQ_ERR_ARGUMENT, group->rank, 0,
                 "a kernel on rank %d named rank %d, but ranks go from 0 to %d", group->rank, value,
                 group->size - 1);
        break;
    default:
        cq_raise(group, CLIQ_ERR_ARGUMENT, group->rank, 0,
                 "a kernel on rank %d named channel %d, but channels go from 0 to %d", group->rank, value,
                 CLIQ_DEVICE_CHANNELS - 1);
    }
}

void cq_lookout_stop_kernels(const struct cq_lookout *lookout) {
    __atomic_store_n(&lookout->news->stop, 1, __ATOMIC_RELEASE);
}

static uint64_t watch(void *context) {
    const struct cq_lookout *lookout = context;
    struct cq_group *group = lookout->group;
    cq_ranks gone = 0;
    for (int rank = 0; rank < group->size; rank++)
        gone |= cq_is_gone(group, rank) ? cq_rank_bit(rank) : 0;
    __atomic_store_n(&lookout->news->gone, gone, __ATOMIC_RELEASE);

    const uint64_t report = __atomic_load_n(&lookout->news->report, __ATOMIC_ACQUIRE);
    if (report && !cq_fault(group))
        raise_report(group, report);
    if (!cq_fault(group) && !(gone & cq_rank_bit(group->rank)))
        return WATCH_PERIOD;
    cq_lookout_stop_kernels(lookout);
    return CQ_NEVER;
}

static cliq_status pin_page(struct cq_lookout *lookout) {
    int fd;
    void *on_host = NULL;
    void *on_gpu = NULL;
    CQ_TRY(cq_shared_create("cliq-lookout", cq_page_bytes(), &fd));
    cliq_status status = cq_shared_commit(fd, 0, cq_page_bytes());
    if (status == CLIQ_OK)
        status = cq_gpu_pin_shared(lookout->gpu, fd, cq_page_bytes(), &on_host, &on_gpu);
    cq_close(&fd);
    lookout->news = on_host;
    lookout->news_on_gpu = on_gpu;
    return status;
}

static cliq_status create(const struct cq_reach *reach) {
    struct cq_lookout *lookout = malloc(sizeof *lookout);
    if (!lookout)
        return cq_fail_memory("a window");
    *lookout = (struct cq_lookout){cq_reach_group(reach), {watch, lookout}, reach->gpu, .users = 1};
    struct cq_visit visit;
    cliq_status status = cq_gpu_enter(reach->gpu, &visit);
    if (status == CLIQ_OK) {
        status = pin_page(lookout);
        cq_gpu_leave(&visit);
    }
    if (status != CLIQ_OK) {
        free(lookout);
        return status;
    }
    reach->findings->lookout = lookout;
    cq_keeper_assign(lookout->group, &lookout->chore);
    return CLIQ_OK;
}

cliq_status cq_lookout_join(const struct cq_reach *reach, struct cq_lookout **lookout,
                            struct cliq_device_news_ **news) {
    if (!reach->findings->lookout)
        CQ_TRY(create(reach));
    *lookout = reach->findings->lookout;
    (*lookout)->users++;
    *news = (*lookout)->news_on_gpu;
    return CLIQ_OK;
}

void cq_lookout_leave(struct cq_lookout *lookout) {
    if (!lookout || --lookout->users > 0)
        return;
    cq_gpu_retire_pinned(lookout->gpu, lookout->news);
    free(lookout);
}
