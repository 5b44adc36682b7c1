/* A communicator from the caller's all-gather. One exchange carries each caller's status, its host and an id;
 * all read the same records, so all come to the same verdict. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/comm.h"

/* Zero where the system does not say. */
struct whereabouts {
    char boot[40]; /* host names are shared by unrelated containers, and differ among related ones */
    uint64_t network;
    uint64_t user;
};

struct record {
    int32_t status;
    int32_t rank;
    int32_t size;
    char message[200];
    char host_name[64];
    struct whereabouts where;
    cliq_id id;
};

static void locate(struct record *record) {
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        record->where.boot[fread(record->where.boot, 1, sizeof record->where.boot - 1, file)] = '\0';
        fclose(file);
    }
    struct stat network;
    if (stat("/proc/thread-self/ns/net", &network) == 0)
        record->where.network = network.st_ino;
    record->where.user = geteuid();
    gethostname(record->host_name, sizeof record->host_name - 1);
}

/* Takes the name of an inner public call off its message. */
static cliq_status unnamed(cliq_status status) {
    const char *name_end = strstr(cq_error(), ": ");
    return status != CLIQ_OK && name_end ? CQ_FAIL(status, "%s", name_end + strlen(": ")) : status;
}

static cliq_status prepare(const cliq_options *options, cliq_comm **comm, cliq_id *id) {
    CQ_REQUIRE(comm, "comm is NULL");
    return unnamed(cliq_id_create(options, id)); /* which checks the options */
}

static cliq_status judge(const struct record *first, const struct record *record, int rank) {
    if (record->status != CLIQ_OK) {
        const bool is_known = record->status >= CLIQ_ERR_ARGUMENT && record->status <= CLIQ_ERR_TRUNCATED;
        return CQ_FAIL(is_known ? record->status : CLIQ_ERR_SYSTEM, "rank %d: %.199s", rank, record->message);
    }
    if (record->rank != rank || record->size != first->size)
        return CQ_FAIL(
            CLIQ_ERR_MISMATCH,
            "the caller at place %d of the all-gather claims to be rank %d of %d, and the first rank "
            "%d of %d",
            rank, record->rank, record->size, first->rank, first->size);
    const struct whereabouts *here = &first->where;
    const struct whereabouts *there = &record->where;
    if (here->boot[0] && there->boot[0] && memcmp(here->boot, there->boot, sizeof here->boot) != 0)
        return CQ_FAIL(
            CLIQ_ERR_UNSUPPORTED,
            "rank 0 (%.63s) and rank %d (%.63s) are on different hosts, but cliq supports only one; "
            "adopt each host's ranks apart, as from MPI_Comm_split_type",
            first->host_name, rank, record->host_name);
    if (here->network && there->network && here->network != there->network)
        return CQ_FAIL(
            CLIQ_ERR_UNSUPPORTED,
            "rank 0 and rank %d are in different network namespaces; let their containers share one", rank);
    if (here->user != there->user)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "rank 0 and rank %d run as different users; start them as one",
                       rank);
    return CLIQ_OK;
}

static cliq_status comm_adopt(cliq_allgather_fn *allgather, void *context, int rank, int size,
                              const cliq_options *options, cliq_comm **comm) {
    if (comm)
        *comm = NULL;
    CQ_REQUIRE(allgather, "allgather is NULL");
    CQ_REQUIRE(size >= 1, "size is %d, but must be at least 1", size);
    if (size > CQ_MAX_RANKS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "size is %d, but a communicator has at most %d ranks, all on one host",
                       size, CQ_MAX_RANKS);

    struct record own;
    memset(&own, 0, sizeof own);
    own.rank = rank;
    own.size = size;
    own.status = (int32_t)prepare(options, comm, &own.id);
    if (own.status != CLIQ_OK)
        snprintf(own.message, sizeof own.message, "%s", cq_error());
    locate(&own);

    struct record all[CQ_MAX_RANKS] = {0};
    const int error = allgather(context, &own, all, sizeof own);
    if (error)
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "the all-gather failed with %d at rank %d", error, rank);
    for (int i = 0; i < size; i++)
        CQ_TRY(judge(&all[0], &all[i], i));
    return unnamed(cliq_comm_create(&all[0].id, rank, size, options, comm));
}

cliq_status cliq_comm_adopt(cliq_allgather_fn *allgather, void *context, int rank, int size,
                            const cliq_options *options, cliq_comm **comm) {
    return CQ_RESULT(comm_adopt(allgather, context, rank, size, options, comm));
}

cliq_status cliq_set_error(cliq_status status, const char *message) {
    return CQ_FAIL(status, "%s", message ? message : "");
}
