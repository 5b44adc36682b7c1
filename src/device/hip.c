/* The driver table for HIP on AMD GPUs. Its runtime is loaded at run time, as libcuda is. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/parse.h"
#include "device/driver.h"
#include "device/kernels/hip_batch.h"
#include "device/symbols.h"

/* Structs and enumerators change with the major version, so only that of the headers will do. */
#define LIBRARY_OF(major) "libamdhip64.so." CQ_QUOTE(major)
#define LIBRARY LIBRARY_OF(HIP_VERSION_MAJOR)

// clang-format off
#define EACH_FUNCTION(X)                                                                                     \
    X(hipGetErrorName) X(hipGetLastError) X(hipGetDeviceCount) X(hipGetDevice) X(hipSetDevice)               \
    X(hipDeviceGetUuid) X(hipDeviceGetPCIBusId) X(hipDeviceGetName) X(hipDeviceGetAttribute)                 \
    X(hipDeviceSynchronize) X(hipThreadExchangeStreamCaptureMode) X(hipMemsetAsync) X(hipMemcpyAsync)        \
    X(hipPointerGetAttributes) X(hipPointerGetAttribute) X(hipMemGetAddressRange) X(hipIpcGetMemHandle)      \
    X(hipIpcOpenMemHandle) X(hipIpcCloseMemHandle) X(hipDeviceEnablePeerAccess) X(hipExtMallocWithFlags)     \
    X(hipFree) X(hipHostRegister) X(hipHostUnregister) X(hipHostGetDevicePointer) X(hipModuleLoadData)       \
    X(hipModuleGetFunction) X(hipModuleUnload) X(hipModuleLaunchKernel) X(hipStreamCreateWithFlags)          \
    X(hipStreamDestroy) X(hipStreamSynchronize) X(hipGetStreamDeviceId) X(hipStreamGetCaptureInfo_v2)        \
    X(hipStreamUpdateCaptureDependencies) X(hipStreamWaitEvent) X(hipEventCreateWithFlags)                   \
    X(hipEventDestroy) X(hipEventRecord) X(hipEventQuery) X(hipGraphAddEventRecordNode)                      \
    X(hipGraphAddEventWaitNode)
// clang-format on

static struct functions {
    EACH_FUNCTION(CQ_FUNCTION_POINTER)
} hip;

/* Newer than the oldest headers that this builds with. A runtime without them cannot capture modules' kernels
 * either, and would run them at once. */
static struct user_objects {
    hipError_t (*create)(void **object, void *data, hipHostFn_t destroy, unsigned references, unsigned flags);
    hipError_t (*release)(void *object, unsigned references);
    hipError_t (*give_to_graph)(hipGraph_t graph, void *object, unsigned references, unsigned flags);
} user_objects;
static bool can_capture;
enum { NO_DESTRUCTOR_SYNC = 1, MOVE_TO_GRAPH = 1 };

extern const unsigned char cq_hip_kernels[];

/* HIP has no contexts, only a current device for each thread. An entry of this table stands for one. */
enum { MOST_GPUS = 128, DEEPEST_VISIT = 8 };
static struct context {
    hipFunction_t stream_ops;
} contexts[MOST_GPUS];

static _Thread_local int earlier_devices[DEEPEST_VISIT];
static _Thread_local int visits;

/* The program must not find cliq's errors when it asks for its own last one. */
static bool succeeds(hipError_t result) {
    if (result != hipSuccess)
        hip.hipGetLastError();
    return result == hipSuccess;
}

static cliq_status check(hipError_t result, const char *function) {
    if (succeeds(result))
        return CLIQ_OK;
    return CQ_FAIL(result == hipErrorOutOfMemory ? CLIQ_ERR_MEMORY : CLIQ_ERR_DEVICE, "%s failed with %s%s",
                   function, hip.hipGetErrorName(result),
                   result == hipErrorNoBinaryForGpu
                       ? "; build cliq for this GPU, as in `make HIP=ON HIP_ARCHS=gfx942`"
                       : "");
}

#define CALL(name, ...) check(hip.name(__VA_ARGS__), #name)

/* ---- Contexts ---- */

static int ordinal_of(const void *context) {
    return (int)((const struct context *)context - contexts);
}

static cliq_status context_of(int ordinal, void **context) {
    if (ordinal < 0 || ordinal >= MOST_GPUS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "the GPU is number %d, but cliq knows %d; set HIP_VISIBLE_DEVICES",
                       ordinal, MOST_GPUS);
    *context = &contexts[ordinal];
    return CLIQ_OK;
}

static int count_gpus(void) {
    int count;
    return succeeds(hip.hipGetDeviceCount(&count)) ? count : 0;
}

static cliq_status current_context(void **context) {
    int ordinal;
    *context = NULL;
    if (count_gpus() == 0)
        return CLIQ_OK;
    CQ_TRY(CALL(hipGetDevice, &ordinal));
    return context_of(ordinal, context);
}

static cliq_status retain_primary_context(int ordinal, void **context) {
    const int count = count_gpus();
    if (ordinal >= count)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "options->gpu names GPU %d, but HIP sees %d in this process",
                       ordinal, count);
    return context_of(ordinal, context);
}

static void release_primary_context(int ordinal) {
    (void)ordinal; /* a device lasts as long as the process */
}

static cliq_status push_context(void *context) {
    if (visits == DEEPEST_VISIT)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "calls on GPUs are nested more than %d deep", DEEPEST_VISIT);
    CQ_TRY(CALL(hipGetDevice, &earlier_devices[visits]));
    CQ_TRY(CALL(hipSetDevice, ordinal_of(context)));
    visits++;
    return CLIQ_OK;
}

static void pop_context(void) {
    succeeds(hip.hipSetDevice(earlier_devices[--visits]));
}

static int relax_capture(void) {
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    succeeds(hip.hipThreadExchangeStreamCaptureMode(&mode));
    return (int)mode;
}

static void restore_capture(int mode) {
    succeeds(hip.hipThreadExchangeStreamCaptureMode(&(hipStreamCaptureMode){(hipStreamCaptureMode)mode}));
}

/* Cards without a serial number all have the same UUID, so the place on the bus is mixed in. */
static cliq_status identify(struct cq_gpu_facts *facts) {
    hipUUID uuid = {{0}};
    CQ_TRY(CALL(hipDeviceGetUuid, &uuid, facts->ordinal));
    CQ_TRY(CALL(hipDeviceGetPCIBusId, facts->bus, sizeof facts->bus, facts->ordinal));
    for (size_t i = 0; i < sizeof facts->uuid; i++)
        facts->uuid[i] = (unsigned char)(uuid.bytes[i] ^ facts->bus[i]);
    return CLIQ_OK;
}

static cliq_status describe(struct cq_gpu_facts *facts) {
    *facts = (struct cq_gpu_facts){0};
    CQ_TRY(CALL(hipGetDevice, &facts->ordinal));
    CQ_TRY(identify(facts));
    CQ_TRY(CALL(hipDeviceGetName, facts->name, sizeof facts->name, facts->ordinal));
    CQ_TRY(CALL(hipDeviceGetAttribute, &facts->multiprocessors, hipDeviceAttributeMultiprocessorCount,
                facts->ordinal));
    uint64_t queues = 4;
    const char *text = getenv("GPU_MAX_HW_QUEUES");
    if (text)
        cq_parse_number(text, &queues);
    facts->hardware_queues = (int)cq_min(cq_max(queues, 1), 32);
    return CLIQ_OK;
}

static cliq_status synchronize_context(void) {
    return check(hip.hipDeviceSynchronize(), "hipDeviceSynchronize");
}

/* ---- Memory ---- */

static cliq_status granularity(int ordinal, size_t *bytes) {
    (void)ordinal;
    *bytes = CQ_PLAIN_GRANULARITY;
    return CLIQ_OK;
}

static cliq_status zero(void *address, size_t bytes, void *stream) {
    return CALL(hipMemsetAsync, address, 0, bytes, stream);
}

static cliq_status find_mapping(const void *address, void **base, size_t *bytes) {
    return CALL(hipMemGetAddressRange, base, bytes, (void *)address);
}

static enum cq_memory_kind kind_of(const hipPointerAttribute_t *attributes) {
#if HIP_VERSION_MAJOR >= 6
    const hipMemoryType type = attributes->type;
#else
    const hipMemoryType type = attributes->memoryType;
#endif
    if (attributes->isManaged)
        return CQ_MANAGED_MEMORY;
    if (type == hipMemoryTypeHost)
        return CQ_PINNED_MEMORY;
    return type == hipMemoryTypeDevice ? CQ_DEVICE_MEMORY : CQ_UNKNOWN_MEMORY;
}

static void describe_pointer(const void *address, struct cq_pointer_facts *facts) {
    hipPointerAttribute_t attributes;
    void *base = NULL;
    *facts = (struct cq_pointer_facts){CQ_UNKNOWN_MEMORY};
    if (!succeeds(hip.hipPointerGetAttributes(&attributes, address)) ||
        kind_of(&attributes) == CQ_UNKNOWN_MEMORY)
        return;
    *facts = (struct cq_pointer_facts){.kind = kind_of(&attributes),
                                       .ordinal = attributes.device,
                                       .device_address = attributes.devicePointer};
    /* Narrower answers fill the low bytes. Memory that cannot be told from its successor is never shared. */
    const bool is_known =
        succeeds(hip.hipPointerGetAttribute(&facts->buffer_id, HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                                            (void *)address)) &&
        succeeds(
            hip.hipPointerGetAttribute(&base, HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, (void *)address)) &&
        succeeds(hip.hipMemGetAddressRange(&(void *){NULL}, &facts->bytes, (void *)address));
    facts->base = base;
    if (is_known && facts->kind == CQ_DEVICE_MEMORY)
        facts->sharing = CQ_BY_IPC_HANDLE;
}

_Static_assert(sizeof(struct cq_ipc_handle) == sizeof(hipIpcMemHandle_t), "the handles are copied whole");

static cliq_status export_ipc(void *base, struct cq_ipc_handle *handle) {
    return CALL(hipIpcGetMemHandle, (hipIpcMemHandle_t *)handle, base);
}

/* The runtime below HIP has had this since ROCm 5.5. */
static cliq_status export_dmabuf(char *address, size_t bytes, int *fd, uint64_t *offset) {
    int (*export_range)(const void *address, size_t bytes, int *fd, uint64_t *offset);
    CQ_TRY(cq_library_load("libhsa-runtime64.so.1", &(struct cq_symbol){"hsa_amd_portable_export_dmabuf"}, 1,
                           (void *)&export_range));
    const int result = export_range(address, bytes, fd, offset);
    return result
               ? CQ_FAIL(CLIQ_ERR_DEVICE, "hsa_amd_portable_export_dmabuf failed with %#x", (unsigned)result)
               : CLIQ_OK;
}

static cliq_status open_ipc(const struct cq_ipc_handle *handle, void **address) {
    hipIpcMemHandle_t copy;
    memcpy(&copy, handle, sizeof copy);
    return CALL(hipIpcOpenMemHandle, address, copy, hipIpcMemLazyEnablePeerAccess);
}

static void close_ipc(void *address) {
    succeeds(hip.hipIpcCloseMemHandle(address));
}

static cliq_status enable_peer(void *context) {
    const hipError_t result = hip.hipDeviceEnablePeerAccess(ordinal_of(context), 0);
    const cliq_status status = check(result, "hipDeviceEnablePeerAccess");
    return result == hipErrorPeerAccessAlreadyEnabled ? CLIQ_OK : status;
}

static cliq_status copy(void *to, const void *from, size_t bytes, void *stream) {
    return CALL(hipMemcpyAsync, to, from, bytes, hipMemcpyDefault, stream);
}

/* Other GPUs' writes to coarse-grained memory are sure to be seen only between kernels. */
static cliq_status allocate_plain(size_t bytes, bool is_for_flags, void **address) {
    const cliq_status status = CALL(hipExtMallocWithFlags, address, bytes,
                                    is_for_flags ? hipDeviceMallocFinegrained : hipDeviceMallocDefault);
    if (status == CLIQ_OK || !is_for_flags)
        return status;
    return CQ_FAIL(status, "%s; over PCIe, fine-grained memory needs HSA_FORCE_FINE_GRAIN_PCIE=1",
                   cq_error());
}

static void free_plain(void *address) {
    succeeds(hip.hipFree(address));
}

static void unpin(void *address) {
    succeeds(hip.hipHostUnregister(address));
}

static cliq_status pin(void *address, size_t bytes, void **device_address) {
    CQ_TRY(CALL(hipHostRegister, address, bytes, hipHostRegisterMapped));
    const cliq_status status = CALL(hipHostGetDevicePointer, device_address, address, 0);
    if (status != CLIQ_OK)
        unpin(address);
    return status;
}

/* ---- Kernels ---- */

static cliq_status find_kernel(void *module, const char *name, void **kernel) {
    return CALL(hipModuleGetFunction, (hipFunction_t *)kernel, module, name);
}

static void unload_kernels(void *module) {
    succeeds(hip.hipModuleUnload(module));
}

static cliq_status load_kernels(void **module) {
    int ordinal;
    hipModule_t loaded;
    CQ_TRY(CALL(hipGetDevice, &ordinal));
    CQ_TRY(CALL(hipModuleLoadData, &loaded, cq_hip_kernels));
    const cliq_status status =
        CALL(hipModuleGetFunction, &contexts[ordinal].stream_ops, loaded, "cliq_stream_ops");
    if (status == CLIQ_OK)
        *module = loaded;
    else
        unload_kernels(loaded);
    return status;
}

static cliq_status launch(void *kernel, unsigned blocks, unsigned threads, void *stream, void *argument) {
    return CALL(hipModuleLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &argument, NULL);
}

/* ---- Streams and events ---- */

static cliq_status create_stream(void **stream) {
    return CALL(hipStreamCreateWithFlags, (hipStream_t *)stream, hipStreamNonBlocking);
}

static void destroy_stream(void *stream) {
    succeeds(hip.hipStreamDestroy(stream));
}

static cliq_status synchronize_stream(void *stream) {
    return CALL(hipStreamSynchronize, stream);
}

static cliq_status inspect_stream(void *stream, void *context, struct cq_stream_state *state) {
    if (hip.hipGetStreamDeviceId(stream) != ordinal_of(context))
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "the stream belongs to another GPU than the communicator");
    /* Destroying a stream waits for its work, so a handle that is reused cannot be mistaken for one in use.
     */
    const bool is_per_thread = (uintptr_t)stream == (uintptr_t)hipStreamPerThread;
    *state =
        (struct cq_stream_state){.id = (uintptr_t)(is_per_thread ? &visits : stream), .is_shared = !stream};
    if (!stream)
        return CLIQ_OK;

    hipStreamCaptureStatus capturing;
    unsigned long long capture = 0;
    hipGraph_t graph = NULL;
    CQ_TRY(CALL(hipStreamGetCaptureInfo_v2, stream, &capturing, &capture, &graph, NULL, NULL));
    if (capturing == hipStreamCaptureStatusNone)
        return CLIQ_OK;
    if (capturing == hipStreamCaptureStatusInvalidated)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "the stream's graph capture has already failed");
    if (!can_capture)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "this HIP runtime cannot capture cliq's calls; that takes HIP 5.3");
    state->graph = graph;
    state->capture = capture;
    return CLIQ_OK;
}

_Static_assert(CQ_HIP_BATCH_STEPS - CQ_MOST_STREAM_OPS >= 0, "one kernel performs them all");

static cliq_status stream_ops(void *stream, const struct cq_stream_op *ops, size_t count) {
    struct cq_hip_batch batch = {.count = count};
    for (size_t i = 0; i < count; i++)
        batch.step[i] = (struct cq_hip_step){.word = ops[i].word,
                                             .value = ops[i].kind == CQ_AWAIT_TOP_CLEAR ? UINT64_C(1) << 63
                                                                                        : ops[i].value,
                                             .is_wait = ops[i].kind != CQ_WRITE,
                                             .until_any = ops[i].kind == CQ_AWAIT_ANY_BIT};
    int ordinal;
    CQ_TRY(CALL(hipGetDevice, &ordinal));
    return count ? launch(contexts[ordinal].stream_ops, 1, 1, stream, &batch) : CLIQ_OK;
}

static cliq_status create_event(void **event) {
    return CALL(hipEventCreateWithFlags, (hipEvent_t *)event, hipEventDisableTiming);
}

static void destroy_event(void *event) {
    succeeds(hip.hipEventDestroy(event));
}

/* HIP has no external records or waits, so their nodes are put into the capture by hand. */
static cliq_status capture_event_node(__typeof__(hipGraphAddEventWaitNode) *add, void *event, void *stream) {
    hipStreamCaptureStatus capturing;
    hipGraph_t graph = NULL;
    const hipGraphNode_t *earlier = NULL;
    size_t count = 0;
    hipGraphNode_t node;
    CQ_TRY(CALL(hipStreamGetCaptureInfo_v2, stream, &capturing, NULL, &graph, &earlier, &count));
    CQ_TRY(check(add(&node, graph, earlier, count, event), "adding an event to the graph"));
    return CALL(hipStreamUpdateCaptureDependencies, stream, &node, 1, hipStreamSetCaptureDependencies);
}

static cliq_status record_event(void *event, void *stream, bool external) {
    return external ? capture_event_node(hip.hipGraphAddEventRecordNode, event, stream)
                    : CALL(hipEventRecord, event, stream);
}

static cliq_status await_event(void *event, void *stream, bool external) {
    return external ? capture_event_node(hip.hipGraphAddEventWaitNode, event, stream)
                    : CALL(hipStreamWaitEvent, stream, event, 0);
}

static bool is_event_pending(void *event) {
    const hipError_t result = hip.hipEventQuery(event);
    return !succeeds(result) && result == hipErrorNotReady;
}

static cliq_status tie_to_graph(void *graph, void (*release_object)(void *), void *object) {
    void *tie;
    cliq_status status = check(user_objects.create(&tie, object, release_object, 1, NO_DESTRUCTOR_SYNC),
                               "hipUserObjectCreate");
    if (status != CLIQ_OK) {
        release_object(object);
        return status;
    }
    status = check(user_objects.give_to_graph(graph, tie, 1, MOVE_TO_GRAPH), "hipGraphRetainUserObject");
    if (status != CLIQ_OK)
        succeeds(user_objects.release(tie, 1));
    return status;
}

/* ---- VMM, which is not used here: see `has_vmm` ---- */

/* NOLINTBEGIN(misc-unused-parameters) */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"

static cliq_status refuse(void) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "on AMD GPUs, memory is shared only by IPC handle");
}

static cliq_status allocate(int ordinal, size_t bytes, uint64_t *allocation) {
    return refuse();
}

static cliq_status export_fd(uint64_t allocation, int *fd) {
    return refuse();
}

static cliq_status import_fd(int fd, uint64_t *allocation) {
    return refuse();
}

static cliq_status reserve(size_t bytes, size_t alignment, void **address) {
    return refuse();
}

static cliq_status map(int ordinal, void *address, size_t bytes, uint64_t allocation) {
    return refuse();
}

static cliq_status export_mapping(void *base, int *fd) {
    return refuse();
}

#pragma GCC diagnostic pop
/* NOLINTEND(misc-unused-parameters) */

/* ---- Loading ---- */

/* Nothing of VMM can be made, so there is nothing to release, unreserve or unmap. */
static const struct cq_driver driver_table = {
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
    .reserve = reserve,
    .map = map,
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

bool cq_hip_is_loaded(void) {
    return cq_library_is_loaded(LIBRARY);
}

static cliq_status load(void) {
    static const struct cq_symbol symbols[] = {EACH_FUNCTION(CQ_FUNCTION_SYMBOL)};
    static const struct cq_symbol newer_symbols[] = {
        {"hipUserObjectCreate", offsetof(struct user_objects, create)},
        {"hipUserObjectRelease", offsetof(struct user_objects, release)},
        {"hipGraphRetainUserObject", offsetof(struct user_objects, give_to_graph)},
    };
    CQ_TRY(cq_library_load(LIBRARY, symbols, CQ_COUNT_OF(symbols), &hip));
    can_capture =
        cq_library_load(LIBRARY, newer_symbols, CQ_COUNT_OF(newer_symbols), &user_objects) == CLIQ_OK;
    return CLIQ_OK;
}

cliq_status cq_hip_load(const struct cq_driver **driver) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    const cliq_status status = is_loaded ? CLIQ_OK : load();
    is_loaded = status == CLIQ_OK;
    pthread_mutex_unlock(&lock);
    *driver = &driver_table;
    return status;
}
