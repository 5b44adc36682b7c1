/* What the drop-in does before it needs a GPU. */
#include <dlfcn.h>
#include <stdlib.h>

#include "nccl/checks.h"
#include "support/ranks.h"

TEST(bad_arguments_are_named) {
    ncclComm_t comm;
    ncclUniqueId id = {{0}};
    ncclConfig_t config = config_with(2);
    uint64_t stranger[512] = {0};
    INVALID(ncclGetVersion(NULL), "ncclGetVersion", "NULL");
    INVALID(ncclGetUniqueId(NULL), "ncclGetUniqueId", "NULL");
    INVALID(ncclCommInitRank(NULL, 1, id, 0), "NULL");
    INVALID(ncclCommInitRank(&comm, 0, id, 0), "ranks is 0");
    INVALID(ncclCommInitRank(&comm, 2, id, 2), "rank is 2");
    INVALID(ncclCommInitRank(&comm, 2, id, 0), "ncclCommInitRank", "id does not come from");
    CHECK(!comm);
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){sizeof config}), "initializer");
    INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "ids is 0");
    INVALID(ncclCommInitAll(&comm, 0, NULL), "ranks is 0");
    INVALID(ncclCommGrow(NULL, 2, NULL, 1, &comm, NULL), "id is NULL");
    INVALID(ncclAllReduce(NULL, NULL, 0, ncclInt8, ncclSum, NULL, NULL), "ncclAllReduce: comm is NULL");
    INVALID(ncclCommCount((ncclComm_t)stranger, &(int){0}), "not a communicator");
    INVALID(ncclMemFree(stranger), "ncclMemFree");
    GIVES(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    CHECK(!ncclCommDestroy(NULL) && !ncclCommAbort(NULL) && !ncclCommFinalize(NULL) && !ncclMemFree(NULL));
}

TEST(an_older_config_is_read_only_to_its_end) {
    ncclComm_t comm;
    ncclConfig_t config = config_with(0);
    config.maxCTAs = -5;
    INVALID(ncclCommInitRankConfig(&comm, 1, (ncclUniqueId){{0}}, 0, &config), "maxCTAs is -5");
    config.size = offsetof(ncclConfig_t, minCTAs);
    GIVES(ncclCommInitRankConfig(&comm, 1, (ncclUniqueId){{0}}, 0, &config), ncclInProgress);
    INVALID(await_change(comm, ncclInProgress), "id does not come from");
    INVALID(ncclCommCount(comm, &(int){0}), "id does not come from");
    NCCL(ncclCommDestroy(comm));
    INVALID(ncclCommGetAsyncError(comm, &(ncclResult_t){0}), "destroyed");
}

TEST(a_failed_call_cancels_the_inits_of_its_group) {
    ncclComm_t comms[2];
    ncclUniqueId id;
    setenv("CLIQ_LINKS", "shm", 1);
    NCCL(ncclGetUniqueId(&id));
    NCCL(ncclGroupStart());
    NCCL(ncclCommInitRank(&comms[0], 2, id, 0));
    INVALID(ncclCommInitRank(&comms[1], 2, id, -1), "rank is -1");
    INVALID(ncclGroupEnd(), "rank is -1");
    CHECK(!comms[0] && !comms[1]);
    NCCL(ncclGroupStart());
    NCCL(ncclGroupEnd());
}

TEST(a_refused_simulation_ends_its_group) {
    ncclResult_t (*simulate)(void *);
    CHECK(*(void **)&simulate = dlsym(RTLD_DEFAULT, "ncclGroupSimulateEnd"));
    NCCL(ncclGroupStart());
    GIVES(simulate(NULL), ncclInvalidUsage, "ncclGroupSimulateEnd", "not supported");
    GIVES(ncclGroupEnd(), ncclInvalidUsage, "no open group");
}

TEST(encryption_is_refused_and_not_skipped) {
    ncclEncryptionConfig_t config = {sizeof config, NCCL_API_MAGIC, .mode = NCCL_ENCRYPTION_MODE_NONE};
    NCCL(ncclSetEncryption(&config));
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    GIVES(ncclSetEncryption(&config), ncclInvalidUsage, "ncclSetEncryption", "encrypt");
}

/* Settings are checked before the GPU is, and no machine has this one. */
static ncclResult_t init_alone(void) {
    ncclComm_t comm;
    return ncclCommInitAll(&comm, 1, (int[]){1000});
}

TEST(nccls_variables_stand_in_for_unset_settings) {
    static const char *const pairs[][2] = {{"NCCL_IB_GID_INDEX", "CLIQ_RDMA_GID"},
                                           {"NCCL_IB_SL", "CLIQ_RDMA_LEVEL"},
                                           {"NCCL_IB_TC", "CLIQ_RDMA_CLASS"}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        setenv(pairs[i][0], "0x100", 1);
        INVALID(init_alone(), pairs[i][1], "\"256\"");
        CHECK(!getenv(pairs[i][1]));
        setenv(pairs[i][1], "1", 1);
        CHECK(init_alone() != ncclSuccess && !strstr(ncclGetLastError(NULL), pairs[i][1]));
        unsetenv(pairs[i][1]);
        setenv(pairs[i][0], "-1", 1);
        CHECK(init_alone() != ncclSuccess && !strstr(ncclGetLastError(NULL), pairs[i][1]));
    }
    setenv("NCCL_SOCKET_IFNAME", "no-such-card", 1);
    INVALID(ncclGetUniqueId(&(ncclUniqueId){{0}}), "no-such-card");
    setenv("CLIQ_LINKS", "shm", 1); /* then no interface is needed */
    NCCL(ncclGetUniqueId(&(ncclUniqueId){{0}}));
}

static void disagree_on_verbs(struct rank *self) {
    ncclComm_t comm;
    ncclUniqueId id;
    memcpy(&id, &self->id, sizeof id);
    setenv("NCCL_IB_DISABLE", self->rank ? "1" : "0", 1);
    GIVES(ncclCommInitRank(&comm, 2, id, self->rank), ncclInvalidUsage, "CLIQ_LINKS");
}

TEST(nccl_ib_disable_takes_a_link_away) {
    RUN(2, disagree_on_verbs, .by_hand = true);
}
