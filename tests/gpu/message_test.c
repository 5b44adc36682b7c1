/* Messages in device memory, on streams and off them, and groups. */
#include <signal.h>
#include <stdlib.h>

#include "gpu/support.h"

#define SLOT (256 * KIB)

static cliq_when on(const struct gpu_rank *g) {
    return cliq_on(g->stream);
}

static int32_t mark(int from, int to, int number) {
    return from * 1000000 + to * 1000 + number;
}

/* Every rank sends a few messages to every rank, itself included, in one group. */
static void exchange_once(const struct gpu_rank *g, char *in, char *out, uint64_t *shared, bool in_graph) {
    enum { EACH = 2 };
    size_t count[CLIQ_MAX_HOST_RANKS][CLIQ_MAX_HOST_RANKS][EACH];
    const size_t skew = 4 * random_below(shared, 4);
    for (int pair = 0; pair < g->size * g->size * EACH; pair++)
        count[pair / EACH / g->size][pair / EACH % g->size][pair % EACH] = random_size(shared, SLOT / 4 - 4);
    for (int i = 0; i < g->size * EACH; i++)
        fill(g, in + (size_t)i * SLOT + skew, mark(g->rank, i / EACH, i % EACH),
             count[g->rank][i / EACH][i % EACH]);
    fill(g, out, -1, (size_t)g->size * EACH * SLOT / 4);

    if (in_graph)
        begin_capture(g);
    OK(cliq_group_begin());
    for (int i = 0; i < g->size * EACH; i++) {
        OK(cliq_recv(g->comm, out + (size_t)i * SLOT, 4 * count[i / EACH][g->rank][i % EACH], i / EACH,
                     i % 3 ? i % EACH : CLIQ_ANY_TAG, NULL, on(g)));
        OK(cliq_send(g->comm, in + (size_t)i * SLOT + skew, 4 * count[g->rank][i / EACH][i % EACH], i / EACH,
                     i % EACH, on(g)));
    }
    OK(cliq_group_end());
    if (in_graph) {
        cudaGraphExec_t graph = end_capture_together(g, g->comm);
        for (int replay = 0; replay < 3; replay++)
            CUDA(cudaGraphLaunch(graph, g->stream));
        CUDA(cudaGraphExecDestroy(graph));
    }
    OK(finish(g));
    for (int i = 0; i < g->size * EACH; i++) {
        const size_t got = count[i / EACH][g->rank][i % EACH];
        check_filled(g, out + (size_t)i * SLOT, mark(i / EACH, g->rank, i % EACH), got);
        check_filled(g, out + (size_t)i * SLOT + 4 * got, -1, 1);
    }
}

static void exchange_with_all(struct gpu_rank *g) {
    uint64_t shared = (uint64_t)g->size;
    char *in[POOL_MEMORY + 1];
    for (int kind = 0; kind <= POOL_MEMORY; kind++)
        in[kind] = allocate_kind(g, (enum memory_kind)kind, 4 * MIB);
    for (int round = 0; round < (g->size < 8 ? 4 : 2); round++)
        exchange_once(g, in[(round + g->rank) % (POOL_MEMORY + 1)], g->memory, &shared, round % 2);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    for (int kind = 0; kind <= POOL_MEMORY; kind++)
        free_kind(g, (enum memory_kind)kind, in[kind], 4 * MIB);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void send_one(const struct gpu_rank *g, int slot, int to) {
    OK(cliq_send(g->comm, g->memory + (size_t)slot * SLOT, SLOT, to, 7, on(g)));
}

static void receive_one(const struct gpu_rank *g, int slot, int from) {
    OK(cliq_recv(g->comm, g->memory + (size_t)slot * SLOT, SLOT, from, 7, NULL, on(g)));
}

/* The two sides of a pair need not group alike. */
static void group_differently(const struct gpu_rank *g) {
    for (int slot = 0; slot < 4; slot++)
        fill(g, g->memory + (size_t)slot * SLOT, mark(g->rank, 0, slot), SLOT / 4);
    for (int slot = 0; slot < 4 && g->rank < 2; slot++) {
        if (slot == 2 * g->rank)
            OK(cliq_group_begin());
        (g->rank == 0 ? send_one : receive_one)(g, slot, 1 - g->rank);
        if (slot == 2 * g->rank + 1)
            OK(cliq_group_end());
    }
    OK(finish(g));
    for (int slot = 0; slot < 4 && g->rank < 2; slot++)
        check_filled(g, g->memory + (size_t)slot * SLOT, mark(0, 0, slot), SLOT / 4);
}

/* Rank 0 lists rank 1 first, but that sends only after rank 0 has taken rank 2's message. */
static void arrive_out_of_order(const struct gpu_rank *g) {
    enum { MANY = 70 }; /* more than fit in a kernel's argument */
    fill(g, g->memory, 50 + g->rank, SLOT / 4);
    if (g->rank == 0) {
        OK(cliq_group_begin());
        for (int i = 0; i < MANY; i++)
            OK(cliq_recv(g->comm, g->memory + SLOT, 4, 1, 0, NULL, on(g)));
        receive_one(g, 1, 1);
        receive_one(g, 2, 2);
        OK(cliq_group_end());
    } else if (g->rank == 1) {
        receive_one(g, 1, 2);
        for (int i = 0; i < MANY; i++)
            OK(cliq_send(g->comm, g->memory, 4, 0, 0, on(g)));
        send_one(g, 0, 0);
    } else if (g->rank == 2) {
        send_one(g, 0, 0);
        send_one(g, 0, 1);
    }
    OK(finish(g));
    for (int from = 1; from <= 2 && g->rank == 0; from++)
        check_filled(g, g->memory + (size_t)from * SLOT, 50 + from, SLOT / 4);
}

/* A group's messages may be on several streams. */
static void use_two_streams(const struct gpu_rank *g) {
    enum { MESSAGES = 7 };
    const int next = (g->rank + 1) % g->size;
    const int previous = (g->rank + g->size - 1) % g->size;
    struct gpu_rank other = *g;
    CUDA(cudaStreamCreateWithFlags(&other.stream, cudaStreamNonBlocking));
    fill(g, g->memory + 2 * SLOT, 1 + g->rank, MESSAGES);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 0)
        delay(other.stream, 30);
    CUDA(cudaMemcpyAsync(g->memory, g->memory + 2 * SLOT, (size_t)4 * MESSAGES, cudaMemcpyDefault,
                         other.stream));
    OK(cliq_group_begin());
    for (size_t i = 0; i < MESSAGES; i++)
        OK(cliq_recv(g->comm, g->memory + SLOT + 4 * i, 4, previous, (int)i, NULL, on(i ? &other : g)));
    for (size_t i = 0; i < MESSAGES; i++)
        OK(cliq_send(g->comm, g->memory + 4 * i, 4, next, (int)i, on(&other)));
    OK(cliq_group_end());
    check_filled(&other, g->memory + SLOT, 1 + previous, MESSAGES);
    OK(finish(g));
    CUDA(cudaStreamDestroy(other.stream));
}

static void send_in_every_way(struct gpu_rank *g) {
    exchange_with_all(g);
    group_differently(g);
    if (g->size > 2)
        arrive_out_of_order(g);
    use_two_streams(g);
}

static void run_sizes(bool threads) {
    const int sizes[] = {2, 3, 4, 8};
    if (threads)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        RUN_GPU(sizes[i], send_in_every_way, threads);
}

TEST(messages_between_processes) {
    run_sizes(false);
}

TEST(messages_between_threads) {
    run_sizes(true);
}

TEST(messages_through_the_host) {
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(3, send_in_every_way);
    RUN_GPU(3, send_in_every_way, .threads = true);
}

/* ---- Faults. Each way spoils a communicator of its own. ---- */

static void go_wrong(struct gpu_rank g, int way) {
    static const struct {
        cliq_status status;
        const char *words[2];
    } outcomes[] = {
        {CLIQ_ERR_MISMATCH, {"100 bytes", "96 bytes"}},
        {CLIQ_ERR_MISMATCH, {"tag 7", "tag 8"}},
        {CLIQ_ERR_TIMEOUT, {"rank 1", "receive"}},
        {CLIQ_ERR_PEER, {"rank 1", "died"}},
    };
    OK(cliq_comm_dup(g.comm, &(cliq_options){sizeof(cliq_options), way == 2 ? 1.5 : 0}, &g.comm));
    fill(&g, g.memory, g.rank, 25);
    OK(cliq_barrier(g.comm, CLIQ_NOW));
    if (g.rank == 1 && way < 2)
        OK(cliq_send(g.comm, g.memory, 100, 0, 7, on(&g)));
    if (g.rank == 1 && way == 3) {
        sleep_for(0.1);
        raise(SIGKILL);
    }
    if (g.rank == 0) {
        OK(cliq_recv(g.comm, g.memory, way == 0 ? 96 : 100, 1, way == 1 ? 8 : 7, NULL, on(&g)));
        for (int i = 0; i < 50 && cliq_send(g.comm, g.memory, 100, 1, 0, on(&g)) == CLIQ_OK; i++) {
        }
    }
    for (const double end = seconds_now() + 10; finish(&g) == CLIQ_OK && seconds_now() < end;)
        sleep_for(0.01);
    EXPECT(finish(&g), outcomes[way].status, outcomes[way].words[0], outcomes[way].words[1]);
    OK(cliq_comm_free(g.comm));
}

static void go_wrong_in_every_way(struct gpu_rank *g) {
    for (int way = 0; way < (g->is_thread ? 3 : 4); way++)
        go_wrong(*g, way);
}

TEST(a_message_that_differs_or_never_comes_is_a_fault) {
    RUN_GPU(2, go_wrong_in_every_way, .victims = 2);
    RUN_GPU(2, go_wrong_in_every_way, .threads = true);
    setenv("CLIQ_GPU_STAGING", "host", 1);
    RUN_GPU(2, go_wrong_in_every_way, .victims = 2);
}

/* ---- Off streams ---- */

static void send_tagged(struct gpu_rank *g) {
    const size_t count = 300000;
    int32_t on_host[4] = {9, 9, 9, 9};
    cliq_request *request;
    cliq_envelope envelope;
    if (g->rank == 0) {
        fill(g, g->memory, 5, count);
        OK(cliq_send(g->comm, g->memory, 4 * count, 1, 1, cliq_async(&request)));
        OK(cliq_send(g->comm, on_host, sizeof on_host, 1, 2, CLIQ_NOW));
        OK(cliq_send(g->comm, g->memory, sizeof on_host, 1, 3, CLIQ_NOW));
        OK(cliq_wait(&request, CLIQ_FOREVER));
        return;
    }
    fill(g, g->memory, 0, count + 1);
    OK(cliq_recv(g->comm, on_host, sizeof on_host, 0, 3, NULL, CLIQ_NOW));
    CHECK(on_host[3] == 5);
    EXPECT(cliq_recv(g->comm, g->memory, 8, 0, 2, NULL, CLIQ_NOW), CLIQ_ERR_TRUNCATED);
    check_filled(g, g->memory, 9, 2);
    check_filled(g, g->memory + 8, 0, 2);
    OK(cliq_recv(g->comm, g->memory, 2 * MIB, CLIQ_ANY_SOURCE, CLIQ_ANY_TAG, &envelope,
                 cliq_async(&request)));
    OK(cliq_wait(&request, CLIQ_FOREVER));
    CHECK(envelope.source == 0 && envelope.tag == 1 && envelope.bytes == 4 * count);
    check_filled(g, g->memory, 5, count);
    check_filled(g, g->memory + 4 * count, 0, 1);

    REFUSED(cliq_recv(g->comm, g->memory, 4, CLIQ_ANY_SOURCE, 0, NULL, on(g)), "names its source");
    REFUSED(cliq_send(g->comm, g->memory, 4, g->rank, 0, on(g)), "one group");
    REFUSED(cliq_send(g->comm, on_host, 4, 0, 0, on(g)), "data (", "pageable");
}

TEST(tagged_messages_take_device_memory) {
    RUN_GPU(2, send_tagged);
}

/* ---- One thread for all ranks ---- */

static void drive_all_ranks(struct gpu_rank *only) {
    enum { RANKS = 3, CALLS = SCALED(1500, 300) };
    struct gpu_rank g[RANKS];
    cliq_comm *comms[RANKS];
    int gpus[RANKS];
    int count;
    CUDA(cudaGetDeviceCount(&count));
    for (int rank = 0; rank < RANKS; rank++)
        gpus[rank] = count > 1 ? CLIQ_GPU(rank % count) : CLIQ_GPU_CURRENT;
    OK(cliq_comm_create_all(RANKS, gpus, NULL, comms));
    for (int rank = 0; rank < RANKS; rank++) {
        g[rank] = (struct gpu_rank){only->self, comms[rank], rank, RANKS};
        CUDA(cudaSetDevice(rank % count));
        CUDA(cudaStreamCreateWithFlags(&g[rank].stream, cudaStreamNonBlocking));
        g[rank].memory = allocate_kind(&g[rank], PLAIN_MEMORY, 2 * SLOT);
        fill(&g[rank], g[rank].memory, 1 + rank, SLOT / 4);
    }
    CUDA(cudaSetDevice(0));

    OK(cliq_group_begin());
    for (int rank = 0; rank < RANKS; rank++) {
        OK(cliq_group_begin());
        for (int call = 0; call < CALLS; call++) /* more than a stream holds */
            OK(cliq_allreduce(comms[rank], g[rank].memory, g[rank].memory, 1, CLIQ_I32, CLIQ_MAX,
                              on(&g[rank])));
        receive_one(&g[rank], 1, (rank + 1) % RANKS);
        send_one(&g[rank], 0, (rank + RANKS - 1) % RANKS);
        OK(cliq_group_end());
    }
    REFUSED(cliq_barrier(comms[0], CLIQ_NOW), "open group");
    REFUSED(cliq_comm_free(comms[0]), "open group");
    OK(cliq_group_end());
    REFUSED(cliq_group_end(), "no open group");

    for (int rank = 0; rank < RANKS; rank++) {
        OK(finish(&g[rank]));
        check_filled(&g[rank], g[rank].memory + SLOT, RANKS, 1);
        check_filled(&g[rank], g[rank].memory + SLOT + 4, 1 + (rank + 1) % RANKS, SLOT / 4 - 1);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        OK(cliq_comm_free(comms[rank]));
        CUDA(cudaStreamDestroy(g[rank].stream));
        CUDA(cudaFree(g[rank].memory));
    }
}

TEST(one_thread_drives_several_ranks) {
    RUN_GPU(1, drive_all_ranks);
}
