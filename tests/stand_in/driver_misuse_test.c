/* The stand-in's checks can fail: each misuse ends its process, with a message that says what was wrong. */
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in/direct.h"

static handle granules(size_t count) {
    return create_memory(0, count * GRANULE, BY_FD);
}

TEST(sizes_and_offsets_must_be_granular) {
    ENDS_WITH("granularity", create_memory(0, GRANULE + 4096, BY_FD));
    ENDS_WITH("granularity", reserve(4096));
    ENDS_WITH("granularity", cuMemMap(reserve(2 * GRANULE) + 4096, GRANULE, 0, granules(1), 0));
    ENDS_WITH("offset", cuMemMap(reserve(GRANULE), GRANULE, GRANULE, granules(2), 0));
    ENDS_WITH("exceeds", cuMemMap(reserve(2 * GRANULE), 2 * GRANULE, 0, granules(1), 0));
    ENDS_WITH("reservation", cuMemMap(reserve(GRANULE), 2 * GRANULE, 0, granules(2), 0));
    ENDS_WITH("whole mappings", cuMemUnmap(map_for(0, granules(2), 2 * GRANULE), GRANULE));
    ENDS_WITH("whole mappings", allow(reserve(GRANULE), GRANULE, 0));
    ENDS_WITH("whole reservation", cuMemAddressFree(reserve(2 * GRANULE), GRANULE));
}

TEST(lifetimes_must_nest) {
    handle memory;
    CUdeviceptr address;
    int fd;
    ENDS_WITH("already mapped", cuMemMap(map_for(0, granules(1), GRANULE), GRANULE, 0, granules(1), 0));
    ENDS_WITH("still has a mapping", cuMemAddressFree(map_for(0, granules(1), GRANULE), GRANULE));
    ENDS_WITH("no allocation handle", cuMemRelease(memory = granules(1)); cuMemRelease(memory));
    ENDS_WITH("has been released", map_for(0, memory = granules(1), GRANULE); cuMemRelease(memory);
              export_fd(memory));
    ENDS_WITH("is closed", close(fd = export_fd(granules(1))); import_fd(fd));
    ENDS_WITH("gone already", cuMemFree(address = plain_memory(8)); cuMemFree(address));
    ENDS_WITH("not from an allocation", cuMemFree(plain_memory(1024) + 512));
    ENDS_WITH("not from cuIpcOpenMemHandle", cuIpcCloseMemHandle(plain_memory(8)));
    void *page = allocate_shared(4096);
    ENDS_WITH("while it was pinned", cuMemHostRegister(page, 4096, 0); munmap(page, 4096);
              cuMemHostUnregister(page));
}

static void bind_part(handle multicast, int device) {
    CU(cuMulticastBindMem(multicast, 0, create_memory(device, MULTICAST_GRANULE, BY_FD), 0, MULTICAST_GRANULE,
                          0));
}

static void *multicast_address(int bound) {
    const handle multicast = create_multicast(MULTICAST_GRANULE, 2);
    for (int device = 0; device < bound; device++)
        bind_part(multicast, device);
    return pointer(map_for(0, multicast, MULTICAST_GRANULE));
}

TEST(multicast_has_its_order) {
    const size_t bytes = MULTICAST_GRANULE;
    handle team;
    setenv("STAND_IN_DEVICES", "3", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    ENDS_WITH("granularity", create_multicast(GRANULE, 0));
    ENDS_WITH("already been added", cuMulticastAddDevice(create_multicast(bytes, 1), 0));
    ENDS_WITH("already has its 2", create_multicast(bytes, 3));
    ENDS_WITH("would block", bind_part(create_multicast(bytes, 1), 0));
    ENDS_WITH("would block", map_for(0, create_multicast(bytes, 1), bytes));
    ENDS_WITH("was not added", bind_part(create_multicast(bytes, 2), 2));
    ENDS_WITH("was not added", map_for(2, create_multicast(bytes, 2), bytes));
    ENDS_WITH("granularity", cuMulticastBindMem(create_multicast(bytes, 2), 0, granules(1), 0, GRANULE, 0));
    ENDS_WITH("overrun", cuMulticastBindMem(create_multicast(bytes, 2), 0, granules(1), 0, bytes, 0));
    ENDS_WITH("only shareable",
              cuMulticastBindMem(create_multicast(bytes, 2), 0, create_memory(0, bytes, 0), 0, bytes, 0));
    ENDS_WITH("already has memory", bind_part(team = create_multicast(bytes, 2), 0); bind_part(team, 0));
    ENDS_WITH("no bind of just", bind_part(team = create_multicast(2 * bytes, 2), 0);
              cuMulticastUnbind(team, 0, 0, 2 * bytes));
    ENDS_WITH("no memory bound", run_probe("probe_multicast", 1, (struct probe){multicast_address(1)}));
    ENDS_WITH("no multicast address",
              run_probe("probe_multicast", 1, (struct probe){pointer(plain_memory(16))}));
    ENDS_WITH("only multimem", run_probe("probe_store", 1, (struct probe){multicast_address(2)}));
    ENDS_WITH("only multimem", read_word((CUdeviceptr)multicast_address(2)));
}

static void store_at(CUdeviceptr address) {
    run_probe("probe_store", 1, (struct probe){pointer(address)});
}

static void load_from(CUdeviceptr address) {
    run_probe("probe_copy", 1, (struct probe){pinned_words(1), pointer(address)});
}

static void unmap_under_a_kernel(void) {
    uint64_t *gate = pinned_words(1);
    const CUdeviceptr address = map_for(0, granules(1), GRANULE);
    CU(queue_wait(NULL, gate));
    launch_probe("probe_store", 1, NULL, (struct probe){pointer(address)});
    CU(cuMemUnmap(address, GRANULE));
    *gate = 1;
    cuStreamSynchronize(NULL);
}

TEST(a_kernel_reaches_only_what_it_may) {
    CUdeviceptr address;
    uint64_t pageable;
    setenv("STAND_IN_DEVICES", "2", 1);
    ENDS_WITH("probe_store: block 0, thread", cuMemFree(address = plain_memory(8)); store_at(address));
    ENDS_WITH("nothing is mapped", unmap_under_a_kernel());
    ENDS_WITH("nothing is mapped", store_at(plain_memory(1024) + 1024));
    ENDS_WITH("no access", cuMemMap(address = reserve(GRANULE), GRANULE, 0, granules(1), 0);
              store_at(address));
    ENDS_WITH("misaligned", store_at(plain_memory(64) + 4));
    ENDS_WITH("overrun", load_from(plain_memory(12) + 8));
    ENDS_WITH("nor pinned", load_from((CUdeviceptr)&pageable));
    ENDS_WITH("device 0 has been given no access", load_from(map_for(1, granules(1), GRANULE)));
    ENDS_WITH("device 1 has been given no access", address = plain_memory(8); cudaSetDevice(1);
              load_from(address));
    ENDS_WITH("device 1 has been given no access", address = plain_memory(8); cudaSetDevice(1);
              store_at(address));
    ENDS_WITH("overrun", store_at(plain_memory(12) + 8));
    ENDS_WITH("probe_store: block 0, thread", store_at(0));
    ENDS_WITH("deadlocked", run_probe("probe_diverge", 1, (struct probe){.value = 5}));
}

TEST(the_host_cannot_touch_device_memory) {
    CUdeviceptr address;
    ENDS_WITH("the host touched", write_word(address = plain_memory(8), 1);
              for (int tries = 0; tries < 5000; tries++, sleep_for(0.001)) * (volatile char *)address = 1);
}

static void call_back(void *unused) {
    cuStreamQuery(unused);
}

static void replay_after_the_events_end(void) {
    CUstream stream = new_stream();
    CUevent event;
    CU(cuEventCreate(&event, 0));
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CU(cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL));
    CUgraphExec graph = end_capture(&(struct gpu_rank){.stream = stream});
    CU(cuEventDestroy(event));
    cuGraphLaunch(graph, stream);
}

TEST(streams_check_their_work) {
    CUstream stream;
    CUevent event;
    uint64_t pageable = 0;
    setenv("STAND_IN_DEVICES", "2", 1);
    ENDS_WITH("no current context", cuCtxPopCurrent(NULL); new_stream());
    ENDS_WITH("no stream", cuStreamDestroy(stream = new_stream()); cuStreamQuery(stream));
    ENDS_WITH("no event", cuEventCreate(&event, 0); cuEventDestroy(event); cuEventQuery(event));
    ENDS_WITH("no event", replay_after_the_events_end());
    ENDS_WITH("different contexts", cuEventCreate(&event, 0); cudaSetDevice(1); cuEventRecord(event, NULL));
    ENDS_WITH("one context", stream = new_stream(); cudaSetDevice(1);
              launch_probe("probe_store", 1, stream, (struct probe){0}));
    ENDS_WITH("capturing", cuEventCreate(&event, 0);
              cuEventRecordWithFlags(event, NULL, CU_EVENT_RECORD_EXTERNAL));
    ENDS_WITH("nor pinned", queue_wait(NULL, &pageable));
    ENDS_WITH("misaligned", queue_wait(NULL, (char *)pinned_words(2) + 4));
    ENDS_WITH("overrun", cuMemcpyAsync(plain_memory(100), plain_memory(101), 101, NULL));
    ENDS_WITH("may not call CUDA", cuLaunchHostFunc(NULL, call_back, NULL); cuStreamSynchronize(NULL));
}

TEST(leaks_can_fail_the_exit) {
    setenv("STAND_IN_CHECK_LEAKS", "1", 1);
    IN_PROCESS(CU(cuMemRelease(granules(1))));
    ENDS_WITH("leaked at exit: +1 handles, +1 streams", granules(1); new_stream());
}
