/* CUDA's multicast objects and fabric handles. They are loaded apart, since older drivers lack them. */
#include <pthread.h>

#include "base/error.h"
#include "device/cuda_calls.h"

#if CUDA_VERSION < 12030

const struct cq_switch_driver cq_cuda_switch;

void cq_cuda_describe_switch(struct cq_gpu_facts *facts) {
    facts->has_multicast = facts->has_fabric = false;
}

#else

// clang-format off
#define EACH_FUNCTION(X)                                                                                     \
    X(cuDeviceGetAttribute) X(cuMemCreate) X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) \
    X(cuMulticastGetGranularity) X(cuMulticastCreate) X(cuMulticastAddDevice) X(cuMulticastBindMem)          \
    X(cuMulticastUnbind)
// clang-format on

static struct functions {
    EACH_FUNCTION(CQ_FUNCTION_POINTER)
} cuda;
static bool is_loaded;

static void load(void) {
    static const struct cq_symbol symbols[] = {EACH_FUNCTION(CQ_FUNCTION_SYMBOL)};
    is_loaded = cq_library_load(CQ_CUDA_LIBRARY, symbols, CQ_COUNT_OF(symbols), &cuda) == CLIQ_OK;
}

static bool has(const struct cq_gpu_facts *facts, CUdevice_attribute attribute) {
    int answer = 0;
    return is_loaded && facts->has_vmm &&
           cuda.cuDeviceGetAttribute(&answer, attribute, facts->ordinal) == CUDA_SUCCESS && answer;
}

void cq_cuda_describe_switch(struct cq_gpu_facts *facts) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    facts->has_multicast = has(facts, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED);
    facts->has_fabric = has(facts, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED);
}

/* It can be exported as an fd too, which is how other communicators reach it. */
static cliq_status allocate_for_fabric(int ordinal, size_t bytes, uint64_t *allocation) {
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC |
                                                                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal}};
    CUmemGenericAllocationHandle handle;
    const CUresult result = cuda.cuMemCreate(&handle, bytes, &properties, 0);
    const cliq_status status = check(result, "cuMemCreate");
    if (status != CLIQ_OK)
        return CQ_FAIL(status, "cannot allocate %zu bytes for the fabric on GPU %d: %s%s", bytes, ordinal,
                       cq_error(), result == CUDA_ERROR_NOT_PERMITTED ? "; that needs an IMEX channel" : "");
    *allocation = handle;
    return CLIQ_OK;
}

_Static_assert(sizeof(struct cq_fabric_handle) == sizeof(CUmemFabricHandle), "the handles are copied whole");

static cliq_status export_fabric(uint64_t allocation, struct cq_fabric_handle *handle) {
    return CALL(cuMemExportToShareableHandle, handle, allocation, CU_MEM_HANDLE_TYPE_FABRIC, 0);
}

static cliq_status import_fabric(const struct cq_fabric_handle *handle, uint64_t *allocation) {
    struct cq_fabric_handle copy = *handle;
    CUmemGenericAllocationHandle imported;
    CQ_TRY(CALL(cuMemImportFromShareableHandle, &imported, &copy, CU_MEM_HANDLE_TYPE_FABRIC));
    *allocation = imported;
    return CLIQ_OK;
}

static CUmulticastObjectProp multicast_of(int gpus, size_t bytes, bool by_fabric) {
    return (CUmulticastObjectProp){.numDevices = (unsigned)gpus,
                                   .size = bytes,
                                   .handleTypes = by_fabric ? CU_MEM_HANDLE_TYPE_FABRIC
                                                            : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
}

/* The minimum: the recommended one can be hundreds of MiB, which every small window would then take. */
static cliq_status multicast_granularity(int gpus, size_t bytes, bool by_fabric, size_t *granularity) {
    const CUmulticastObjectProp properties = multicast_of(gpus, bytes, by_fabric);
    return CALL(cuMulticastGetGranularity, granularity, &properties, CU_MULTICAST_GRANULARITY_MINIMUM);
}

static cliq_status create_multicast(int gpus, size_t bytes, bool by_fabric, uint64_t *object) {
    const CUmulticastObjectProp properties = multicast_of(gpus, bytes, by_fabric);
    CUmemGenericAllocationHandle handle;
    CQ_TRY(CALL(cuMulticastCreate, &handle, &properties));
    *object = handle;
    return CLIQ_OK;
}

static cliq_status join_multicast(uint64_t object, int ordinal) {
    return CALL(cuMulticastAddDevice, object, ordinal);
}

static cliq_status bind_multicast(uint64_t object, uint64_t allocation, size_t bytes) {
    const cliq_status status = CALL(cuMulticastBindMem, object, 0, allocation, 0, bytes, 0);
    if (status == CLIQ_OK)
        return CLIQ_OK;
    return CQ_FAIL(status, "%s; %s", cq_error(),
                   status == CLIQ_ERR_MEMORY ? "the switch may be full: give windows that need no multicast "
                                               "CLIQ_WIN_NO_MULTICAST"
                                             : "check that the fabric manager is running");
}

static void unbind_multicast(uint64_t object, int ordinal, size_t bytes) {
    cuda.cuMulticastUnbind(object, ordinal, 0, bytes);
}

const struct cq_switch_driver cq_cuda_switch = {
    .allocate_for_fabric = allocate_for_fabric,
    .export_fabric = export_fabric,
    .import_fabric = import_fabric,
    .multicast_granularity = multicast_granularity,
    .create_multicast = create_multicast,
    .join_multicast = join_multicast,
    .bind_multicast = bind_multicast,
    .unbind_multicast = unbind_multicast,
};

#endif
