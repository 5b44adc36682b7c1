/* The life of the program's own buffers in the export and import caches, and of the staging memory. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/support.h"
#ifdef STAND_IN
#include "stand_in/stand_in.h"
#endif

#define LARGE SCALED(256 * MIB, 48 * MIB)
/* Too long for packets, which need no mapping. */
#define COUNT ((size_t)80000)

static void sum_and_check(const struct gpu_rank *g, char *buffer, int32_t value, size_t count) {
    fill(g, buffer, value + g->rank, count);
    OK(queue_sum(g, buffer, buffer, count));
    OK(finish(g));
    check_filled(g, buffer, value * g->size + g->size * (g->size - 1) / 2, count);
}

static void reuse_addresses(struct gpu_rank *g) {
    for (int kind = PLAIN_MEMORY; kind <= VMM_MEMORY; kind++) {
        uintptr_t previous = 0;
        int reuses = 0;
        for (int round = 0; round < 24; round++) {
            const size_t bytes = round < 12 ? 4 * COUNT : 6 * MIB;
            char *buffer = allocate_kind(g, (enum memory_kind)kind, bytes);
            reuses += (uintptr_t)buffer == previous;
            previous = (uintptr_t)buffer;
            sum_and_check(g, buffer, round, COUNT);
            free_kind(g, (enum memory_kind)kind, buffer, bytes);
            if (round % 6 == 5) /* long enough for the peers to let go */
                sleep_for(0.25);
        }
        CHECK(reuses > 0 || kind == VMM_MEMORY);
    }
}

TEST(a_reused_address_gives_fresh_data) {
    RUN_GPU(3, reuse_addresses);
}

/* Collective. `busy` keeps calls queued meanwhile. */
static void check_memory_returns(const struct gpu_rank *g, size_t available, double seconds, bool busy) {
    const double deadline = seconds_now() + seconds * SCALED(1, 4);
    for (int32_t state[2] = {1, 0}; state[0];) {
        CHECK_THAT(!state[1], "%zu MiB have not returned", (available - free_device_memory(g)) / MIB);
        for (int call = 0; busy && call < 20; call++)
            OK(cliq_barrier(g->comm, cliq_on(g->stream)));
        sleep_for(busy ? 0 : 0.02);
        state[0] = free_device_memory(g) + LARGE / 2 < available;
        state[1] = seconds_now() > deadline;
        OK(cliq_allreduce(g->comm, state, state, 2, CLIQ_I32, CLIQ_MAX, CLIQ_NOW));
    }
    OK(finish(g));
}

static void free_shared_buffers(struct gpu_rank *g) {
    sum_and_check(g, g->memory, 1, COUNT);
    for (int round = 0; round < 4; round++) {
        const enum memory_kind kind = round % 2 ? VMM_MEMORY : PLAIN_MEMORY;
        const size_t available = free_device_memory(g);
        char *buffer = allocate_kind(g, kind, LARGE);
        sum_and_check(g, buffer, 2, COUNT);
        CHECK(free_device_memory(g) + LARGE / 2 < available);
        free_kind(g, kind, buffer, LARGE);
        check_memory_returns(g, available, 1, round >= 2);
    }
}

static void grow_and_release_staging(struct gpu_rank *g) {
    char *buffer = allocate_kind(g, SEAMED_MEMORY, LARGE);
    const size_t available = free_device_memory(g);
    for (size_t bytes = 3 * MIB; bytes < LARGE; bytes *= 4)
        sum_and_check(g, buffer, 3, bytes / 4);
    CUDA(cudaMemsetAsync(buffer, 1, LARGE, g->stream));
    OK(queue_sum(g, buffer, buffer, LARGE / 4));
    CHECK(free_device_memory(g) + LARGE / 2 < available);
    check_filled(g, buffer + LARGE - MIB, 0x01010101 * g->size, MIB / 4);
    check_memory_returns(g, available, 2, false);
    sum_and_check(g, buffer, 4, MIB);
    free_kind(g, SEAMED_MEMORY, buffer, LARGE);
}

static void bound_own_memory(struct gpu_rank *g) {
    const size_t available = free_device_memory(g);
    cliq_comm *comm;
    OK(cliq_comm_dup(g->comm, NULL, &comm));
    OK(cliq_allreduce(comm, g->memory, g->memory, COUNT, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(free_device_memory(g) + 64 * MIB * (shares_a_gpu(g) ? (size_t)g->size : 1) > available);
    OK(cliq_comm_free(comm));
}

static void watch_free_memory(struct gpu_rank *g) {
    free_shared_buffers(g);
    grow_and_release_staging(g);
    bound_own_memory(g);
}

TEST(memory_is_given_back_and_bounded) {
    RUN_GPU(2, watch_free_memory);
    RUN_GPU(4, bound_own_memory, .threads = true);
}

static void overflow_the_cache(struct gpu_rank *g) {
    enum { BUFFERS = 600 };
    char *buffer[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) {
        buffer[i] = allocate_kind(g, PLAIN_MEMORY, 64);
        CUDA(cudaMemsetAsync(buffer[i], i % 7, 64, g->stream));
    }
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < BUFFERS; i++)
            OK(queue_sum(g, buffer[i], buffer[i], 16));
        OK(finish(g));
        sleep_for(0.3);
    }
    for (int i = 0; i < BUFFERS; i++)
        check_filled(g, buffer[i], 0x04040404 * (i % 7), 16);
    for (int i = 0; i < BUFFERS; i++)
        free_kind(g, PLAIN_MEMORY, buffer[i], 64);
}

TEST(more_buffers_than_the_caches_hold) {
    setenv("CLIQ_GPU_ONE_SHOT", "0", 1);
    RUN_GPU(2, overflow_the_cache);
}

/* Loading a module, like a kernel's first launch, may wait for the context. */
static void launch_a_new_kernel(const struct gpu_rank *g) {
#ifdef STAND_IN
    (void)g;
#else
    int (*load)(void **, const char *);
    int (*find)(void **, void *, const char *);
    int (*launch)(void *, int, int, int, int, int, int, int, void *, void *, void *);
    void *module;
    void *kernel;
    *(void **)&load = driver_function("cuModuleLoadData");
    *(void **)&find = driver_function("cuModuleGetFunction");
    *(void **)&launch = driver_function("cuLaunchKernel");
    CHECK(load(&module, ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }\n") ==
          0);
    CHECK(find(&kernel, module, "idle") == 0 &&
          launch(kernel, 1, 1, 1, 1, 1, 1, 0, g->stream, NULL, NULL) == 0);
#endif
}

/* Rank 0 is stuck in the driver behind its call by the time that it must map a buffer for that call. */
static void block_in_the_driver(struct gpu_rank *g) {
    char *kept[3];
    for (int way = 0; way < 3; way++) {
        int32_t first;
        char *spare = allocate_kind(g, PLAIN_MEMORY, 4 * MIB);
        char *buffer = kept[way] = allocate_kind(g, PLAIN_MEMORY, 4 * MIB);
        fill(g, buffer, 1, COUNT);
        OK(cliq_barrier(g->comm, CLIQ_NOW));
        sleep_for(g->rank ? 0.1 : 0);
        OK(queue_sum(g, buffer, buffer, COUNT));
        if (way == 1)
            launch_a_new_kernel(g);
        if (way == 2)
            CUDA(cudaMemcpyAsync(&first, buffer, sizeof first, cudaMemcpyDefault, g->stream));
        CUDA(cudaFree(spare));
        OK(finish(g));
        check_filled(g, buffer, g->size, COUNT);
    }
    for (int way = 0; way < 3; way++)
        free_kind(g, PLAIN_MEMORY, kept[way], 4 * MIB);
}

/* Rank 1 queues calls on new buffers while all of rank 0 is stopped. */
static void outlast_a_stopped_peer(struct gpu_rank *g) {
    int32_t pid = getpid();
    char *buffer[] = {allocate_kind(g, VMM_MEMORY, 4 * COUNT), allocate_kind(g, POOL_MEMORY, 4 * COUNT)};
    fill(g, buffer[0], 1, COUNT);
    OK(cliq_broadcast(g->comm, &pid, 1, CLIQ_I32, 0, CLIQ_NOW));
    if (g->rank == 1)
        CHECK(kill(pid, SIGSTOP) == 0);
    OK(queue_sum(g, buffer[0], buffer[1], COUNT));
    OK(queue_sum(g, buffer[1], buffer[0], COUNT));
    if (g->rank == 1)
        CHECK(kill(pid, SIGCONT) == 0);
    OK(finish(g));
    check_filled(g, buffer[0], g->size * g->size, COUNT);
    free_kind(g, VMM_MEMORY, buffer[0], 4 * COUNT);
    free_kind(g, POOL_MEMORY, buffer[1], 4 * COUNT);
}

/* Rank 0 has a handle to close while it waits for a message that comes only after its own next call. */
static void close_a_handle_between_calls(struct gpu_rank *g) {
    struct gpu_rank other = *g;
    OK(cliq_comm_dup(g->comm, NULL, &other.comm));
    CUDA(cudaStreamCreateWithFlags(&other.stream, cudaStreamNonBlocking));
    char *buffer = allocate_kind(g, PLAIN_MEMORY, 4 * MIB);
    sum_and_check(g, buffer, 1, COUNT);
    fill(g, g->memory, 5 + g->rank, 2);
    free_kind(g, PLAIN_MEMORY, buffer, 4 * MIB);
    if (g->rank == 0) {
        OK(cliq_recv(other.comm, g->memory + 4, 4, 1, 0, NULL, cliq_on(other.stream)));
        sleep_for(0.6);
        OK(cliq_send(g->comm, g->memory, 4, 1, 0, cliq_on(g->stream)));
    } else {
        OK(cliq_recv(g->comm, g->memory, 4, 0, 0, NULL, cliq_on(g->stream)));
        OK(cliq_send(other.comm, g->memory, 4, 0, 0, cliq_on(g->stream)));
    }
    OK(finish(g));
    OK(finish(&other));
    check_filled(g, g->memory, 5, 2 - (size_t)g->rank);
    OK(cliq_comm_free(other.comm));
    CUDA(cudaStreamDestroy(other.stream));
}

static void keep_going(struct gpu_rank *g) {
    close_a_handle_between_calls(g);
    block_in_the_driver(g);
    outlast_a_stopped_peer(g);
}

TEST(mapping_waits_for_neither_the_driver_nor_a_peer) {
    RUN_GPU(2, keep_going);
}

/* The graph's buffer is new when it is captured. */
static void replay(const struct gpu_rank *g, enum memory_kind kind, int replays) {
    char *buffer = allocate_kind(g, kind, 4 * COUNT);
    uint32_t wanted = 1;
    fill(g, buffer, 1, COUNT);
    begin_capture(g);
    OK(queue_sum(g, buffer, buffer, 100));
    OK(queue_sum(g, buffer + 400, buffer + 400, COUNT - 100));
    cudaGraphExec_t graph = end_capture(g);
    for (int i = 0; i < replays; i++) {
        CUDA(cudaGraphLaunch(graph, g->stream));
        wanted *= (uint32_t)g->size;
        if (i % 50 == 0) /* threads must not fill the driver's queue */
            OK(finish(g));
        if (i == replays / 2 && replays < 100) /* idle staging would be released by now */
            sleep_for(1.3);
    }
    OK(finish(g));
    check_filled(g, buffer, (int32_t)wanted, COUNT);
    CUDA(cudaGraphExecDestroy(graph));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    free_kind(g, kind, buffer, 4 * COUNT);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void replay_shared_and_staged(struct gpu_rank *g) {
    replay(g, PLAIN_MEMORY, SCALED(10000, 100));
    replay(g, g->rank == 1 ? POOL_MEMORY : PLAIN_MEMORY, 20);
}

TEST(a_graph_keeps_its_buffers_through_many_replays) {
    RUN_GPU(3, replay_shared_and_staged);
    RUN_GPU(3, replay_shared_and_staged, .threads = true);
}

#ifndef STAND_IN /* which has no such memory */
static void allocate_in_a_graph(struct gpu_rank *g) {
    void *buffer;
    begin_capture(g);
    CUDA(cudaMallocAsync(&buffer, 4 * COUNT, g->stream));
    CUDA(cudaMemsetAsync(buffer, 1, 4 * COUNT, g->stream));
    OK(queue_sum(g, buffer, g->memory, COUNT));
    CUDA(cudaFreeAsync(buffer, g->stream));
    cudaGraphExec_t graph = end_capture(g);
    CUDA(cudaGraphLaunch(graph, g->stream));
    OK(finish(g));
    check_filled(g, g->memory, 0x02020202, COUNT);
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(memory_that_a_graph_allocates_serves_too) {
    RUN_GPU(2, allocate_in_a_graph);
}
#endif

#ifdef STAND_IN
/* Unpinning between two threads' launches of their graphs would wait for the first, and hold up the second.
 */
static void outgrow_staging_beside_a_graph(struct gpu_rank *g) {
    begin_capture(g);
    OK(queue_sum(g, g->memory, g->memory, 1));
    cudaGraphExec_t graph = end_capture(g);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    const long before = stand_in_calls("cuMemHostUnregister");
    for (size_t bytes = 3 * MIB; bytes < 8 * MIB; bytes += 2 * MIB) {
        OK(queue_sum(g, g->memory, g->memory, bytes / sizeof(int32_t)));
        OK(finish(g));
    }
    sleep_for(0.4);
    CHECK(stand_in_calls("cuMemHostUnregister") == before);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    CUDA(cudaGraphExecDestroy(graph));
    for (const double start = seconds_now(); stand_in_calls("cuMemHostUnregister") == before; sleep_for(0.01))
        CHECK(seconds_now() - start < 30);
}

TEST(nothing_is_unpinned_while_threads_have_graphs) {
    setenv("CLIQ_GPU_STAGING", "host", 1);
    setenv("CUDA_VISIBLE_DEVICES", "0", 1);
    RUN_GPU(2, outgrow_staging_beside_a_graph, .threads = true);
}
#endif
