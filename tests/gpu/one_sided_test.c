/* One-sided operations on device memory, and in stream order. */
#include <signal.h>
#include <stdlib.h>

#include "gpu/support.h"

/* More than goes through a stream's pinned memory at once. */
enum { COUNT = 300000, BYTES = COUNT * sizeof(int32_t), PART = 4 * BYTES };

enum target { DEVICE_WINDOW, HOST_WINDOW, PLAIN_REGISTERED, SEAMED_REGISTERED, TARGETS };

struct target_window {
    cliq_win *win;
    char *own;
};

static enum memory_kind kind_of(enum target target) {
    return target == PLAIN_REGISTERED ? PLAIN_MEMORY : SEAMED_MEMORY;
}

static struct target_window open_target(const struct gpu_rank *g, enum target target) {
    struct target_window window = {0};
    if (target < PLAIN_REGISTERED) {
        OK(cliq_win_create(g->comm, PART, target == HOST_WINDOW ? CLIQ_HOST : CLIQ_DEVICE, NULL,
                           &window.win));
    } else {
        char *memory = allocate_kind(g, kind_of(target), 6 * MIB);
        fill(g, memory + 256, 0, PART / sizeof(int32_t));
        OK(cliq_win_register(g->comm, memory + 256, PART, NULL, &window.win));
    }
    window.own = cliq_win_ptr(window.win, g->rank);
    return window;
}

static void close_target(const struct gpu_rank *g, enum target target, struct target_window window) {
    OK(finish(g));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_win_free(window.win));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (target >= PLAIN_REGISTERED)
        free_kind(g, kind_of(target), window.own - 256, 6 * MIB);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void check_part(const struct gpu_rank *g, enum target target, const char *part, int32_t value,
                       size_t count) {
    for (size_t i = 0; target == HOST_WINDOW && i < count; i++)
        CHECK(((const int32_t *)part)[i] == value);
    if (target != HOST_WINDOW)
        check_filled(g, part, value, count);
}

/* ---- Every operation, on every kind of window, at every time ---- */

static void exchange(const struct gpu_rank *g, enum target target, cliq_when when, char *source) {
    const struct target_window window = open_target(g, target);
    const int to = (g->rank + 1) % g->size;
    const int from = (g->rank + g->size - 1) % g->size;
    uint64_t *before = (uint64_t *)(source + 2 * (size_t)BYTES);
    uint64_t words[2];
    fill(g, source, 10 + g->rank, COUNT);
    fill(g, source + BYTES, -1, COUNT);
    const cliq_piece pieces[] = {{source, 8, BYTES}, {source, 0, 0}, {source + 8, BYTES - 8, BYTES + 8}};
    OK(cliq_put(window.win, source, BYTES, to, 0, when));
    OK(cliq_put_batch(window.win, pieces, COUNT_OF(pieces), to, 5, when));
    OK(cliq_wait_signal(window.win, from, 5, CLIQ_FOREVER, when));
    OK(cliq_put_notice(window.win, source, 4, to, 2 * (size_t)BYTES, 77, when));
    OK(cliq_flush(window.win, to, when));
    OK(cliq_get(window.win, source + BYTES, BYTES, to, BYTES / 2, when));
    OK(cliq_fetch_replace(window.win, to, 3 * (size_t)BYTES, 40, NULL, when));
    OK(cliq_fetch_add(window.win, to, 3 * (size_t)BYTES, 2, &before[0], when));
    OK(cliq_fetch_replace(window.win, to, 3 * (size_t)BYTES, 0, &before[1], when));
    for (int i = 0; i < 10; i++)
        OK(cliq_fetch_add(window.win, 0, 3 * (size_t)BYTES + 8, UINT64_C(1) << 32 | 1, NULL, when));
    OK(finish(g));

    int sender;
    uint32_t notice;
    OK(cliq_wait_notice(g->comm, CLIQ_FOREVER, &sender, &notice));
    CHECK(sender == from && notice == 77);
    check_part(g, target, window.own, 10 + from, 2 * COUNT + 1);
    check_filled(g, source + BYTES, 10 + g->rank, COUNT);
    download(g, words, before, sizeof words);
    CHECK(words[0] == 40 && words[1] == 42);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    check_part(g, target, window.own + 3 * (size_t)BYTES + 8, g->rank ? 0 : 10 * g->size, 2);
    close_target(g, target, window);
}

static void exchange_in_all_ways(struct gpu_rank *g) {
    char *plain = allocate_kind(g, PLAIN_MEMORY, PART);
    for (enum target target = 0; target < TARGETS; target++) {
        exchange(g, target, cliq_on(g->stream), target % 2 ? plain : g->memory);
        exchange(g, target, CLIQ_NOW, target % 2 ? g->memory : plain);
    }
    free_kind(g, PLAIN_MEMORY, plain, PART);
}

TEST(every_operation_on_every_window_between_processes) {
    RUN_GPU(unless_emulated(3, 2), exchange_in_all_ways);
}

TEST(every_operation_on_every_window_between_threads) {
    RUN_GPU(2, exchange_in_all_ways, .threads = true);
}

/* ---- Stream order ---- */

/* The data that goes back is what the signal has just announced, and no host thread takes part. */
static void queue_round_trip(const struct gpu_rank *g) {
    if (g->rank == 1)
        OK(cliq_wait_signal(g->win, 0, 0, CLIQ_FOREVER, cliq_on(g->stream)));
    OK(cliq_put_signal(g->win, g->memory, 4096, !g->rank, g->rank ? 4096 : 0, 0, cliq_on(g->stream)));
    if (g->rank == 0)
        OK(cliq_wait_signal(g->win, 1, 0, CLIQ_FOREVER, cliq_on(g->stream)));
}

static void replay_round_trips(struct gpu_rank *g) {
    begin_capture(g);
    queue_round_trip(g);
    cudaGraphExec_t graph = end_capture(g);
    for (int round = 1; round <= SCALED(300, 30); round++) {
        if (g->rank == 0)
            fill(g, g->memory, round, 1024);
        if (g->rank == 0 && round % 10 == 0)
            delay(g->stream, 5);
        if (round % 3)
            CUDA(cudaGraphLaunch(graph, g->stream));
        else
            queue_round_trip(g);
        if (g->rank == 0)
            check_filled(g, g->memory + 4096, round, 1024);
    }
    OK(finish(g));
    CUDA(cudaGraphExecDestroy(graph));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void wait_on_one_stream_and_put_on_another(struct gpu_rank *g) {
    cudaStream_t other;
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    fill(g, g->memory, 1 + g->rank, 16);
    OK(cliq_put_signal(g->win, g->memory, 64, g->rank, 128, 1,
                       cliq_on(other))); /* so that nothing is left to set up */
    CUDA(cudaStreamSynchronize(other));
    OK(cliq_wait_signal(g->win, !g->rank, 0, CLIQ_FOREVER, cliq_on(g->stream)));
    OK(cliq_put_signal(g->win, g->memory, 64, !g->rank, 64, 0, cliq_on(other)));
    check_filled(g, g->memory + 64, 2 - g->rank, 16);
    CUDA(cudaStreamSynchronize(other));
    CUDA(cudaStreamDestroy(other));
    REFUSED(cliq_put(g->win, &(int){0}, 4, 0, 0, cliq_on(g->stream)), "pageable");
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void put_and_meet(struct gpu_rank *g) {
    fill(g, g->memory, 1 + g->rank, COUNT);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    delay(g->stream, 20 * (unsigned)g->rank);
    OK(cliq_put(g->win, g->memory, BYTES, !g->rank, BYTES, cliq_on(g->stream)));
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    check_filled(g, g->memory + BYTES, 2 - g->rank, COUNT);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

/* Rank 1's thread waits inside the driver for the very put that the library has yet to copy to its GPU. */
static void put_to_a_rank_that_waits_in_the_driver(struct gpu_rank *g) {
    int32_t word = 0;
    fill(g, g->memory, 5 + g->rank, COUNT);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 0) {
        sleep_for(0.1);
        OK(cliq_put_signal(g->win, g->memory, BYTES, 1, 0, 0, CLIQ_NOW));
    } else {
        OK(cliq_wait_signal(g->win, 0, 0, CLIQ_FOREVER, cliq_on(g->stream)));
        CUDA(cudaMemcpyAsync(&word, g->memory, sizeof word, cudaMemcpyDefault, g->stream));
        OK(finish(g));
        CHECK(word == 5);
    }
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void free_the_window_early(struct gpu_rank *g) {
    cliq_win *win;
    OK(cliq_win_register(g->comm, g->memory + 64, 64, NULL, &win));
    fill(g, g->memory, 1 + g->rank, 16);
    delay(g->stream, 50);
    OK(cliq_put_signal(win, g->memory, 64, !g->rank, 0, 0, cliq_on(g->stream)));
    OK(cliq_wait_signal(win, !g->rank, 0, CLIQ_FOREVER, cliq_on(g->stream)));
    OK(cliq_win_free(win));
    check_filled(g, g->memory + 64, 2 - g->rank, 16);
    OK(finish(g));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(streams_and_graphs_keep_their_order) {
    RUN_GPU(2, free_the_window_early);
    RUN_GPU(2, replay_round_trips);
    RUN_GPU(2, wait_on_one_stream_and_put_on_another);
    RUN_GPU(2, put_and_meet);
}

TEST(a_put_lands_while_its_target_waits_in_the_driver) {
    RUN_GPU(2, put_to_a_rank_that_waits_in_the_driver);
}

/* ---- Faults ---- */

enum ending { KILLED, SILENT, FREED };

static void wait_in_vain(struct gpu_rank *g) {
    const enum ending ending = *(enum ending *)g->data;
    cliq_comm *hasty;
    cliq_win *win;
    OK(cliq_comm_dup(g->comm, &(cliq_options){sizeof(cliq_options), ending == SILENT ? 4 : 0}, &hasty));
    OK(cliq_win_create(hasty, 8, CLIQ_DEVICE, NULL, &win));
    for (int i = 0; g->rank == 0 && i < 20; i++)
        OK(cliq_wait_signal(win, 1, 3, CLIQ_FOREVER, cliq_on(g->stream)));
    if (g->rank == 0 && ending == FREED) /* freeing waits for this too */
        OK(cliq_barrier(hasty, cliq_on(g->stream)));
    const double start = seconds_now();
    const cliq_status met = cliq_barrier(g->comm, CLIQ_NOW);
    if (g->rank == 1 && ending == KILLED)
        raise(SIGKILL);
    if (g->rank == 0 && ending != FREED) {
        CUDA(cudaStreamSynchronize(g->stream));
        EXPECT(cliq_comm_status(hasty, NULL), ending == KILLED ? CLIQ_ERR_PEER : CLIQ_ERR_TIMEOUT, "rank 1",
               "wait_signal");
    }
    if (g->rank == 1)
        OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(cliq_win_free(win));
    OK(cliq_comm_free(hasty));
    CUDA(cudaStreamQuery(g->stream));
    CHECK(seconds_now() - start < 30); /* half of the deadline */
    if (g->rank == 0 && ending != KILLED)
        OK(met == CLIQ_OK ? cliq_barrier(g->comm, CLIQ_NOW) : met);
}

TEST(no_stream_waits_for_ever) {
    for (enum ending ending = KILLED; ending <= FREED; ending++)
        RUN_GPU(2, wait_in_vain, .victims = ending == KILLED ? 2 : 0, .data = &ending);
}
