/* Stopping, pausing and freeing a communicator. */
#include "handles.h"

enum { ANY_BUT_CLOSED = (1U << CLOSED) - 1 };

/* A fault that the program has asked for, or already knows of, is no news. */
static cliq_status await_calls(struct task *task) {
    ncclComm_t handle = task->subject;
    pthread_mutex_lock(&handles_lock);
    cliq_comm *comm = handle->comm;
    const bool is_known = handle->phase == REVOKED || (task->closes && handle->has_told_of_fault);
    pthread_mutex_unlock(&handles_lock);
    const cliq_status status = comm ? cliq_comm_drain(comm, CLIQ_FOREVER) : CLIQ_OK;
    return is_known ? CLIQ_OK : status;
}

static cliq_status come_to_rest(ncclComm_t comm, unsigned from, enum phase to) {
    TRY(handle_change_phase(comm, from, to));
    return submit(&(struct task){await_calls, comm, .closes = to == CLOSED});
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    return RESULT(comm ? WITH(comm, IS_MADE, come_to_rest(comm, 1U << OPEN | 1U << SUSPENDED, FINALIZED))
                       : CLIQ_OK);
}
PROFILED(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return RESULT(comm ? WITH(comm, EXISTS, come_to_rest(comm, ANY_BUT_CLOSED, CLOSED)) : CLIQ_OK);
}
PROFILED(ncclCommDestroy);

/* Programs also abort to shut down. So peers get a fault only if this rank is in the middle of something. */
static cliq_status abort_comm(ncclComm_t comm) {
    TRY(handle_change_phase(comm, ANY_BUT_CLOSED, CLOSED));
    tasks_wake_waiters();
    pthread_mutex_lock(&handles_lock);
    cliq_comm *inner = comm->comm;
    const bool is_in_use = comm->references > 2; /* the program's, and this call's */
    pthread_mutex_unlock(&handles_lock);
    if (inner && (is_in_use || cliq_comm_drain(inner, 0) == CLIQ_PENDING))
        cliq_comm_abort(inner, 0, "ncclCommAbort", 0);
    group_hold(comm); /* freeing waits for its stream, which the group's other aborts may have to release */
    return handle_drop(comm, CLIQ_OK);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    return RESULT(comm ? WITH(comm, EXISTS, abort_comm(comm)) : CLIQ_OK);
}
PROFILED(ncclCommAbort);

void revoke_now(ncclComm_t handle) {
    pthread_mutex_lock(&handles_lock);
    if (handle->phase != CLOSED)
        handle->phase = REVOKED;
    handle->has_told_of_fault = true;
    pthread_mutex_unlock(&handles_lock);
    cliq_comm_abort(handle->comm, 0, "it revoked the communicator", 0);
}

static cliq_status revoke_comm(ncclComm_t comm, int flags) {
    REQUIRE(flags == 0, "flags is %#x; give 0", (unsigned)flags);
    TRY(handle_change_phase(comm, 1U << OPEN | 1U << SUSPENDED, REVOKED));
    revoke_now(comm);
    return submit(&(struct task){await_calls, comm});
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
    return RESULT(comm ? WITH(comm, IS_MADE, revoke_comm(comm, flags)) : CLIQ_OK);
}
PROFILED(ncclCommRevoke);

/* All that could be released is staging memory, which cliq gives up once a communicator rests. */
static cliq_status suspend(ncclComm_t comm, int flags) {
    REQUIRE(!(flags & ~NCCL_SUSPEND_MEM), "flags is %#x; give NCCL_SUSPEND_MEM", (unsigned)flags);
    return flags ? come_to_rest(comm, 1U << OPEN, SUSPENDED) : CLIQ_OK;
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
    return RESULT(WITH(comm, IS_MADE, suspend(comm, flags)));
}
PROFILED(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm) {
    return RESULT(WITH(comm, IS_MADE, handle_change_phase(comm, 1U << SUSPENDED, OPEN)));
}
PROFILED(ncclCommResume);
