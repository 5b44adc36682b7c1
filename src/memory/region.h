/* Memory with one zeroed part for each rank, mapped by every rank that can reach it. */
#pragma once

#include "memory/reach.h"

enum cq_region_source { CQ_FROM_HOST, CQ_FROM_VMM, CQ_FROM_PLAIN, CQ_FROM_NVSHMEM };

struct cq_region {
    char *base; /* NULL unless the parts lie side by side, as they do in host memory and under VMM */
    size_t part_bytes;
    int parts;
    int rank; /* whose view this is */
    enum cq_region_source source;
    int fd;                   /* host memory: the memfd that holds all parts */
    const struct cq_gpu *gpu; /* device memory: whose context maps it */
    bool is_whole;            /* on every rank, every part is mapped */
    char *multicast;          /* on every rank, or NULL on every rank */
    char *part[CQ_MAX_RANKS];

    /* Under VMM, the driver's handles, or 0. From another source, its number for a part that it keeps count
     * of. */
    uint64_t allocation[CQ_MAX_RANKS];
    uint64_t multicast_object;
    size_t alignment; /* of addresses under VMM */
};

#define CQ_NO_REGION ((struct cq_region){.fd = CQ_NO_FD})

/* Flags are polled by running kernels. Only CQ_FOR_DATA gets a multicast address, where there can be one. */
enum cq_region_use { CQ_FOR_FLAGS, CQ_FOR_DATA, CQ_FOR_UNICAST_DATA };

/* Steps of a collective call. `own` is this rank's status so far; the result is a shared verdict. Parts are
 * rounded up to whole pages, or to the GPUs' granularity. GPUs that cannot map each other's parts are no
 * error. */
cliq_status cq_region_create_host(struct cq_region *region, struct cq_mailbox *mailbox, size_t part_bytes,
                                  cliq_status own);
cliq_status cq_region_create_device(struct cq_region *region, const struct cq_reach *reach, size_t part_bytes,
                                    enum cq_region_use use, cliq_status own);
cliq_status cq_region_create_nvshmem(struct cq_region *region, const struct cq_reach *reach,
                                     size_t part_bytes, enum cq_region_use use, cliq_status own);

/* Has rank 0 make `bytes` of shared memory, and gives every rank its descriptor. Returns as
 * cq_mailbox_exchange does. */
cliq_status cq_share_memory(struct cq_mailbox *mailbox, const char *label, size_t bytes, cliq_status *own,
                            int *fd);

/* Involves no other rank: the memory lives until the last one has let go. */
void cq_region_destroy(struct cq_region *region);

/* NULL if this rank cannot map that part. */
static inline char *cq_region_part(const struct cq_region *region, int rank) {
    return region->part[rank];
}

static inline size_t cq_region_bytes(const struct cq_region *region) {
    return region->part_bytes * (size_t)region->parts;
}
