/* Streams that wait for a rank which does not come. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/support.h"

static void free_behind_a_get(struct gpu_rank *g) {
    int32_t pid = getpid();
    OK(cliq_broadcast(g->comm, &pid, 1, CLIQ_I32, 1, CLIQ_NOW));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    if (g->rank == 1)
        raise(SIGSTOP);
    await_stop(pid);
    const double start = seconds_now();
    OK(cliq_get(g->win, g->memory, 1000, 1, 0, cliq_on(g->stream)));
    OK(cliq_barrier(g->comm, cliq_on(g->stream)));
    OK(cliq_comm_free(g->comm));
    g->self->comm = NULL;
    CHECK(cudaStreamQuery(g->stream) == cudaSuccess && seconds_now() - start < 10); /* half of the deadline */
}

TEST(freeing_waits_for_no_stopped_peer) {
    setenv("CLIQ_LINKS", "tcp", 1);
    RUN_GPU(2, free_behind_a_get, .victims = 2);
}

/* The two kinds are separate series, so until the deadline each rank may yet make the other's call. */
static void differ_in_kind(struct gpu_rank *g) {
    sleep_for(g->rank == *(int *)g->data ? 0.2 : 0); /* so the other is likely to report */
    cliq_allreduce(g->comm, g->memory, g->memory, 9, CLIQ_I32, CLIQ_SUM,
                   g->rank ? cliq_on(g->stream) : CLIQ_NOW);
    EXPECT(finish(g), CLIQ_ERR_TIMEOUT, "kept allreduce(count 9, i32, sum)", "stream");
    CHECK_THAT(strstr(cliq_last_error(), "; rank 1 last queued stream call 1, allreduce(count 9") ||
                   strstr(cliq_last_error(), "; rank 0 was last in collective 2, allreduce(count 9"),
               "%s", cliq_last_error());
}

TEST(a_host_call_against_a_stream_call_shows_both) {
    for (int later = 0; later < 2; later++)
        RUN_GPU(2, differ_in_kind, .timeout = 2, .data = &later);
}
