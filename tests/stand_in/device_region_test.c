/* Device windows where the driver has no VMM, and where GPUs cannot reach each other. */
#include <stdlib.h>

#include "cliq_device.h"
#include "gpu/support.h"
#include "stand_in/stand_in.h"

/* Plain memory is released in the background. */
static void await_no_leaks(const struct stand_in_counts *before) {
    const double deadline = seconds_now() + 10;
    for (const char *leaks; (leaks = stand_in_leaks(before)); sleep_for(0.001))
        CHECK_THAT(seconds_now() < deadline, "%s", leaks);
}

static void share_without_vmm(struct gpu_rank *g) {
    const int next = (g->rank + 1) % g->size;
    cliq_win *win;
    cliq_win_handle handle;
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    const struct stand_in_counts before = stand_in_count();
    OK(cliq_win_create(g->comm, 3 * MIB, CLIQ_DEVICE, NULL, &win));
    OK(cliq_win_get_handle(win, next, &handle));
    CHECK(handle.fd == -1 && handle.allocation == 0 && !cliq_win_multicast(win));
    check_filled(g, cliq_win_ptr(win, next), 0, cliq_win_size(win) / sizeof(int32_t));
    fill(g, cliq_win_ptr(win, next), 1 + g->rank, KIB);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    check_filled(g, cliq_win_ptr(win, g->rank), 1 + (g->rank + g->size - 1) % g->size, KIB);
    CHECK(stand_in_calls("cuMemCreate") == 0 && (stand_in_calls("cuIpcOpenMemHandle") == 0) == g->is_thread);

    /* A part outlives its owner's window. */
    if (g->rank == 1)
        OK(cliq_win_free(win));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 0)
        check_filled(g, cliq_win_ptr(win, 1), 1, KIB);
    if (g->rank != 1)
        OK(cliq_win_free(win));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    await_no_leaks(&before);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

/* Rank 0's stream waits for rank 1, which waits until rank 0 has freed a window of another communicator. */
static void free_beside_a_waiting_call(struct gpu_rank *g) {
    cliq_comm *other;
    cliq_win *win;
    OK(cliq_comm_dup(g->comm, NULL, &other));
    OK(cliq_win_create(other, MIB, CLIQ_DEVICE, NULL, &win));
    if (g->rank == 0) {
        OK(cliq_barrier(g->comm, cliq_on(g->stream)));
        OK(cliq_win_free(win));
    }
    OK(cliq_barrier(other, CLIQ_NOW));
    if (g->rank == 1) {
        OK(cliq_barrier(g->comm, cliq_on(g->stream)));
        OK(cliq_win_free(win));
    }
    OK(finish(g));
    OK(cliq_comm_free(other));
}

TEST(without_vmm_freeing_still_waits_for_no_peer) {
    setenv("STAND_IN_VMM", "0", 1);
    setenv("STAND_IN_DEVICES", "2", 1);
    RUN_GPU(2, free_beside_a_waiting_call);
}

TEST(without_vmm_parts_are_shared_by_ipc_handle_or_by_pointer) {
    setenv("STAND_IN_VMM", "0", 1);
    setenv("STAND_IN_DEVICES", "2", 1);
    RUN_GPU(3, share_without_vmm);
    RUN_GPU(3, share_without_vmm, .threads = true);
}

static void run_out_of_memory(struct gpu_rank *g) {
    const struct stand_in_counts before = stand_in_count();
    cliq_win *win;
    if (g->rank == 1)
        stand_in_fail((struct stand_in_failure){g->data, 1, cudaErrorMemoryAllocation});
    EXPECT(cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &win), CLIQ_ERR_MEMORY, "rank 1", g->data);
    await_no_leaks(&before);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(one_ranks_lack_of_memory_is_an_error_on_all) {
    setenv("STAND_IN_DEVICES", "2", 1);
    RUN_GPU(2, run_out_of_memory, .data = "cuMemCreate");
    setenv("STAND_IN_VMM", "0", 1);
    RUN_GPU(2, run_out_of_memory, .data = "cuMemAlloc");
    RUN_GPU(2, run_out_of_memory, .data = "cuIpcOpenMemHandle");
}

/* Ranks 0 and 2 share a GPU, and rank 1 has the other. */
static void reach_only_the_same_gpu(struct gpu_rank *g) {
    cliq_device device;
    for (int rank = 0; rank < g->size; rank++)
        CHECK((cliq_win_ptr(g->win, rank) != NULL) == (rank % 2 == g->rank % 2));
    if (g->rank == 0)
        fill(g, cliq_win_ptr(g->win, 2), 5, KIB);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    check_filled(g, g->memory, g->rank == 2 ? 5 : 0, KIB);
    EXPECT(cliq_win_get_device(g->win, &device), CLIQ_ERR_UNSUPPORTED, "peer access");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(parts_that_are_out_of_reach_are_null) {
    setenv("STAND_IN_DEVICES", "2", 1);
    setenv("STAND_IN_PEER_ACCESS", "0", 1);
    for (int has_vmm = 0; has_vmm <= 1; has_vmm++) {
        setenv("STAND_IN_VMM", has_vmm ? "1" : "0", 1);
        RUN_GPU(3, reach_only_the_same_gpu);
        RUN_GPU(3, reach_only_the_same_gpu, .threads = true);
    }
}

static void take_an_instance(struct rank *self) {
    setenv("CUDA_VISIBLE_DEVICES", self->rank ? "1" : "0", 1);
    CUDA(cudaSetDevice(0));
}

static void see_the_other_gpu(struct rank *self) {
    const bool is_mig = getenv("STAND_IN_MIG");
    cliq_win *win;
    OK(cliq_win_create(self->comm, MIB, CLIQ_DEVICE, NULL, &win));
    CHECK(cliq_win_ptr(win, self->rank) && !cliq_win_ptr(win, 1 - self->rank) == is_mig);
    CHECK(!cliq_win_multicast(win) == is_mig);
    OK(cliq_win_free(win));
}

TEST(gpus_with_the_same_ordinal_are_told_apart) {
    setenv("STAND_IN_DEVICES", "2", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    RUN(2, see_the_other_gpu, .before = take_an_instance);
    setenv("STAND_IN_MIG", "1", 1);
    RUN(2, see_the_other_gpu, .before = take_an_instance);
}
