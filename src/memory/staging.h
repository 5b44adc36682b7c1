/* The memory through which a rank copies buffers that its peers cannot map. All functions need the GPU's
 * context, and none waits for its work. */
#pragma once

#include "device/gpu.h"

struct cq_staging {
    char *address; /* NULL if there is none */
    size_t bytes;
    enum cq_sharing sharing; /* not shareable: pinned host memory */
};

/* Rounds `bytes` up generously, so that a growing need seldom calls for new memory. */
cliq_status cq_staging_create(struct cq_staging *staging, struct cq_gpu *gpu, size_t bytes, bool on_host);
void cq_staging_destroy(struct cq_staging *staging, struct cq_gpu *gpu);

/* Maps all of an allocation at a new address. The mapping keeps it alive. */
cliq_status cq_map_allocation(const struct cq_gpu *gpu, uint64_t allocation, size_t bytes, void **address);
void cq_unmap_allocation(const struct cq_gpu *gpu, void *address, size_t bytes);
