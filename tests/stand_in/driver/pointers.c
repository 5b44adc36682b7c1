/* What the driver says about an address. */
#include "contexts.h"
#include "ranges.h"
#include "vmm.h"

static int ordinal_holding(const struct range *range) {
    const int owner = range->storage ? ordinal_of(range->storage->device) : -1;
    return owner >= 0 ? owner : range->context ? range->context->ordinal : 0;
}

/* An unknown address is described as a range of zeros. */
static void answer(const struct range *range, CUdeviceptr address, CUpointer_attribute attribute,
                   void *value) {
    static char pool;
    const bool is_known = range->bytes != 0;
    const bool is_pinned = range->kind >= HOST_ALLOCATED;
    const struct span *reservation = range->handle ? find_span(range->base) : NULL;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)value = range->kind == POOLED ? NULL : range->context;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = !is_known ? 0 : is_pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = is_known ? address : 0; break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        *(CUdeviceptr *)value = range->kind >= MANAGED ? address : 0;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)value = range->buffer_id; break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)value = range->kind == MANAGED; break;
    case CU_POINTER_ATTRIBUTE_MAPPED: *(unsigned *)value = is_known; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = is_known ? ordinal_holding(range) : CU_DEVICE_INVALID;
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(unsigned *)value = is_known && range->kind == PLAIN_MEMORY;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(char **)value = reservation ? reservation->base : range->base;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = reservation ? reservation->bytes : range->bytes;
        break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(char **)value = range->base; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)value = range->bytes; break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        *(unsigned *)value = range->handle ? exportable_types(range->handle) : 0;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)value = range->kind == POOLED ? &pool : NULL; break;
    default: misuse("the stand-in lacks attribute %d", attribute);
    }
}

CUresult cuPointerGetAttributes(unsigned asked, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    ENTER(PLAIN);
    const struct range *range = find_range((void *)address);
    const struct range unknown = {0};
    for (unsigned i = 0; i < asked; i++)
        answer(range ? range : &unknown, address, attributes[i], values[i]);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(PLAIN);
    const struct range *range = find_range((void *)address);
    if (!range)
        return CUDA_ERROR_INVALID_VALUE;
    answer(range, address, attribute, value);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address) {
    ENTER(IN_CONTEXT);
    const struct range *range = find_range((void *)address);
    if (!range)
        return CUDA_ERROR_NOT_FOUND;
    if (base)
        *base = (CUdeviceptr)range->base;
    if (bytes)
        *bytes = range->bytes;
    return CUDA_SUCCESS;
}
