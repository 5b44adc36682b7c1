/* The campaign with calls on streams and device memory. Starting CUDA is slow, so a process serves until it
 * is killed, which also shows that its context outlasts many faults. */
#include "base/common.h"
#include "faults/campaign.h"
#include "gpu/support.h"
#ifdef STAND_IN
#include "stand_in/stand_in.h"
#endif

enum action { SUM, BLOCKING_SUM, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, PASS_ON, PUT_ON, ACTIONS };
enum { MOST_RANKS = SCALED(3, 4), MOST_COUNT = SCALED(70000, 12000), MOST_QUEUED = 4 };

/* Each queued call has its own. */
struct buffers {
    uint32_t in[MOST_RANKS * MOST_COUNT], out[MOST_RANKS * MOST_COUNT];
};
#define ARENA_BYTES (MOST_QUEUED * sizeof(struct buffers))

static struct gpu_rank g;
static uint32_t on_host[MOST_RANKS * MOST_COUNT];

static cliq_status pass_on(const struct step *step, struct buffers *buffers, int from, int to) {
    const size_t bytes = step->count * sizeof(uint32_t);
    OK(cliq_group_begin());
    cliq_status status = cliq_send(g.comm, buffers->in, bytes, to, 0, cliq_on(g.stream));
    if (status == CLIQ_OK)
        status = cliq_recv(g.comm, buffers->out, bytes, from, 0, NULL, cliq_on(g.stream));
    if (status == CLIQ_OK)
        return cliq_group_end();
    OK(cliq_group_discard());
    return status;
}

static cliq_status queue(const struct step *step, struct buffers *buffers, bool is_captured) {
    const cliq_when when = cliq_on(g.stream);
    const int from = (g.rank + g.size - 1) % g.size;
    const int to = (g.rank + 1) % g.size;
    const size_t count = step->count;
    uint32_t *in = buffers->in;
    uint32_t *out = buffers->out;
    switch (step->action) {
    case SUM:
    case BLOCKING_SUM:
        return cliq_allreduce(g.comm, in, out, count, CLIQ_U32, CLIQ_SUM,
                              step->action == SUM || is_captured ? when : CLIQ_NOW);
    case REDUCE_SCATTER: return cliq_reduce_scatter(g.comm, in, out, count, CLIQ_U32, CLIQ_SUM, when);
    case BROADCAST: return cliq_broadcast_from(g.comm, in, out, count, CLIQ_U32, step->root, when);
    case ALLGATHER: return cliq_allgather(g.comm, in, out, count, CLIQ_U32, when);
    case ALLTOALL: return cliq_alltoall(g.comm, in, out, count, CLIQ_U32, when);
    case PASS_ON: return pass_on(step, buffers, from, to);
    default:
        CQ_TRY(cliq_barrier(g.comm, when)); /* the target has checked what was there */
        CQ_TRY(cliq_put_signal(g.win, in, count * sizeof *in, to, (size_t)((char *)out - g.memory), 0, when));
        return cliq_wait_signal(g.win, from, 0, CLIQ_FOREVER, when);
    }
}

static void check(const struct step *step, const struct buffers *buffers) {
    const size_t own_block = (size_t)g.rank * step->count;
    download(&g, on_host, buffers->out, (size_t)g.size * step->count * sizeof *on_host);
    switch (step->action) {
    case SUM:
    case BLOCKING_SUM: check_block(step, on_host, -1, 0); break;
    case REDUCE_SCATTER: check_block(step, on_host, -1, own_block); break;
    case BROADCAST: check_block(step, on_host, step->root, 0); break;
    case ALLGATHER: check_blocks(step, on_host, 0); break;
    case ALLTOALL: check_blocks(step, on_host, own_block); break;
    default: check_block(step, on_host, (g.rank + g.size - 1) % g.size, 0);
    }
}

/* Queues several steps, or a graph of them, before it waits for any. */
static cliq_status run_burst(struct workload *workload, int first, int count, struct buffers *own_memory) {
    const bool is_captured = random_below(&workload->seed, 4) == 0;
    struct step steps[MOST_QUEUED];
    struct buffers *buffers[MOST_QUEUED];
    for (int i = 0; i < count; i++) {
        steps[i] = draw_step(g.comm, workload, first + i, MOST_COUNT, ACTIONS);
        const bool in_window = random_below(&workload->seed, 2) || steps[i].action == PUT_ON;
        buffers[i] = (in_window ? (struct buffers *)g.memory : own_memory) + i;
        for (size_t at = 0; at < (size_t)g.size * steps[i].count; at++)
            on_host[at] = element(&steps[i], g.rank, at);
        upload(&g, buffers[i]->in, on_host, (size_t)g.size * steps[i].count * sizeof *on_host);
    }

    cliq_status status = CLIQ_OK;
    if (is_captured)
        begin_capture(&g);
    for (int i = 0; i < count && status == CLIQ_OK; i++) {
        begin_step(g.comm, workload, first + i);
        status = queue(&steps[i], buffers[i], is_captured);
    }
    cudaGraphExec_t graph = is_captured ? end_capture(&g) : NULL;
    if (graph)
        CUDA(cudaGraphLaunch(graph, g.stream));
    CUDA(cudaStreamSynchronize(g.stream));
    if (graph)
        CUDA(cudaGraphExecDestroy(graph));
    CQ_TRY(status);
    CQ_TRY(cliq_comm_status(g.comm, NULL));
    for (int i = 0; i < count; i++)
        check(&steps[i], buffers[i]);
    return CLIQ_OK;
}

/* Its memory is new, since a slow peer may still write to that of a call that failed. */
static cliq_status work_on_stream(cliq_comm *comm, struct workload workload) {
    const enum memory_kind kind = (enum memory_kind[]){PLAIN_MEMORY, VMM_MEMORY, PLAIN_MEMORY,
                                                       SEAMED_MEMORY}[random_below(&workload.seed, 4)];
    g = (struct gpu_rank){NULL, comm, cliq_rank(comm), cliq_size(comm), true, g.stream};
    char *own_memory = allocate_kind(&g, kind, ARENA_BYTES);
    cliq_status status = cliq_win_create(comm, ARENA_BYTES, CLIQ_DEVICE, NULL, &g.win);
    g.memory = cliq_win_ptr(g.win, g.rank);
    for (int first = 0, count; first < workload.steps && status == CLIQ_OK; first += count) {
        count = 1 + (int)random_below(&workload.seed, cq_min(MOST_QUEUED, (size_t)(workload.steps - first)));
        status = run_burst(&workload, first, count, (struct buffers *)own_memory);
    }
    if (status != CLIQ_OK)
        cliq_comm_abort(comm, 2, cliq_last_error(), 0);
    OK(cliq_win_free(g.win));
    free_kind(&g, kind, own_memory, ARENA_BYTES);
    return status;
}

static void audit(void (*take_part)(void)) {
#ifdef STAND_IN
    const struct stand_in_counts before = stand_in_count();
    take_part();
    CHECK_THAT(!stand_in_leaks(&before), "leaked %s", stand_in_leaks(&before));
#else
    take_part();
#endif
    CUDA(cudaDeviceSynchronize());
}

static void start_cuda(int rank) {
    int count;
    CUDA(cudaGetDeviceCount(&count));
    CUDA(cudaSetDevice(rank % count));
    CUDA(cudaStreamCreateWithFlags(&g.stream, cudaStreamNonBlocking));
}

TEST(random_harm_at_random_moments) {
    need_gpu();
    run_campaign(&(struct campaign){work_on_stream, audit, start_cuda, .trials = SCALED(10, 20),
                                    .most_ranks = MOST_RANKS, .most_steps = 12,
                                    .short_timeout = SCALED(1, 0.5), .stride = SCALED(0.03, 0.01)});
}
