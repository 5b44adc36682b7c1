#include "nccl/job.h"

ncclUniqueId id_from(const struct gpu_rank *g, int maker) {
    ncclUniqueId id = {{0}};
    if (g->rank == maker)
        NCCL(ncclGetUniqueId(&id));
    OK(cliq_broadcast(g->comm, &id, sizeof id, CLIQ_BYTE, maker, CLIQ_NOW));
    return id;
}

void keep_in_step(const struct gpu_rank *g) {
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

ncclComm_t join(const struct gpu_rank *g) {
    ncclComm_t comm;
    NCCL(ncclCommInitRank(&comm, g->size, id_from(g, 0), g->rank));
    keep_in_step(g); /* over TCP, a fault that follows could overtake a slower rank's set-up */
    return comm;
}

void leave(const struct gpu_rank *g, ncclComm_t comm) {
    CUDA(cudaStreamSynchronize(g->stream));
    keep_in_step(g);
    NCCL(ncclCommDestroy(comm));
    keep_in_step(g);
}

ncclResult_t queue_word_sum(const struct gpu_rank *g, ncclComm_t comm) {
    return ncclAllReduce(g->memory, g->memory, 1, ncclInt32, ncclSum, comm, g->stream);
}

ncclResult_t settle(const struct gpu_rank *g, ncclComm_t comm) {
    CUDA(cudaStreamSynchronize(g->stream));
    return async_error(comm);
}

void check_members(const struct gpu_rank *g, ncclComm_t comm, int rank, int members) {
    int answers[4];
    NCCL(ncclCommUserRank(comm, &answers[0]));
    NCCL(ncclCommCount(comm, &answers[1]));
    NCCL(ncclCommCuDevice(comm, &answers[2]));
    CUDA(cudaGetDevice(&answers[3]));
    CHECK(answers[0] == rank && answers[1] == __builtin_popcount((unsigned)members) &&
          answers[2] == answers[3]);
    fill(g, g->memory, 1 << g->rank, 1);
    NCCL(queue_word_sum(g, comm));
    NCCL(settle(g, comm));
    check_filled(g, g->memory, members, 1);
}
