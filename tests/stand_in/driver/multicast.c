/* Multicast objects. The state of each is a page of storage, which all of its holders map. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "contexts.h"
#include "settings.h"
#include "vmm.h"

enum { MOST_BINDS = 64 };

struct bind {
    _Atomic enum { UNUSED, BOUND, UNBOUND } state;
    int device;
    size_t offset, bytes;
    uint64_t file_offset;
    struct storage *storage; /* held by the process that bound it; the address is the same in all */
};

struct team {
    size_t bytes;
    int devices;
    _Atomic unsigned added; /* a bit for each device's number */
    _Atomic int binds;
    struct bind bind[MOST_BINDS];
};
_Static_assert(sizeof(struct team) <= PAGE, "a team takes one page");

struct multicast {
    struct team *team;
    char *view[MOST_BINDS]; /* of each bind's memory, once a kernel has needed it */
};

struct multicast *open_multicast(const struct storage *storage) {
    struct multicast *multicast = zeroed(sizeof *multicast);
    multicast->team = map_storage(NULL, PAGE, PROT_READ | PROT_WRITE, storage->offset);
    return multicast;
}

void close_multicast(struct multicast *multicast) {
    for (int i = 0; i < MOST_BINDS; i++) {
        if (multicast->view[i])
            munmap(multicast->view[i], multicast->team->bind[i].bytes);
    }
    munmap(multicast->team, PAGE);
    free(multicast);
}

size_t multicast_bytes(const struct multicast *multicast) {
    return multicast->team->bytes;
}

bool is_in_team(const struct multicast *multicast, int number) {
    return multicast->team->added >> number & 1;
}

void require_whole_team(const struct multicast *multicast) {
    const int added = __builtin_popcount(multicast->team->added);
    REQUIRE(added == multicast->team->devices,
            "only %d of %d devices have been added; the real call would block, forever if a peer has died",
            added, multicast->team->devices);
}

static struct multicast *find_multicast(CUmemGenericAllocationHandle value) {
    struct multicast *multicast = find_handle(value)->multicast;
    REQUIRE(multicast, "handle %#llx is memory, not a multicast object", value);
    return multicast;
}

static int number_of(CUdevice device) {
    REQUIRE(context_of(device), "%d is no device", device);
    return context_of(device)->number;
}

CUresult cuMulticastGetGranularity(size_t *bytes, const CUmulticastObjectProp *properties,
                                   CUmulticastGranularity_flags option) {
    ENTER(PLAIN);
    REQUIRE(properties->flags == 0, "flags must be 0");
    *bytes = option == CU_MULTICAST_GRANULARITY_MINIMUM ? MULTICAST_GRANULE : 2 * MULTICAST_GRANULE;
    return settings.has_multicast ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *handle, const CUmulticastObjectProp *properties) {
    ENTER(PLAIN);
    if (!settings.has_multicast)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(properties->flags == 0, "flags must be 0");
    REQUIRE(properties->size && properties->size % MULTICAST_GRANULE == 0,
            "size %zu is no multiple of the granularity, %zu", properties->size, MULTICAST_GRANULE);
    if (properties->numDevices < 2 || properties->numDevices > MOST_DEVICES)
        return CUDA_ERROR_INVALID_VALUE;
    TRY(check_handle_types(properties->handleTypes));
    struct storage *storage = create_storage(NO_DEVICE, PAGE, (unsigned)properties->handleTypes);
    if (!storage)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = create_handle(storage, false);
    struct team *team = find_multicast(*handle)->team;
    team->bytes = properties->size;
    team->devices = (int)properties->numDevices;
    return CUDA_SUCCESS;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
    ENTER(PLAIN);
    struct team *team = find_multicast(handle)->team;
    if (!settings.has_multicast)
        return CUDA_ERROR_NOT_SUPPORTED;
    const unsigned before = atomic_fetch_or(&team->added, 1U << number_of(device));
    REQUIRE(!(before >> number_of(device) & 1), "device %d has already been added", device);
    REQUIRE(__builtin_popcount(before) < team->devices, "the object already has its %d devices",
            team->devices);
    return CUDA_SUCCESS;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle handle, size_t offset,
                            CUmemGenericAllocationHandle memory, size_t memory_offset, size_t bytes,
                            unsigned long long flags) {
    ENTER(PLAIN);
    const struct multicast *multicast = find_multicast(handle);
    const struct storage *storage = find_handle(memory)->storage;
    struct team *team = multicast->team;
    REQUIRE(flags == 0, "flags must be 0");
    require_whole_team(multicast);
    REQUIRE(bytes && (offset | memory_offset | bytes) % MULTICAST_GRANULE == 0,
            "size %zu or offset %zu or %zu is no multiple of the granularity, %zu", bytes, offset,
            memory_offset, MULTICAST_GRANULE);
    REQUIRE(fits(offset, bytes, team->bytes) && fits(memory_offset, bytes, storage->bytes),
            "%zu bytes overrun the object or the memory", bytes);
    REQUIRE(storage->device != NO_DEVICE && is_in_team(multicast, storage->device),
            "the memory's device was not added");
    REQUIRE(storage->handle_types || !find_handle(handle)->storage->handle_types,
            "a shareable multicast object takes only shareable memory");
    for (const struct bind *bind = team->bind; bind < team->bind + MOST_BINDS; bind++)
        REQUIRE(bind->state != BOUND || bind->device != storage->device || bind->offset >= offset + bytes ||
                    offset >= bind->offset + bind->bytes,
                "the device already has memory bound at offset %zu", bind->offset);

    const int index = team->binds++;
    if (index >= MOST_BINDS)
        return CUDA_ERROR_OUT_OF_MEMORY;
    team->bind[index] = (struct bind){
        UNUSED, storage->device, offset, bytes, storage->offset + memory_offset, hold_storage(storage->id)};
    team->bind[index].state = BOUND;
    count(STAND_IN_MULTICAST_BINDS, 1);
    return CUDA_SUCCESS;
}

/* The device's latest bind that covers the offset, even if it has been undone; or NULL. */
static struct bind *find_bind(struct team *team, int number, size_t offset) {
    for (int i = MOST_BINDS - 1; i >= 0; i--) {
        struct bind *bind = &team->bind[i];
        if (bind->state != UNUSED && bind->device == number && offset - bind->offset < bind->bytes)
            return bind;
    }
    return NULL;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                           size_t bytes) {
    ENTER(UNDOES);
    struct bind *bind = find_bind(find_multicast(handle)->team, number_of(device), offset);
    REQUIRE(bind && bind->state == BOUND && bind->offset == offset && bind->bytes == bytes,
            "device %d has no bind of just %zu bytes at offset %zu", device, bytes, offset);
    bind->state = UNBOUND;
    ranges_version++;
    drop_storage(bind->storage);
    count(STAND_IN_MULTICAST_BINDS, -1);
    return CUDA_SUCCESS;
}

/* A peer that has unbound is left out: one that dies does the same, and no rank can rule that out. */
void find_multicast_parts(CUcontext context, const void *address, struct multicast_parts *parts) {
    const struct range *range = find_range(address);
    REQUIRE(range && range->kind == MULTICAST, "%p is no multicast address", address);
    REQUIRE(range->access >> context->number & 1, "device %d has been given no access to %p",
            context->ordinal, address);
    struct multicast *multicast = range->handle->multicast;
    const size_t offset =
        (size_t)((const char *)address - range->base) / MULTICAST_GRANULE * MULTICAST_GRANULE;
    *parts = (struct multicast_parts){range->base + offset, MULTICAST_GRANULE};
    for (int number = 0; number < MOST_DEVICES; number++) {
        if (!is_in_team(multicast, number))
            continue;
        const struct bind *bind = find_bind(multicast->team, number, offset);
        REQUIRE(bind && (bind->state == BOUND || number != context->number),
                "device number %d has no memory bound at %p", number, address);
        if (bind->state != BOUND)
            continue;
        char **view = &multicast->view[bind - multicast->team->bind];
        if (!*view)
            *view = map_storage(NULL, bind->bytes, PROT_READ | PROT_WRITE, bind->file_offset);
        parts->part[parts->count++] = *view + (offset - bind->offset);
    }
}
