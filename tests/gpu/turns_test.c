/* Two processes on one GPU with work of their own between calls, which makes them take turns at the calls. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/support.h"

enum { COUNT = SCALED(100000, 9000), BYTES = 4 * COUNT, LINKS = 6 };

static char *slot(const struct gpu_rank *g, int number) {
    return g->memory + (size_t)number * BYTES;
}

static void queue_copy(const struct gpu_rank *g, void *to, const void *from) {
    CUDA(cudaMemcpyAsync(to, from, BYTES, cudaMemcpyDefault, g->stream));
}

/* Adds 3 to slot 0, by way of buffers that would show a call done twice, early or not at all. */
static void queue_link(const struct gpu_rank *g, char *between) {
    queue_copy(g, between, slot(g, g->rank == 0 ? 0 : 1));
    OK(queue_sum(g, between, between, COUNT));
    queue_copy(g, slot(g, 2), between);
    OK(cliq_allreduce(g->comm, slot(g, 2), slot(g, 0), COUNT, CLIQ_I32, CLIQ_MAX, cliq_on(g->stream)));
}

static void run_chains(struct gpu_rank *g) {
    const int rounds = SCALED(100, 12);
    uint64_t own = 1 + (uint64_t)g->rank;
    char *between[] = {allocate_kind(g, PLAIN_MEMORY, BYTES), allocate_kind(g, POOL_MEMORY, BYTES),
                       slot(g, 3)};
    fill(g, slot(g, 0), 0, COUNT);
    fill(g, slot(g, 1), 3, COUNT);
    begin_capture(g);
    for (int link = 0; link < LINKS; link++)
        queue_link(g, between[random_below(&own, COUNT_OF(between))]);
    cudaGraphExec_t graph = end_capture(g);
    for (int round = 0; round < rounds; round++) {
        if (random_below(&own, 3) == 0)
            delay(g->stream, 1);
        if (random_below(&own, 3) == 0) { /* the ranks need not do alike */
            CUDA(cudaGraphLaunch(graph, g->stream));
            continue;
        }
        for (int link = 0; link < LINKS; link++)
            queue_link(g, between[random_below(&own, COUNT_OF(between))]);
    }
    check_filled(g, slot(g, 0), 3 * LINKS * rounds, COUNT);
    OK(finish(g));
    CUDA(cudaGraphExecDestroy(graph));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    free_kind(g, PLAIN_MEMORY, between[0], BYTES);
    free_kind(g, POOL_MEMORY, between[1], BYTES);
}

TEST(each_call_is_done_once_whoever_comes_last) {
    RUN_GPU(2, run_chains);
}

/* ---- Rank 1 comes last ---- */

enum incident { STOPPED, KILLED, RANK_1_KILLED, DISAGREEMENT, ABORT };

static void expect_end(const struct gpu_rank *g, enum incident incident) {
    static const struct {
        cliq_status status;
        const char *words;
    } ends[] = {[KILLED] = {CLIQ_ERR_PEER, "rank 0"},
                [RANK_1_KILLED] = {CLIQ_ERR_PEER, "rank 1"},
                [DISAGREEMENT] = {CLIQ_ERR_MISMATCH, "count 7,"},
                [ABORT] = {CLIQ_ERR_ABORTED, "enough"}};
    CHECK((size_t)incident < COUNT_OF(ends));
    if (incident == KILLED && g->rank == 1) /* rank 0 had done its part of the first call */
        queue_sum(g, slot(g, 0), slot(g, 0), COUNT);
    EXPECT(finish(g), ends[incident].status, ends[incident].words);
    if (incident != KILLED)
        check_filled(g, slot(g, 0), 1, COUNT);
}

static void come_last(struct gpu_rank *g) {
    const enum incident incident = *(enum incident *)g->data;
    int32_t first = getpid();
    OK(cliq_broadcast(g->comm, &first, 1, CLIQ_I32, 0, CLIQ_NOW));
    fill(g, slot(g, 1), 1, COUNT);
    begin_capture(g);
    queue_copy(g, slot(g, 0), slot(g, 1));
    OK(queue_sum(g, slot(g, 0), slot(g, 0), incident == DISAGREEMENT && g->rank == 1 ? 7 : COUNT));
    cudaGraphExec_t graph = end_capture(g);
    for (int rank = 0; incident == STOPPED && rank < 2; rank++) /* so that all is mapped */
        CUDA(cudaGraphLaunch(graph, g->stream));
    OK(finish(g));
    if (g->rank == 0)
        CUDA(cudaGraphLaunch(graph, g->stream));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 1) {
        sleep_for(SCALED(0.2, 1));
        /* A stopped process's streams stop too on the stand-in, so only rank 1 can do this call. */
        if (incident == KILLED || (incident == STOPPED && shares_a_gpu(g)))
            CHECK(kill(first, incident == KILLED ? SIGKILL : SIGSTOP) == 0);
        if (incident == RANK_1_KILLED)
            raise(SIGKILL);
        if (incident == ABORT)
            OK(cliq_comm_abort(g->comm, 1, "enough", 0));
        sleep_for(incident == ABORT ? SCALED(0.05, 1) : 0.05); /* for the keepers to stop the kernels */
        CUDA(cudaGraphLaunch(graph, g->stream));
    }
    if (incident == STOPPED) {
        check_filled(g, slot(g, 0), 2, COUNT);
        OK(finish(g));
        CHECK(g->rank == 0 || kill(first, SIGCONT) == 0);
    } else {
        expect_end(g, incident);
    }
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(rank_1_does_the_work_and_meets_faults) {
    for (enum incident incident = STOPPED; incident <= ABORT; incident++)
        RUN_GPU(2, come_last,
                .victims = incident == KILLED          ? 1
                           : incident == RANK_1_KILLED ? 2
                                                       : 0,
                .data = &incident);
}
