/* Making and freeing multicast windows, by fd and by fabric handle, when all goes well and when it does not.
 */
#include <cuda.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "gpu/support.h"
#include "stand_in/stand_in.h"

static void have_switches(const char *fabric) {
    setenv("STAND_IN_DEVICES", "4", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    setenv("STAND_IN_FABRIC", fabric, 1);
}

static void check_no_leaks(const struct stand_in_counts *before, const char *after) {
    const char *leaks = stand_in_leaks(before);
    CHECK_THAT(!leaks, "%s after %s", leaks, after);
}

static int count_ranks_that(cliq_comm *comm, bool is_so) {
    int32_t count = is_so;
    OK(cliq_allreduce(comm, &count, &count, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    return count;
}

static void check_parts_are_shared(const struct gpu_rank *g, cliq_comm *comm, const cliq_win *win) {
    const int rank = cliq_rank(comm);
    const int size = cliq_size(comm);
    check_filled(g, cliq_win_ptr(win, (rank + 1) % size), 0, 16);
    fill(g, cliq_win_ptr(win, (rank + 1) % size), 1 + rank, 16);
    OK(cliq_barrier(comm, CLIQ_NOW));
    check_filled(g, cliq_win_ptr(win, rank), 1 + (rank + size - 1) % size, 16);
}

static void create_and_free(struct gpu_rank *g) {
    const struct stand_in_counts before = stand_in_count();
    const int descriptors = count_entries("/proc/self/fd");
    for (size_t round = 0; round < 40; round++) {
        cliq_win *win;
        OK(cliq_win_create(g->comm, round * 300 * KIB, CLIQ_DEVICE, NULL, &win));
        CHECK_THAT(cliq_win_multicast(win), "%s", (cliq_multicast_support(g->comm), cliq_last_error()));
        CHECK(cliq_win_size(win) >= round * 300 * KIB);
        check_parts_are_shared(g, g->comm, win);
        OK(cliq_win_free(win));
    }
    check_no_leaks(&before, "40 windows");
    CHECK(count_entries("/proc/self/fd") == descriptors);
    CHECK((stand_in_fabric_imports() > 0) == (strcmp(getenv("STAND_IN_FABRIC"), "working") == 0));
}

TEST(windows_made_in_a_loop_leak_nothing_whatever_the_fabric_can_do) {
    const char *fabrics[] = {"absent", "refused", "unimportable", "working"};
    for (size_t i = 0; i < COUNT_OF(fabrics); i++) {
        have_switches(fabrics[i]);
        RUN_GPU(3, create_and_free);
    }
}

static void join_a_clique(struct rank *self) {
    setenv("STAND_IN_CLIQUE", self->rank == 2 ? "2" : "1", 1);
    CUDA(cudaSetDevice(self->rank));
}

static void use_fabric_within_a_clique(struct rank *self) {
    cliq_win *win;
    cliq_comm *clique;
    CHECK(stand_in_fabric_imports() == 0 &&
          stand_in_calls("cuMulticastCreate") == 0); /* set-up tries neither */
    OK(cliq_win_create(self->comm, 1, CLIQ_DEVICE, NULL, &win));
    CHECK(cliq_win_multicast(win) && stand_in_fabric_imports() == 0);
    OK(cliq_win_free(win));

    OK(cliq_comm_split(self->comm, self->rank == 2, 0, NULL, &clique));
    OK(cliq_win_create(clique, 1, CLIQ_DEVICE, NULL, &win));
    CHECK((stand_in_fabric_imports() > 0) == (self->rank != 2));
    if (self->rank == 2)
        EXPECT(cliq_multicast_support(clique), CLIQ_ERR_UNSUPPORTED, "only one rank");
    OK(cliq_win_free(win));
    OK(cliq_comm_free(clique));
}

TEST(fabric_handles_stay_within_a_clique) {
    have_switches("working");
    RUN(3, use_fabric_within_a_clique, .before = join_a_clique);
}

/* Rank r uses GPU r % 4, so only ranks 0 and 4 share one. */
static void use_subsets(struct gpu_rank *g) {
    cliq_comm *part;
    cliq_win *win;
    CHECK(!cliq_win_multicast(g->win));
    EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, "rank 0 and rank 4 share a GPU");
    OK(cliq_comm_split(g->comm, g->rank < 2, -g->rank, NULL, &part));
    OK(cliq_multicast_support(part));
    OK(cliq_win_create(part, MIB, CLIQ_DEVICE, NULL, &win));
    CHECK(cliq_win_multicast(win));
    check_parts_are_shared(g, part, win);
    OK(cliq_barrier(part, CLIQ_NOW));
    OK(cliq_comm_free(part));
    OK(cliq_win_free(win));
}

TEST(any_subset_on_separate_gpus_gets_multicast) {
    have_switches("refused");
    RUN_GPU(5, use_subsets);
    RUN_GPU(5, use_subsets, .threads = true);
}

static void fail_to_bind(struct gpu_rank *g) {
    const CUresult errors[] = {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_ILLEGAL_STATE,
                               CUDA_ERROR_SYSTEM_NOT_READY};
    cliq_win *win;
    for (int culprit = 0; culprit < g->size; culprit++) {
        const struct stand_in_counts before = stand_in_count();
        if (g->rank == culprit)
            stand_in_fail((struct stand_in_failure){"cuMulticastBindMem", 1, (int)errors[culprit]});
        OK(cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &win));
        CHECK(!cliq_win_multicast(win));
        CHECK(stand_in_count().of[STAND_IN_MULTICAST_OBJECTS] == before.of[STAND_IN_MULTICAST_OBJECTS]);
        EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, rank_text(culprit),
               "cuMulticastBindMem", culprit == 0 ? "CLIQ_WIN_NO_MULTICAST" : "fabric manager");
        check_parts_are_shared(g, g->comm, win);
        OK(cliq_win_free(win));
        check_no_leaks(&before, "a failed bind");
    }
    OK(cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &win));
    CHECK(cliq_win_multicast(win));
    OK(cliq_multicast_support(g->comm));
    OK(cliq_win_free(win));
}

TEST(when_one_ranks_bind_fails_all_fall_back) {
    have_switches("refused");
    RUN_GPU(3, fail_to_bind);
}

/* Each try has a communicator of its own, so that the fabric is tried anew. Returns whether a call failed. */
static bool fail_one_call(const struct gpu_rank *g, int culprit, int nth, int *fallbacks) {
    cliq_comm *comm;
    cliq_win *win;
    OK(cliq_comm_dup(g->comm, NULL, &comm));
    const struct stand_in_counts before = stand_in_count();
    if (g->rank == culprit)
        stand_in_fail((struct stand_in_failure){NULL, nth, .only_this_thread = true});
    const cliq_status status = cliq_win_create(comm, MIB, CLIQ_DEVICE, NULL, &win);
    const char *failed = stand_in_stop_failing();
    if (status != CLIQ_OK)
        EXPECT(status, CLIQ_ERR_DEVICE, rank_text(culprit));
    CHECK(count_ranks_that(comm, status == CLIQ_OK) % g->size == 0);
    CHECK(count_ranks_that(comm, cliq_win_multicast(win)) % g->size == 0);
    if (win) {
        *fallbacks += !cliq_win_multicast(win);
        check_parts_are_shared(g, comm, win);
    }
    OK(cliq_win_free(win));
    check_no_leaks(&before, failed ? failed : "another rank's failure");
    const bool has_failed = count_ranks_that(g->comm, failed) > 0;
    OK(cliq_comm_free(comm));
    return has_failed;
}

static void fail_every_call(struct gpu_rank *g) {
    for (int culprit = 0; culprit < 2; culprit++) {
        int fallbacks = 0;
        for (int nth = 1; fail_one_call(g, culprit, nth, &fallbacks); nth++) {
        }
        CHECK_THAT(fallbacks >= 7, "only %d failures led to a window without multicast", fallbacks);
    }
}

TEST(any_call_may_fail_on_any_rank) {
    have_switches("refused");
    RUN_GPU(3, fail_every_call);
    have_switches("working");
    RUN_GPU(3, fail_every_call);
}

static void *kill_once_begun(void *earlier_calls) {
    while (stand_in_calls("cuMulticastGetGranularity") == *(long *)earlier_calls) {
    }
    raise(SIGKILL);
    return NULL;
}

/* The stand-in ends a process that binds before all have joined, where the real driver would hang. */
static void die_during_set_up(struct gpu_rank *g) {
    cliq_win *win = NULL;
    cliq_status status = CLIQ_OK;
    pthread_t killer;
    long calls = stand_in_calls("cuMulticastGetGranularity");
    const struct stand_in_counts before = stand_in_count();
    if (g->rank == 1)
        CHECK(pthread_create(&killer, NULL, kill_once_begun, &calls) == 0);
    while (status == CLIQ_OK) {
        status = cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &win);
        if (status != CLIQ_OK)
            EXPECT(status, CLIQ_ERR_PEER, "rank 1");
        OK(cliq_win_free(win));
    }
    check_no_leaks(&before, "a peer's death");
}

TEST(a_death_during_set_up_is_an_error_and_freeing_waits_for_nobody) {
    have_switches("refused");
    for (int round = 0; round < 10; round++)
        RUN_GPU(3, die_during_set_up, .victims = 1 << 1);
}

static void do_without(struct gpu_rank *g) {
    CHECK(!cliq_win_multicast(g->win) && stand_in_calls("cuMulticastCreate") == 0);
    EXPECT(cliq_multicast_support(g->comm), CLIQ_ERR_UNSUPPORTED, g->data);
}

TEST(the_setting_and_the_lack_of_switches_are_named) {
    have_switches("refused");
    setenv("CLIQ_MULTICAST", "off", 1);
    RUN_GPU(2, do_without, .data = "CLIQ_MULTICAST is off");
    unsetenv("CLIQ_MULTICAST");
    setenv("STAND_IN_MULTICAST", "0", 1);
    RUN_GPU(2, do_without, .data = "GPU of rank 0 does not support it");
}
