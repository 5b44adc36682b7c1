#include "device/copier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/copy.h"
#include "base/error.h"
#include "base/shared.h"

#define PINNED_BYTES CQ_MIB

struct cq_copier {
    pthread_mutex_t lock; /* held for a series */
    void *stream;
    void *memory;
    bool is_pinned;
};

cliq_status cq_copier_create(const struct cq_driver *driver, struct cq_copier **result) {
    struct cq_copier *copier = *result = malloc(sizeof *copier);
    int fd;
    if (!copier)
        return cq_fail_memory("a GPU's record");
    *copier = (struct cq_copier){PTHREAD_MUTEX_INITIALIZER};
    CQ_TRY(driver->create_stream(&copier->stream));
    CQ_TRY(cq_shared_create("cliq-copies", PINNED_BYTES, &fd));
    cliq_status status = cq_shared_commit(fd, 0, PINNED_BYTES);
    if (status == CLIQ_OK)
        status = cq_shared_map(fd, PINNED_BYTES, &copier->memory);
    close(fd);
    if (status == CLIQ_OK)
        status = driver->pin(copier->memory, PINNED_BYTES, &(void *){NULL});
    copier->is_pinned = status == CLIQ_OK;
    return status;
}

void cq_copier_destroy(const struct cq_driver *driver, struct cq_copier *copier) {
    if (!copier)
        return;
    if (driver && copier->stream)
        driver->destroy_stream(copier->stream);
    if (driver && copier->is_pinned)
        driver->unpin(copier->memory);
    cq_shared_unmap(copier->memory, PINNED_BYTES);
    free(copier);
}

cliq_status cq_copies_begin(const struct cq_gpu *gpu, struct cq_copies *copies) {
    *copies = (struct cq_copies){gpu};
    CQ_TRY(cq_gpu_enter(gpu, &copies->visit));
    pthread_mutex_lock(&gpu->copier->lock);
    return CLIQ_OK;
}

static void queue(struct cq_copies *copies, char *to, const char *from, size_t bytes) {
    if (copies->status == CLIQ_OK)
        copies->status = copies->gpu->driver->copy(to, from, bytes, copies->gpu->copier->stream);
}

static void drain(struct cq_copies *copies) {
    const cliq_status status = copies->gpu->driver->synchronize_stream(copies->gpu->copier->stream);
    copies->status = copies->status == CLIQ_OK ? status : copies->status;
    copies->used = 0;
}

static bool is_pageable(const struct cq_gpu *gpu, const void *address) {
    struct cq_pointer_facts facts;
    gpu->driver->describe_pointer(address, &facts);
    return facts.kind == CQ_UNKNOWN_MEMORY;
}

void cq_copies_add(struct cq_copies *copies, char *to, bool to_device, const char *from, bool from_device,
                   size_t bytes) {
    if (bytes == 0)
        return;
    if (!to_device && !from_device) {
        cq_move(to, from, bytes);
        return;
    }
    if ((to_device && from_device) || !is_pageable(copies->gpu, to_device ? from : to)) {
        queue(copies, to, from, bytes);
        return;
    }
    for (size_t at = 0, some; at < bytes && copies->status == CLIQ_OK; at += some) {
        char *room = (char *)copies->gpu->copier->memory + copies->used;
        some = cq_min(bytes - at, PINNED_BYTES - copies->used);
        copies->used += some;
        if (to_device)
            cq_copy(room, from + at, some);
        queue(copies, to_device ? to + at : room, to_device ? room : from + at, some);
        if (from_device || copies->used == PINNED_BYTES)
            drain(copies);
        if (from_device && copies->status == CLIQ_OK)
            cq_copy(to + at, room, some);
    }
}

cliq_status cq_copies_end(struct cq_copies *copies) {
    drain(copies);
    pthread_mutex_unlock(&copies->gpu->copier->lock);
    cq_gpu_leave(&copies->visit);
    return copies->status;
}

static cliq_status copy_one(const struct cq_gpu *gpu, void *to, const void *from, size_t bytes,
                            bool uploads) {
    struct cq_copies copies;
    if (bytes == 0)
        return CLIQ_OK;
    CQ_TRY(cq_copies_begin(gpu, &copies));
    cq_copies_add(&copies, to, uploads, from, !uploads, bytes);
    return cq_copies_end(&copies);
}

cliq_status cq_gpu_upload(const struct cq_gpu *gpu, void *to, const void *from, size_t bytes) {
    return copy_one(gpu, to, from, bytes, true);
}

cliq_status cq_gpu_download(const struct cq_gpu *gpu, void *to, const void *from, size_t bytes) {
    return copy_one(gpu, to, from, bytes, false);
}
