/* Virtual memory management. */
#include "vmm.h"

#include <string.h>

#include "contexts.h"
#include "settings.h"

#define FABRIC_MAGIC UINT64_C(0x6369726261464349)

struct fabric_handle {
    uint64_t magic, storage, clique;
};

static _Atomic long fabric_imports;

long stand_in_fabric_imports(void) {
    return fabric_imports;
}

static void add_references(struct handle *handle, int change) {
    handle->references += (unsigned)change;
    count(handle->multicast ? STAND_IN_MULTICAST_OBJECTS : STAND_IN_HANDLES, change);
}

CUmemGenericAllocationHandle create_handle(struct storage *storage, bool is_imported) {
    struct handle *handle = undying(sizeof *handle);
    *handle = (struct handle){HANDLE, storage, .is_imported = is_imported,
                              .multicast = storage->device == NO_DEVICE ? open_multicast(storage) : NULL};
    add_references(handle, 1);
    return (CUmemGenericAllocationHandle)handle;
}

struct handle *find_handle(CUmemGenericAllocationHandle value) {
    struct handle *handle = checked((void *)value, HANDLE, "allocation handle");
    REQUIRE(handle->references, "handle %#llx has been released", value);
    return handle;
}

static void destroy_if_unused(struct handle *handle) {
    if (handle->references || handle->mappings)
        return;
    if (handle->multicast)
        close_multicast(handle->multicast);
    drop_storage(handle->storage);
    handle->tag = DESTROYED;
}

unsigned exportable_types(const struct handle *handle) {
    return handle->is_imported ? 0 : handle->storage->handle_types;
}

CUresult check_handle_types(unsigned long long types) {
    REQUIRE(!(types & ~(0ULL | CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC)),
            "handle types %#llx do not exist on Linux", types);
    if (!(types & CU_MEM_HANDLE_TYPE_FABRIC) || settings.fabric > FABRIC_REFUSED)
        return CUDA_SUCCESS;
    return settings.fabric == FABRIC_REFUSED ? CUDA_ERROR_NOT_PERMITTED : CUDA_ERROR_NOT_SUPPORTED;
}

static int device_at(CUmemLocation location) {
    REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE && context_of(location.id),
            "location %d of type %d is no device", location.id, location.type);
    return context_of(location.id)->number;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER(PLAIN);
    (void)option;
    device_at(properties->location);
    *bytes = GRANULE;
    return settings.has_vmm ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER(PLAIN);
    if (!settings.has_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED,
            "flags must be 0, and the type pinned");
    REQUIRE(bytes && bytes % GRANULE == 0, "size %zu is no multiple of the granularity, %zu", bytes, GRANULE);
    TRY(check_handle_types(properties->requestedHandleTypes));
    struct storage *storage =
        create_storage(device_at(properties->location), bytes, properties->requestedHandleTypes);
    if (!storage)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = create_handle(storage, false);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle value) {
    ENTER(UNDOES);
    struct handle *handle = find_handle(value);
    add_references(handle, -1);
    destroy_if_unused(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(PLAIN);
    const struct range *range = find_range(address);
    if (!range || !range->handle)
        return CUDA_ERROR_INVALID_VALUE;
    add_references(range->handle, 1);
    *handle = (CUmemGenericAllocationHandle)range->handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle value) {
    ENTER(PLAIN);
    const struct handle *handle = find_handle(value);
    *properties =
        (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = exportable_types(handle),
                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal_of(handle->storage->device)}};
    return CUDA_SUCCESS;
}

/* ---- Sharing ---- */

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle value,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER(PLAIN);
    const struct handle *handle = find_handle(value);
    REQUIRE(flags == 0, "flags must be 0");
    if ((type != CU_MEM_HANDLE_TYPE_FABRIC && type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ||
        !(exportable_types(handle) & type))
        return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        const struct fabric_handle contents = {FABRIC_MAGIC, handle->storage->id, settings.clique};
        memset(shareable, 0, sizeof(CUmemFabricHandle));
        memcpy(shareable, &contents, sizeof contents);
        return CUDA_SUCCESS;
    }
    const int fd = export_storage(handle->storage);
    if (fd < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *(int *)shareable = fd;
    return CUDA_SUCCESS;
}

/* Unlike a descriptor, a fabric handle does not keep its memory alive. */
static CUresult import_from_fabric(const void *shareable, struct storage **storage) {
    struct fabric_handle contents;
    memcpy(&contents, shareable, sizeof contents);
    REQUIRE(contents.magic == FABRIC_MAGIC, "the fabric handle is not from an export");
    TRY(check_handle_types(CU_MEM_HANDLE_TYPE_FABRIC));
    if (settings.fabric == FABRIC_UNIMPORTABLE || contents.clique != settings.clique)
        return CUDA_ERROR_NOT_PERMITTED;
    return (*storage = hold_storage(contents.storage)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    ENTER(PLAIN);
    struct storage *storage;
    if (!settings.has_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        TRY(import_from_fabric(shareable, &storage));
    } else {
        REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "%d is no handle type", type);
        storage = import_storage((int)(intptr_t)shareable);
        REQUIRE(storage, "descriptor %d is closed, or not from an export", (int)(intptr_t)shareable);
    }
    if (settings.is_mig && ordinal_of(storage->device) < 0) {
        drop_storage(storage);
        return CUDA_ERROR_INVALID_DEVICE;
    }
    *handle = create_handle(storage, true);
    fabric_imports += type == CU_MEM_HANDLE_TYPE_FABRIC;
    return CUDA_SUCCESS;
}

/* ---- Addresses ---- */

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER(PLAIN);
    if (!settings.has_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(flags == 0 && hint % PAGE == 0, "flags must be 0, and the hint at a page");
    REQUIRE(bytes && bytes % GRANULE == 0, "size %zu is no multiple of the granularity, %zu", bytes, GRANULE);
    REQUIRE((alignment & (alignment - 1)) == 0, "alignment %zu is no power of two", alignment);
    struct span *span = take_span(bytes, alignment > GRANULE ? alignment : GRANULE, false);
    if (!span)
        return CUDA_ERROR_OUT_OF_MEMORY;
    span->is_reservation = true;
    count(STAND_IN_RESERVATIONS, 1);
    *address = (CUdeviceptr)span->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ENTER(UNDOES);
    char *base = (char *)address;
    struct span *span = find_span(base);
    REQUIRE(span && span->is_reservation && span->base == base && span->bytes == bytes,
            "%zu bytes at %p are not one whole reservation", bytes, (void *)base);
    REQUIRE(!find_overlap(base, bytes), "the reservation at %p still has a mapping", (void *)base);
    free_span(span);
    count(STAND_IN_RESERVATIONS, -1);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle value,
                  unsigned long long flags) {
    ENTER(PLAIN);
    char *base = (char *)address;
    struct handle *handle = find_handle(value);
    const struct span *span = find_span(base);
    const size_t granule = handle->multicast ? MULTICAST_GRANULE : GRANULE;
    const size_t whole = handle->multicast ? multicast_bytes(handle->multicast) : handle->storage->bytes;
    REQUIRE(offset == 0 && flags == 0, "offset and flags must be 0");
    REQUIRE(bytes && bytes % granule == 0 && address % granule == 0,
            "size %zu or address %p is no multiple of the granularity, %zu", bytes, (void *)base, granule);
    REQUIRE(bytes <= whole, "size %zu exceeds the handle's, %zu", bytes, whole);
    REQUIRE(span && span->is_reservation && fits((size_t)(base - span->base), bytes, span->bytes),
            "%zu bytes at %p do not lie in a reservation", bytes, (void *)base);
    REQUIRE(!find_overlap(base, bytes), "some of the %zu bytes at %p are already mapped", bytes,
            (void *)base);
    if (handle->multicast)
        require_whole_team(handle->multicast);
    else if (bytes < whole)
        return CUDA_ERROR_NOT_SUPPORTED;
    add_range((struct range){.kind = handle->multicast ? MULTICAST : MAPPED,
                             .base = base,
                             .bytes = bytes,
                             .storage = handle->multicast ? NULL : hold_storage(handle->storage->id),
                             .handle = handle});
    handle->mappings++;
    count(STAND_IN_MAPPINGS, 1);
    return CUDA_SUCCESS;
}

/* The first of the whole mappings that must make up the addresses from `base` to `end`. */
static struct range *first_mapping(const char *base, const char *end) {
    struct range *range = find_range(base);
    REQUIRE(range && range->handle && range->base == base && base + range->bytes <= end,
            "the %td bytes at %p are not made up of whole mappings", end - base, (const void *)base);
    return range;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER(UNDOES);
    const char *base = (char *)address;
    const char *end = base + bytes;
    do {
        struct range *range = first_mapping(base, end);
        struct handle *handle = range->handle;
        base += range->bytes;
        remove_range(range);
        handle->mappings--;
        destroy_if_unused(handle);
        count(STAND_IN_MAPPINGS, -1);
    } while (base < end);
    return CUDA_SUCCESS;
}

static CUresult grant(struct range *range, const CUmemAccessDesc *access) {
    const int number = device_at(access->location);
    const struct multicast *multicast = range->handle->multicast;
    if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) {
        set_access(range, range->access & ~(1U << number));
        return CUDA_SUCCESS;
    }
    REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "the stand-in lacks read-only access");
    REQUIRE(!multicast || is_in_team(multicast, number), "device %d was not added to the multicast object",
            access->location.id);
    if (!multicast && !can_reach(number, range->storage->device))
        return CUDA_ERROR_INVALID_DEVICE;
    set_access(range, range->access | 1U << number);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t devices) {
    ENTER(PLAIN);
    const char *base = (char *)address;
    const char *end = base + bytes;
    do {
        struct range *range = first_mapping(base, end);
        for (size_t i = 0; i < devices; i++)
            TRY(grant(range, &access[i]));
        base += range->bytes;
    } while (base < end);
    return CUDA_SUCCESS;
}
