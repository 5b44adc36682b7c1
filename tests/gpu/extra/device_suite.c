/* A program's own kernels: cliq_device.h. */
#include <signal.h>
#include <stdlib.h>

#include "gpu/extra/device_kernel.h"
#include "gpu/support.h"

/* A communicator and a window of their own, which a fault may spoil. */
struct stage {
    const struct gpu_rank *g;
    cliq_comm *comm;
    cliq_win *win;
    struct device_work work;
};

static struct stage open_stage(const struct gpu_rank *g, double timeout) {
    struct stage stage = {g, .work.outcome = (struct device_outcome *)g->memory};
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_comm_dup(g->comm, &(cliq_options){sizeof(cliq_options), timeout}, &stage.comm));
    OK(cliq_win_create(stage.comm, MIB, CLIQ_DEVICE, NULL, &stage.win));
    OK(cliq_win_get_device(stage.win, &stage.work.window));
    fill(g, stage.work.outcome, 0, sizeof(struct device_outcome) / sizeof(int32_t));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    return stage;
}

static void close_stage(const struct stage *stage) {
    OK(cliq_barrier(stage->g->comm, CLIQ_NOW));
    OK(cliq_comm_free(stage->comm));
    OK(cliq_win_free(stage->win));
}

static void launch(struct stage *stage, enum device_task task, unsigned blocks, unsigned threads) {
    stage->work.task = task;
    CUDA((cudaError_t)launch_device_work(stage->work, blocks, threads, stage->g->stream));
}

static void check_outcome(const struct stage *stage, unsigned finished, unsigned stopped) {
    struct device_outcome got;
    download(stage->g, &got, stage->work.outcome, sizeof got);
    CHECK_THAT(got.finished_blocks == finished && got.stopped_blocks == stopped && got.wrong_values == 0,
               "rank %d, task %d: %u blocks finished and %u stopped, not %u and %u; %u wrong values (%s)",
               stage->g->rank, (int)stage->work.task, got.finished_blocks, got.stopped_blocks, finished,
               stopped, got.wrong_values,
               cliq_comm_status(stage->comm, NULL) ? cliq_last_error() : "no fault");
}

/* The fault must stand by the time that the kernel has ended. */
static void check_fault(const struct stage *stage, cliq_status status, int culprit, const char *word) {
    cliq_fault fault;
    CUDA(cudaStreamSynchronize(stage->g->stream));
    EXPECT(cliq_comm_status(stage->comm, &fault), status, word, rank_text(culprit));
    CHECK_THAT(fault.rank == culprit, "rank %d is blamed: %s", fault.rank, fault.message);
}

static void pass_data(const struct gpu_rank *g) {
    struct stage stage = open_stage(g, 0);
    const cliq_device window = stage.work.window;
    cliq_device again;
    CHECK(window.rank == g->rank && window.size == g->size && window.bytes == cliq_win_size(stage.win));
    CHECK(window.multicast == cliq_win_multicast(stage.win));
    if (g->rank == 0) {
        OK(cliq_win_get_device(stage.win, &again));
        CHECK(again.state_ == window.state_);
    }

    stage.work.rounds = 5;
    launch(&stage, PASS_THROUGH_BARRIERS, 3, 64);
    launch(&stage, PASS_THROUGH_BARRIERS, 1, 1); /* fewer threads than ranks */
    check_outcome(&stage, 4, 0);
    OK(cliq_barrier(g->comm, CLIQ_NOW));

    begin_capture(g);
    launch(&stage, PASS_THROUGH_SIGNALS, 2, 32);
    launch(&stage, MEET_UNTIL_STOPPED, 1, 32);
    cudaGraphExec_t graph = end_capture(g);
    OK(cliq_barrier(g->comm, CLIQ_NOW)); /* making a graph may wait for another thread's kernel */
    for (int replay = 0; replay < 3; replay++)
        CUDA(cudaGraphLaunch(graph, g->stream));
    check_outcome(&stage, 4 + 3 * 3, 0);
    OK(cliq_comm_status(stage.comm, NULL));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    CUDA(cudaGraphExecDestroy(graph));
    close_stage(&stage);
}

/* No wait is long, so the kernels must ask for news of their own accord. */
static void abort_busy_kernels(const struct gpu_rank *g) {
    struct stage stage = open_stage(g, 0);
    stage.work.rounds = 20000000;
    launch(&stage, MEET_UNTIL_STOPPED, 2, 32);
    if (g->rank == 1) {
        sleep_for(0.05);
        OK(cliq_comm_abort(stage.comm, 7, "enough", 0));
    }
    check_fault(&stage, CLIQ_ERR_ABORTED, 1, "enough");
    check_outcome(&stage, 0, 2);
    stage.work.peer = g->rank;
    launch(&stage, SIGNAL_ONCE, 1, 1);
    check_outcome(&stage, 0, 3);
    close_stage(&stage);
}

static void miss_the_deadline(const struct gpu_rank *g) {
    struct stage stage = open_stage(g, 1);
    stage.work.rounds = 1;
    if (g->rank != 1) {
        const double start = seconds_now();
        launch(&stage, MEET_UNTIL_STOPPED, 2, 32);
        check_fault(&stage, CLIQ_ERR_TIMEOUT, 1, "kernel's barrier");
        const double waited = seconds_now() - start;
        CHECK_THAT(waited > 0.5 && waited < 4, "a deadline of 1 s took %g s", waited);
        check_outcome(&stage, 0, 2);
    }
    close_stage(&stage);
}

static void name_what_does_not_exist(const struct gpu_rank *g, int peer, int channel, const char *word) {
    struct stage stage = open_stage(g, 0);
    stage.work.peer = g->rank == 1 ? peer : 1;
    stage.work.channel = g->rank == 1 ? channel : 0;
    launch(&stage, g->rank == 1 ? SIGNAL_ONCE : WAIT_ONCE, 1, 1);
    check_fault(&stage, CLIQ_ERR_ARGUMENT, 1, word);
    check_outcome(&stage, 0, 1);
    close_stage(&stage);
}

/* Rank 1 signals once and leaves. That signal counts, and only the wait for another fails. */
static void leave_after_a_signal(const struct gpu_rank *g) {
    struct stage stage = open_stage(g, 0);
    stage.work.peer = g->rank == 0 ? 1 : 0;
    if (g->rank == 1) {
        launch(&stage, SIGNAL_ONCE, 1, 1);
        check_outcome(&stage, 1, 0);
        OK(cliq_comm_free(stage.comm));
        stage.comm = NULL;
        REFUSED(cliq_win_get_device(stage.win, &stage.work.window), "freed");
    }
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 0) {
        launch(&stage, WAIT_ONCE, 1, 1);
        check_outcome(&stage, 1, 0);
        OK(cliq_comm_status(stage.comm, NULL));
        launch(&stage, WAIT_ONCE, 1, 1);
        check_fault(&stage, CLIQ_ERR_PEER, 1, "freed the communicator");
    }
    close_stage(&stage);
}

static void free_under_a_waiting_kernel(const struct gpu_rank *g) {
    struct stage stage = open_stage(g, CLIQ_FOREVER);
    if (g->rank == 0) {
        stage.work.peer = 1;
        launch(&stage, WAIT_ONCE, 1, 1);
        OK(cliq_comm_free(stage.comm));
        stage.comm = NULL;
        check_outcome(&stage, 0, 1);
    }
    close_stage(&stage);
}

static void misuse(const struct gpu_rank *g) {
    cliq_win *on_host;
    cliq_device device;
    OK(cliq_win_create(g->comm, 1, CLIQ_HOST, NULL, &on_host));
    REFUSED(cliq_win_get_device(on_host, &device), "host window");
    REFUSED(cliq_win_get_device(NULL, &device), "win is NULL");
    REFUSED(cliq_win_get_device(g->win, NULL), "device is NULL");
    OK(cliq_win_free(on_host));

    cliq_comm *comm;
    cliq_win *wins[2];
    OK(cliq_comm_dup(g->comm, NULL, &comm));
    for (int i = 0; i < 2; i++)
        OK(cliq_win_create(comm, 1, CLIQ_DEVICE, NULL, &wins[i]));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    EXPECT(cliq_win_get_device(wins[g->rank == 1], &device), CLIQ_ERR_MISMATCH, "win_get_device");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    for (int i = 0; i < 2; i++)
        OK(cliq_win_free(wins[i]));
    OK(cliq_comm_free(comm));
}

static void work_and_fail(struct gpu_rank *g) {
    pass_data(g);
    misuse(g);
    abort_busy_kernels(g);
    miss_the_deadline(g);
    name_what_does_not_exist(g, g->size, 0, "ranks go from 0 to 2");
    name_what_does_not_exist(g, 0, -1, "channel -1");
    leave_after_a_signal(g);
    free_under_a_waiting_kernel(g);
}

TEST(kernels_of_processes_meet_and_every_wait_ends) {
    RUN_GPU(3, work_and_fail);
}

TEST(kernels_of_threads_meet_and_every_wait_ends) {
    RUN_GPU(3, work_and_fail, .threads = true);
}

static void lose_a_rank(struct gpu_rank *g) {
    struct stage stage = open_stage(g, CLIQ_FOREVER);
    if (g->rank == 1) {
        sleep_for(0.1);
        raise(SIGKILL);
    }
    stage.work.rounds = 1;
    launch(&stage, MEET_UNTIL_STOPPED, 2, 32);
    check_fault(&stage, CLIQ_ERR_PEER, 1, "died");
    check_outcome(&stage, 0, 2);
    OK(cliq_win_free(stage.win));
    OK(cliq_comm_free(stage.comm));
}

TEST(a_killed_rank_ends_a_kernels_barrier) {
    RUN_GPU(2, lose_a_rank, .victims = 1 << 1);
}
