/* The driver table for CUDA. libcuda is loaded at run time, so the library also runs where there is none. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/parse.h"
#include "device/cuda_calls.h"

// clang-format off
#define EACH_FUNCTION(X)                                                                                     \
    X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName)    \
    X(cuDeviceGetUuid_v2) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)   \
    X(cuCtxGetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetDevice) X(cuCtxSynchronize)          \
    X(cuThreadExchangeStreamCaptureMode) X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease)     \
    X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle) X(cuMemAddressReserve)                 \
    X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) X(cuMemsetD32Async)                      \
    X(cuPointerGetAttributes) X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemHostGetDevicePointer)       \
    X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) X(cuLaunchKernel) X(cuStreamCreate)         \
    X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamGetCtx) X(cuStreamGetId) X(cuStreamGetCaptureInfo)   \
    X(cuStreamBatchMemOp) X(cuStreamWaitEvent) X(cuEventCreate) X(cuEventDestroy) X(cuEventRecordWithFlags)  \
    X(cuEventQuery) X(cuUserObjectCreate) X(cuUserObjectRelease) X(cuGraphRetainUserObject)               \
    X(cuMemGetAddressRange) X(cuMemRetainAllocationHandle) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle)        \
    X(cuIpcCloseMemHandle) X(cuCtxEnablePeerAccess) X(cuMemcpyAsync) X(cuMemAlloc) X(cuMemFree)
// clang-format on

static struct functions {
    EACH_FUNCTION(CQ_FUNCTION_POINTER)
} cuda;

extern const unsigned char cq_cuda_kernels[];

cliq_status cq_cuda_explain(CUresult result, const char *function) {
    const char *name = NULL;
    const char *meaning = NULL;
    cuda.cuGetErrorName(result, &name);
    cuda.cuGetErrorString(result, &meaning);
    const bool lacks_code =
        result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    cq_error_set("%s failed with %s (%s)%s", function, name ? name : "an unknown error",
                 meaning ? meaning : "",
                 lacks_code ? "; build cliq for this GPU, as in `make CUDA_ARCHS=native`" : "");
    return result == CUDA_ERROR_OUT_OF_MEMORY ? CLIQ_ERR_MEMORY : CLIQ_ERR_DEVICE;
}

static CUdeviceptr device_pointer(const void *address) {
    return (CUdeviceptr)(uintptr_t)address;
}

static void *plain_pointer(uint64_t address) {
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver deals in integers */
}

/* ---- Contexts ---- */

static cliq_status current_context(void **context) {
    CUcontext current = NULL;
    const CUresult result = cuda.cuCtxGetCurrent(&current);
    *context = current;
    return result == CUDA_ERROR_NOT_INITIALIZED ? CLIQ_OK : check(result, "cuCtxGetCurrent");
}

static cliq_status retain_primary_context(int ordinal, void **context) {
    int count;
    CUdevice device;
    CQ_TRY(CALL(cuInit, 0));
    CQ_TRY(CALL(cuDeviceGetCount, &count));
    if (ordinal >= count)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "options->gpu names GPU %d, but this process sees %d", ordinal,
                       count);
    CQ_TRY(CALL(cuDeviceGet, &device, ordinal));
    return CALL(cuDevicePrimaryCtxRetain, (CUcontext *)context, device);
}

static void release_primary_context(int ordinal) {
    CUdevice device;
    if (cuda.cuDeviceGet(&device, ordinal) == CUDA_SUCCESS)
        cuda.cuDevicePrimaryCtxRelease(device);
}

static cliq_status push_context(void *context) {
    return CALL(cuCtxPushCurrent, context);
}

static void pop_context(void) {
    cuda.cuCtxPopCurrent(&(CUcontext){NULL});
}

static int relax_capture(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return (int)mode;
}

static void restore_capture(int mode) {
    cuda.cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){(CUstreamCaptureMode)mode});
}

static cliq_status describe_bus(CUdevice device, char *text, size_t room) {
    int domain, bus, slot;
    CQ_TRY(CALL(cuDeviceGetAttribute, &domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &slot, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device));
    snprintf(text, room, "%04x:%02x:%02x.0", (uint16_t)domain, (uint8_t)bus, (uint8_t)slot);
    return CLIQ_OK;
}

static cliq_status describe(struct cq_gpu_facts *facts) {
    CUdevice device;
    int can_share;
    int major;
    int minor;
    CQ_TRY(CALL(cuCtxGetDevice, &device));
    CQ_TRY(CALL(cuDeviceGetUuid_v2, (CUuuid *)facts->uuid, device)); /* tells MIG instances apart */
    CQ_TRY(CALL(cuDeviceGetName, facts->name, sizeof facts->name, device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &facts->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &can_share,
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    CQ_TRY(CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    CQ_TRY(describe_bus(device, facts->bus, sizeof facts->bus));
    facts->architecture = 10 * major + minor;
    facts->has_vmm = can_share;
    facts->ordinal = device;
    cq_cuda_describe_switch(facts);

    uint64_t queues = 8;
    const char *text = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    if (text)
        cq_parse_number(text, &queues);
    facts->hardware_queues = (int)cq_min(cq_max(queues, 1), 32);
    return CLIQ_OK;
}

static cliq_status synchronize_context(void) {
    return check(cuda.cuCtxSynchronize(), "cuCtxSynchronize");
}

/* ---- Memory ---- */

static CUmemAllocationProp shareable_on(int ordinal) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal}};
}

static cliq_status granularity(int ordinal, size_t *bytes) {
    const CUmemAllocationProp properties = shareable_on(ordinal);
    int has_vmm;
    CQ_TRY(CALL(cuDeviceGetAttribute, &has_vmm,
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal));
    *bytes = CQ_PLAIN_GRANULARITY;
    return has_vmm
               ? CALL(cuMemGetAllocationGranularity, bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
               : CLIQ_OK;
}

static cliq_status allocate(int ordinal, size_t bytes, uint64_t *allocation) {
    const CUmemAllocationProp properties = shareable_on(ordinal);
    CUmemGenericAllocationHandle handle;
    const cliq_status status = CALL(cuMemCreate, &handle, bytes, &properties, 0);
    if (status != CLIQ_OK)
        return CQ_FAIL(status, "cannot allocate %zu bytes on GPU %d: %s", bytes, ordinal, cq_error());
    *allocation = handle;
    return CLIQ_OK;
}

static cliq_status export_fd(uint64_t allocation, int *fd) {
    return CALL(cuMemExportToShareableHandle, fd, allocation, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static cliq_status import_fd(int fd, uint64_t *allocation) {
    CUmemGenericAllocationHandle handle;
    CQ_TRY(CALL(cuMemImportFromShareableHandle, &handle, plain_pointer((uint64_t)fd),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    *allocation = handle;
    return CLIQ_OK;
}

static void release(uint64_t allocation) {
    cuda.cuMemRelease(allocation);
}

static cliq_status reserve(size_t bytes, size_t alignment, void **address) {
    CUdeviceptr reserved;
    CQ_TRY(CALL(cuMemAddressReserve, &reserved, bytes, alignment, 0, 0));
    *address = plain_pointer(reserved);
    return CLIQ_OK;
}

static void unreserve(void *address, size_t bytes) {
    cuda.cuMemAddressFree(device_pointer(address), bytes);
}

static void unmap(void *address, size_t bytes) {
    cuda.cuMemUnmap(device_pointer(address), bytes);
}

static cliq_status map(int ordinal, void *address, size_t bytes, uint64_t allocation) {
    const CUmemAccessDesc access = {shareable_on(ordinal).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CQ_TRY(CALL(cuMemMap, device_pointer(address), bytes, 0, allocation, 0));
    const cliq_status status = CALL(cuMemSetAccess, device_pointer(address), bytes, &access, 1);
    if (status == CLIQ_OK)
        return CLIQ_OK;
    unmap(address, bytes);
    return CQ_FAIL(status, "%s; the GPUs need peer access (see `nvidia-smi topo -p2p r`)", cq_error());
}

static cliq_status zero(void *address, size_t bytes, void *stream) {
    return CALL(cuMemsetD32Async, device_pointer(address), 0, bytes / sizeof(uint32_t), stream);
}

static void describe_pointer(const void *address, struct cq_pointer_facts *facts) {
    enum { TYPE, MANAGED, ORDINAL, ID, BASE, BYTES, IPC, HANDLES, POOL, ADDRESS, ASKED };
    CUpointer_attribute asked[ASKED] = {
        [TYPE] = CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        [MANAGED] = CU_POINTER_ATTRIBUTE_IS_MANAGED,
        [ORDINAL] = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        [ID] = CU_POINTER_ATTRIBUTE_BUFFER_ID,
        [BASE] = CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        [BYTES] = CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        [IPC] = CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        [HANDLES] = CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        [POOL] = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        [ADDRESS] = CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    };
    uint64_t answer[ASKED] = {0}; /* narrower answers fill the low bytes */
    void *answers[ASKED];
    for (int i = 0; i < ASKED; i++)
        answers[i] = &answer[i];
    *facts = (struct cq_pointer_facts){CQ_UNKNOWN_MEMORY};
    if (cuda.cuPointerGetAttributes(ASKED, asked, answers, device_pointer(address)) != CUDA_SUCCESS ||
        !answer[TYPE])
        return;

    *facts = (struct cq_pointer_facts){.kind = CQ_DEVICE_MEMORY,
                                       .ordinal = (int)answer[ORDINAL],
                                       .buffer_id = answer[ID],
                                       .base = plain_pointer(answer[BASE]),
                                       .bytes = answer[BYTES],
                                       .device_address = plain_pointer(answer[ADDRESS])};
    if (answer[MANAGED])
        facts->kind = CQ_MANAGED_MEMORY;
    else if (answer[TYPE] == CU_MEMORYTYPE_HOST)
        facts->kind = CQ_PINNED_MEMORY;
    else if (answer[IPC])
        facts->sharing = CQ_BY_IPC_HANDLE;
    else if ((answer[HANDLES] & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) && !answer[POOL])
        facts->sharing = CQ_BY_FD;
}

static cliq_status find_mapping(const void *address, void **base, size_t *bytes) {
    CUdeviceptr start;
    CQ_TRY(CALL(cuMemGetAddressRange, &start, bytes, device_pointer(address)));
    *base = plain_pointer(start);
    return CLIQ_OK;
}

static cliq_status export_mapping(void *base, int *fd) {
    CUmemGenericAllocationHandle handle;
    CQ_TRY(CALL(cuMemRetainAllocationHandle, &handle, base));
    const cliq_status status = export_fd(handle, fd);
    release(handle);
    return status;
}

_Static_assert(sizeof(struct cq_ipc_handle) == sizeof(CUipcMemHandle), "the handles are copied whole");

static cliq_status export_ipc(void *base, struct cq_ipc_handle *handle) {
    return CALL(cuIpcGetMemHandle, (CUipcMemHandle *)handle, device_pointer(base));
}

static cliq_status export_dmabuf(char *address, size_t bytes, int *fd, uint64_t *offset) {
    __typeof__(cuMemGetHandleForAddressRange) *export_range;
    CQ_TRY(cq_library_load(CQ_CUDA_LIBRARY, &(struct cq_symbol){"cuMemGetHandleForAddressRange"}, 1,
                           (void *)&export_range));
    *offset = (uintptr_t)address % cq_page_bytes();
    return check(export_range(fd, device_pointer(address - *offset),
                              cq_round_up(*offset + bytes, cq_page_bytes()),
                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
                 "cuMemGetHandleForAddressRange");
}

static cliq_status open_ipc(const struct cq_ipc_handle *handle, void **address) {
    CUipcMemHandle copy;
    CUdeviceptr opened;
    memcpy(&copy, handle, sizeof copy);
    CQ_TRY(CALL(cuIpcOpenMemHandle, &opened, copy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    *address = plain_pointer(opened);
    return CLIQ_OK;
}

static void close_ipc(void *address) {
    cuda.cuIpcCloseMemHandle(device_pointer(address));
}

static cliq_status enable_peer(void *context) {
    const CUresult result = cuda.cuCtxEnablePeerAccess(context, 0);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED ? CLIQ_OK
                                                            : check(result, "cuCtxEnablePeerAccess");
}

static cliq_status copy(void *to, const void *from, size_t bytes, void *stream) {
    return CALL(cuMemcpyAsync, device_pointer(to), device_pointer(from), bytes, stream);
}

static cliq_status allocate_plain(size_t bytes, bool is_for_flags, void **address) {
    (void)is_for_flags; /* all of an NVIDIA GPU's memory serves */
    CUdeviceptr allocated;
    CQ_TRY(CALL(cuMemAlloc, &allocated, bytes));
    *address = plain_pointer(allocated);
    return CLIQ_OK;
}

static void free_plain(void *address) {
    cuda.cuMemFree(device_pointer(address));
}

static void unpin(void *address) {
    cuda.cuMemHostUnregister(address);
}

static cliq_status pin(void *address, size_t bytes, void **device_address) {
    CUdeviceptr pointer = 0;
    CQ_TRY(CALL(cuMemHostRegister, address, bytes, CU_MEMHOSTREGISTER_DEVICEMAP));
    const cliq_status status = CALL(cuMemHostGetDevicePointer, &pointer, address, 0);
    if (status != CLIQ_OK)
        unpin(address);
    *device_address = plain_pointer(pointer);
    return status;
}

/* ---- Kernels ---- */

static cliq_status load_kernels(void **module) {
    return CALL(cuModuleLoadData, (CUmodule *)module, cq_cuda_kernels);
}

/* This is also where the driver loads a kernel lazily, which must not be left to a first launch. */
static cliq_status find_kernel(void *module, const char *name, void **kernel) {
    return CALL(cuModuleGetFunction, (CUfunction *)kernel, module, name);
}

static void unload_kernels(void *module) {
    cuda.cuModuleUnload(module);
}

static cliq_status launch(void *kernel, unsigned blocks, unsigned threads, void *stream, void *argument) {
    return CALL(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
}

/* ---- Streams and events ---- */

static cliq_status create_stream(void **stream) {
    return CALL(cuStreamCreate, (CUstream *)stream, CU_STREAM_NON_BLOCKING);
}

static void destroy_stream(void *stream) {
    cuda.cuStreamDestroy(stream);
}

static cliq_status synchronize_stream(void *stream) {
    return CALL(cuStreamSynchronize, stream);
}

/* A call of its own, since the driver refuses it where edges carry data. */
static const void *latest_node(void *stream) {
    CUstreamCaptureStatus capturing;
    const CUgraphNode *nodes = NULL;
    size_t count = 0;
#if CUDA_VERSION >= 13000
    const CUresult result = cuda.cuStreamGetCaptureInfo(stream, &capturing, NULL, NULL, &nodes, NULL, &count);
#else
    const CUresult result = cuda.cuStreamGetCaptureInfo(stream, &capturing, NULL, NULL, &nodes, &count);
#endif
    return result == CUDA_SUCCESS && count ? nodes[count - 1] : NULL;
}

static cliq_status inspect_stream(void *stream, void *context, struct cq_stream_state *state) {
    CUcontext owner;
    CUstreamCaptureStatus capturing;
    cuuint64_t capture = 0;
    CUgraph graph = NULL;
    CQ_TRY(CALL(cuStreamGetCtx, stream, &owner));
    if (owner != context)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "the stream belongs to another GPU or context than the communicator");
#if CUDA_VERSION >= 13000
    CQ_TRY(CALL(cuStreamGetCaptureInfo, stream, &capturing, &capture, &graph, NULL, NULL, NULL));
#else
    CQ_TRY(CALL(cuStreamGetCaptureInfo, stream, &capturing, &capture, &graph, NULL, NULL));
#endif
    if (capturing == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "the stream's graph capture has already failed");

    *state = (struct cq_stream_state){.is_shared = !stream || stream == CU_STREAM_LEGACY};
    if (capturing == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
        /* Asking for the id would end the capture; during one, the handle serves as well. */
        *state = (struct cq_stream_state){
            .id = (uintptr_t)stream, .graph = graph, .capture = capture, .latest_node = latest_node(stream)};
        return CLIQ_OK;
    }
    unsigned long long id;
    CQ_TRY(CALL(cuStreamGetId, stream, &id));
    state->id = id;
    return CLIQ_OK;
}

static cliq_status stream_ops(void *stream, const struct cq_stream_op *ops, size_t count) {
    CUstreamBatchMemOpParams batch[CQ_MOST_STREAM_OPS];
    memset(batch, 0, count * sizeof *batch);
    for (size_t i = 0; i < count; i++) {
        if (ops[i].kind == CQ_WRITE) {
            batch[i].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
            batch[i].writeValue.address = device_pointer(ops[i].word);
            batch[i].writeValue.value64 = ops[i].value;
            continue;
        }
        /* The comparison is signed, so "at least 0" tests the top bit. */
        const bool any_bit = ops[i].kind == CQ_AWAIT_ANY_BIT;
        batch[i].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
        batch[i].waitValue.address = device_pointer(ops[i].word);
        batch[i].waitValue.value64 = any_bit ? ops[i].value : 0;
        batch[i].waitValue.flags = any_bit ? CU_STREAM_WAIT_VALUE_AND : CU_STREAM_WAIT_VALUE_GEQ;
    }
    return count ? CALL(cuStreamBatchMemOp, stream, (unsigned)count, batch, 0) : CLIQ_OK;
}

static cliq_status create_event(void **event) {
    return CALL(cuEventCreate, (CUevent *)event, CU_EVENT_DISABLE_TIMING);
}

static void destroy_event(void *event) {
    cuda.cuEventDestroy(event);
}

static cliq_status record_event(void *event, void *stream, bool external) {
    return CALL(cuEventRecordWithFlags, event, stream,
                external ? CU_EVENT_RECORD_EXTERNAL : CU_EVENT_RECORD_DEFAULT);
}

static cliq_status await_event(void *event, void *stream, bool external) {
    return CALL(cuStreamWaitEvent, stream, event, external ? CU_EVENT_WAIT_EXTERNAL : CU_EVENT_WAIT_DEFAULT);
}

static bool is_event_pending(void *event) {
    return cuda.cuEventQuery(event) == CUDA_ERROR_NOT_READY;
}

static cliq_status tie_to_graph(void *graph, void (*release_object)(void *), void *object) {
    CUuserObject tie;
    cliq_status status =
        CALL(cuUserObjectCreate, &tie, object, release_object, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (status != CLIQ_OK) {
        release_object(object);
        return status;
    }
    status = CALL(cuGraphRetainUserObject, graph, tie, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (status != CLIQ_OK)
        cuda.cuUserObjectRelease(tie, 1);
    return status;
}

/* ---- Loading ---- */

static const struct cq_driver driver_table = {
    .nvswitch = &cq_cuda_switch,
    .current_context = current_context,
    .retain_primary_context = retain_primary_context,
    .release_primary_context = release_primary_context,
    .push_context = push_context,
    .pop_context = pop_context,
    .relax_capture = relax_capture,
    .restore_capture = restore_capture,
    .describe = describe,
    .synchronize_context = synchronize_context,
    .granularity = granularity,
    .allocate = allocate,
    .export_fd = export_fd,
    .import_fd = import_fd,
    .release = release,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .zero = zero,
    .describe_pointer = describe_pointer,
    .find_mapping = find_mapping,
    .export_mapping = export_mapping,
    .export_ipc = export_ipc,
    .export_dmabuf = export_dmabuf,
    .open_ipc = open_ipc,
    .close_ipc = close_ipc,
    .enable_peer = enable_peer,
    .copy = copy,
    .allocate_plain = allocate_plain,
    .free_plain = free_plain,
    .pin = pin,
    .unpin = unpin,
    .load_kernels = load_kernels,
    .find_kernel = find_kernel,
    .unload_kernels = unload_kernels,
    .launch = launch,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .synchronize_stream = synchronize_stream,
    .inspect_stream = inspect_stream,
    .stream_ops = stream_ops,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record_event = record_event,
    .await_event = await_event,
    .is_event_pending = is_event_pending,
    .tie_to_graph = tie_to_graph,
};

bool cq_cuda_is_loaded(void) {
    return cq_library_is_loaded(CQ_CUDA_LIBRARY);
}

cliq_status cq_cuda_load(const struct cq_driver **driver) {
    static const struct cq_symbol symbols[] = {EACH_FUNCTION(CQ_FUNCTION_SYMBOL)};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    const cliq_status status =
        is_loaded ? CLIQ_OK : cq_library_load(CQ_CUDA_LIBRARY, symbols, CQ_COUNT_OF(symbols), &cuda);
    is_loaded = status == CLIQ_OK;
    pthread_mutex_unlock(&lock);
    *driver = &driver_table;
    return status;
}
