/* Lets `cliq bench` time an MPI. Built with each MPI's own compiler, and run under its own launcher. */
#include <limits.h>
#include <mpi.h>
#include <string.h>

#include "bench/plugins.h"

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
           call->count <= INT_MAX;
}

/* MPI's default error handler ends the job. */
static void run(const struct bench_call *call) {
    if (call->collective == BENCH_BARRIER)
        MPI_Barrier(MPI_COMM_WORLD);
    else
        MPI_Allreduce(call->in == call->out ? MPI_IN_PLACE : call->in, call->out, (int)call->count,
                      type_of(call->type), op_of(call->op), MPI_COMM_WORLD);
}

static void leave(void) {
    MPI_Finalize();
}

const struct bench_peer bench_peer = {name, join, NULL, supports, run, leave};
