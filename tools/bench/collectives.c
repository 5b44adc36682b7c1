/* The collectives that can be measured. */
#include "bench/bench.h"

const char collective_names[] = "allreduce,barrier";

double bus_factor(enum bench_collective collective, int ranks) {
    return collective == BENCH_ALLREDUCE ? 2.0 * (ranks - 1) / ranks : 0;
}

void call_cliq(cliq_comm *comm, const struct bench_call *call, cliq_when when) {
    if (call->collective == BENCH_ALLREDUCE)
        must(cliq_allreduce(comm, call->in, call->out, call->count, call->type, call->op, when));
    else
        must(cliq_barrier(comm, when));
}
