/* The stand-in's streams and graphs keep their order, and block where real ones do. */
#include <pthread.h>
#include <stdatomic.h>

#include "stand_in/direct.h"

/* Long enough for whatever is not held up to happen. */
#define A_WHILE 0.05

enum { GATE, FIRST, SECOND, THIRD, WORDS };

static _Atomic uint64_t *words;
static CUstream held;

/* Starts CUDA, with a stream that waits for the gate. */
static void hold_a_stream(void) {
    CUDA(cudaSetDevice(0));
    words = (_Atomic uint64_t *)pinned_words(WORDS);
    CU(queue_wait(held = new_stream(), &words[GATE]));
}

static void set_in(CUstream stream, int word, uint64_t value) {
    queue_write(stream, (void *)&words[word], value);
}

static void await_word(int word) {
    for (const double start = seconds_now(); !words[word]; sleep_for(0.001))
        CHECK(seconds_now() - start < 10);
}

static CUevent new_event(void) {
    CUevent event;
    CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    return event;
}

static void follow(CUstream stream, CUstream other) {
    CUevent event = new_event();
    CU(cuEventRecord(event, other));
    CU(cuStreamWaitEvent(stream, event, 0));
    CU(cuEventDestroy(event));
}

static void copy_first_to_second(void *unused) {
    (void)unused;
    words[SECOND] = words[FIRST];
}

TEST(work_waits_for_the_host_and_for_other_streams_but_no_more) {
    hold_a_stream();
    CUstream follower = new_stream();
    CUevent event = new_event();
    set_in(held, FIRST, 5);
    follow(follower, held);
    CU(cuLaunchHostFunc(follower, copy_first_to_second, NULL));
    CU(cuEventRecord(event, follower));
    set_in(new_stream(), THIRD, 1);
    await_word(THIRD);
    sleep_for(A_WHILE);
    GIVES(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    CHECK(!words[FIRST]);
    words[GATE] = 1;
    CU(cuEventSynchronize(event));
    CHECK(words[SECOND] == 5);
}

TEST(the_default_stream_follows_blocking_streams_alone) {
    CUstream blocking;
    hold_a_stream();
    set_in(NULL, FIRST, 1);
    CU(cuStreamSynchronize(NULL));
    CU(cuStreamCreate(&blocking, CU_STREAM_DEFAULT));
    follow(blocking, held);
    set_in(NULL, SECOND, 1);
    sleep_for(A_WHILE);
    CHECK(words[FIRST] && !words[SECOND]);
    words[GATE] = 1;
    await_word(SECOND);
}

/* ---- Calls that hold others up ---- */

struct errand {
    void (*run)(void);
    pthread_t thread;
    atomic_bool has_started, is_done;
};

static void *run_errand(void *argument) {
    struct errand *errand = argument;
    CUDA(cudaSetDevice(0));
    errand->has_started = true;
    errand->run();
    errand->is_done = true;
    return NULL;
}

static struct errand *start_errand(void (*run)(void)) {
    struct errand *errand = allocate(sizeof *errand);
    errand->run = run;
    CHECK(pthread_create(&errand->thread, NULL, run_errand, errand) == 0);
    while (!errand->has_started)
        sleep_for(0.001);
    sleep_for(A_WHILE);
    return errand;
}

static void launch_elsewhere(void) {
    launch_probe("probe_store", 1, new_stream(), (struct probe){(void *)&words[FIRST], .value = 1});
}

static void pin_a_page(void) {
    CU(cuMemHostRegister(allocate_shared(4096), 4096, 0));
}

static void check_obstructs(void (*call)(void)) {
    hold_a_stream();
    struct errand *errands[3];
    errands[0] = start_errand(call);
    errands[1] = start_errand(launch_elsewhere);
    errands[2] = start_errand(pin_a_page);
    const CUdeviceptr address = map_for(0, import_fd(export_fd(create_memory(0, GRANULE, BY_FD))), GRANULE);
    CU(cuMemGetAddressRange(NULL, NULL, address));
    CU(cuMemUnmap(address, GRANULE));
    CU(cuEventQuery(new_event()));
    for (size_t i = 0; i < COUNT_OF(errands); i++)
        CHECK_THAT(!errands[i]->is_done, "errand %zu was not held up", i);
    words[GATE] = 1;
    for (size_t i = 0; i < COUNT_OF(errands); i++) {
        CHECK(pthread_join(errands[i]->thread, NULL) == 0);
        free(errands[i]);
    }
    await_word(FIRST);
}

static void free_memory(void) {
    CU(cuMemFree(plain_memory(8)));
}

static void unpin_a_page(void) {
    void *page = allocate_shared(4096);
    CU(cuMemHostRegister(page, 4096, 0));
    CU(cuMemHostUnregister(page));
}

static void fill_the_queue(void) {
    for (int launch = 1; launch < 1024; launch++)
        set_in(held, SECOND, 1);
}

static void overfill_the_queue(void) {
    fill_the_queue();
    set_in(held, SECOND, 1);
}

TEST(freeing_unpinning_and_a_full_queue_hold_up_launches_but_not_mapping) {
    IN_PROCESS(check_obstructs(free_memory));
    IN_PROCESS(check_obstructs(unpin_a_page));
    IN_PROCESS(check_obstructs(overfill_the_queue));
    IN_PROCESS(hold_a_stream(); fill_the_queue(); launch_elsewhere(); await_word(FIRST));
}

static CUipcMemHandle *lent;

static void open_and_close(void) {
    CUdeviceptr address;
    CU(cuIpcOpenMemHandle(&address, *lent, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CU(cuIpcCloseMemHandle(address));
}

static void close_beside_a_lender(struct rank *self) {
    CUDA(cudaSetDevice(0));
    if (self->rank == 0)
        CU(cuIpcGetMemHandle(lent, plain_memory(8)));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 1)
        check_obstructs(open_and_close);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
}

TEST(so_does_closing_an_ipc_handle) {
    lent = allocate_shared(sizeof *lent);
    RUN(2, close_beside_a_lender);
}

/* ---- Graphs ---- */

static CUstream capturing_stream(CUstreamCaptureMode mode) {
    CUstream stream = new_stream();
    CU(cuStreamBeginCapture(stream, mode));
    return stream;
}

static void note_the_end(void *unused) {
    (void)unused;
    words[THIRD] = 1;
}

TEST(a_graph_has_branches_external_events_and_user_objects) {
    hold_a_stream();
    CUevent awaited = new_event();
    CUevent recorded = new_event();
    CUstream branch = new_stream();
    CUstream origin = capturing_stream(CU_STREAM_CAPTURE_MODE_GLOBAL);
    follow(branch, origin);
    CU(cuStreamWaitEvent(origin, awaited, CU_EVENT_WAIT_EXTERNAL));
    set_in(origin, SECOND, 1);
    set_in(branch, FIRST, 1);
    follow(origin, branch);
    CU(cuEventRecordWithFlags(recorded, origin, CU_EVENT_RECORD_EXTERNAL));

    CUgraph graph;
    CUgraphExec executable;
    CUuserObject object;
    CU(cuStreamEndCapture(origin, &graph));
    CU(cuUserObjectCreate(&object, NULL, note_the_end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CU(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CU(cuGraphInstantiate(&executable, graph, 0));
    CU(cuGraphDestroy(graph));
    CU(cuEventRecord(awaited, held));
    sleep_for(A_WHILE);
    CHECK(!words[FIRST]);

    CU(cuGraphLaunch(executable, origin));
    CU(cuGraphExecDestroy(executable));
    await_word(FIRST);
    sleep_for(A_WHILE);
    GIVES(cuEventQuery(recorded), CUDA_ERROR_NOT_READY);
    CHECK(!words[SECOND] && !words[THIRD]);
    words[GATE] = 1;
    CU(cuEventSynchronize(recorded));
    CHECK(words[SECOND]);
    await_word(THIRD);
}

#define CAPTURE_GIVES(result, mode, ...)                                                                     \
    IN_PROCESS(hold_a_stream(); CUstream stream = capturing_stream(CU_STREAM_CAPTURE_MODE_##mode);           \
               __VA_ARGS__; GIVES(cuStreamEndCapture(stream, &(CUgraph){0}), result))

TEST(a_capture_is_spoilt_by_what_it_forbids) {
    const CUresult spoilt = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    CUdeviceptr address;
    CUevent event;
    CUstream branch;
    CAPTURE_GIVES(spoilt, GLOBAL, cuMemAlloc(&address, 8));
    CAPTURE_GIVES(CUDA_SUCCESS, RELAXED, plain_memory(8));
    CAPTURE_GIVES(CUDA_SUCCESS, GLOBAL,
                  cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
                  plain_memory(8));
    CAPTURE_GIVES(spoilt, RELAXED, cuStreamSynchronize(stream));
    CAPTURE_GIVES(spoilt, RELAXED, cuStreamGetId(stream, &(unsigned long long){0}));
    CAPTURE_GIVES(spoilt, RELAXED, cuCtxSynchronize());
    CAPTURE_GIVES(spoilt, RELAXED, cuEventRecord(event = new_event(), stream); cuEventQuery(event));
    CAPTURE_GIVES(spoilt, RELAXED, cuEventRecord(event = new_event(), held);
                  cuStreamWaitEvent(stream, event, 0));
    CAPTURE_GIVES(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, RELAXED, follow(branch = new_stream(), stream);
                  set_in(branch, FIRST, 1));
}
