/* Gives windows a faked multicast address. The linker puts these between the library's own files (--wrap). */
#include "gpu/extra/multimem_suite.h"
#include "memory/region.h"

__typeof__(cq_region_create_device) __real_cq_region_create_device, __wrap_cq_region_create_device;
__typeof__(cq_region_destroy) __real_cq_region_destroy, __wrap_cq_region_destroy;

cliq_status __wrap_cq_region_create_device(struct cq_region *region, const struct cq_reach *reach,
                                           size_t part_bytes, enum cq_region_use use, cliq_status own) {
    CQ_TRY(__real_cq_region_create_device(region, reach, part_bytes,
                                          use == CQ_FOR_DATA ? CQ_FOR_UNICAST_DATA : use, own));
    if (use == CQ_FOR_DATA && region->is_whole && region->base && region->part_bytes == MULTIMEM_PART_BYTES)
        region->multicast = region->base + ((uint64_t)region->parts << FAKE_PARTS_SHIFT);
    return CLIQ_OK;
}

void __wrap_cq_region_destroy(struct cq_region *region) {
    region->multicast = NULL;
    __real_cq_region_destroy(region);
}
