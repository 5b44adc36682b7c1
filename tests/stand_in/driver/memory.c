/* Plain, pooled, managed and pinned memory, and sharing the first by IPC handle. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "contexts.h"
#include "ranges.h"
#include "settings.h"
#include "streams.h"

enum { ALIGNMENT = 512 };

/* The buffer ends where its pages do, so that an overrun faults. Takes over the hold on the storage. */
static CUresult place(enum range_kind kind, CUcontext context, struct storage *storage, size_t bytes,
                      CUdeviceptr *address) {
    const struct span *span = take_span(storage->bytes, GRANULE, kind != OPENED);
    if (!span) {
        drop_storage(storage);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    char *base = span->base + storage->bytes - round_up(bytes, ALIGNMENT);
    add_range((struct range){
        .kind = kind, .base = base, .bytes = bytes, .context = context, .storage = storage, .opens = 1});
    *address = (CUdeviceptr)base;
    count(kind == OPENED ? STAND_IN_IPC_OPENS : STAND_IN_ALLOCATIONS, 1);
    return CUDA_SUCCESS;
}

static CUresult allocate_on_device(enum range_kind kind, CUcontext context, size_t bytes,
                                   CUdeviceptr *address) {
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    struct storage *storage =
        bytes <= settings.memory_bytes ? create_storage(context->number, round_up(bytes, PAGE), 0) : NULL;
    return storage ? place(kind, context, storage, bytes, address) : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult allocate_on_host(enum range_kind kind, size_t bytes, void **address) {
    char *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return bytes ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    memset(base, 0xa5, least(bytes, 16 * PAGE));
    add_range((struct range){.kind = kind, .base = base, .bytes = bytes, .context = current_context()});
    count(kind == MANAGED ? STAND_IN_ALLOCATIONS : STAND_IN_PINNED_RANGES, 1);
    *address = base;
    return CUDA_SUCCESS;
}

static struct range *starting_at(const void *address, unsigned kinds, const char *origin) {
    struct range *range = find_range(address);
    REQUIRE(range && range->base == address && kinds >> range->kind & 1,
            "%p is not from %s, or is gone already", address, origin);
    return range;
}

static void discard(struct range *range) {
    const struct range was = *range;
    if (was.kind == PLAIN_MEMORY)
        was.storage->was_freed_by_owner = true;
    remove_range(range);
    if (was.storage)
        free_span(find_span(was.base));
    else if (was.kind != REGISTERED)
        munmap(was.base, was.bytes);
    count(was.kind == OPENED           ? STAND_IN_IPC_OPENS
          : was.kind >= HOST_ALLOCATED ? STAND_IN_PINNED_RANGES
                                       : STAND_IN_ALLOCATIONS,
          -1);
}

/* Looks twice, since the lock is let go in between. */
static struct range *once_idle(const void *address, unsigned kinds, const char *origin) {
    drain_obstructing(starting_at(address, kinds, origin)->context);
    return starting_at(address, kinds, origin);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER(IN_CONTEXT);
    *available = free_bytes(current_context()->number);
    *total = settings.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER(IN_CONTEXT | UPSETS_CAPTURE);
    return allocate_on_device(PLAIN_MEMORY, current_context(), bytes, address);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    ENTER(IN_CONTEXT | UPSETS_CAPTURE);
    void *base;
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, "flags is %u", flags);
    TRY(allocate_on_host(MANAGED, bytes, &base));
    *address = (CUdeviceptr)base;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(IN_CONTEXT | UNDOES | UPSETS_CAPTURE);
    if (address)
        discard(
            once_idle((void *)address, 1U << PLAIN_MEMORY | 1U << POOLED | 1U << MANAGED, "an allocation"));
    return CUDA_SUCCESS;
}

/* ---- Pools ---- */

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream handle) {
    ENTER(PLAIN);
    CUstream stream = find_stream(handle);
    REQUIRE(!stream->capture, "the stand-in lacks allocations in graphs");
    return allocate_on_device(POOLED, stream->context, bytes, address);
}

static struct range *freeable_in_order(const void *address) {
    return starting_at(address, 1U << PLAIN_MEMORY | 1U << POOLED, "an allocation");
}

static enum progress free_in_order(struct task *task) {
    discard(freeable_in_order(task->subject));
    return FINISHED;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    ENTER(UNDOES);
    CUstream stream = find_stream(handle);
    REQUIRE(!stream->capture, "the stand-in lacks allocations in graphs");
    return submit(stream,
                  (struct task){.step = free_in_order, .subject = freeable_in_order((void *)address)->base});
}

/* ---- Pinned memory ---- */

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
    ENTER(IN_CONTEXT | UPSETS_CAPTURE);
    (void)flags; /* under unified addressing, all of it is portable and mapped */
    await_turn(current_context());
    return allocate_on_host(HOST_ALLOCATED, bytes, address);
}

CUresult cuMemFreeHost(void *address) {
    ENTER(IN_CONTEXT | UNDOES | UPSETS_CAPTURE);
    if (address)
        discard(once_idle(address, 1U << HOST_ALLOCATED, "cuMemHostAlloc"));
    return CUDA_SUCCESS;
}

static bool is_mapped(char *address, size_t bytes) {
    const size_t offset = (uintptr_t)address % PAGE;
    return msync(address - offset, offset + bytes, MS_ASYNC) == 0;
}

CUresult cuMemHostRegister(void *address, size_t bytes, unsigned flags) {
    ENTER(IN_CONTEXT | UPSETS_CAPTURE);
    (void)flags;
    REQUIRE(bytes && !is_in_arena(address) && is_mapped(address, bytes),
            "%zu bytes at %p are not host memory", bytes, address);
    await_turn(current_context());
    if (find_overlap(address, bytes))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add_range(
        (struct range){.kind = REGISTERED, .base = address, .bytes = bytes, .context = current_context()});
    count(STAND_IN_PINNED_RANGES, 1);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address) {
    ENTER(IN_CONTEXT | UNDOES | UPSETS_CAPTURE);
    struct range *range = once_idle(address, 1U << REGISTERED, "cuMemHostRegister");
    REQUIRE(is_mapped(range->base, range->bytes), "%p was unmapped while it was pinned", address);
    discard(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *device_address, void *address, unsigned flags) {
    ENTER(IN_CONTEXT);
    const struct range *range = find_range(address);
    REQUIRE(flags == 0, "flags must be 0");
    if (!range || range->kind < HOST_ALLOCATED)
        return CUDA_ERROR_INVALID_VALUE;
    *device_address = (CUdeviceptr)address;
    return CUDA_SUCCESS;
}

/* ---- IPC handles ---- */

#define IPC_MAGIC UINT64_C(0x656c646e61484349)

struct ipc_handle {
    uint64_t magic, storage, bytes, process;
};

/* A pointer into an allocation gives the handle of the whole. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(IN_CONTEXT);
    const struct range *range = find_range((void *)address);
    if (!range || range->kind != PLAIN_MEMORY)
        return CUDA_ERROR_INVALID_VALUE;
    const struct ipc_handle contents = {IPC_MAGIC, range->storage->id, range->bytes, (uint64_t)getpid()};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &contents, sizeof contents);
    return CUDA_SUCCESS;
}

static struct range *find_opened(CUcontext context, uint64_t storage) {
    struct range *range = ranges;
    while (range && !(range->kind == OPENED && range->context == context && range->storage->id == storage))
        range = range->next;
    return range;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER(IN_CONTEXT);
    CUcontext context = current_context();
    struct ipc_handle contents;
    memcpy(&contents, &handle, sizeof contents);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    REQUIRE(contents.magic == IPC_MAGIC, "the handle is not from cuIpcGetMemHandle");
    if (contents.process == (uint64_t)getpid())
        return CUDA_ERROR_INVALID_CONTEXT;
    struct range *opened = find_opened(context, contents.storage);
    if (opened) {
        opened->opens++;
        count(STAND_IN_IPC_OPENS, 1);
        *address = (CUdeviceptr)opened->base;
        return CUDA_SUCCESS;
    }
    struct storage *storage = hold_storage(contents.storage);
    if (!storage)
        return CUDA_ERROR_INVALID_VALUE;
    const bool is_reachable = can_reach(context->number, storage->device);
    if (is_reachable && !storage->was_freed_by_owner)
        return place(OPENED, context, storage, contents.bytes, address);
    drop_storage(storage);
    return is_reachable ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(IN_CONTEXT | UNDOES | UPSETS_CAPTURE);
    struct range *range = once_idle((void *)address, 1U << OPENED, "cuIpcOpenMemHandle");
    REQUIRE(range->context == current_context(), "%p was opened in another context", (void *)address);
    if (--range->opens == 0)
        discard(range);
    else
        count(STAND_IN_IPC_OPENS, -1);
    return CUDA_SUCCESS;
}
