/* Runs random programs through cliq and through an MPI, and compares the results where MPI defines them. */
#include <mpi.h>
#include <stdlib.h>

#include "support/program.h"

static MPI_Datatype type_of(cliq_type type) {
    switch (type) {
    case CLIQ_BYTE: return MPI_BYTE;
    case CLIQ_BOOL: return MPI_C_BOOL;
    case CLIQ_I8: return MPI_INT8_T;
    case CLIQ_U8: return MPI_UINT8_T;
    case CLIQ_I32: return MPI_INT32_T;
    case CLIQ_U32: return MPI_UINT32_T;
    case CLIQ_I64: return MPI_INT64_T;
    case CLIQ_U64: return MPI_UINT64_T;
    case CLIQ_F32: return MPI_FLOAT;
    case CLIQ_F64: return MPI_DOUBLE;
    case CLIQ_I32_INDEX: return MPI_2INT;
    case CLIQ_I64_INDEX: return MPI_LONG_INT;
    case CLIQ_F32_INDEX: return MPI_FLOAT_INT;
    case CLIQ_F64_INDEX: return MPI_DOUBLE_INT;
    default: return MPI_DATATYPE_NULL;
    }
}

static bool reduce(MPI_Comm comm, const struct step *s, const void *in, void *out) {
    const MPI_Op ops[] = {MPI_OP_NULL, MPI_SUM,  MPI_PROD,   MPI_MIN,    MPI_MAX,
                          MPI_OP_NULL, MPI_LAND, MPI_LOR,    MPI_LXOR,   MPI_BAND,
                          MPI_BOR,     MPI_BXOR, MPI_MINLOC, MPI_MAXLOC, MPI_OP_NULL};
    MPI_Datatype type = type_of(s->type);
    int size;
    MPI_Comm_size(comm, &size);
    /* With one rank MPI just copies, so its true need not be 1. */
    if (type == MPI_DATATYPE_NULL || ops[s->op] == MPI_OP_NULL ||
        (size == 1 && s->op >= CLIQ_LAND && s->op <= CLIQ_LXOR))
        return false;
    if (s->collective == ALLREDUCE)
        MPI_Allreduce(in, out, (int)s->count, type, ops[s->op], comm);
    else if (s->collective == REDUCE)
        MPI_Reduce(in, out, (int)s->count, type, ops[s->op], s->root, comm);
    else
        MPI_Reduce_scatter_block(in, out, (int)s->count, type, ops[s->op], comm);
    return true;
}

struct byte_layout {
    int bytes[MOST_PROGRAM_RANKS], at[MOST_PROGRAM_RANKS];
};

static struct byte_layout in_bytes(const struct layout *layout, size_t element) {
    struct byte_layout result;
    for (int i = 0; i < MOST_PROGRAM_RANKS; i++) {
        result.bytes[i] = (int)(layout->count[i] * element);
        result.at[i] = (int)(layout->offset[i] * element);
    }
    return result;
}

static bool run(void *handle, const struct step *s, const void *in, void *out) {
    MPI_Comm comm = *(MPI_Comm *)handle;
    const size_t element = cliq_type_size(s->type);
    const int bytes = (int)(s->count * element);
    const struct byte_layout from = in_bytes(&s->in, element);
    const struct byte_layout to = in_bytes(&s->out, element);
    switch (s->collective) {
    case BROADCAST:
    case BROADCAST_ALLOC: MPI_Bcast(out, bytes, MPI_BYTE, s->root, comm); return true;
    case ALLGATHER: MPI_Allgather(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, comm); return true;
    case ALLGATHERV:
        MPI_Allgatherv(in, from.bytes[0], MPI_BYTE, out, to.bytes, to.at, MPI_BYTE, comm);
        return true;
    case GATHER: MPI_Gather(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, s->root, comm); return true;
    case SCATTER: MPI_Scatter(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, s->root, comm); return true;
    case ALLTOALL: MPI_Alltoall(in, bytes, MPI_BYTE, out, bytes, MPI_BYTE, comm); return true;
    case ALLTOALLV:
        MPI_Alltoallv(in, from.bytes, from.at, MPI_BYTE, out, to.bytes, to.at, MPI_BYTE, comm);
        return true;
    case BARRIER: return false;
    default: return reduce(comm, s, in, out);
    }
}

static void *split(void *handle, int color, int key) {
    MPI_Comm part;
    MPI_Comm_split(*(MPI_Comm *)handle, color == CLIQ_NO_COLOR ? MPI_UNDEFINED : color, key, &part);
    return part == MPI_COMM_NULL ? NULL : memcpy(allocate(sizeof(MPI_Comm)), &part, sizeof(MPI_Comm));
}

static void free_part(void *handle) {
    MPI_Comm_free(handle);
    free(handle);
}

int main(void) {
    enum { STEPS = 300 };
    MPI_Comm world = MPI_COMM_WORLD;
    cliq_comm *comm;
    cliq_id id;
    int rank;
    int size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    OK(cliq_id_create(NULL, &id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, world);
    OK(cliq_comm_create(&id, rank, size, NULL, &comm));
    const struct twin twin = {run, split, free_part};
    CHECK(run_program(comm, (struct program){(uint64_t)size, STEPS, 32 * KIB, &twin, &world}) > STEPS / 2);
    OK(cliq_comm_free(comm));
    MPI_Finalize();
    return 0;
}
