/* All-reduce and barrier on streams. On one GPU, processes take the delegated path, and threads the kernels
 * that run side by side. */
#include <stdlib.h>

#include "gpu/support.h"
#include "support/reference.h"

enum { GUARD = 0x5a, MARGIN = 64 };

static const cliq_type gpu_types[] = {CLIQ_I8,     CLIQ_U8,     CLIQ_I32, CLIQ_U32,  CLIQ_I64, CLIQ_U64,
                                      CLIQ_F8E4M3, CLIQ_F8E5M2, CLIQ_F16, CLIQ_BF16, CLIQ_F32, CLIQ_F64};

static void check_call(const struct gpu_rank *g, cliq_type type, cliq_op op, size_t count, uint64_t *shared) {
    const size_t size = cliq_type_size(type);
    const size_t bytes = count * size;
    const uint64_t seed = random_next(shared);
    uint64_t own = seed + (uint64_t)g->rank;
    /* Aligned; misaligned alike, which still allows vectors; or each buffer in its own way. */
    const size_t style = random_below(shared, 3);
    const size_t common = style == 1 ? random_below(shared, 16) * size : 0;
    char *in =
        g->memory + 256 * (1 + random_below(&own, 9)) + (style == 2 ? random_below(&own, 16) * size : common);
    char *out = g->memory + 4 * MIB + (style == 2 ? random_below(&own, 16) * size : common);
    if (random_below(&own, 3) == 0)
        out = in;

    char *inputs = allocate(bytes * (size_t)g->size);
    char *wanted = allocate(bytes);
    char *image = allocate(bytes + 2 * (size_t)MARGIN);
    const void *all[CLIQ_MAX_HOST_RANKS];
    for (int rank = 0; rank < g->size; rank++) {
        random_elements(seed + (uint64_t)rank, type, inputs + bytes * (size_t)rank, count);
        all[rank] = inputs + bytes * (size_t)rank;
    }
    reference_reduce(type, op, all, NULL, g->size, wanted, count);
    memset(image, GUARD, bytes + 2 * (size_t)MARGIN);
    upload(g, out - MARGIN, image, bytes + 2 * (size_t)MARGIN);
    upload(g, in, all[g->rank], bytes);

    OK(cliq_allreduce(g->comm, in, out, count, type, op, cliq_on(g->stream)));
    OK(finish(g));
    download(g, image, out - MARGIN, bytes + 2 * (size_t)MARGIN);
    check_elements(cliq_op_name(op), type, image + MARGIN, wanted, count);
    for (size_t i = 0; i < MARGIN; i++)
        CHECK(image[i] == GUARD && image[MARGIN + bytes + i] == GUARD);
    free(image);
    free(wanted);
    free(inputs);
}

static void every_type_and_operation(struct gpu_rank *g) {
    uint64_t shared = (uint64_t)g->size;
    for (size_t i = 0; i < COUNT_OF(gpu_types); i++) {
        const size_t size = cliq_type_size(gpu_types[i]);
        for (cliq_op op = CLIQ_SUM; op <= CLIQ_AVG; op++) {
            for (int trial = 0; trial < SCALED(2, 1); trial++)
                check_call(g, gpu_types[i], op, random_size(&shared, SCALED(48, 12) * KIB / size), &shared);
        }
        check_call(g, gpu_types[i], CLIQ_SUM, (SCALED(300, 40) * KIB + random_below(&shared, 999)) / size,
                   &shared);
    }
    check_call(g, CLIQ_F32, CLIQ_SUM, SCALED(3 * MIB, 300 * KIB) / sizeof(float) + 3, &shared);
}

TEST(the_hosts_bits_between_processes) {
    for (int size = 2; size <= 4; size++)
        RUN_GPU(size, every_type_and_operation);
}

TEST(the_hosts_bits_between_threads) {
    const int sizes[] = {1, 2, 3, 8};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        RUN_GPU(sizes[i], every_type_and_operation, .threads = true);
}

TEST(the_hosts_bits_from_the_two_shot_kernel_alone) {
    setenv("CLIQ_GPU_ONE_SHOT", "0", 1);
    RUN_GPU(3, every_type_and_operation, .threads = true);
}

/* Each call of the chain feeds on the one before, so a single one that is lost or stale shows at the end. */
enum { CHAIN_COUNT = SCALED(200000, 20000) };

static int32_t multiplied(int32_t value, int size, int times) {
    uint32_t product = (uint32_t)value;
    while (times-- > 0)
        product *= (uint32_t)size;
    return (int32_t)product;
}

static void queue_chain_link(const struct gpu_rank *g, uint64_t *shared) {
    const size_t split = random_size(shared, CHAIN_COUNT);
    int32_t *values = (int32_t *)g->memory;
    OK(queue_sum(g, values, values, split));
    if (split % 3 == 0)
        OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    OK(queue_sum(g, values + split, values + split, CHAIN_COUNT - split));
}

static void queue_many_calls(struct gpu_rank *g) {
    enum { LINKS = SCALED(1500, 300), LINKS_IN_GRAPH = 3, REPLAYS = SCALED(500, 20) };
    uint64_t shared = 11;
    fill(g, g->memory, 1, CHAIN_COUNT);
    for (int link = 0; link < LINKS; link++) {
        if (link % 500 == 100 * g->rank)
            sleep_for(0.02);
        queue_chain_link(g, &shared);
    }
    begin_capture(g);
    for (int link = 0; link < LINKS_IN_GRAPH; link++)
        queue_chain_link(g, &shared);
    cudaGraphExec_t graph = end_capture(g);
    for (int replay = 0; replay < REPLAYS; replay++) {
        CUDA(cudaGraphLaunch(graph, g->stream));
        if (replay % 5 == 0)
            queue_chain_link(g, &shared);
        if (g->is_thread && replay % 20 == 0) /* cliq cannot keep replays from filling the driver's queue */
            OK(finish(g));
    }
    OK(finish(g));
    check_filled(g, g->memory, multiplied(1, g->size, LINKS + LINKS_IN_GRAPH * REPLAYS + REPLAYS / 5),
                 CHAIN_COUNT);
    CUDA(cudaGraphExecDestroy(graph));
}

TEST(thousands_of_queued_calls_and_graph_replays) {
    RUN_GPU(3, queue_many_calls); /* an odd size, whose powers never wrap to 0 */
    RUN_GPU(3, queue_many_calls, .threads = true);
}

static void keep_stream_order(struct gpu_rank *g) {
    const size_t count = 1000;
    char *first = g->memory;
    char *second = g->memory + MIB;
    cudaStream_t other;
    cudaEvent_t event;
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));

    /* The input is written by work that is still queued, and the second call is on another stream. */
    fill(g, second, 5, count);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 1)
        delay(g->stream, 100);
    CUDA(cudaMemcpyAsync(first, second, count * sizeof(int32_t), cudaMemcpyDefault, g->stream));
    OK(queue_sum(g, first, first, count));
    OK(cliq_allreduce(g->comm, first, first, count, CLIQ_I32, CLIQ_SUM, cliq_on(other)));
    CUDA(cudaStreamSynchronize(other));
    check_filled(g, first, 20, count);

    /* Likewise on two branches of one graph. */
    begin_capture(g);
    CUDA(cudaEventRecord(event, g->stream));
    CUDA(cudaStreamWaitEvent(other, event, 0));
    OK(queue_sum(g, first, second, count));
    OK(cliq_allreduce(g->comm, second, first, count, CLIQ_I32, CLIQ_SUM, cliq_on(other)));
    CUDA(cudaEventRecord(event, other));
    CUDA(cudaStreamWaitEvent(g->stream, event, 0));
    cudaGraphExec_t graph = end_capture(g);
    CUDA(cudaGraphLaunch(graph, g->stream));
    OK(finish(g));
    check_filled(g, first, 80, count);

    OK(cliq_allreduce(g->comm, first, first, count, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    check_filled(g, first, 160, count);

    /* A barrier makes one rank's write to another's part visible. */
    if (g->rank == 1) {
        delay(g->stream, 50);
        CUDA(cudaMemcpyAsync((char *)cliq_win_ptr(g->win, 0) + MIB, first, sizeof(int32_t), cudaMemcpyDefault,
                             g->stream));
    }
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    check_filled(g, (char *)cliq_win_ptr(g->win, 0) + MIB, 160, 1);
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaEventDestroy(event));
    CUDA(cudaStreamDestroy(other));
}

TEST(calls_keep_their_order_across_streams) {
    RUN_GPU(2, keep_stream_order);
    RUN_GPU(2, keep_stream_order, .threads = true);
}

#define HUGE_COUNT (((size_t)1 << SCALED(32, 23)) + 4100)

static void sum_a_huge_buffer(struct gpu_rank *g) {
    CUDA(cudaMemsetAsync(g->memory, 1 + g->rank, HUGE_COUNT + 4, g->stream));
    OK(cliq_allreduce(g->comm, g->memory, g->memory, HUGE_COUNT, CLIQ_U8, CLIQ_SUM, cliq_on(g->stream)));
    OK(finish(g));
    for (size_t at = 0; at < HUGE_COUNT; at += 256 * MIB)
        check_filled(g, g->memory + at, 0x03030303, 1025);
    check_filled(g, g->memory + HUGE_COUNT, 0x01010101 * (1 + g->rank), 1);
}

TEST(a_huge_count_is_exact) {
    RUN_GPU(2, sum_a_huge_buffer, .window_bytes = HUGE_COUNT + 4);
    RUN_GPU(2, sum_a_huge_buffer, .threads = true, .window_bytes = HUGE_COUNT + 4);
}
