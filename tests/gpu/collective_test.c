/* Random programs of all collectives on every kind of memory, against the reference that the host's tests
 * use: on streams, in graphs, blocking and in the background. */
#include <stdlib.h>

#include "gpu/support.h"
#include "support/program.h"

/* Room for the largest call: 8 ranks' blocks, in and out, twice over. */
#define MOST_BYTES SCALED(600 * KIB, 80 * KIB)
#define SEAT_BYTES SCALED(20 * MIB, 4 * MIB)

struct arena {
    const struct gpu_rank *g;
    char *memory[MEMORY_KINDS + 1]; /* the last is the window */
    bool is_capturing;
};

static char *lend(void *context, int seat, const char *image, size_t bytes, bool is_for_stream,
                  uint64_t *own) {
    const struct arena *arena = context;
    size_t kind = random_below(own, MEMORY_KINDS + 1);
    if (random_below(own, 3) == 0 || (!is_for_stream && (kind == PINNED_MEMORY || kind == MANAGED_MEMORY)))
        kind = PLAIN_MEMORY;
    /* Often across the first seam. */
    const size_t before_seam = 256 * random_below(own, bytes / 256 + 1);
    const size_t at = before_seam < 2 * MIB && 2 * MIB + bytes <= SEAT_BYTES ? 2 * MIB - before_seam : 0;
    char *memory = arena->memory[kind] + (size_t)seat * SEAT_BYTES + at;
    CHECK(bytes <= SEAT_BYTES);
    upload(arena->g, memory, image, bytes);
    return memory;
}

static void fetch(void *context, char *image, const char *memory, size_t bytes) {
    download(((const struct arena *)context)->g, image, memory, bytes);
}

static cliq_when begin(void *context, uint64_t *shared) {
    struct arena *arena = context;
    if ((arena->is_capturing = random_below(shared, 4) == 0))
        begin_capture(arena->g);
    return cliq_on(arena->g->stream);
}

static void end(void *context, cliq_comm *comm) {
    const struct arena *arena = context;
    if (!arena->is_capturing)
        return;
    cudaGraphExec_t graph = end_capture_together(arena->g, comm);
    CUDA(cudaGraphLaunch(graph, arena->g->stream));
    CUDA(cudaGraphExecDestroy(graph));
}

static void run_random_calls(struct gpu_rank *g) {
    struct arena arena = {g, .memory[MEMORY_KINDS] = g->memory};
    const struct device device = {lend, fetch, begin, end, &arena};
    const struct program *given = g->data;
    cliq_comm *comm;
    for (int kind = 0; kind < MEMORY_KINDS; kind++)
        arena.memory[kind] = allocate_kind(g, (enum memory_kind)kind, MOST_PENDING * SEAT_BYTES);
    OK(cliq_comm_dup(g->comm, &(cliq_options){sizeof(cliq_options), .multiprocessors = 3}, &comm));
    run_program(g->comm, (struct program){given->seed, given->steps, MOST_BYTES, .device = &device});
    run_program(comm, (struct program){given->seed + 1, given->steps / 8, MOST_BYTES, .device = &device});
    OK(cliq_comm_free(comm));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    for (int kind = 0; kind < MEMORY_KINDS; kind++)
        free_kind(g, (enum memory_kind)kind, arena.memory[kind], MOST_PENDING * SEAT_BYTES);
}

static void run_sizes(const int *sizes, size_t count, bool threads, int steps) {
    if (threads)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (size_t i = 0; i < count; i++)
        RUN_GPU(sizes[i], run_random_calls, threads, MOST_PENDING * SEAT_BYTES,
                .data =
                    &(struct program){(uint64_t)(100 * steps + 2 * sizes[i] + threads), steps / sizes[i]});
}

TEST(random_calls_between_processes) {
    run_sizes((int[]){2, 3, 4, 8}, 4, false, SCALED(600, 200));
}

TEST(random_calls_between_threads) {
    run_sizes((int[]){1, 2, 3, 4, 8}, 5, true, SCALED(400, 160));
}

TEST(random_calls_without_packets) {
    setenv("CLIQ_GPU_ONE_SHOT", "0", 1);
    run_sizes((int[]){3}, 1, true, SCALED(900, 450));
}

TEST(random_calls_that_are_all_staged) {
    setenv("CLIQ_GPU_ONE_SHOT", "0", 1);
    setenv("CLIQ_GPU_STAGING", "always", 1);
    run_sizes((int[]){3}, 1, false, SCALED(360, 240));
}

TEST(random_calls_through_the_host) {
    setenv("CLIQ_GPU_STAGING", "host", 1);
    run_sizes((int[]){3}, 1, false, SCALED(420, 300));
    run_sizes((int[]){2}, 1, true, SCALED(200, 100));
}
