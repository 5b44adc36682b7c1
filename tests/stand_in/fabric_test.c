/* Device windows across hosts, which fabric handles join. It runs under tests/on-hosts too. */
#include <cuda.h>
#include <stdlib.h>

#include "gpu/support.h"
#include "stand_in/stand_in.h"

static void have_fabric(const char *fabric) {
    setenv("STAND_IN_DEVICES", "4", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    setenv("STAND_IN_FABRIC", fabric, 1);
    setenv("STAND_IN_CHECK_LEAKS", "1", 1);
    if (!getenv("TEST_HOSTS"))
        setenv("CLIQ_LINKS", "tcp", 1);
}

static void store_to_the_next(struct gpu_rank *g) {
    const int next = (g->rank + 1) % g->size;
    const int32_t previous = 1 + (g->rank + g->size - 1) % g->size;
    cliq_win_handle handle;
    CHECK(cliq_win_multicast(g->win));
    OK(cliq_multicast_support(g->comm));
    OK(cliq_win_get_handle(g->win, next, &handle));
    CHECK(handle.allocation);
    fill(g, cliq_win_ptr(g->win, next), 1 + g->rank, 16);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_put(g->win, g->memory, 64, next, 64, cliq_on(g->stream)));
    OK(queue_sum(g, g->memory, g->memory + 128, 16));
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    check_filled(g, g->memory, previous, 16);
    check_filled(g, (char *)cliq_win_ptr(g->win, next) + 64, previous, 16);
    check_filled(g, g->memory + 128, g->size * (g->size + 1) / 2, 16);

    cliq_win *win;
    if (g->rank == g->size - 1)
        stand_in_fail((struct stand_in_failure){"cuMulticastBindMem", 1, CUDA_ERROR_SYSTEM_NOT_READY});
    OK(cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &win));
    CHECK(!cliq_win_multicast(win) && cliq_win_ptr(win, next));
    EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, "rank 3", "cuMulticastBindMem");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_win_free(win));
}

TEST(every_part_is_mapped_and_has_multicast) {
    have_fabric("working");
    RUN_GPU(4, store_to_the_next);
}

static void find_no_far_part(struct gpu_rank *g) {
    CHECK(!cliq_win_multicast(g->win) && !cliq_win_ptr(g->win, (g->rank + 2) % g->size));
    EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, "fabric handles");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(without_a_fabric_each_host_keeps_to_itself) {
    const char *fabrics[] = {"absent", "refused", "unimportable"};
    for (size_t i = 0; i < COUNT_OF(fabrics); i++) {
        have_fabric(fabrics[i]);
        RUN_GPU(4, find_no_far_part);
    }
}
