/* Regions made of shareable allocations, which each rank maps side by side. */
#include "memory/handle.h"
#include "memory/multicast.h"
#include "memory/sources.h"

static cliq_status map_part(struct cq_region *region, int rank) {
    const struct cq_gpu *gpu = region->gpu;
    char *address = region->base + (size_t)rank * region->part_bytes;
    CQ_TRY(gpu->driver->map(gpu->facts.ordinal, address, region->part_bytes, region->allocation[rank]));
    region->part[rank] = address;
    return CLIQ_OK;
}

static void drop_part(struct cq_region *region, int rank) {
    if (region->part[rank])
        region->gpu->driver->unmap(region->part[rank], region->part_bytes);
    if (region->allocation[rank])
        region->gpu->driver->release(region->allocation[rank]);
    region->part[rank] = NULL;
    region->allocation[rank] = 0;
}

static cliq_status make_own_part(struct cq_region *region, bool by_fabric) {
    const struct cq_driver *driver = region->gpu->driver;
    void *base;
    CQ_TRY((by_fabric ? driver->nvswitch->allocate_for_fabric : driver->allocate)(
        region->gpu->facts.ordinal, region->part_bytes, &region->allocation[region->rank]));
    CQ_TRY(driver->reserve(cq_region_bytes(region), region->alignment, &base));
    region->base = base;
    return map_part(region, region->rank);
}

static cliq_status import_part(struct cq_region *region, const struct cq_reach *reach, int rank,
                               const struct cq_handle *handle) {
    cliq_status status = cq_handle_import(reach, handle, &region->allocation[rank]);
    if (status == CLIQ_OK && (status = map_part(region, rank)) != CLIQ_OK)
        drop_part(region, rank);
    return cq_source_excuse(reach, rank, status);
}

/* One peer at a time, since the kernel limits how many descriptors a user may have in flight. Returns as
 * cq_mailbox_exchange does. */
static cliq_status swap_parts(struct cq_region *region, const struct cq_reach *reach, bool by_fabric,
                              cliq_status *own) {
    struct cq_handle sent = CQ_EMPTY_HANDLE(by_fabric);
    if (*own == CLIQ_OK)
        *own = cq_handle_export(reach, region->allocation[region->rank], &sent);
    cliq_status verdict = CLIQ_OK;
    for (int distance = 1; verdict == CLIQ_OK && distance < region->parts; distance++) {
        const int from = (region->rank + region->parts - distance) % region->parts;
        const int to = (region->rank + distance) % region->parts;
        struct cq_handle received;
        verdict = cq_handle_pass(reach, own, &sent, cq_rank_bit(to), from, &received);
        if (verdict == CLIQ_OK && *own == CLIQ_OK)
            *own = import_part(region, reach, from, &received);
        cq_handle_close(&received);
    }
    cq_handle_close(&sent);
    return verdict;
}

static cliq_status make_parts(struct cq_region *region, const struct cq_reach *reach, bool by_fabric) {
    cliq_status own = make_own_part(region, by_fabric);
    if (cq_source_may_map(reach))
        CQ_TRY(swap_parts(region, reach, by_fabric, &own));
    CQ_TRY(cq_source_conclude(region, reach, own));
    if (!region->is_whole && reach->findings->may_multicast)
        cq_reach_note_multicast(reach, CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "some of the GPUs have no peer access"));
    return CLIQ_OK;
}

cliq_status cq_vmm_create(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use) {
    bool by_fabric = false;
    bool wants_multicast = use == CQ_FOR_DATA && reach->findings->may_multicast;
    region->alignment = reach->granularity;
    /* Flags are made at set-up, which is not to pay for trying the fabric. */
    if (use != CQ_FOR_FLAGS && cq_source_may_map(reach))
        CQ_TRY(cq_handle_choose(reach, &by_fabric));
    if (wants_multicast) {
        const cliq_status verdict = cq_multicast_fit(region, reach, by_fabric);
        if (!(wants_multicast = verdict == CLIQ_OK))
            CQ_TRY(cq_reach_note_multicast(reach, verdict));
    }
    CQ_TRY(make_parts(region, reach, by_fabric));
    if (!wants_multicast || !region->is_whole)
        return CLIQ_OK;
    return cq_reach_note_multicast(reach, cq_multicast_attach(region, reach, by_fabric));
}

void cq_vmm_destroy(struct cq_region *region) {
    cq_multicast_detach(region);
    for (int rank = 0; rank < region->parts; rank++)
        drop_part(region, rank);
    if (region->base)
        region->gpu->driver->unreserve(region->base, cq_region_bytes(region));
}
