/* NVSHMEM's host library, loaded at run time. What cliq needs of version 3's interface is declared here, so
 * the build needs none of its headers. */
#pragma once

#include "base/common.h"

/* Later states tell how processes share GPUs. */
enum { CQ_NVSHMEM_NOT_STARTED, CQ_NVSHMEM_BOOTSTRAPPED, CQ_NVSHMEM_STARTED };
enum { CQ_NVSHMEM_WORLD };

struct cq_nvshmem_id {
    int version;
    char bytes[124];
};

struct cq_nvshmem {
    int (*state)(void);
    int (*get_id)(struct cq_nvshmem_id *id);
    int (*own_pe)(void);
    int (*pe_count)(void);
    void *(*peer_address)(const void *address, int pe);
    void *(*multicast_address)(int team, const void *address);

    /* Collective over all PEs, with no deadline. */
    int (*start)(unsigned flags, void *attributes);
    void *(*allocate)(size_t alignment, size_t bytes);
    void (*free)(void *address);
};

cliq_status cq_nvshmem_load(struct cq_nvshmem *nvshmem);
/* For one PE to make, and all to pass to cq_nvshmem_start. */
cliq_status cq_nvshmem_make_id(const struct cq_nvshmem *nvshmem, struct cq_nvshmem_id *id);
/* Collective, with no deadline. NVSHMEM takes the current context's GPU. Returns whether it has started. */
bool cq_nvshmem_start(const struct cq_nvshmem *nvshmem, struct cq_nvshmem_id *id, int pe, int pe_count);
