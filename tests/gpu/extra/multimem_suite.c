/* Collectives through multicast windows. Each must give the host's bits, and run just as many multimem
 * instructions as it has vectors to store or to add. On a real GPU those instructions are faked. */
#include "gpu/extra/multimem_suite.h"

#include <stdlib.h>

#include "gpu/support.h"

enum { VECTOR = 16, OUT_AT = 1 << 20, GUARD = 64 };
enum collective { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BROADCAST, COLLECTIVES };

struct trial {
    enum collective collective;
    cliq_type type;
    cliq_op op;
    size_t bytes;               /* of one block */
    size_t in_shift, out_shift; /* this rank's */
    bool in_fits, out_fits;     /* whether multicast can serve that buffer */
    bool is_in_place, is_replayed;
};

static bool switch_may_add(void) {
    const char *setting = getenv("CLIQ_MULTICAST");
    return setting && strcmp(setting, "reduce") == 0;
}

static bool switch_can_add(const struct trial *trial) {
    return switch_may_add() && trial->collective <= REDUCE_SCATTER && trial->op == CLIQ_SUM &&
           (trial->type == CLIQ_F32 || trial->type == CLIQ_F16 || trial->type == CLIQ_BF16);
}

static uint64_t wanted_accesses(const struct trial *trial, size_t size) {
    const size_t blocks = trial->collective == REDUCE_SCATTER || trial->collective == ALLGATHER ? size : 1;
    const bool stores = trial->out_fits && trial->collective != REDUCE_SCATTER;
    const bool adds = trial->in_fits && switch_can_add(trial);
    return (size_t)(stores + adds) * blocks * trial->bytes / VECTOR;
}

/* Of all ranks together, so far. */
static uint64_t count_accesses(const struct gpu_rank *g) {
    uint64_t count;
    OK(cliq_barrier(g->comm, CLIQ_NOW));
#ifdef STAND_IN
    count = g->is_thread && g->rank != 0 ? 0 : stand_in_multimem_accesses();
    OK(cliq_allreduce(g->comm, &count, &count, 1, CLIQ_U64, CLIQ_SUM, CLIQ_NOW));
#else
    download(g, &count, (char *)cliq_win_ptr(g->win, 0) + FAKE_COUNTER_AT, sizeof count);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
#endif
    return count;
}

/* Any bits; or where the switch may add, whole numbers from 16 to 31, whose sum is exact in any order. */
static void make_input(const struct trial *trial, uint64_t seed, unsigned char *in, size_t bytes) {
    const size_t width = cliq_type_size(trial->type);
    for (size_t at = 0; at < bytes; at += width) {
        uint64_t bits = random_next(&seed);
        if (switch_can_add(trial))
            bits = trial->type == CLIQ_F32   ? 0x41800000 | (bits & 15) << 19
                   : trial->type == CLIQ_F16 ? 0x4c00 | (bits & 15) << 6
                                             : 0x4180 | (bits & 15) << 3;
        memcpy(in + at, &bits, width);
    }
}

static cliq_status call(const struct gpu_rank *g, const struct trial *trial, const void *in, void *out,
                        cliq_when when) {
    const size_t count = trial->bytes / cliq_type_size(trial->type);
    switch (trial->collective) {
    case ALLREDUCE: return cliq_allreduce(g->comm, in, out, count, trial->type, trial->op, when);
    case REDUCE_SCATTER: return cliq_reduce_scatter(g->comm, in, out, count, trial->type, trial->op, when);
    case ALLGATHER: return cliq_allgather(g->comm, in, out, count, trial->type, when);
    default: return cliq_broadcast(g->comm, out, count, trial->type, g->size - 2, when);
    }
}

static void run_on_gpu(const struct gpu_rank *g, const struct trial *trial, const void *in, void *out) {
    if (trial->is_replayed)
        begin_capture(g);
    OK(call(g, trial, in, out, cliq_on(g->stream)));
    cudaGraphExec_t graph = trial->is_replayed ? end_capture(g) : NULL;
    if (graph) {
        OK(cliq_barrier(g->comm, CLIQ_NOW)); /* making a graph may wait for another thread's kernel */
        CUDA(cudaGraphLaunch(graph, g->stream));
    }
    OK(finish(g));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (graph)
        CUDA(cudaGraphExecDestroy(graph));
}

static void try_one(const struct gpu_rank *g, struct trial trial) {
    const size_t size = (size_t)g->size;
    const size_t in_bytes = trial.bytes * (trial.collective == REDUCE_SCATTER ? size : 1);
    const size_t out_bytes = trial.bytes * (trial.collective == ALLGATHER ? size : 1) + GUARD;
    const bool is_in_place = trial.is_in_place || trial.collective == BROADCAST;
    const size_t own_block = trial.collective == ALLGATHER ? (size_t)g->rank * trial.bytes : 0;
    unsigned char *input = allocate(in_bytes);
    unsigned char *wanted = allocate(out_bytes);
    unsigned char *got = allocate(out_bytes);
    char *out = g->memory + OUT_AT + trial.out_shift;
    char *in = is_in_place ? out + own_block : g->memory + trial.in_shift;
    make_input(&trial, trial.bytes * 100 + (size_t)g->rank, input, in_bytes);
    memset(wanted, 0x5a, out_bytes);
    upload(g, out, wanted, out_bytes);
    upload(g, in, input, in_bytes);
    if (trial.collective == BROADCAST)
        memcpy(wanted, input, in_bytes);
    OK(call(g, &trial, input, wanted, CLIQ_NOW));

    const uint64_t before = count_accesses(g);
    run_on_gpu(g, &trial, in, out);
    const uint64_t accesses = count_accesses(g) - before;
    download(g, got, out, out_bytes);
    size_t same = 0;
    while (same < out_bytes && got[same] == wanted[same])
        same++;
    CHECK_THAT(
        same == out_bytes && accesses == wanted_accesses(&trial, size),
        "rank %d of %d, collective %d, %s, %s, %zu bytes, shifts %zu and %zu, in place %d, replayed %d: the "
        "first %zu of %zu bytes are right; %llu multimem instructions, where %llu are due",
        g->rank, g->size, (int)trial.collective, cliq_type_name(trial.type), cliq_op_name(trial.op),
        trial.bytes, trial.in_shift, trial.out_shift, trial.is_in_place, trial.is_replayed, same, out_bytes,
        (unsigned long long)accesses, (unsigned long long)wanted_accesses(&trial, size));
    free(input);
    free(wanted);
    free(got);
}

static void try_collective(const struct gpu_rank *g, enum collective collective) {
    const cliq_type types[] = {CLIQ_F32, CLIQ_F16, CLIQ_BF16, CLIQ_I32};
    const size_t sizes[] = {VECTOR, 4 * KIB + VECTOR, 200 * KIB};
    const struct trial plain = {collective, CLIQ_F32, CLIQ_SUM, 40 * KIB, 32, 48, true, true};
    for (size_t i = 0; i < COUNT_OF(types) * COUNT_OF(sizes); i++) {
        struct trial trial = plain;
        trial.type = types[i % COUNT_OF(types)];
        trial.bytes = sizes[i / COUNT_OF(types)];
        try_one(g, trial);
    }

    struct trial variants[] = {plain, plain, plain, plain, plain, plain, plain};
    variants[0].op = CLIQ_MAX;
    variants[1].is_replayed = true;
    variants[2].is_in_place = collective != REDUCE_SCATTER;
    /* One rank's buffer lies elsewhere; all lie off the vectors; the last vector is not whole. */
    variants[3].in_shift += g->rank == 1 ? VECTOR : 0;
    variants[3].in_fits = false;
    variants[4].out_shift += g->rank == 1 ? VECTOR : 0;
    variants[4].out_fits = false;
    variants[5].in_shift = variants[5].out_shift = 4;
    variants[6].bytes += 4;
    variants[5].in_fits = variants[5].out_fits = variants[6].in_fits = variants[6].out_fits = false;
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        try_one(g, variants[i]);
}

static void try_all(struct gpu_rank *g) {
    CHECK_THAT(cliq_win_multicast(g->win), "no multicast address, with parts of %zu bytes",
               cliq_win_size(g->win));
    for (enum collective collective = ALLREDUCE; collective < COLLECTIVES; collective++)
        try_collective(g, collective);
    CHECK(count_accesses(g) > 0);
}

static void run_jobs(const char *setting, int size) {
    setenv("CLIQ_MULTICAST", setting, 1);
    setenv("CLIQ_GPU_ONE_SHOT", "0", 1);
#ifdef STAND_IN
    setenv("STAND_IN_DEVICES", "4", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    RUN_GPU(size, try_all, .window_bytes = MULTIMEM_PART_BYTES);
#endif
    RUN_GPU(size, try_all, .threads = true, .window_bytes = MULTIMEM_PART_BYTES);
}

TEST(stores_through_the_switch_keep_the_bits) {
    run_jobs("on", 3);
}

TEST(the_switch_adds_when_it_may) {
    run_jobs("reduce", 4);
}
