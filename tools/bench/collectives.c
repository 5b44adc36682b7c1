/* The collectives that can be measured. */
#include "bench/bench.h"

const char collective_names[] =
    "allreduce,reduce,reduce_scatter,broadcast,allgather,allgatherv,gather,scatter,"
    "alltoall,alltoallv,pingpong,barrier";

struct shape shape_of(enum bench_collective collective, int rank, int ranks) {
    const size_t all = (size_t)ranks;
    const size_t own = (size_t)rank;
    const size_t at_root = rank == 0;
    switch (collective) {
    case BENCH_ALLREDUCE: return (struct shape){1, 1, 0, true};
    case BENCH_REDUCE: return (struct shape){1, at_root, 0, true};
    case BENCH_REDUCE_SCATTER: return (struct shape){all, 1, own, true};
    case BENCH_BROADCAST: return (struct shape){at_root, !at_root};
    case BENCH_ALLGATHER:
    case BENCH_ALLGATHERV: return (struct shape){1, all};
    case BENCH_GATHER: return (struct shape){1, at_root * all};
    case BENCH_SCATTER: return (struct shape){at_root * all, 1, own};
    case BENCH_ALLTOALL:
    case BENCH_ALLTOALLV: return (struct shape){all, all, own};
    case BENCH_PINGPONG: return (struct shape){at_root, rank < 2};
    default: return (struct shape){0, 0};
    }
}

double size_factor(enum bench_collective collective, int ranks) {
    const struct shape shape = shape_of(collective, 0, ranks);
    return (double)cq_max(shape.in_blocks, shape.out_blocks);
}

double bus_factor(enum bench_collective collective, int ranks) {
    const double others = (ranks - 1.0) / ranks;
    if (collective == BENCH_ALLREDUCE)
        return 2 * others;
    return collective == BENCH_REDUCE || collective == BENCH_BROADCAST || collective == BENCH_PINGPONG
               ? 1
               : others;
}

static cliq_status pingpong(cliq_comm *comm, const struct bench_call *call) {
    const int rank = cliq_rank(comm);
    const int peer = 1 - rank;
    const size_t bytes = call->count * cliq_type_size(call->type);
    if (rank > 1)
        return CLIQ_OK;
    if (rank == 0)
        CQ_TRY(cliq_send(comm, call->in, bytes, peer, 0, CLIQ_NOW));
    CQ_TRY(cliq_recv(comm, call->out, bytes, peer, 0, NULL, CLIQ_NOW));
    return rank == 0 ? CLIQ_OK : cliq_send(comm, call->out, bytes, peer, 0, CLIQ_NOW);
}

static cliq_status call_collective(cliq_comm *comm, const struct bench_call *c, cliq_when when) {
    switch (c->collective) {
    case BENCH_ALLREDUCE: return cliq_allreduce(comm, c->in, c->out, c->count, c->type, c->op, when);
    case BENCH_REDUCE: return cliq_reduce(comm, c->in, c->out, c->count, c->type, c->op, 0, when);
    case BENCH_REDUCE_SCATTER:
        return cliq_reduce_scatter(comm, c->in, c->out, c->count, c->type, c->op, when);
    case BENCH_BROADCAST:
        return cliq_broadcast(comm, cliq_rank(comm) ? c->out : (void *)c->in, c->count, c->type, 0, when);
    case BENCH_ALLGATHER: return cliq_allgather(comm, c->in, c->out, c->count, c->type, when);
    case BENCH_ALLGATHERV: return cliq_allgatherv(comm, c->in, c->out, c->counts, NULL, c->type, when);
    case BENCH_GATHER: return cliq_gather(comm, c->in, c->out, c->count, c->type, 0, when);
    case BENCH_SCATTER: return cliq_scatter(comm, c->in, c->out, c->count, c->type, 0, when);
    case BENCH_ALLTOALL: return cliq_alltoall(comm, c->in, c->out, c->count, c->type, when);
    case BENCH_ALLTOALLV:
        return cliq_alltoallv(comm, c->in, c->counts, NULL, c->out, c->counts, NULL, c->type, when);
    case BENCH_PINGPONG: return pingpong(comm, c);
    default: return cliq_barrier(comm, when);
    }
}

void call_cliq(cliq_comm *comm, const struct bench_call *call, cliq_when when) {
    must(call_collective(comm, call, when));
}
