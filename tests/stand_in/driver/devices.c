/* What the devices say about themselves. */
#include <stdio.h>
#include <string.h>

#include "contexts.h"
#include "identity.h"
#include "settings.h"

#define ENTER_WITH(device)                                                                                   \
    ENTER(PLAIN);                                                                                            \
    if (!context_of(device))                                                                                 \
    return CUDA_ERROR_INVALID_DEVICE

CUresult cuDriverGetVersion(int *version) {
    ENTER(BEFORE_INIT);
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *devices) {
    ENTER(PLAIN);
    *devices = settings.visible;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(UNDOES); /* it is also the first step in releasing a context */
    *device = ordinal;
    return context_of(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
    ENTER_WITH(device);
    snprintf(name, (size_t)capacity, "Stand-in GPU%s", settings.is_mig ? " MIG 1g.16gb" : "");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ENTER_WITH(device);
    memcpy(uuid->bytes, UUID_PREFIX, sizeof uuid->bytes);
    uuid->bytes[sizeof uuid->bytes - 1] = (char)settings.number_of[device];
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice device) {
    ENTER_WITH(device);
    snprintf(text, (size_t)capacity, "0000:%02X:00.0", FIRST_BUS + settings.number_of[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER_WITH(device);
    *can = device != peer && settings.has_peer_access;
    return context_of(peer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static int attribute_of(CUdevice_attribute attribute, int number) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return settings.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return FIRST_BUS + number;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return THREADS_PER_MULTIPROCESSOR;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return settings.has_vmm;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: return settings.fabric != FABRIC_ABSENT;
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return settings.has_multicast;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS: return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: return 0;
    default: misuse("the stand-in lacks attribute %d", attribute);
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_WITH(device);
    *value = attribute_of(attribute, settings.number_of[device]);
    return CUDA_SUCCESS;
}
