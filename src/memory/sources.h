/* Where the parts of a device region come from. All of these run in the GPU's context.
 *
 * A `create` is a step of a collective call, which all ranks enter without an error. It fills in the parts
 * that this rank can map, and returns a shared verdict. After an error too, the matching `destroy` cleans up.
 */
#pragma once

#include "memory/region.h"

/* Allocations that are mapped side by side, and that a multicast object can join. */
cliq_status cq_vmm_create(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use);
void cq_vmm_destroy(struct cq_region *region);

/* Ordinary allocations, for drivers without VMM. */
cliq_status cq_plain_create(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use);
void cq_plain_destroy(struct cq_region *region);

/* A block of NVSHMEM's symmetric heap. */
cliq_status cq_nvshmem_create(struct cq_region *region, const struct cq_reach *reach, enum cq_region_use use);
void cq_nvshmem_destroy(struct cq_region *region);

/* Whether ranks are to map each other's parts at all. */
bool cq_source_may_map(const struct cq_reach *reach);
/* Turns the status of mapping a rank's part into CLIQ_OK if it only shows that its GPU is out of reach. */
cliq_status cq_source_excuse(const struct cq_reach *reach, int rank, cliq_status status);
/* The last step of a `create`: a shared verdict on `own`, after which `is_whole` is set. */
cliq_status cq_source_conclude(struct cq_region *region, const struct cq_reach *reach, cliq_status own);
