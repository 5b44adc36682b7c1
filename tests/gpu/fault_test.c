/* Streams that wait for ranks which die, stall, disagree or abort: they drain, and the context stays usable.
 */
#include <signal.h>
#include <stdlib.h>

#include "gpu/support.h"

/* Half of the tests' CLIQ_TIMEOUT, so an error within it did not come from the deadline. */
#define PROMPTLY 10.0

static void check_drains(struct gpu_rank *g, double start, cliq_status status, const char *words) {
    EXPECT(finish(g), status, words);
    CHECK(seconds_now() - start < PROMPTLY);
    EXPECT(queue_sum(g, g->memory, g->memory, 1), status, words);
    EXPECT(cliq_barrier(g->comm, CLIQ_NOW), status, words);
    fill(g, g->memory + 6 * MIB, 9, 100);
    check_filled(g, g->memory + 6 * MIB, 9, 100);
}

static void queue_until_refused(const struct gpu_rank *g, int calls) {
    for (int call = 0;
         call < calls && queue_sum(g, g->memory, g->memory, call % 2 ? 10 : SCALED(MIB, 70000)) == CLIQ_OK;
         call++) {
    }
}

static void die_with_calls_queued(struct gpu_rank *g) {
    const int victim = *(int *)g->data;
    g->memory = allocate_kind(g, PLAIN_MEMORY, 8 * MIB);
    begin_capture(g);
    queue_until_refused(g, 4);
    cudaGraphExec_t graph = end_capture(g);
    const double start = seconds_now();
    if (g->rank == victim) {
        queue_until_refused(g, 20);
        sleep_for(0.05);
        raise(SIGKILL);
    }
    queue_until_refused(g, 1000);
    for (int replay = 0; replay < 20; replay++)
        CUDA(cudaGraphLaunch(graph, g->stream));
    check_drains(g, start, CLIQ_ERR_PEER, rank_text(victim));
    free_kind(g, PLAIN_MEMORY, g->memory, 8 * MIB);
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(a_process_is_killed_with_calls_queued) {
    for (int victim = 0; victim < 2; victim++)
        RUN_GPU(3, die_with_calls_queued, .victims = UINT64_C(1) << victim, .data = &victim);
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(2, die_with_calls_queued, .victims = 2, .data = &(int){1});
}

static void leave(struct gpu_rank *g) {
    OK(cliq_comm_free(g->comm));
    g->self->comm = NULL;
}

static void leave_early(struct gpu_rank *g) {
    const double start = seconds_now();
    if (g->rank == 1) {
        leave(g);
        return;
    }
    queue_until_refused(g, 100);
    check_drains(g, start, CLIQ_ERR_PEER, "rank 1 freed");
}

static void leave_with_calls_queued(struct gpu_rank *g) {
    const double start = seconds_now();
    if (g->rank == 1) {
        queue_until_refused(g, 100);
        leave(g);
        CHECK(cudaStreamQuery(g->stream) == cudaSuccess && seconds_now() - start < PROMPTLY);
        return;
    }
    while (cliq_comm_status(g->comm, NULL) == CLIQ_OK && seconds_now() - start < PROMPTLY)
        sleep_for(0.01);
    check_drains(g, start, CLIQ_ERR_PEER, "rank 1 freed");
}

TEST(a_rank_frees_the_communicator_too_early) {
    for (int threads = 0; threads < 2; threads++) {
        RUN_GPU(2, leave_early, threads);
        RUN_GPU(2, leave_with_calls_queued, threads);
    }
}

static void finish_and_leave(struct gpu_rank *g) {
    for (int round = 0; round < 20; round++) {
        struct gpu_rank fresh = *g;
        OK(cliq_comm_create(&g->self->id, g->rank, g->size, NULL, &fresh.comm));
        OK(cliq_barrier(fresh.comm, cliq_on(g->stream)));
        OK(finish(&fresh));
        if (g->rank == round % g->size) {
            sleep_for(0.03);
            OK(finish(&fresh));
        }
        OK(cliq_comm_free(fresh.comm));
    }
}

TEST(a_rank_that_has_done_its_part_causes_no_error) {
    RUN_GPU(3, finish_and_leave);
    RUN_GPU(3, finish_and_leave, .threads = true);
}

static void stall(struct gpu_rank *g) {
    /* Neither a call that sits behind other work, nor a long run of calls, is a stall. */
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    const double begun = seconds_now();
    if (!g->is_thread) /* one process runs its host functions one after another */
        delay(g->stream, 1300);
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    OK(finish(g));
    for (int32_t goes_on = 1, batch = 0; goes_on; batch++) {
        queue_until_refused(g, 10);
        goes_on = seconds_now() < begun + 2.5 && !g->is_thread;
        OK(cliq_allreduce(g->comm, &goes_on, &goes_on, 1, CLIQ_I32, CLIQ_MIN, CLIQ_NOW));
        if (batch % 8 == 7)
            OK(finish(g));
    }
    OK(finish(g));

    const int absent = *(int *)g->data;
    const double start = seconds_now();
    fill(g, g->memory, 4, 10);
    if (g->rank != absent)
        queue_until_refused(g, 10);
    while (g->rank == absent && cliq_comm_status(g->comm, NULL) == CLIQ_OK &&
           seconds_now() - start < PROMPTLY)
        sleep_for(0.01);
    check_drains(g, start, CLIQ_ERR_TIMEOUT, rank_text(absent));
    CHECK(seconds_now() - start > 0.9);
    check_filled(g, g->memory, 4, 10);
}

TEST(a_stalled_rank_is_named_at_the_deadline) {
    for (int absent = 0; absent < 2; absent++)
        RUN_GPU(2, stall, .timeout = 1, .data = &absent);
    RUN_GPU(3, stall, .threads = true, .timeout = 1, .data = &(int){2});
}

static cliq_status call_oddly(const struct gpu_rank *g, cliq_comm *comm, int way, bool is_odd) {
    const size_t count = is_odd && way < 2 ? (size_t[]){409598, 8}[way] : way == 2 ? 100 : 409600;
    const cliq_when when = cliq_on(g->stream);
    if (way == 5)
        return cliq_broadcast(comm, g->memory, count, CLIQ_I32, g->rank, when);
    if (way == 6)
        return cliq_alltoallv(comm, g->memory + 4 * MIB, (size_t[]){5, 6}, NULL, g->memory,
                              is_odd ? (size_t[]){7, 6} : (size_t[]){5, 4}, NULL, CLIQ_I32, when);
    if (way == 7) /* here and below, all the packets that a sum waits for do come */
        return cliq_allreduce(comm, g->memory, g->memory, 64, is_odd ? CLIQ_BF16 : CLIQ_F16, CLIQ_SUM, when);
    if (way == 8)
        return cliq_allreduce(comm, g->memory, g->memory, is_odd ? 7 : 8, CLIQ_F32, CLIQ_SUM, when);
    if (way == 4 && is_odd)
        return cliq_barrier(comm, when);
    return cliq_allreduce(comm, g->memory, g->memory, count, is_odd && way == 2 ? CLIQ_F32 : CLIQ_I32,
                          is_odd && way == 3 ? CLIQ_MAX : CLIQ_SUM, when);
}

static void disagree_once(const struct gpu_rank *g, int way) {
    static const char *const words[][2] = {{"count 409600", "count 409598"},
                                           {"count 8,", "count 409600"},
                                           {"i32", "f32"},
                                           {"sum", "max"},
                                           {"allreduce", "barrier"},
                                           {"root 0", "root 1"},
                                           {"sends count", "expects count"},
                                           {" f16", "bf16"},
                                           {"count 7,", "count 8,"}};
    cliq_comm *comm;
    OK(cliq_comm_create(&g->self->id, g->rank, g->size, NULL, &comm));
    fill(g, g->memory, 1, 409600);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(call_oddly(g, comm, way, g->rank == 1));
    call_oddly(g, comm, 0, false); /* must do nothing */
    CUDA(cudaStreamSynchronize(g->stream));
    EXPECT(cliq_comm_status(comm, NULL), CLIQ_ERR_MISMATCH, words[way][0], words[way][1]);
    check_filled(g, g->memory, 1, 409600);
    OK(cliq_comm_free(comm));
}

static void disagree(struct gpu_rank *g) {
    for (int way = 0; way < 9; way++)
        disagree_once(g, way);
}

TEST(calls_that_disagree_touch_nothing) {
    RUN_GPU(2, disagree);
    RUN_GPU(2, disagree, .threads = true);
}

static void abort_instead(struct gpu_rank *g) {
    const double start = seconds_now();
    if (g->rank == 1) {
        sleep_for(0.1);
        OK(cliq_comm_abort(g->comm, 3, "enough", 0));
    }
    queue_until_refused(g, 100);
    check_drains(g, start, CLIQ_ERR_ABORTED, "enough");
}

TEST(an_abort_releases_the_streams) {
    RUN_GPU(3, abort_instead);
    RUN_GPU(3, abort_instead, .threads = true);
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(2, abort_instead);
}

/* Rank 1 gives up on a call and reuses its buffer before rank 0's stream gets there. */
static void arrive_after_the_fault(struct gpu_rank *g) {
    const size_t count = 100000;
    fill(g, g->memory, 1, count);
    OK(queue_sum(g, g->memory, g->memory, count));
    OK(finish(g));
    if (g->rank == 0)
        delay(g->stream, 600);
    OK(queue_sum(g, g->memory, g->memory, count));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 1) {
        sleep_for(0.1);
        OK(cliq_comm_abort(g->comm, 1, NULL, 0));
    }
    EXPECT(finish(g), CLIQ_ERR_ABORTED);
    fill(g, g->memory, 7, count);
    sleep_for(g->rank == 1 ? 0.8 : 0);
    check_filled(g, g->memory, 7, count);
}

TEST(an_abandoned_call_leaves_its_buffers_alone) {
    RUN_GPU(2, arrive_after_the_fault);
    RUN_GPU(2, arrive_after_the_fault, .threads = true);
}
