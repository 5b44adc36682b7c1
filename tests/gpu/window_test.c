/* Device windows, and the life of a communicator with a GPU. */
#include <stdlib.h>

#include "gpu/support.h"

static void check_handle(const struct gpu_rank *g, int rank) {
    int (*retain)(uint64_t *, void *);
    int (*release)(uint64_t);
    *(void **)&retain = driver_function("cuMemRetainAllocationHandle");
    *(void **)&release = driver_function("cuMemRelease");
    uint64_t allocation = 0;
    cliq_win_handle handle;
    OK(cliq_win_get_handle(g->win, rank, &handle));
    CHECK(retain(&allocation, cliq_win_ptr(g->win, rank)) == 0 && allocation == handle.allocation);
    CHECK(release(allocation) == 0 && handle.fd == -1);
}

static void share_and_free(struct gpu_rank *g) {
    for (int rank = 0; rank < g->size; rank++)
        check_handle(g, rank);
    fill(g, g->memory, 1, 1);
    const size_t available = free_device_memory(g);
    const int descriptors = count_entries("/proc/self/fd");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    for (int round = 0; round < 10; round++) {
        cliq_win *win;
        OK(cliq_win_create(g->comm, 64 * MIB + 1, CLIQ_DEVICE, NULL, &win));
        CHECK(cliq_win_size(win) > 64 * MIB && cliq_win_size(win) % (64 * KIB) == 0);
        char *next = (char *)cliq_win_ptr(win, (g->rank + 1) % g->size) + cliq_win_size(win) - 4 * KIB;
        check_filled(g, next, 0, KIB);
        fill(g, next, 1 + g->rank, KIB);
        OK(cliq_barrier(g->comm, CLIQ_NOW));
        check_filled(g, (char *)cliq_win_ptr(win, g->rank) + cliq_win_size(win) - 4 * KIB,
                     1 + (g->rank + g->size - 1) % g->size, KIB);
        OK(cliq_win_free(win));
    }
    CHECK(free_device_memory(g) + 32 * MIB > available);
    CHECK(count_entries("/proc/self/fd") <= descriptors + g->size); /* other threads may be counting too */
}

TEST(parts_are_zeroed_shared_and_given_back) {
    RUN_GPU(3, share_and_free);
    RUN_GPU(2, share_and_free, .threads = true);
}

static void misuse(struct gpu_rank *g) {
    int32_t on_host[4] = {1, 1, 1, 1};
    void *plain;
    cliq_win *win;
    CUDA(cudaMalloc(&plain, 64));
    REFUSED(queue_sum(g, plain, g->memory, 17), "in needs 68 bytes", "ends after 64");
    REFUSED(queue_sum(g, g->memory, on_host, 1), "out (", "pageable");
    REFUSED(cliq_allreduce(g->comm, g->memory, plain, 17, CLIQ_I32, CLIQ_SUM, CLIQ_NOW),
            "out needs 68 bytes");
    REFUSED(cliq_broadcast_alloc(g->comm, &(void *){plain}, &(size_t){4}, 0, cliq_on(g->stream)), "length");
    REFUSED(
        cliq_allreduce_rmsnorm(g->comm, g->memory, g->memory, plain, on_host, 1, 4, CLIQ_F32, 0, CLIQ_NOW),
        "weight", "device memory");
    begin_capture(g);
    REFUSED(queue_sum(g, on_host, g->memory, 1), "in (", "pageable");
    CUDA(cudaGraphExecDestroy(end_capture(g)));
    if (!shares_a_gpu(g)) {
        void *foreign;
        CUDA(cudaSetDevice(1 - g->rank));
        CUDA(cudaMalloc(&foreign, 64));
        CUDA(cudaSetDevice(g->rank));
        REFUSED(queue_sum(g, foreign, g->memory, 1), "in (", "memory of GPU");
        CUDA(cudaFree(foreign));
        OK(cliq_barrier(g->comm, CLIQ_NOW));
    }
    EXPECT(queue_sum(g, g->memory + 4, g->memory + 4, cliq_win_size(g->win) / 4), CLIQ_ERR_ARGUMENT,
           "window ends");
    EXPECT(cliq_allreduce(g->comm, g->memory, g->memory, 1, CLIQ_I32, CLIQ_BXOR, cliq_on(g->stream)),
           CLIQ_ERR_UNSUPPORTED, "bxor");
    if (g->is_thread && shares_a_gpu(g))
        EXPECT(cliq_barrier(g->comm, cliq_on(NULL)), CLIQ_ERR_ARGUMENT, "default stream");
    else
        OK(cliq_barrier(g->comm, cliq_on(NULL)));
    EXPECT(cliq_win_create(g->comm, (size_t)1 << 42, CLIQ_DEVICE, NULL, &win), CLIQ_ERR_MEMORY, "rank 0");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    CUDA(cudaFree(plain));
    REFUSED(queue_sum(g, (char *)cliq_win_ptr(g->win, 0) - ((size_t)1 << 40), g->memory, 1), "in (");

    OK(cliq_allreduce(g->comm, on_host, on_host, 4, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(on_host[3] == g->size);
    fill(g, g->memory, 1, 4);
    OK(queue_sum(g, NULL, NULL, 0));
    OK(queue_sum(g, g->memory, g->memory, 4));
    OK(finish(g));
    check_filled(g, g->memory, g->size, 4);
}

TEST(bad_arguments_are_named_and_are_no_fault) {
    RUN_GPU(2, misuse);
    RUN_GPU(2, misuse, .threads = true);
}

static void free_windows_in_use(struct gpu_rank *g) {
    const size_t count = MIB / 2;
    cliq_win *win;
    OK(cliq_win_create(g->comm, count * sizeof(int32_t), CLIQ_DEVICE, NULL, &win));
    fill(g, cliq_win_ptr(win, g->rank), 3, count);
    begin_capture(g);
    OK(queue_sum(g, cliq_win_ptr(win, g->rank), g->memory, count));
    cudaGraphExec_t graph = end_capture(g);
    delay(g->stream, 50);
    OK(queue_sum(g, cliq_win_ptr(win, g->rank), g->memory + 4 * MIB, count));
    OK(cliq_win_free(win));
    check_filled(g, g->memory + 4 * MIB, 6, count);

    OK(cliq_win_create(g->comm, 1, CLIQ_DEVICE, NULL, &win));
    fill(g, cliq_win_ptr(win, g->rank), 4, 10);
    OK(cliq_group_begin());
    OK(queue_sum(g, cliq_win_ptr(win, g->rank), g->memory, 10));
    OK(cliq_win_free(win));
    OK(cliq_group_end());
    check_filled(g, g->memory, 8, 10);

    OK(cliq_win_create(g->comm, 1, CLIQ_DEVICE, NULL, &win)); /* a chance to unmap what is no longer needed */
    OK(cliq_win_free(win));
    CUDA(cudaGraphLaunch(graph, g->stream));
    OK(finish(g));
    check_filled(g, g->memory, 6, count);
    CUDA(cudaGraphExecDestroy(graph));
}

/* Rank 0 is already in a kernel that waits for rank 1, which has yet to free another communicator. */
static void free_beside_a_waiting_kernel(struct gpu_rank *g) {
    cliq_comm *other;
    OK(cliq_comm_create(&g->self->id, g->rank, g->size, NULL, &other));
    if (g->rank == 1)
        sleep_for(0.2);
    OK(cliq_comm_free(other));
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    OK(finish(g));
}

static void free_things(struct gpu_rank *g) {
    free_windows_in_use(g);
    free_beside_a_waiting_kernel(g);
}

TEST(freeing_neither_breaks_nor_waits_for_queued_work) {
    RUN_GPU(2, free_things);
    RUN_GPU(2, free_things, .threads = true);
}

static void choose_gpus(struct rank *self) {
    cliq_win *win;
    cliq_options options = {sizeof options, .gpu = self->rank ? CLIQ_GPU_NONE : CLIQ_GPU(0)};
    OK(cliq_comm_create(&self->id, self->rank, self->size, &options, &self->comm));
    EXPECT(cliq_win_create(self->comm, 1, CLIQ_DEVICE, NULL, &win), CLIQ_ERR_UNSUPPORTED, "rank 1", "no GPU");
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    OK(cliq_comm_free(self->comm));

    options.gpu = CLIQ_GPU(self->rank * 99);
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size, &options, &self->comm), CLIQ_ERR_ARGUMENT,
           "rank 1", "GPU 99");

    options.gpu = CLIQ_GPU(0);
    OK(cliq_comm_create(&self->id, self->rank, self->size, &options, &self->comm));
    OK(cliq_win_create(self->comm, 1, CLIQ_DEVICE, NULL, &win));
    void *memory = cliq_win_ptr(win, self->rank);
    OK(cliq_allreduce(self->comm, memory, memory, 8, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    OK(cliq_win_free(win));

    int (*current_context)(void **);
    void *context = &options;
    *(void **)&current_context = driver_function("cuCtxGetCurrent");
    CHECK(current_context(&context) == 0 && context == NULL); /* as the caller left it */
}

TEST(options_choose_the_gpu_and_all_ranks_fall_back_together) {
    need_gpu();
    RUN(2, choose_gpus, .by_hand = true);
}

static void refuse_a_crowd(struct gpu_rank *g) {
    int count;
    CUDA(cudaGetDeviceCount(&count));
    EXPECT(cliq_barrier(g->comm, cliq_on(g->stream)), count < 5 ? CLIQ_ERR_LIMIT : CLIQ_OK);
}

TEST(more_threads_than_hardware_queues_are_refused) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "2", 1);
    RUN_GPU(9, refuse_a_crowd, .threads = true);
}
