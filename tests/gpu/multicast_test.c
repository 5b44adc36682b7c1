/* What windows promise about multicast and reach on any machine, whether it has NVSwitches or not. */
#include <stdlib.h>

#include "cliq_device.h"
#include "gpu/support.h"

static cliq_status create_with(cliq_comm *comm, uint64_t flags, cliq_space space, cliq_win **win) {
    return cliq_win_create(comm, MIB, space, &(cliq_win_options){sizeof(cliq_win_options), flags}, win);
}

static void check_ranks_agree(const struct gpu_rank *g) {
    int devices;
    CUDA(cudaGetDeviceCount(&devices));
    const bool has_multicast = cliq_win_multicast(g->win) != NULL;
    int32_t with_multicast = has_multicast;
    OK(cliq_allreduce(g->comm, &with_multicast, &with_multicast, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(with_multicast == (has_multicast ? g->size : 0));
    CHECK(devices >= g->size || !has_multicast);
    if (has_multicast)
        OK(cliq_multicast_support(g->comm));
    else
        EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, "no multicast: ", "GPU");
}

static void do_without_multicast(const struct gpu_rank *g) {
    cliq_win *win;
    OK(create_with(g->comm, CLIQ_WIN_NO_MULTICAST, CLIQ_DEVICE, &win));
    CHECK(!cliq_win_multicast(win));
    fill(g, cliq_win_ptr(win, (g->rank + 1) % g->size), 1 + g->rank, KIB);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    check_filled(g, cliq_win_ptr(win, g->rank), 1 + (g->rank + g->size - 1) % g->size, KIB);
    OK(cliq_win_free(win));
}

static void misuse(const struct gpu_rank *g) {
    cliq_win *win;
    cliq_comm *comm;
    CHECK(!cliq_win_multicast(NULL));
    REFUSED(cliq_multicast_support(NULL), "comm is NULL");
    REFUSED(create_with(g->comm, 0x40, CLIQ_DEVICE, &win), "flags is 0x40");
    REFUSED(create_with(g->comm, CLIQ_WIN_NVSHMEM, CLIQ_HOST, &win), "only device windows");
    EXPECT(cliq_win_create(g->comm, SIZE_MAX - 1, CLIQ_DEVICE, NULL, &win), CLIQ_ERR_MEMORY, "no machine");

    OK(cliq_comm_dup(g->comm, &(cliq_options){sizeof(cliq_options), .gpu = CLIQ_GPU_NONE}, &comm));
    EXPECT(cliq_multicast_support(comm), CLIQ_ERR_UNSUPPORTED, "no GPU");
    OK(cliq_comm_free(comm));

    OK(cliq_comm_dup(g->comm, NULL, &comm));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    EXPECT(create_with(comm, g->rank ? CLIQ_WIN_NO_MULTICAST : 0, CLIQ_DEVICE, &win), CLIQ_ERR_MISMATCH,
           "device, no multicast)", "device)");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_comm_free(comm));
}

static void use_windows(struct gpu_rank *g) {
    check_ranks_agree(g);
    do_without_multicast(g);
    misuse(g);
}

TEST(all_ranks_have_multicast_or_learn_why_not) {
    RUN_GPU(2, use_windows);
}

static void stay_apart(struct gpu_rank *g) {
    cliq_device device;
    for (int rank = 0; rank < g->size; rank++)
        CHECK((cliq_win_ptr(g->win, rank) != NULL) == (rank == g->rank));
    check_filled(g, g->memory, 0, KIB);
    CHECK(!cliq_win_multicast(g->win));
    EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, "CLIQ_GPU_STAGING");
    EXPECT(cliq_win_get_device(g->win, &device), CLIQ_ERR_UNSUPPORTED, "peer access");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(with_host_staging_a_rank_maps_only_its_own_part) {
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(2, stay_apart, .threads = true);
}
