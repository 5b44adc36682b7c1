/* A rank's own GPU and its memory. */
#include <stdlib.h>

#include "api/comm.h"
#include "memory/staging.h"

struct block {
    struct block *next;
    struct cq_gpu *gpu;
    void *memory;
    size_t bytes;
    uint64_t allocation; /* 0 without VMM */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;

static cliq_status find_current(int *ordinal) {
    const struct cq_driver *driver;
    struct cq_gpu_facts facts = {.ordinal = -1};
    void *context = NULL;
    CQ_REQUIRE(ordinal, "ordinal is NULL");
    CQ_TRY(cq_driver_find(false, &driver));
    if (driver)
        CQ_TRY(driver->current_context(&context));
    if (context)
        CQ_TRY(driver->describe(&facts));
    *ordinal = facts.ordinal;
    return CLIQ_OK;
}

cliq_status cliq_gpu_current(int *ordinal) {
    return CQ_RESULT(find_current(ordinal));
}

static cliq_status allocate_and_map(struct block *block) {
    const struct cq_gpu *gpu = block->gpu;
    CQ_TRY(gpu->driver->allocate(gpu->facts.ordinal, block->bytes, &block->allocation));
    const cliq_status status = cq_map_allocation(gpu, block->allocation, block->bytes, &block->memory);
    if (status != CLIQ_OK)
        gpu->driver->release(block->allocation);
    return status;
}

static cliq_status fill_block(struct block *block, int choice, size_t bytes) {
    struct cq_visit visit;
    CQ_TRY(cq_gpu_open(choice, &block->gpu));
    const struct cq_gpu *gpu = block->gpu;
    CQ_REQUIRE(gpu, "this thread has no current GPU; make one current, or give CLIQ_GPU(ordinal)");
    block->bytes = cq_round_up(bytes, gpu->granularity);
    CQ_TRY(cq_gpu_enter(gpu, &visit));
    const cliq_status status = gpu->facts.has_vmm
                                   ? allocate_and_map(block)
                                   : gpu->driver->allocate_plain(block->bytes, false, &block->memory);
    cq_gpu_leave(&visit);
    return status;
}

static cliq_status allocate(int gpu, size_t bytes, void **memory) {
    CQ_REQUIRE(memory, "memory is NULL");
    *memory = NULL;
    CQ_REQUIRE(gpu >= CLIQ_GPU_CURRENT, "gpu is %d; give CLIQ_GPU(ordinal) or CLIQ_GPU_CURRENT", gpu);
    CQ_REQUIRE(bytes < CQ_BEYOND_ANY_MEMORY, "bytes is %zu, more than any memory holds", bytes);
    if (bytes == 0)
        return CLIQ_OK;
    struct block *block = calloc(1, sizeof *block);
    if (!block)
        return cq_fail_memory("an allocation's record");
    const cliq_status status = fill_block(block, gpu, bytes);
    if (status != CLIQ_OK) {
        cq_gpu_release(block->gpu);
        free(block);
        return status;
    }
    *memory = block->memory;
    pthread_mutex_lock(&lock);
    block->next = blocks;
    blocks = block;
    pthread_mutex_unlock(&lock);
    return CLIQ_OK;
}

cliq_status cliq_gpu_alloc(int gpu, size_t bytes, void **memory) {
    return CQ_RESULT(allocate(gpu, bytes, memory));
}

static struct block *take_block(const void *memory) {
    pthread_mutex_lock(&lock);
    struct block **link = &blocks;
    while (*link && (*link)->memory != memory)
        link = &(*link)->next;
    struct block *block = *link;
    if (block)
        *link = block->next;
    pthread_mutex_unlock(&lock);
    return block;
}

static cliq_status release(void *memory) {
    struct block *block = take_block(memory);
    CQ_REQUIRE(block, "memory (%p) does not come from cliq_gpu_alloc, or has been freed", memory);
    const struct cq_driver *driver = block->gpu->driver;
    struct cq_visit visit;
    if (cq_gpu_enter(block->gpu, &visit) == CLIQ_OK) { /* else the context has gone, with its memory */
        if (block->allocation) {
            cq_unmap_allocation(block->gpu, memory, block->bytes);
            driver->release(block->allocation);
        } else {
            driver->free_plain(memory);
        }
        cq_gpu_leave(&visit);
    }
    cq_gpu_release(block->gpu);
    free(block);
    return CLIQ_OK;
}

cliq_status cliq_gpu_free(void *memory) {
    return memory ? CQ_RESULT(release(memory)) : CLIQ_OK;
}
