/* cliq for programs that use MPI. This header is all of the adapter, so it works with any MPI. */
#ifndef CLIQ_MPI_H
#define CLIQ_MPI_H

#include <mpi.h>

#include "cliq.h"

static inline int cliq_mpi_allgather_(void *context, const void *own, void *all, size_t bytes) {
    return MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm *)context);
}

/* Collective over `mpi`, an intracommunicator. The result has the same ranks, and needs neither
 * `mpi` nor MPI afterwards. */
static inline cliq_status cliq_comm_from_mpi(MPI_Comm mpi, const cliq_options *options, cliq_comm **comm) {
    int has_begun = 0;
    int has_ended = 0;
    int is_inter = 0;
    int rank = 0;
    int size = 0;
    if (comm)
        *comm = NULL;
    MPI_Initialized(&has_begun);
    MPI_Finalized(&has_ended);
    if (!has_begun || has_ended)
        return cliq_set_error(CLIQ_ERR_ARGUMENT,
                              "cliq_comm_from_mpi: call it between MPI_Init and MPI_Finalize");
    if (mpi == MPI_COMM_NULL)
        return cliq_set_error(CLIQ_ERR_ARGUMENT, "cliq_comm_from_mpi: the communicator is MPI_COMM_NULL");
    if (MPI_Comm_test_inter(mpi, &is_inter) != MPI_SUCCESS || MPI_Comm_rank(mpi, &rank) != MPI_SUCCESS ||
        MPI_Comm_size(mpi, &size) != MPI_SUCCESS)
        return cliq_set_error(CLIQ_ERR_ARGUMENT, "cliq_comm_from_mpi: MPI does not know the communicator");
    if (is_inter)
        return cliq_set_error(
            CLIQ_ERR_ARGUMENT,
            "cliq_comm_from_mpi: that is an intercommunicator; use MPI_Intercomm_merge first");
    return cliq_comm_adopt(cliq_mpi_allgather_, &mpi, rank, size, options, comm);
}

#endif
