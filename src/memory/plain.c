/* Regions made of ordinary allocations. Other processes open a part's IPC handle. That cannot be done in the
 * process that made it, so its threads use the same pointer, and the last of them frees it. */
#include <stdlib.h>

#include "device/reaper.h"
#include "memory/sources.h"

struct part {
    struct part *next;
    uint64_t number;
    unsigned users;
    struct cq_gpu *gpu;
    void *address;
};

struct offer {
    struct cq_ipc_handle handle;
    uint64_t number;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct part *parts;
static uint64_t latest_number;

/* Called under the lock. */
static struct part **find(uint64_t number) {
    struct part **link = &parts;
    while (*link && (*link)->number != number)
        link = &(*link)->next;
    return link;
}

static void let_go(uint64_t number) {
    pthread_mutex_lock(&lock);
    struct part **link = find(number);
    struct part *unused = *link && --(*link)->users == 0 ? *link : NULL;
    if (unused)
        *link = unused->next;
    pthread_mutex_unlock(&lock);
    if (!unused)
        return;
    cq_release_later(unused->gpu, unused->gpu->driver->free_plain, unused->address);
    cq_gpu_release(unused->gpu);
    free(unused);
}

static cliq_status make_own_part(struct cq_region *region, struct cq_gpu *gpu, enum cq_region_use use) {
    struct part *part = malloc(sizeof *part);
    if (!part)
        return cq_fail_memory("a window");
    *part = (struct part){.users = 1, .gpu = gpu};
    const cliq_status status =
        gpu->driver->allocate_plain(region->part_bytes, use == CQ_FOR_FLAGS, &part->address);
    if (status != CLIQ_OK) {
        free(part);
        return CQ_FAIL(status, "cannot allocate %zu bytes on GPU %d: %s", region->part_bytes,
                       gpu->facts.ordinal, cq_error());
    }
    cq_gpu_retain(gpu);
    region->part[region->rank] = part->address;
    pthread_mutex_lock(&lock);
    region->allocation[region->rank] = part->number = ++latest_number;
    part->next = parts;
    parts = part;
    pthread_mutex_unlock(&lock);
    return CLIQ_OK;
}

static cliq_status borrow_part(struct cq_region *region, int rank, uint64_t number, bool is_on_own_gpu) {
    pthread_mutex_lock(&lock);
    struct part *part = *find(number);
    if (part)
        part->users++;
    pthread_mutex_unlock(&lock);
    if (!part)
        return CQ_FAIL(CLIQ_ERR_PEER, "rank %d has given up on the window", rank);
    const cliq_status status = is_on_own_gpu ? CLIQ_OK : region->gpu->driver->enable_peer(part->gpu->context);
    if (status != CLIQ_OK) {
        let_go(number);
        return status;
    }
    region->part[rank] = part->address;
    region->allocation[rank] = number;
    return CLIQ_OK;
}

static cliq_status take_offer(struct cq_region *region, const struct cq_reach *reach, int rank,
                              const struct offer *offer) {
    if (reach->in_process & cq_rank_bit(rank))
        return borrow_part(region, rank, offer->number, reach->on_gpu & cq_rank_bit(rank));
    void *address;
    CQ_TRY(region->gpu->driver->open_ipc(&offer->handle, &address));
    region->part[rank] = address;
    return CLIQ_OK;
}

cliq_status cq_plain_create(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use) {
    cliq_status own = make_own_part(region, reach->gpu, use);
    if (!cq_source_may_map(reach))
        return cq_source_conclude(region, reach, own);

    struct offer offers[CQ_MAX_RANKS];
    struct offer offer = {.number = region->allocation[region->rank]};
    if (own == CLIQ_OK && reach->in_process != cq_all_ranks(region->parts))
        own = reach->gpu->driver->export_ipc(region->part[region->rank], &offer.handle);
    CQ_TRY(cq_reach_gather(reach, own, &offer, sizeof offer, offers));
    for (int rank = 0; own == CLIQ_OK && rank < region->parts; rank++) {
        if (rank != region->rank)
            own = cq_source_excuse(reach, rank, take_offer(region, reach, rank, &offers[rank]));
    }
    return cq_source_conclude(region, reach, own);
}

void cq_plain_destroy(struct cq_region *region) {
    for (int rank = 0; rank < region->parts; rank++) {
        if (region->allocation[rank])
            let_go(region->allocation[rank]);
        else if (region->part[rank])
            cq_release_later(region->gpu, region->gpu->driver->close_ipc, region->part[rank]);
    }
}
