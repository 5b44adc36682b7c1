/* Copies that the library makes apart from the program's streams, often while those wait for it.
 *
 * A thread that waits inside the driver, for room in a stream or for a copy of pageable memory, keeps all
 * others from making a stream and from copying pageable memory. So each context has a stream and pinned
 * memory ready. Only cudaFree and its like hold these up, or a program that has streams waiting in every
 * hardware queue. */
#pragma once

#include "device/gpu.h"

/* These two need the GPU's context. The second must follow in any case; its `driver` is NULL if the context
 * is gone. */
cliq_status cq_copier_create(const struct cq_driver *driver, struct cq_copier **result);
void cq_copier_destroy(const struct cq_driver *driver, struct cq_copier *copier);

/* A series of copies. They are done once it has ended. */
struct cq_copies {
    const struct cq_gpu *gpu;
    struct cq_visit visit;
    size_t used; /* of the pinned memory */
    cliq_status status;
};
cliq_status cq_copies_begin(const struct cq_gpu *gpu, struct cq_copies *copies);
void cq_copies_add(struct cq_copies *copies, char *to, bool to_device, const char *from, bool from_device,
                   size_t bytes);
cliq_status cq_copies_end(struct cq_copies *copies);

/* Series of one, between the host and the device. */
cliq_status cq_gpu_upload(const struct cq_gpu *gpu, void *to, const void *from, size_t bytes);
cliq_status cq_gpu_download(const struct cq_gpu *gpu, void *to, const void *from, size_t bytes);
