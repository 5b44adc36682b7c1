/* Fails each driver call of a communicator's life in turn, on one rank. No rank may hang, get a wrong result
 * or leak, and all must learn of a failure: through a shared verdict in set-up, and as a fault after that. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/support.h"
#include "stand_in/stand_in.h"

enum { RANKS = 3, COUNT = 1000, TIMEOUT = 20 };

struct sweep {
    int victim;
    bool threads;
};

/* One pass through the communicator's life. */
struct trial {
    struct gpu_rank g;
    cliq_comm *witness; /* has no GPU */
    const cliq_id *id;
    void *plain, *pooled;
    bool is_victim;
    int nth;
    const char *failed;
};

#define CHECK_TRIAL(trial, condition, format, ...)                                                           \
    CHECK_THAT(condition, "rank %d, with call %d failing (%s): " format, (trial)->g.rank, (trial)->nth,      \
               (trial)->failed ? (trial)->failed : "elsewhere", __VA_ARGS__)

static int32_t over_ranks(const struct trial *trial, cliq_op op, int32_t value) {
    OK(cliq_allreduce(trial->witness, &value, &value, 1, CLIQ_I32, op, CLIQ_NOW));
    return value;
}

static bool is_shared_success(const struct trial *trial, const char *step, cliq_status status) {
    const int32_t highest = over_ranks(trial, CLIQ_MAX, (int32_t)status);
    CHECK_TRIAL(trial, (int32_t)status == highest && status != CLIQ_ERR_TIMEOUT,
                "%s gave %s here, and %s elsewhere", step, cliq_status_name(status),
                cliq_status_name((cliq_status)highest));
    return status == CLIQ_OK;
}

static void await_fault(const struct trial *trial) {
    for (const double start = seconds_now(); cliq_comm_status(trial->g.comm, NULL) == CLIQ_OK;
         sleep_for(0.001))
        CHECK_TRIAL(trial, seconds_now() - start < (double)TIMEOUT / 2, "%s", "only others have a fault");
}

/* A call that is refused with no fault has done nothing, so the rank makes it again. Returns whether it has
 * succeeded everywhere. */
static bool sum_once(const struct trial *trial, void *buffer) {
    const struct gpu_rank *g = &trial->g;
    fill(g, buffer, 1, COUNT);
    cliq_status status = queue_sum(g, buffer, buffer, COUNT);
    if (status != CLIQ_OK && cliq_comm_status(g->comm, NULL) == CLIQ_OK)
        queue_sum(g, buffer, buffer, COUNT);
    status = finish(g);
    CHECK_TRIAL(trial, status != CLIQ_ERR_TIMEOUT, "%s", cliq_last_error());
    if (status == CLIQ_OK)
        check_filled(g, buffer, RANKS, COUNT);
    if (over_ranks(trial, CLIQ_MAX, status != CLIQ_OK) == 0)
        return true;
    await_fault(trial);
    return false;
}

static void live_one_life(struct trial *trial) {
    struct gpu_rank *g = &trial->g;
    int device;
    CUDA(cudaGetDevice(&device));
    const cliq_options options = {sizeof options, TIMEOUT, .gpu = CLIQ_GPU(device)};
    if (!is_shared_success(trial, "set-up", cliq_comm_create(trial->id, g->rank, RANKS, &options, &g->comm)))
        return;
    if (is_shared_success(trial, "a window", cliq_win_create(g->comm, MIB, CLIQ_DEVICE, NULL, &g->win))) {
        const bool has_multicast = cliq_win_multicast(g->win);
        CHECK_TRIAL(trial, over_ranks(trial, CLIQ_MAX, has_multicast) == has_multicast, "%s",
                    "only others have multicast");
        if (sum_once(trial, cliq_win_ptr(g->win, g->rank)) && sum_once(trial, trial->plain))
            sum_once(trial, trial->pooled);
    }
    trial->failed = trial->is_victim ? stand_in_stop_failing() : NULL;
    OK(cliq_barrier(trial->witness, CLIQ_NOW));
    OK(cliq_win_free(g->win));
    OK(cliq_comm_free(g->comm));
}

static void sweep_calls(struct rank *self) {
    const struct sweep *sweep = self->data;
    cudaStream_t stream;
    int devices;
    void *plain;
    void *pooled;
    CUDA(cudaGetDeviceCount(&devices));
    CUDA(cudaSetDevice(self->rank % devices));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&plain, COUNT * sizeof(int32_t)));
    CUDA(cudaMallocAsync(&pooled, COUNT * sizeof(int32_t), stream));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    struct stand_in_counts before = stand_in_count();
    int nth = 0;
    for (bool has_failed = true; has_failed;) {
        struct trial trial = {{.rank = self->rank, .size = RANKS, .stream = stream},
                              self->comm,
                              &self->id,
                              plain,
                              pooled,
                              self->rank == sweep->victim,
                              ++nth};
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        if (trial.is_victim)
            stand_in_fail((struct stand_in_failure){.nth = nth, .only_this_thread = sweep->threads});
        live_one_life(&trial);
        if (trial.is_victim && !trial.failed)
            trial.failed = stand_in_stop_failing();
        has_failed = over_ranks(&trial, CLIQ_MAX, trial.failed != NULL);
        /* What is freed in the course of a fallback must stay if its context cannot be entered. */
        if (over_ranks(&trial, CLIQ_MAX, trial.failed && strcmp(trial.failed, "cuCtxPushCurrent") == 0))
            before = stand_in_count();
        const char *leaks = stand_in_leaks(&before);
        CHECK_TRIAL(&trial, !leaks, "leaked %s", leaks);
    }
    CHECK(nth > 20);
    OK(cliq_barrier(self->comm, CLIQ_NOW)); /* threads count each other's streams */
    CUDA(cudaFree(plain));
    CUDA(cudaFree(pooled));
    CUDA(cudaStreamDestroy(stream));
}

static void run_sweeps(bool threads) {
    for (int victim = 0; victim < 2; victim++)
        RUN(RANKS, sweep_calls, threads, .data = &(struct sweep){victim, threads});
}

static void give_each_rank_a_gpu(void) {
    setenv("STAND_IN_DEVICES", "3", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
}

TEST(processes_on_one_gpu) {
    run_sweeps(false);
}

TEST(threads_on_one_gpu) {
    run_sweeps(true);
}

TEST(processes_with_multicast) {
    give_each_rank_a_gpu();
    run_sweeps(false);
}

TEST(threads_with_multicast) {
    give_each_rank_a_gpu();
    run_sweeps(true);
}

TEST(processes_on_a_fabric) {
    give_each_rank_a_gpu();
    setenv("STAND_IN_FABRIC", "working", 1);
    run_sweeps(false);
}

TEST(processes_without_vmm) {
    give_each_rank_a_gpu();
    setenv("STAND_IN_VMM", "0", 1);
    run_sweeps(false);
}

TEST(processes_without_peer_access) {
    give_each_rank_a_gpu();
    setenv("STAND_IN_PEER_ACCESS", "0", 1);
    run_sweeps(false);
}
