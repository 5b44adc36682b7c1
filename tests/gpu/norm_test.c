/* All-reduce with residual and RMSNorm, on the GPU. */
#include <fenv.h>
#include <stdlib.h>

#include "gpu/support.h"
#include "support/norm.h"

enum way { ON_STREAM, IN_GRAPH, BLOCKING, BESIDE_THE_HOST, WAYS };

/* Returns the output. */
static char *run_case(const struct gpu_rank *g, cliq_comm *comm, struct norm_case drawn, enum way way,
                      size_t skew) {
    char *in = g->memory + skew * cliq_type_size(drawn.type);
    char *out = skew % 2 ? in : in + 2 * MIB;
    char *residual = in + 4 * MIB;
    char *weight = in + 6 * MIB;
    char *result = allocate(drawn.bytes);
    upload(g, in, drawn.in, drawn.bytes);
    upload(g, residual, drawn.residual, drawn.bytes);
    upload(g, weight, drawn.weight, drawn.row_bytes);
    if (way == BESIDE_THE_HOST && g->rank == 0)
        in = drawn.in, out = result, residual = drawn.residual, weight = drawn.weight;

    if (way == IN_GRAPH)
        begin_capture(g);
    fesetround(comm == g->comm ? FE_TONEAREST : FE_TOWARDZERO);
    OK(cliq_allreduce_rmsnorm(comm, in, out, residual, weight, drawn.rows, drawn.width, drawn.type,
                              drawn.epsilon, way <= IN_GRAPH ? cliq_on(g->stream) : CLIQ_NOW));
    fesetround(FE_TONEAREST);
    if (way == IN_GRAPH) {
        cudaGraphExec_t graph = end_capture(g);
        CUDA(cudaGraphLaunch(graph, g->stream));
        CUDA(cudaGraphExecDestroy(graph));
    }
    if (out != result) {
        download(g, result, out, drawn.bytes);
        download(g, drawn.residual, residual, drawn.bytes);
    }
    OK(cliq_comm_status(comm, NULL));
    check_norm_case(&drawn, result, drawn.residual);
    return result;
}

/* A communicator of one block cannot fuse the two steps, and must give the same bits, in any rounding mode.
 */
static void normalize_random_rows(struct gpu_rank *g) {
    uint64_t shared = (uint64_t)g->size;
    cliq_comm *narrow;
    OK(cliq_comm_dup(g->comm, &(cliq_options){sizeof(cliq_options), .multiprocessors = 1}, &narrow));
    for (uint64_t trial = 0; trial < SCALED(24, 12); trial++) {
        const size_t width = trial % 5 == 0 ? 8192 : 1 + random_size(&shared, 12000);
        const size_t rows = trial % 7 == 0 ? SCALED(32, 2) : random_below(&shared, 4);
        const enum way way = (enum way)(trial % WAYS);
        const size_t skew = random_below(&shared, 4);
        const struct norm_case drawn = draw_norm_case(100 * trial + 100, rows, width, g->rank, g->size);
        char *first = run_case(g, g->comm, drawn, way, skew);
        char *second =
            run_case(g, narrow, draw_norm_case(100 * trial + 100, rows, width, g->rank, g->size), way, 0);
        CHECK(memcmp(first, second, drawn.bytes) == 0);
        free(first);
        free(second);
    }
    OK(cliq_comm_free(narrow));
}

TEST(within_tolerance_between_processes) {
    RUN_GPU(3, normalize_random_rows);
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(2, normalize_random_rows);
}

TEST(within_tolerance_between_threads) {
    const int sizes[] = {2, 3, SCALED(8, 4)};
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        RUN_GPU(sizes[i], normalize_random_rows, .threads = true);
}
