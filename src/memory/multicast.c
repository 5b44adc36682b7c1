#include "memory/multicast.h"

#include "memory/handle.h"

/* Granularities are powers of two, so the largest is a multiple of all. */
static cliq_status agree_on_unit(const struct cq_region *region, const struct cq_reach *reach, bool by_fabric,
                                 size_t *unit) {
    size_t own = 0;
    size_t all[CQ_MAX_RANKS];
    const cliq_status status = reach->gpu->driver->nvswitch->multicast_granularity(
        region->parts, region->part_bytes, by_fabric, &own);
    CQ_TRY(cq_reach_gather(reach, status, &own, sizeof own, all));
    *unit = reach->granularity;
    for (int rank = 0; rank < region->parts; rank++)
        *unit = cq_max(*unit, all[rank]);
    return CLIQ_OK;
}

cliq_status cq_multicast_fit(struct cq_region *region, const struct cq_reach *reach, bool by_fabric) {
    CQ_TRY(agree_on_unit(region, reach, by_fabric, &region->alignment));
    region->part_bytes = cq_round_up(region->part_bytes, region->alignment);
    return CLIQ_OK;
}

/* Returns as cq_mailbox_exchange does. */
static cliq_status share_object(struct cq_region *region, const struct cq_reach *reach, bool by_fabric,
                                cliq_status *own) {
    const bool is_maker = region->rank == 0;
    struct cq_handle sent = CQ_EMPTY_HANDLE(by_fabric);
    struct cq_handle received;
    if (is_maker)
        *own = reach->gpu->driver->nvswitch->create_multicast(region->parts, region->part_bytes, by_fabric,
                                                              &region->multicast_object);
    if (is_maker && *own == CLIQ_OK)
        *own = cq_handle_export(reach, region->multicast_object, &sent);
    const cq_ranks others = cq_all_ranks(region->parts) & ~cq_rank_bit(0);
    const cliq_status verdict =
        cq_handle_pass(reach, own, &sent, is_maker ? others : 0, is_maker ? CQ_NOBODY : 0, &received);
    if (!is_maker && verdict == CLIQ_OK && *own == CLIQ_OK)
        *own = cq_handle_import(reach, &received, &region->multicast_object);
    cq_handle_close(&sent);
    cq_handle_close(&received);
    return verdict;
}

static cliq_status map_object(struct cq_region *region) {
    const struct cq_gpu *gpu = region->gpu;
    void *address;
    CQ_TRY(gpu->driver->reserve(region->part_bytes, region->alignment, &address));
    const cliq_status status =
        gpu->driver->map(gpu->facts.ordinal, address, region->part_bytes, region->multicast_object);
    if (status == CLIQ_OK)
        region->multicast = address;
    else
        gpu->driver->unreserve(address, region->part_bytes);
    return status;
}

/* Leaves the part bound exactly if it sets `region->multicast`. */
static cliq_status bind_and_map(struct cq_region *region) {
    const struct cq_switch_driver *nvswitch = region->gpu->driver->nvswitch;
    CQ_TRY(nvswitch->bind_multicast(region->multicast_object, region->allocation[region->rank],
                                    region->part_bytes));
    const cliq_status status = map_object(region);
    if (status != CLIQ_OK)
        nvswitch->unbind_multicast(region->multicast_object, region->gpu->facts.ordinal, region->part_bytes);
    return status;
}

static cliq_status attach(struct cq_region *region, const struct cq_reach *reach, bool by_fabric) {
    const struct cq_gpu *gpu = region->gpu;
    cliq_status own = CLIQ_OK;
    CQ_TRY(share_object(region, reach, by_fabric, &own));
    if (own == CLIQ_OK)
        own = gpu->driver->nvswitch->join_multicast(region->multicast_object, gpu->facts.ordinal);
    /* Binding would wait inside the driver, beyond any deadline, for a GPU that never joins. */
    CQ_TRY(cq_reach_agree(reach, own));
    return cq_reach_agree(reach, bind_and_map(region));
}

cliq_status cq_multicast_attach(struct cq_region *region, const struct cq_reach *reach, bool by_fabric) {
    const cliq_status verdict = attach(region, reach, by_fabric);
    if (verdict != CLIQ_OK)
        cq_multicast_detach(region);
    return verdict;
}

void cq_multicast_detach(struct cq_region *region) {
    const struct cq_driver *driver = region->gpu->driver;
    if (region->multicast) {
        driver->nvswitch->unbind_multicast(region->multicast_object, region->gpu->facts.ordinal,
                                           region->part_bytes);
        driver->unmap(region->multicast, region->part_bytes);
        driver->unreserve(region->multicast, region->part_bytes);
    }
    if (region->multicast_object)
        driver->release(region->multicast_object);
    region->multicast = NULL;
    region->multicast_object = 0;
}
