/* Times the fused all-reduce and RMSNorm beside an all-reduce followed by a kernel, in graphs. The residual
 * carries on from call to call, so comparing the two at the end checks every call. */
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"

enum { CALLS = 100, MOST_ROWS = 32, ROW_BYTES = 2 * BENCH_NORM_WIDTH, SIDE_BYTES = MOST_ROWS * ROW_BYTES };
enum { IN, WEIGHT, FIRST_RESIDUAL, RESIDUAL, OUT, BUFFERS };

#define EPSILON 1e-5F

struct trial {
    const struct bench *bench;
    const struct bench_gpu *gpu;
    void *stream;
    char *buffer[BUFFERS];
    uint16_t *result[2]; /* of each contender: the residual, then the output */
};

static void queue_call(const struct trial *trial, size_t rows, bool is_fused) {
    cliq_comm *comm = trial->bench->comm;
    char *const *buffer = trial->buffer;
    if (is_fused) {
        must(cliq_allreduce_rmsnorm(comm, buffer[IN], buffer[OUT], buffer[RESIDUAL], buffer[WEIGHT], rows,
                                    BENCH_NORM_WIDTH, CLIQ_BF16, EPSILON, cliq_on(trial->stream)));
        return;
    }
    must(cliq_allreduce(comm, buffer[IN], buffer[OUT], rows * BENCH_NORM_WIDTH, CLIQ_BF16, CLIQ_SUM,
                        cliq_on(trial->stream)));
    trial->gpu->add_and_normalize(buffer[OUT], buffer[RESIDUAL], buffer[WEIGHT], rows, EPSILON,
                                  trial->stream);
}

static double time_graph(const struct trial *trial, size_t rows, bool is_fused) {
    const struct bench_gpu *gpu = trial->gpu;
    cliq_comm *comm = trial->bench->comm;
    gpu->copy(trial->buffer[RESIDUAL], trial->buffer[FIRST_RESIDUAL], SIDE_BYTES, trial->stream);
    gpu->begin_graph(trial->stream);
    for (int call = 0; call < CALLS; call++)
        queue_call(trial, rows, is_fused);
    void *graph = gpu->end_graph(trial->stream);
    must(cliq_barrier(comm, CLIQ_NOW));
    gpu->launch_graph(graph, trial->stream); /* brings the ranks into step */
    gpu->start_timer(trial->stream);
    gpu->launch_graph(graph, trial->stream);
    const double time = gpu->stop_timer(trial->stream) / (double)CALLS;
    must(cliq_comm_status(comm, NULL));
    must(cliq_barrier(comm, CLIQ_NOW));
    gpu->copy(trial->result[is_fused], trial->buffer[RESIDUAL], 2 * (size_t)SIDE_BYTES, trial->stream);
    gpu->synchronize(trial->stream);
    gpu->destroy_graph(graph);
    return time;
}

static void compare(const struct trial *trial, size_t rows) {
    const uint16_t *unfused = trial->result[0];
    const uint16_t *fused = trial->result[1];
    bool agree = memcmp(unfused, fused, rows * ROW_BYTES) == 0;
    for (size_t at = SIDE_BYTES / 2; at < (SIDE_BYTES + rows * ROW_BYTES) / 2; at++)
        agree = agree && abs(unfused[at] - fused[at]) <= 1;
    if (!agree)
        quit(EXIT_FAILURE, "the fused and the unfused RMSNorm differ on %zu rows", rows);
}

static void measure(const struct trial *trial, size_t rows) {
    const struct bench *bench = trial->bench;
    struct series series[2] = {{0}};
    for (int round = 0; round < bench->rounds; round++) {
        for (int is_fused = 0; is_fused < 2; is_fused++)
            series_add_round(&series[is_fused], bench->comm, &(double){time_graph(trial, rows, is_fused)}, 1);
        compare(trial, rows);
    }
    if (cliq_rank(bench->comm) == 0)
        report_row(
            bench,
            &(struct row){
                BENCH_ALLREDUCE, "gpu-threads-rmsnorm",
                "GPU, threads, in a graph, fused with RMSNorm on rows of 8192 bf16; the peer is unfused",
                rows * ROW_BYTES, &series[1], &series[0]});
    series_clear(&series[0]);
    series_clear(&series[1]);
}

void bench_rmsnorm(const struct bench *bench, const struct bench_gpu *gpu, void *stream) {
    enum { INPUTS = RESIDUAL * SIDE_BYTES / 2 };
    struct trial trial = {bench, gpu, stream,
                          .result = {allocate(2 * (size_t)SIDE_BYTES), allocate(2 * (size_t)SIDE_BYTES)}};
    char *memory = gpu->allocate(BUFFERS * (size_t)SIDE_BYTES);
    uint16_t *inputs = allocate(INPUTS * sizeof *inputs);
    for (int i = 0; i < BUFFERS; i++)
        trial.buffer[i] = memory + (size_t)i * SIDE_BYTES;
    for (size_t at = 0; at < INPUTS; at++) /* from 1/4 to 4, of either sign */
        inputs[at] = (uint16_t)(0x3e80 + (at * (2 * (size_t)cliq_rank(bench->comm) + 37)) % PERIOD / 2 +
                                (at % 3 ? 0 : 0x8000));
    gpu->copy(memory, inputs, INPUTS * sizeof *inputs, stream);
    gpu->synchronize(stream);
    must(cliq_barrier(bench->comm, CLIQ_NOW));
    for (size_t rows = 1; rows <= MOST_ROWS; rows *= 2)
        measure(&trial, rows);
    gpu->release(memory);
    free(inputs);
    free(trial.result[0]);
    free(trial.result[1]);
}
