/* A caller's buffer, as the GPU's driver knows it. */
#pragma once

#include "memory/directory.h"

struct cq_device_buffer {
    char *address; /* as a kernel names it */
    size_t bytes;
    struct cq_pointer_facts facts; /* not shareable unless one mapping holds all of it */
    const struct cq_window *window;
};

/* Refuses a buffer that runs past the end of its memory. One of no bytes is of unknown kind. */
cliq_status cq_buffer_inspect(const struct cq_gpu *gpu, struct cq_directory *windows, const char *name,
                              const void *address, size_t bytes, struct cq_device_buffer *buffer);

/* Whether it is memory of another GPU, which this one need not reach. */
static inline bool cq_buffer_is_foreign(const struct cq_device_buffer *buffer, const struct cq_gpu *gpu) {
    return buffer->facts.kind == CQ_DEVICE_MEMORY && buffer->facts.ordinal != gpu->facts.ordinal &&
           !buffer->window;
}

/* Refuses a buffer that this GPU's kernels cannot reach from `stream`. */
cliq_status cq_buffer_check_reach(const struct cq_gpu *gpu, const char *name,
                                  const struct cq_device_buffer *buffer, void *stream);
