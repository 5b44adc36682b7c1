/* Lets `cliq bench` time an MPI. Built with each MPI's own compiler, and run under its own launcher. */
#include <limits.h>
#include <mpi.h>
#include <string.h>

#include "bench/plugins.h"

static int own_rank, ranks;

static const char *name(void) {
    static char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(version, &length);
    version[strcspn(version, ",\n")] = '\0';
    return version;
}

static void join(cliq_id *id, int *rank, int *size) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, size);
    own_rank = *rank;
    ranks = *size;
    MPI_Bcast(id, sizeof *id, MPI_BYTE, 0, MPI_COMM_WORLD);
}

static MPI_Datatype type_of(cliq_type type) {
    switch (type) {
    case CLIQ_F32: return MPI_FLOAT;
    case CLIQ_F64: return MPI_DOUBLE;
    case CLIQ_I8: return MPI_INT8_T;
    case CLIQ_U8: return MPI_UINT8_T;
    case CLIQ_I32: return MPI_INT32_T;
    case CLIQ_U32: return MPI_UINT32_T;
    case CLIQ_I64: return MPI_INT64_T;
    case CLIQ_U64: return MPI_UINT64_T;
    default: return MPI_DATATYPE_NULL;
    }
}

static MPI_Op op_of(cliq_op op) {
    switch (op) {
    case CLIQ_SUM: return MPI_SUM;
    case CLIQ_PROD: return MPI_PROD;
    case CLIQ_MIN: return MPI_MIN;
    case CLIQ_MAX: return MPI_MAX;
    default: return MPI_OP_NULL;
    }
}

static bool supports(const struct bench_call *call) {
    return type_of(call->type) != MPI_DATATYPE_NULL && op_of(call->op) != MPI_OP_NULL &&
           call->count <= (size_t)(INT_MAX / ranks);
}

static void pingpong(const struct bench_call *call, MPI_Datatype type) {
    if (own_rank == 0)
        MPI_Send(call->in, (int)call->count, type, 1, 0, MPI_COMM_WORLD);
    if (own_rank <= 1)
        MPI_Recv(call->out, (int)call->count, type, 1 - own_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (own_rank == 1)
        MPI_Send(call->out, (int)call->count, type, 0, 0, MPI_COMM_WORLD);
}

/* MPI's default error handler ends the job. */
static void run(const struct bench_call *call) {
    static int counts[CLIQ_MAX_HOST_RANKS], offsets[CLIQ_MAX_HOST_RANKS];
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type = type_of(call->type);
    MPI_Op op = op_of(call->op);
    const void *in = call->in;
    void *out = call->out;
    const int count = (int)call->count;
    for (int rank = counts[0] == count ? ranks : 0; rank < ranks; rank++) {
        counts[rank] = count;
        offsets[rank] = rank * count;
    }
    switch (call->collective) {
    case BENCH_ALLREDUCE: MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, count, type, op, world); break;
    case BENCH_REDUCE: MPI_Reduce(in, out, count, type, op, 0, world); break;
    case BENCH_REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, count, type, op, world); break;
    case BENCH_BROADCAST: MPI_Bcast(own_rank ? out : (void *)in, count, type, 0, world); break;
    case BENCH_ALLGATHER: MPI_Allgather(in, count, type, out, count, type, world); break;
    case BENCH_ALLGATHERV: MPI_Allgatherv(in, count, type, out, counts, offsets, type, world); break;
    case BENCH_GATHER: MPI_Gather(in, count, type, out, count, type, 0, world); break;
    case BENCH_SCATTER: MPI_Scatter(in, count, type, out, count, type, 0, world); break;
    case BENCH_ALLTOALL: MPI_Alltoall(in, count, type, out, count, type, world); break;
    case BENCH_ALLTOALLV: MPI_Alltoallv(in, counts, offsets, type, out, counts, offsets, type, world); break;
    case BENCH_PINGPONG: pingpong(call, type); break;
    default: MPI_Barrier(world);
    }
}

static void leave(void) {
    MPI_Finalize();
}

const struct bench_peer bench_peer = {name, join, NULL, supports, run, leave};
