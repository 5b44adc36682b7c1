/* Questions about the library and about a communicator. */
#include <string.h>

#include "handles.h"

static cliq_status answer(int *place, int value) {
    REQUIRE(place, "the address for the answer is NULL");
    *place = value;
    return CLIQ_OK;
}

ncclResult_t ncclGetVersion(int *version) {
    return RESULT(answer(version, REPORTED_VERSION));
}
PROFILED(ncclGetVersion);

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
    return RESULT(WITH(comm, IS_MADE, answer(size, cliq_size(comm->comm))));
}
PROFILED(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    return RESULT(WITH(comm, IS_MADE, answer(rank, cliq_rank(comm->comm))));
}
PROFILED(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *ordinal) {
    return RESULT(WITH(comm, EXISTS, answer(ordinal, comm->ordinal)));
}
PROFILED(ncclCommCuDevice);

/* Under the lock, so that a fault that this rank's own revoking causes is never seen. */
static cliq_status state_of(ncclComm_t comm) {
    TRY(recall(&comm->failure));
    if (!comm->comm || (!comm->preferences.is_blocking && comm->tasks_started != comm->tasks_finished))
        return CLIQ_PENDING;
    return comm->phase == REVOKED ? CLIQ_OK : cliq_comm_status(comm->comm, NULL);
}

static cliq_status get_async_error(ncclComm_t comm, ncclResult_t *error) {
    REQUIRE(error, "the address for the answer is NULL");
    pthread_mutex_lock(&handles_lock);
    const cliq_status status = state_of(comm);
    const bool is_news = !comm->has_told_of_fault;
    comm->has_told_of_fault |= status > CLIQ_PENDING;
    pthread_mutex_unlock(&handles_lock);
    *error = publish("ncclCommGetAsyncError", status, is_news);
    return CLIQ_OK;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    return RESULT(WITH(comm, EXISTS, get_async_error(comm, error)));
}
PROFILED(ncclCommGetAsyncError);

/* ---- What programs ask before they use the device API. Its kernels reach no peer, so each rank is a team.
 * ---- */

static cliq_status query_properties(ncclComm_t comm, ncclCommProperties_t *properties) {
    ncclCommProperties_t known;
    TRY(read_versioned("properties", properties, &known, sizeof known));
    const int size = cliq_size(comm->comm);
    known = (ncclCommProperties_t){known.size, known.magic,   known.version, cliq_rank(comm->comm),
                                   size,       comm->ordinal, .nvmlDev = -1, .nLsaTeams = size};
    memset(properties, 0, known.size); /* in every version, zero means that a feature is absent */
    memcpy(properties, &known, known.size < sizeof known ? known.size : sizeof known);
    return CLIQ_OK;
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties) {
    return RESULT(WITH(comm, IS_MADE, query_properties(comm, properties)));
}
PROFILED(ncclCommQueryProperties);

/* An empty team after an error. */
static ncclTeam_t all_ranks(const char *call, ncclComm_t comm) {
    if (conclude(call, handle_take(comm, IS_MADE)) != ncclSuccess)
        return (ncclTeam_t){0};
    const ncclTeam_t team = {cliq_size(comm->comm), cliq_rank(comm->comm), 1};
    handle_drop(comm, CLIQ_OK);
    return team;
}

ncclTeam_t ncclTeamWorld(ncclComm_t comm) {
    return all_ranks(__func__, comm);
}
PROFILED(ncclTeamWorld);

ncclTeam_t ncclTeamRail(ncclComm_t comm) {
    return all_ranks(__func__, comm);
}
PROFILED(ncclTeamRail);

ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
    return (ncclTeam_t){all_ranks(__func__, comm).nRanks > 0, 0, 1};
}
PROFILED(ncclTeamLsa);

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
    return all_ranks(__func__, comm).rank + (rank - team.rank) * team.stride;
}
PROFILED(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank) {
    (void)comm;
    return (rank - team.rank) * team.stride;
}
PROFILED(ncclTeamRankToLsa);
