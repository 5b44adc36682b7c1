/* Memory with one zeroed part for each rank, all of it mapped by every rank, side by side. */
#pragma once

#include "memory/reach.h"

struct cq_region {
    char *base;
    size_t part_bytes;
    int parts;
    int fd;                   /* host memory: the memfd that holds all parts */
    const struct cq_gpu *gpu; /* device memory: whose context maps it */
    cq_ranks held;            /* the parts whose `allocation` is valid */
    cq_ranks mapped;
    bool is_whole;   /* on every rank, every part is mapped */
    char *multicast; /* on every rank, or NULL on every rank */
    uint64_t allocation[CQ_MAX_RANKS];
};

#define CQ_NO_REGION ((struct cq_region){.fd = CQ_NO_FD})

enum cq_region_use { CQ_FOR_FLAGS, CQ_FOR_DATA };

/* Steps of a collective call. `own` is this rank's status so far; the result is a shared verdict. Parts are
 * rounded up to whole pages, or to the GPUs' granularity. */
cliq_status cq_region_create_host(struct cq_region *region, struct cq_mailbox *mailbox, size_t part_bytes,
                                  cliq_status own);
cliq_status cq_region_create_device(struct cq_region *region, const struct cq_reach *reach, size_t part_bytes,
                                    enum cq_region_use use, cliq_status own);

/* Has rank 0 make `bytes` of shared memory, and gives every rank its descriptor. Returns as
 * cq_mailbox_exchange does. */
cliq_status cq_share_memory(struct cq_mailbox *mailbox, const char *label, size_t bytes, cliq_status *own,
                            int *fd);

/* Involves no other rank: the memory lives until the last one has let go. */
void cq_region_destroy(struct cq_region *region);

static inline char *cq_region_part(const struct cq_region *region, int rank) {
    return region->base + (size_t)rank * region->part_bytes;
}

static inline size_t cq_region_bytes(const struct cq_region *region) {
    return region->part_bytes * (size_t)region->parts;
}
