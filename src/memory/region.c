#include "memory/region.h"

#include "base/machine.h"
#include "base/shared.h"
#include "boot/meet.h"
#include "memory/sources.h"

/* More than any machine has, yet small enough that rounding and multiplying cannot overflow. */
#define LARGEST_PART ((size_t)1 << 48)

static cliq_status lay_out(struct cq_region *region, int rank, int parts, size_t part_bytes, size_t unit,
                           cliq_status own) {
    *region = CQ_NO_REGION;
    if (own == CLIQ_OK && part_bytes > LARGEST_PART)
        return CQ_FAIL(CLIQ_ERR_MEMORY, "no machine has %zu bytes for each rank", part_bytes);
    region->parts = parts;
    region->rank = rank;
    region->part_bytes = cq_round_up(cq_max(part_bytes, 1), unit);
    return own;
}

static cliq_status conclude(struct cq_region *region, cliq_status verdict) {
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

static cliq_status map_host(struct cq_region *region) {
    void *base;
    CQ_TRY(cq_shared_map(region->fd, cq_region_bytes(region), &base));
    region->base = base;
    region->is_whole = true;
    for (int rank = 0; rank < region->parts; rank++)
        region->part[rank] = region->base + (size_t)rank * region->part_bytes;
    return cq_shared_commit(region->fd, (size_t)region->rank * region->part_bytes, region->part_bytes);
}

cliq_status cq_region_create_host(struct cq_region *region, struct cq_mailbox *mailbox, size_t part_bytes,
                                  cliq_status own) {
    struct cq_group *group = mailbox->group;
    own = lay_out(region, group->rank, group->size, part_bytes, cq_page_bytes(), own);
    const cliq_status verdict = cq_share_memory(mailbox, "cliq", cq_region_bytes(region), &own, &region->fd);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        own = map_host(region);
    return conclude(region, verdict == CLIQ_OK ? cq_agree(group, own) : verdict);
}

static const struct {
    cliq_status (*create)(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use);
    void (*destroy)(struct cq_region *region);
} sources[] = {
    [CQ_FROM_VMM] = {cq_vmm_create, cq_vmm_destroy},
    [CQ_FROM_PLAIN] = {cq_plain_create, cq_plain_destroy},
    [CQ_FROM_NVSHMEM] = {cq_nvshmem_create, cq_nvshmem_destroy},
};

static cliq_status zero_own_part(const struct cq_region *region) {
    const struct cq_driver *driver = region->gpu->driver;
    void *stream;
    CQ_TRY(driver->create_stream(&stream));
    cliq_status status = driver->zero(region->part[region->rank], region->part_bytes, stream);
    if (status == CLIQ_OK)
        status = driver->synchronize_stream(stream);
    driver->destroy_stream(stream);
    return status;
}

static cliq_status create_from(enum cq_region_source source, struct cq_region *region,
                               const struct cq_reach *reach, size_t part_bytes, enum cq_region_use use,
                               cliq_status own) {
    struct cq_visit visit;
    own = lay_out(region, reach->rank, reach->size, part_bytes,
                  source == CQ_FROM_NVSHMEM ? cq_page_bytes() : reach->granularity, own);
    region->source = source;
    region->gpu = reach->gpu;
    if (own == CLIQ_OK)
        own = cq_gpu_enter(reach->gpu, &visit);
    const bool has_entered = own == CLIQ_OK;
    cliq_status verdict = cq_reach_agree(reach, own);
    if (verdict == CLIQ_OK)
        verdict = sources[source].create(region, reach, use);
    if (verdict == CLIQ_OK)
        own = zero_own_part(region);
    if (has_entered)
        cq_gpu_leave(&visit);
    return conclude(region, verdict == CLIQ_OK ? cq_reach_agree(reach, own) : verdict);
}

cliq_status cq_region_create_device(struct cq_region *region, const struct cq_reach *reach, size_t part_bytes,
                                    enum cq_region_use use, cliq_status own) {
    return create_from(reach->has_vmm ? CQ_FROM_VMM : CQ_FROM_PLAIN, region, reach, part_bytes, use, own);
}

cliq_status cq_region_create_nvshmem(struct cq_region *region, const struct cq_reach *reach,
                                     size_t part_bytes, enum cq_region_use use, cliq_status own) {
    return create_from(CQ_FROM_NVSHMEM, region, reach, part_bytes, use, own);
}

void cq_region_destroy(struct cq_region *region) {
    struct cq_visit visit;
    if (region->source == CQ_FROM_HOST) {
        cq_shared_unmap(region->base, cq_region_bytes(region));
    } else if (cq_gpu_enter(region->gpu, &visit) == CLIQ_OK) {
        sources[region->source].destroy(region);
        cq_gpu_leave(&visit);
    }
    cq_close(&region->fd);
    *region = CQ_NO_REGION;
}
