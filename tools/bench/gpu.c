/* Times batches of all-reduces on a stream. Each call of a batch has its own input and output, so that every
 * result can be checked afterwards. A time is a batch's mean. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"

enum { MOST_CALLS = 100, CALL_SPACING = 256 /* bytes between the inputs of two calls */ };

#define BATCH_LENGTH_US 10000.0
#define BATCH_BYTES (1024 * CQ_MIB)

struct scenario {
    const char *name;
    const char *heading;
    bool computes; /* each rank runs a kernel of its own before each call */
    bool in_graph;
};

static const struct scenario window_scenarios[] = {
    {"gpu-back-to-back", "GPU, processes, windows, back to back", false, false},
    {"gpu-kernel-between", "GPU, processes, windows, each with a kernel of its own between calls", true,
     false},
    {"gpu-graph", "GPU, processes, windows, back to back in a graph", false, true},
};
/* Other libraries are measured in these. */
static const struct scenario plain_scenarios[] = {
    {"gpu-plain-back-to-back", "GPU, processes, cudaMalloc buffers, back to back", false, false},
    {"gpu-plain-kernel-between",
     "GPU, processes, cudaMalloc buffers, each with a kernel of its own between calls", true, false},
};
static const struct scenario thread_scenario = {"gpu-threads-graph", "GPU, threads, back to back in a graph",
                                                false, true};

/* One rank's equipment. */
struct rig {
    struct bench bench; /* with the rank's own communicator */
    const struct bench_gpu *gpu;
    const cliq_id *id;
    int rank, ranks;
    const size_t *sizes;
    int size_count;
    size_t largest;
    double copy_gb_per_s;

    void *stream;
    cliq_win *win;
    char *in, *out;
    ptrdiff_t distance; /* as in struct bench_call */
    size_t in_bytes, out_bytes, period;
    char *patterns; /* on the device: the input, then the result */
    void *staging;  /* pinned, for a peer that knows only host memory */
};

static cliq_comm *sharing_comm;

static void share(void *bytes, size_t count) {
    if (cliq_rank(sharing_comm) != 0)
        memset(bytes, 0, count);
    must(cliq_allreduce(sharing_comm, bytes, bytes, count, CLIQ_BYTE, CLIQ_BOR, CLIQ_NOW));
}

static size_t slot_bytes(size_t bytes) {
    return cq_round_up(bytes, CALL_SPACING);
}

static void equip(struct rig *rig) {
    const struct bench_gpu *gpu = rig->gpu;
    const struct bench *bench = &rig->bench;
    gpu->select(rig->rank % gpu->count());
    must(cliq_comm_create(rig->id, rig->rank, rig->ranks, NULL, &rig->bench.comm));
    rig->stream = gpu->create_stream();

    const size_t slot = slot_bytes(rig->largest);
    rig->in_bytes = slot + (size_t)(MOST_CALLS + 1) * CALL_SPACING;
    rig->out_bytes = cq_max(cq_min(slot * (MOST_CALLS + 1), BATCH_BYTES), 3 * slot);
    must(cliq_win_create(bench->comm, rig->in_bytes + rig->out_bytes, CLIQ_DEVICE, NULL, &rig->win));
    rig->out = cliq_win_ptr(rig->win, rig->rank);
    rig->in = rig->out + rig->out_bytes;

    struct pattern *pattern = allocate(2 * sizeof *pattern);
    pattern_of_rank(&pattern[0], bench->type, bench->op, rig->rank);
    pattern_of_result(&pattern[1], bench->type, bench->op, rig->ranks);
    rig->period = pattern->period_bytes;
    rig->patterns = gpu->allocate(2 * rig->period);
    for (size_t i = 0; i < 2; i++)
        gpu->copy(rig->patterns + i * rig->period, pattern[i].bytes, rig->period, rig->stream);
    gpu->tile(rig->in, rig->in_bytes, rig->patterns, rig->period, rig->stream);
    gpu->synchronize(rig->stream);
    free(pattern);
    if (bench->peer && !bench->peer->attach)
        rig->staging = gpu->allocate_pinned(slot);
    must(cliq_barrier(bench->comm, CLIQ_NOW));
}

static void unequip(struct rig *rig) {
    must(cliq_barrier(rig->bench.comm, CLIQ_NOW));
    if (rig->staging)
        rig->gpu->release_pinned(rig->staging);
    rig->gpu->release(rig->patterns);
    rig->gpu->destroy_stream(rig->stream);
    must(cliq_win_free(rig->win));
    must(cliq_comm_free(rig->bench.comm));
}

/* Counts bytes read and bytes written. The other ranks stay off the GPU meanwhile. */
static double measure_copy(const struct rig *rig) {
    enum { COPIES = 4, TRIES = 5 };
    const size_t bytes = 256 * CQ_MIB;
    double rates[TRIES];
    char *memory = rig->gpu->allocate(2 * bytes);
    rig->gpu->tile(memory, bytes, rig->patterns, rig->period, rig->stream);
    for (int try = 0; try < TRIES; try++) {
        for (int i = -1; i < COPIES; i++) {
            if (i == 0)
                rig->gpu->start_timer(rig->stream);
            rig->gpu->copy(memory + bytes, memory, bytes, rig->stream);
        }
        rates[try] = (double)(bytes * 2 * COPIES) / rig->gpu->stop_timer(rig->stream) / 1e3;
    }
    rig->gpu->release(memory);
    return median(rates, TRIES);
}

static struct bench_call nth_call(const struct rig *rig, size_t bytes, size_t n) {
    return (struct bench_call){BENCH_ALLREDUCE,
                               rig->in + n * CALL_SPACING,
                               rig->out + n * slot_bytes(bytes),
                               bytes / cliq_type_size(rig->bench.type),
                               rig->bench.type,
                               rig->bench.op,
                               rig->stream,
                               .distance = rig->distance};
}

static void call_peer(const struct rig *rig, struct bench_call call, size_t bytes) {
    if (!rig->staging) {
        rig->bench.peer->call(&call);
        return;
    }
    void *out = call.out;
    rig->gpu->copy(rig->staging, call.in, bytes, rig->stream);
    rig->gpu->synchronize(rig->stream);
    call.in = call.out = rig->staging;
    rig->bench.peer->call(&call);
    rig->gpu->copy(out, rig->staging, bytes, rig->stream);
}

static void queue_calls(const struct rig *rig, const struct scenario *scenario, bool is_peer, size_t bytes,
                        size_t first, size_t end) {
    for (size_t n = first; n < end; n++) {
        const struct bench_call call = nth_call(rig, bytes, n);
        if (scenario->computes)
            rig->gpu->compute(rig->stream);
        if (is_peer)
            call_peer(rig, call, bytes);
        else
            call_cliq(rig->bench.comm, &call, cliq_on(rig->stream));
    }
}

static double time_batch(const struct rig *rig, const struct scenario *scenario, bool is_peer, size_t bytes,
                         size_t calls) {
    const struct bench_gpu *gpu = rig->gpu;
    cliq_comm *comm = rig->bench.comm;
    void *graph = NULL;
    if (scenario->in_graph) {
        gpu->begin_graph(rig->stream);
        queue_calls(rig, scenario, is_peer, bytes, 1, calls + 1);
        graph = gpu->end_graph(rig->stream);
    }
    must(cliq_barrier(comm, CLIQ_NOW));
    /* An untimed start brings the ranks' streams into step. */
    queue_calls(rig, scenario, is_peer, bytes, 0, 1);
    if (graph)
        gpu->launch_graph(graph, rig->stream);
    /* Rank 0's stream spans all the work. Another's timer would add two context switches on a shared GPU. */
    const bool keeps_time = rig->rank == 0;
    if (keeps_time)
        gpu->start_timer(rig->stream);
    if (graph)
        gpu->launch_graph(graph, rig->stream);
    else
        queue_calls(rig, scenario, is_peer, bytes, 1, calls + 1);
    const double time = keeps_time ? gpu->stop_timer(rig->stream) / (double)calls : 0;
    gpu->synchronize(rig->stream);
    must(cliq_comm_status(comm, NULL));
    must(cliq_barrier(comm, CLIQ_NOW));

    for (size_t n = 0; n <= calls; n++) {
        if (!gpu->check_and_spoil(nth_call(rig, bytes, n).out, bytes, rig->patterns + rig->period,
                                  rig->period, n * CALL_SPACING, rig->stream))
            quit(EXIT_FAILURE, "wrong result from %s at %zu bytes on the GPU of rank %d",
                 is_peer ? rig->bench.peer->name() : "cliq", bytes, rig->rank);
    }
    if (graph)
        gpu->destroy_graph(graph);
    return time;
}

static void measure(const struct rig *rig, const struct scenario *scenario, size_t bytes) {
    const struct bench *bench = &rig->bench;
    const struct bench_call sample = nth_call(rig, bytes, 0);
    const int contenders = bench->peer && bench->peer->supports(&sample) ? 2 : 1;
    struct series series[2] = {{0}};
    size_t calls[2];
    for (int is_peer = 0; is_peer < contenders; is_peer++) {
        double time = time_batch(rig, scenario, is_peer, bytes, 1);
        must(cliq_allreduce(bench->comm, &time, &time, 1, CLIQ_F64, CLIQ_MAX, CLIQ_NOW));
        const size_t room = cq_min(rig->out_bytes / slot_bytes(bytes) - 1, MOST_CALLS);
        calls[is_peer] = cq_min(cq_max((size_t)(BATCH_LENGTH_US / time), 2), room);
    }
    for (int round = 0; round < bench->rounds; round++) {
        for (int is_peer = 0; is_peer < contenders; is_peer++)
            series_add_round(&series[is_peer], bench->comm,
                             &(double){time_batch(rig, scenario, is_peer, bytes, calls[is_peer])}, 1);
    }
    if (rig->rank == 0)
        report_row(bench,
                   &(struct row){BENCH_ALLREDUCE, scenario->name, scenario->heading, bytes, &series[0],
                                 contenders == 2 ? &series[1] : NULL, .copy_gb_per_s = rig->copy_gb_per_s});
    series_clear(&series[0]);
    series_clear(&series[1]);
}

static void sweep(const struct rig *rig, const struct scenario *scenario) {
    const size_t element = cliq_type_size(rig->bench.type);
    for (int i = 0; i < rig->size_count; i++)
        measure(rig, scenario, rig->sizes[i] / element * element);
}

static void sweep_windows(struct rig rig) {
    if (rig.bench.peer && !(rig.bench.peer->settle && rig.bench.peer->attach))
        rig.bench.peer = NULL;
    rig.distance = distance_to_other(rig.win, rig.bench.comm);
    for (size_t i = 0; i < CQ_COUNT_OF(window_scenarios); i++)
        sweep(&rig, &window_scenarios[i]);
}

static void sweep_plain_buffers(struct rig rig) {
    rig.in = rig.gpu->allocate(rig.in_bytes);
    rig.out = rig.gpu->allocate(rig.out_bytes);
    rig.gpu->tile(rig.in, rig.in_bytes, rig.patterns, rig.period, rig.stream);
    for (size_t i = 0; i < CQ_COUNT_OF(plain_scenarios); i++)
        sweep(&rig, &plain_scenarios[i]);
    rig.gpu->release(rig.in);
    rig.gpu->release(rig.out);
}

static void *run_thread(void *argument) {
    struct rig *rig = argument;
    equip(rig);
    sweep(rig, &thread_scenario);
    bench_rmsnorm(&rig->bench, rig->gpu, rig->stream);
    unequip(rig);
    return NULL;
}

static void run_threads(const struct rig *model) {
    cliq_id id;
    pthread_t threads[CQ_MAX_RANKS];
    struct rig *rigs = allocate((size_t)model->ranks * sizeof *rigs);
    must(cliq_id_create(NULL, &id));
    for (int rank = 0; rank < model->ranks; rank++) {
        rigs[rank] = *model;
        rigs[rank].bench.peer = NULL;
        rigs[rank].staging = NULL;
        rigs[rank].id = &id;
        rigs[rank].rank = rank;
        if (pthread_create(&threads[rank], NULL, run_thread, &rigs[rank]) != 0)
            quit(EXIT_FAILURE, "cannot start a thread");
    }
    for (int rank = 0; rank < model->ranks; rank++)
        pthread_join(threads[rank], NULL);
    free(rigs);
}

void bench_device(const struct bench *bench, const struct bench_gpu *gpu) {
    static const size_t default_sizes[] = {CQ_KIB,     4 * CQ_KIB,  32 * CQ_KIB, 256 * CQ_KIB,
                                           4 * CQ_MIB, 64 * CQ_MIB, 256 * CQ_MIB};
    const int default_hardware_queues = 8;
    cliq_id id;
    sharing_comm = bench->comm;
    must(cliq_id_create(NULL, &id));
    share(&id, sizeof id);
    struct rig rig = {.bench = *bench,
                      .gpu = gpu,
                      .id = &id,
                      .rank = cliq_rank(bench->comm),
                      .ranks = cliq_size(bench->comm),
                      .sizes = bench->size_count ? bench->sizes : default_sizes,
                      .size_count = bench->size_count ? bench->size_count : (int)CQ_COUNT_OF(default_sizes)};
    for (int i = 0; i < rig.size_count; i++)
        rig.largest = cq_max(rig.largest, rig.sizes[i]);

    equip(&rig);
    if (rig.rank == 0 && gpu->count() == 1)
        rig.copy_gb_per_s = measure_copy(&rig);
    if (bench->peer && bench->peer->attach)
        bench->peer->attach(rig.rank, rig.ranks, share);
    sweep_windows(rig);
    sweep_plain_buffers(rig);
    unequip(&rig);

    if (rig.rank == 0 && rig.ranks <= default_hardware_queues)
        run_threads(&rig);
    must(cliq_barrier(bench->comm, CLIQ_NOW));
}
