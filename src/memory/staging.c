#include "memory/staging.h"

#include "base/shared.h"
#include "boot/socket.h"
#include "device/reaper.h"

cliq_status cq_map_allocation(const struct cq_gpu *gpu, uint64_t allocation, size_t bytes, void **address) {
    CQ_TRY(gpu->driver->reserve(bytes, 0, address));
    const cliq_status status = gpu->driver->map(gpu->facts.ordinal, *address, bytes, allocation);
    if (status != CLIQ_OK)
        gpu->driver->unreserve(*address, bytes);
    return status;
}

void cq_unmap_allocation(const struct cq_gpu *gpu, void *address, size_t bytes) {
    gpu->driver->unmap(address, bytes);
    gpu->driver->unreserve(address, bytes);
}

static cliq_status allocate_pinned(struct cq_gpu *gpu, size_t bytes, void **address) {
    int fd = CQ_NO_FD;
    void *device_address;
    CQ_TRY(cq_shared_create("cliq-staging", bytes, &fd));
    cliq_status status = cq_shared_commit(fd, 0, bytes);
    if (status == CLIQ_OK)
        status = cq_gpu_pin_shared(gpu, fd, bytes, address, &device_address);
    cq_close(&fd);
    return status;
}

static cliq_status allocate_mapped(const struct cq_gpu *gpu, size_t bytes, void **address) {
    uint64_t allocation;
    CQ_TRY(gpu->driver->allocate(gpu->facts.ordinal, bytes, &allocation));
    const cliq_status status = cq_map_allocation(gpu, allocation, bytes, address);
    gpu->driver->release(allocation);
    return status;
}

cliq_status cq_staging_create(struct cq_staging *staging, struct cq_gpu *gpu, size_t bytes, bool on_host) {
    size_t step = cq_max(gpu->granularity, 2 * CQ_MIB);
    while (step < bytes / 8)
        step *= 2;
    bytes = cq_round_up(cq_max(bytes, 1), step);
    void *address;
    if (on_host)
        CQ_TRY(allocate_pinned(gpu, bytes, &address));
    else
        CQ_TRY(gpu->facts.has_vmm ? allocate_mapped(gpu, bytes, &address)
                                  : gpu->driver->allocate_plain(bytes, false, &address));
    *staging = (struct cq_staging){address, bytes, CQ_NOT_SHAREABLE};
    if (!on_host)
        staging->sharing = gpu->facts.has_vmm ? CQ_BY_FD : CQ_BY_IPC_HANDLE;
    return CLIQ_OK;
}

void cq_staging_destroy(struct cq_staging *staging, struct cq_gpu *gpu) {
    if (!staging->address)
        return;
    if (staging->sharing == CQ_BY_FD)
        cq_unmap_allocation(gpu, staging->address, staging->bytes);
    else if (staging->sharing == CQ_BY_IPC_HANDLE)
        cq_reaper_post(gpu->reaper, gpu->driver->free_plain, staging->address, 0);
    else
        cq_gpu_retire_pinned(gpu, staging->address);
    staging->address = NULL;
}
