/* A GPU context with cliq's kernels loaded. The communicators of one process share one for each context. */
#pragma once

#include <stdatomic.h>

#include "device/driver.h"
#include "device/kernels/protocol.h"

enum cq_gpu_algorithm {
    CQ_ONE_SHOT,
    CQ_TWO_SHOT,
    CQ_DELEGATED,
    CQ_FUSED_NORM,
    CQ_NORMALIZE_ROWS,
    CQ_RECEIVE_KERNEL,
    CQ_STAGE,
    CQ_GPU_ALGORITHMS
};
enum cq_gpu_variant { CQ_SUM_F32, CQ_SUM_F16, CQ_SUM_BF16, CQ_GENERAL, CQ_MOVE, CQ_UNEVEN, CQ_GPU_VARIANTS };

struct cq_gpu {
    const struct cq_driver *driver;
    void *context;
    struct cq_gpu_facts facts;
    size_t granularity;
    uint64_t context_id; /* random: equal only for ranks in the same context of the same process */
    void *kernel[CQ_GPU_ALGORITHMS][CQ_GPU_VARIANTS]; /* NULL where there is none */
    struct cq_reaper *reaper;
    struct cq_copier *copier;
};

/* `choice` is as in cliq_options. `*gpu` is NULL if that selects none. */
cliq_status cq_gpu_open(int choice, struct cq_gpu **gpu);
void cq_gpu_retain(struct cq_gpu *gpu);
void cq_gpu_release(struct cq_gpu *gpu);

/* Makes the GPU's context current for a while, without disturbing a graph capture on any thread. */
struct cq_visit {
    const struct cq_driver *driver;
    int capture_mode;
};
cliq_status cq_gpu_enter(const struct cq_gpu *gpu, struct cq_visit *visit);
void cq_gpu_leave(const struct cq_visit *visit);

/* Maps shared host memory for the GPU. Unpinning waits for every kernel, and one of those may be waiting for
 * this thread. So it stays pinned, and mapped, until the context's last communicator and window are freed, or
 * until it has been retired and the reaper takes it. */
cliq_status cq_gpu_pin_shared(struct cq_gpu *gpu, int fd, size_t bytes, void **host, void **device);
/* Small mappings are left until they add up, since each release stalls the context. */
void cq_gpu_retire_pinned(struct cq_gpu *gpu, void *host);

/* Counts the graphs that still need some memory. It outlives its owner if they do. */
struct cq_graph_ties {
    _Atomic unsigned references; /* the owner's, and one for each graph */
    uint64_t latest_capture;
};
struct cq_graph_ties *cq_graph_ties_create(void);
cliq_status cq_graph_ties_add(struct cq_graph_ties *ties, const struct cq_gpu *gpu,
                              const struct cq_stream_state *capturing);
void cq_graph_ties_release(void *ties);

static inline bool cq_graph_ties_hold(const struct cq_graph_ties *ties) {
    return atomic_load(&ties->references) > 1;
}
