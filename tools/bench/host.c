/* Times single calls on host memory. As in a real program, each rank writes its input before a call and reads
 * its output after it; buffers left untouched would flatter the paths that make no copy. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"

enum contender { PRIVATE, WINDOW, PEER, PEER_IN_WINDOW, CONTENDERS };
enum { MOST_CALLS = 1000 };

#define ROUND_LENGTH (4 * CQ_MILLISECOND)

struct arena {
    const struct bench *bench;
    struct pattern of_rank[CQ_MAX_RANKS], result;
    size_t counts[CQ_MAX_RANKS];
    char *in[CONTENDERS], *out[CONTENDERS];
    ptrdiff_t distance; /* of the window */
    _Atomic uint64_t
        *ball; /* a cache line that ranks 0 and 1 pass to and fro; NULL unless two share memory */
    uint64_t passes;
    size_t phase;
    bool is_crowded; /* ranks outnumber the processors */
};

/* The time in which a cache line crosses from one core to another. It moves every latency with it, and on a
 * virtual machine it changes whenever the host moves a processor. */
static double crossing_ns(struct arena *arena) {
    enum { PASSES = 200, WARM_PASSES = 20, PATIENCE = 2000 };
    cliq_comm *comm = arena->bench->comm;
    const int rank = cliq_rank(comm);
    uint64_t start = 0;
    if (!arena->ball)
        return 0;
    for (int pass = 0; pass < WARM_PASSES + PASSES; pass++, arena->passes++) {
        if (pass == WARM_PASSES)
            start = cq_now();
        if (pass % 2 != rank)
            continue;
        const uint64_t give_up_at = pass < 2 ? cq_deadline(60 * CQ_SECOND) : CQ_NEVER;
        for (uint64_t polls = 0; atomic_load(arena->ball) != arena->passes; polls++) {
            if (polls > PATIENCE)
                sched_yield();
            if (polls > PATIENCE && (polls > 100000000 || cq_now() > give_up_at))
                quit(EXIT_FAILURE, "rank %d stopped answering", 1 - rank);
        }
        atomic_store_explicit(arena->ball, arena->passes + 1, memory_order_release);
    }
    return (double)(cq_now() - start) / (double)PASSES;
}

static bool ranks_share_processors(cliq_comm *comm) {
    cpu_set_t used;
    CPU_ZERO(&used);
    sched_getaffinity(0, sizeof used, &used);
    must(cliq_allreduce(comm, &used, &used, sizeof used, CLIQ_BYTE, CLIQ_BOR, CLIQ_NOW));
    return CPU_COUNT(&used) < cliq_size(comm);
}

static double time_call(struct arena *arena, enum contender contender, struct bench_call call) {
    const struct bench *bench = arena->bench;
    const size_t element = cliq_type_size(call.type);
    const size_t bytes = call.count * element;
    const int rank = cliq_rank(bench->comm);
    const struct shape shape = shape_of(call.collective, rank, cliq_size(bench->comm));
    call.in = arena->in[contender];
    call.out = arena->out[contender];
    call.distance = contender == PEER_IN_WINDOW ? arena->distance : 0;
    arena->phase += element; /* so that the result of an earlier call is a wrong one */
    pattern_write(&arena->of_rank[rank], arena->phase, arena->in[contender], shape.in_blocks * bytes);

    must(cliq_barrier(bench->comm, CLIQ_NOW));
    const uint64_t start = cq_now() + bench->lateness;
    while (bench->lateness && rank == cliq_size(bench->comm) - 1 && cq_now() < start) {
    }
    if (contender >= PEER)
        bench->peer->call(&call);
    else
        call_cliq(bench->comm, &call, CLIQ_NOW);
    const uint64_t end = cq_now();
    if (arena->is_crowded) /* else one rank's checking would count as part of another's call */
        must(cliq_barrier(bench->comm, CLIQ_NOW));

    for (size_t block = 0; block < shape.out_blocks; block++) {
        if (!pattern_matches(shape.is_reduced ? &arena->result : &arena->of_rank[block],
                             arena->phase + shape.source_block * bytes, (char *)call.out + block * bytes,
                             bytes))
            quit(EXIT_FAILURE, "wrong result from %s at %zu bytes on rank %d",
                 contender >= PEER ? bench->peer->name() : "cliq", bytes, rank);
    }
    const double time = (double)(cq_max(end, start) - start) / 1e3;
    return call.collective == BENCH_PINGPONG ? time / 2 : time;
}

/* Warms up, and returns how many calls fill a round. */
static size_t calls_per_round(struct arena *arena, enum contender contender, struct bench_call call) {
    time_call(arena, contender, call);
    const uint64_t start = cq_now();
    time_call(arena, contender, call);
    int64_t calls = (int64_t)cq_min(cq_max(ROUND_LENGTH / (cq_now() - start + 1), 1), MOST_CALLS);
    must(cliq_allreduce(arena->bench->comm, &calls, &calls, 1, CLIQ_I64, CLIQ_MIN, CLIQ_NOW));
    return (size_t)calls;
}

struct outcome {
    size_t bytes;
    struct series series[CONTENDERS];
    double crossing_ns;
};

/* The contenders take turns, round by round. */
static void measure(struct arena *arena, struct bench_call call, struct outcome *outcome) {
    const struct bench *bench = arena->bench;
    /* Only the all-reduce treats buffers in a window differently. */
    const bool has_peer = bench->peer && bench->peer->supports(&call);
    const bool competes[CONTENDERS] = {true, call.collective == BENCH_ALLREDUCE, has_peer,
                                       has_peer && bench->peer->settle};
    size_t calls[CONTENDERS];
    double crossings[MOST_ROUNDS];
    double times[MOST_CALLS];
    for (int rank = 0; rank < cliq_size(bench->comm); rank++)
        arena->counts[rank] = call.count;
    call.counts = arena->counts;
    for (enum contender contender = 0; contender < CONTENDERS; contender++)
        calls[contender] = competes[contender] ? calls_per_round(arena, contender, call) : 0;
    for (int round = 0; round < bench->rounds; round++) {
        crossings[round] = crossing_ns(arena);
        for (enum contender contender = 0; contender < CONTENDERS; contender++) {
            if (!competes[contender])
                continue;
            time_call(arena, contender, call); /* the caches still hold the last contender's buffers */
            for (size_t i = 0; i < calls[contender]; i++)
                times[i] = time_call(arena, contender, call);
            series_add_round(&outcome->series[contender], bench->comm, times, calls[contender]);
        }
    }
    outcome->bytes = call.count * cliq_type_size(call.type);
    outcome->crossing_ns = median(crossings, (size_t)bench->rounds);
}

static void sweep(struct arena *arena, enum bench_collective collective, const size_t *sizes,
                  int size_count) {
    static const char *const scenarios[] = {"host-private", "host-window"};
    static const char *const headings[] = {"host, private buffers", "host, buffers in a window"};
    const struct bench *bench = arena->bench;
    const bool has_data = collective != BENCH_BARRIER;
    const int count = has_data ? size_count : 1;
    struct outcome *outcomes = allocate((size_t)count * sizeof *outcomes);
    for (int i = 0; i < count; i++) {
        const size_t elements = has_data ? sizes[i] / cliq_type_size(bench->type) : 0;
        measure(arena,
                (struct bench_call){collective, .count = elements, .type = bench->type, .op = bench->op},
                &outcomes[i]);
    }
    for (enum contender contender = PRIVATE;
         cliq_rank(bench->comm) == 0 && contender < PEER && outcomes->series[contender].count; contender++) {
        for (struct outcome *outcome = outcomes; outcome < outcomes + count; outcome++) {
            struct series *peer =
                &outcome->series[contender == WINDOW && outcome->series[PEER_IN_WINDOW].count ? PEER_IN_WINDOW
                                                                                              : PEER];
            report_row(bench, &(struct row){collective, scenarios[contender],
                                            has_data ? headings[contender] : "host", outcome->bytes,
                                            &outcome->series[contender], peer->count ? peer : NULL,
                                            .crossing_ns = outcome->crossing_ns});
        }
    }
    for (int i = 0; i < count * CONTENDERS; i++)
        series_clear(&outcomes[i / CONTENDERS].series[i % CONTENDERS]);
    free(outcomes);
}

void bench_host(const struct bench *bench) {
    static const size_t default_sizes[] = {8,           64,          CQ_KIB,       4 * CQ_KIB,
                                           16 * CQ_KIB, 64 * CQ_KIB, 256 * CQ_KIB, CQ_MIB,
                                           4 * CQ_MIB,  16 * CQ_MIB, 64 * CQ_MIB};
    const size_t *sizes = bench->size_count ? bench->sizes : default_sizes;
    const int rank = cliq_rank(bench->comm);
    const int ranks = cliq_size(bench->comm);
    const uint64_t collectives = bench->collectives & ~(ranks < 2 ? 1U << BENCH_PINGPONG : 0);
    size_t blocks = 1;
    for (enum bench_collective collective = 0; collective < BENCH_COLLECTIVES; collective++) {
        if (collectives >> collective & 1)
            blocks = cq_max(blocks, (size_t)size_factor(collective, ranks));
    }
    int size_count = bench->size_count ? bench->size_count : (int)CQ_COUNT_OF(default_sizes);
    while (!bench->size_count && sizes[size_count - 1] * blocks * (size_t)ranks > 256 * CQ_MIB)
        size_count--;
    size_t largest = 0;
    for (int i = 0; i < size_count; i++)
        largest = cq_max(largest, cq_round_up(sizes[i], 4 * CQ_KIB));

    cliq_win *buffers;
    cliq_win *court;
    must(cliq_win_create(bench->comm, 2 * largest, CLIQ_HOST, NULL, &buffers));
    must(cliq_win_create(bench->comm, sizeof(uint64_t), CLIQ_HOST, NULL, &court));
    struct arena *arena = allocate(sizeof *arena);
    arena->bench = bench;
    arena->is_crowded = ranks_share_processors(bench->comm);
    arena->ball = distance_to_other(court, bench->comm) ? cliq_win_ptr(court, 0) : NULL;
    for (int other = 0; other < ranks; other++)
        pattern_of_rank(&arena->of_rank[other], bench->type, bench->op, other);
    pattern_of_result(&arena->result, bench->type, bench->op, ranks);
    arena->in[PRIVATE] = arena->in[PEER] = allocate(2 * blocks * largest);
    arena->distance = distance_to_other(buffers, bench->comm);
    arena->in[WINDOW] = arena->in[PEER_IN_WINDOW] = cliq_win_ptr(buffers, rank);
    for (enum contender contender = 0; contender < CONTENDERS; contender++)
        arena->out[contender] =
            arena->in[contender] + (arena->in[contender] == arena->in[WINDOW] ? 1 : blocks) * largest;

    for (enum bench_collective collective = 0; collective < BENCH_COLLECTIVES; collective++) {
        if (collectives >> collective & 1)
            sweep(arena, collective, sizes, size_count);
    }
    free(arena->in[PRIVATE]);
    free(arena);
    must(cliq_win_free(court));
    must(cliq_win_free(buffers));
}
