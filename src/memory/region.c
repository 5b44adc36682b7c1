#include "memory/region.h"

#include "base/machine.h"
#include "base/shared.h"
#include "boot/meet.h"

/* More than any machine has, yet small enough that rounding and multiplying cannot overflow. */
#define LARGEST_PART ((size_t)1 << 48)

static cliq_status lay_out(struct cq_region *region, int parts, size_t part_bytes, size_t unit,
                           cliq_status own) {
    *region = CQ_NO_REGION;
    if (own == CLIQ_OK && part_bytes > LARGEST_PART)
        return CQ_FAIL(CLIQ_ERR_MEMORY, "no machine has %zu bytes for each rank", part_bytes);
    region->parts = parts;
    region->part_bytes = cq_round_up(cq_max(part_bytes, 1), unit);
    return own;
}

static cliq_status conclude(struct cq_region *region, struct cq_group *group, cliq_status verdict,
                            cliq_status own) {
    if (verdict == CLIQ_OK)
        verdict = cq_agree(group, own);
    if (verdict != CLIQ_OK)
        cq_region_destroy(region);
    return verdict;
}

cliq_status cq_share_memory(struct cq_mailbox *mailbox, const char *label, size_t bytes, cliq_status *own,
                            int *fd) {
    const struct cq_group *group = mailbox->group;
    if (group->rank != 0)
        return cq_mailbox_exchange(mailbox, own, CQ_NO_FD, 0, 0, fd);
    if (*own == CLIQ_OK)
        *own = cq_shared_create(label, bytes, fd);
    return cq_mailbox_exchange(mailbox, own, *fd, cq_all_ranks(group->size) & ~cq_rank_bit(0), CQ_NOBODY,
                               NULL);
}

static cliq_status map_host(struct cq_region *region, int rank) {
    void *base;
    CQ_TRY(cq_shared_map(region->fd, cq_region_bytes(region), &base));
    region->base = base;
    return cq_shared_commit(region->fd, (size_t)rank * region->part_bytes, region->part_bytes);
}

cliq_status cq_region_create_host(struct cq_region *region, struct cq_mailbox *mailbox, size_t part_bytes,
                                  cliq_status own) {
    struct cq_group *group = mailbox->group;
    own = lay_out(region, group->size, part_bytes, cq_page_bytes(), own);
    const cliq_status verdict = cq_share_memory(mailbox, "cliq", cq_region_bytes(region), &own, &region->fd);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        own = map_host(region, group->rank);
    return conclude(region, group, verdict, own);
}

static cliq_status map_part(struct cq_region *region, int rank) {
    const struct cq_gpu *gpu = region->gpu;
    region->held |= cq_rank_bit(rank);
    CQ_TRY(gpu->driver->map(gpu->facts.ordinal, cq_region_part(region, rank), region->part_bytes,
                            region->allocation[rank]));
    region->mapped |= cq_rank_bit(rank);
    return CLIQ_OK;
}

static cliq_status zero_part(const struct cq_region *region, int rank) {
    const struct cq_driver *driver = region->gpu->driver;
    void *stream;
    CQ_TRY(driver->create_stream(&stream));
    cliq_status status = driver->zero(cq_region_part(region, rank), region->part_bytes, stream);
    if (status == CLIQ_OK)
        status = driver->synchronize_stream(stream);
    driver->destroy_stream(stream);
    return status;
}

static cliq_status make_own_part(struct cq_region *region, int rank, size_t granularity, int *fd) {
    const struct cq_gpu *gpu = region->gpu;
    CQ_TRY(gpu->driver->allocate(gpu->facts.ordinal, region->part_bytes, &region->allocation[rank]));
    region->held |= cq_rank_bit(rank);
    void *base;
    CQ_TRY(gpu->driver->reserve(cq_region_bytes(region), granularity, &base));
    region->base = base;
    CQ_TRY(map_part(region, rank));
    CQ_TRY(zero_part(region, rank));
    return gpu->driver->export_fd(region->allocation[rank], fd);
}

static cliq_status import_part(struct cq_region *region, int rank, int fd) {
    CQ_TRY(region->gpu->driver->import_fd(fd, &region->allocation[rank]));
    return map_part(region, rank);
}

cliq_status cq_region_create_device(struct cq_region *region, const struct cq_reach *reach, size_t part_bytes,
                                    enum cq_region_use use, cliq_status own) {
    (void)use;
    struct cq_mailbox *mailbox = reach->mailbox;
    const struct cq_gpu *gpu = reach->gpu;
    const size_t granularity = reach->granularity;
    struct cq_group *group = mailbox->group;
    own = lay_out(region, group->size, part_bytes, granularity, own);
    region->is_whole = true;
    region->gpu = gpu;
    struct cq_visit visit;
    if (own == CLIQ_OK)
        own = cq_gpu_enter(gpu, &visit);
    const bool entered = own == CLIQ_OK;
    int own_fd = CQ_NO_FD;
    if (own == CLIQ_OK)
        own = make_own_part(region, group->rank, granularity, &own_fd);

    /* One peer at a time, since the kernel limits how many descriptors a user may have in flight. */
    cliq_status verdict = CLIQ_OK;
    for (int distance = 1; verdict == CLIQ_OK && distance < group->size; distance++) {
        const int from = (group->rank + group->size - distance) % group->size;
        const int to = (group->rank + distance) % group->size;
        int peer_fd = CQ_NO_FD;
        verdict = cq_mailbox_exchange(mailbox, &own, own_fd, cq_rank_bit(to), from, &peer_fd);
        if (verdict == CLIQ_OK && own == CLIQ_OK)
            own = import_part(region, from, peer_fd);
        cq_close(&peer_fd);
    }
    cq_close(&own_fd);
    if (entered)
        cq_gpu_leave(&visit);
    return conclude(region, group, verdict, own);
}

static void destroy_device(const struct cq_region *region) {
    const struct cq_driver *driver = region->gpu->driver;
    struct cq_visit visit;
    if (cq_gpu_enter(region->gpu, &visit) != CLIQ_OK)
        return;
    for (int rank = 0; rank < region->parts; rank++) {
        if (region->mapped & cq_rank_bit(rank))
            driver->unmap(cq_region_part(region, rank), region->part_bytes);
        if (region->held & cq_rank_bit(rank))
            driver->release(region->allocation[rank]);
    }
    if (region->base)
        driver->unreserve(region->base, cq_region_bytes(region));
    cq_gpu_leave(&visit);
}

void cq_region_destroy(struct cq_region *region) {
    if (region->gpu)
        destroy_device(region);
    else
        cq_shared_unmap(region->base, cq_region_bytes(region));
    cq_close(&region->fd);
    *region = CQ_NO_REGION;
}
