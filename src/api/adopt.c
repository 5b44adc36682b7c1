/* A communicator from the caller's all-gather. One exchange carries each caller's status, its host and an id;
 * all read the same records, so all come to the same verdict. On several hosts a second carries an id with a
 * desk. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/comm.h"

struct record {
    int32_t status;
    int32_t rank;
    int32_t size;
    char message[204];
    uint64_t host;
    cliq_id id;
};

struct adoption {
    cliq_allgather_fn *allgather;
    void *context;
    int rank, size;
    struct record *all;
};

static cliq_status prepare(const cliq_options *options, cliq_comm **comm, cliq_id *id) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_TRY(cq_read_comm_options(options, &(cliq_options){0}));
    return cq_id_create(false, id);
}

static cliq_status judge(const struct record *first, const struct record *record, int rank) {
    if (record->status != CLIQ_OK)
        return CQ_FAIL(cq_known_error(record->status), "rank %d: %.199s", rank, record->message);
    if (record->rank != rank || record->size != first->size)
        return CQ_FAIL(
            CLIQ_ERR_MISMATCH,
            "the caller at place %d of the all-gather claims to be rank %d of %d, and the first rank "
            "%d of %d",
            rank, record->rank, record->size, first->rank, first->size);
    return CLIQ_OK;
}

static cliq_status swap_records(const struct adoption *adoption, cliq_status status, const cliq_id *id) {
    struct record own = {(int32_t)status, adoption->rank, adoption->size, .host = cq_host_key(), *id};
    if (status != CLIQ_OK)
        snprintf(own.message, sizeof own.message, "%s", cq_error());
    const int error = adoption->allgather(adoption->context, &own, adoption->all, sizeof own);
    if (error)
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "the all-gather failed with %d at rank %d", error, adoption->rank);
    for (int i = 0; i < adoption->size; i++)
        CQ_TRY(judge(adoption->all, &adoption->all[i], i));
    return CLIQ_OK;
}

static cliq_status adopt(const struct adoption *adoption, const cliq_options *options, cliq_comm **comm) {
    cliq_id id = {{0}};
    CQ_TRY(swap_records(adoption, prepare(options, comm, &id), &id));
    bool spans_hosts = false;
    for (int i = 0; i < adoption->size; i++)
        spans_hosts |= adoption->all[i].host != adoption->all->host;
    if (spans_hosts)
        CQ_TRY(swap_records(adoption, adoption->rank == 0 ? cq_id_create(true, &id) : CLIQ_OK, &id));
    return cq_comm_create_by_id(&adoption->all->id, adoption->rank, adoption->size, options, comm);
}

static cliq_status comm_adopt(cliq_allgather_fn *allgather, void *context, int rank, int size,
                              const cliq_options *options, cliq_comm **comm) {
    if (comm)
        *comm = NULL;
    CQ_REQUIRE(allgather, "allgather is NULL");
    CQ_REQUIRE(size >= 1, "size is %d, but must be at least 1", size);
    if (size > CQ_MOST_RANKS_ON_HOSTS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "size is %d, but the most is %d", size, CQ_MOST_RANKS_ON_HOSTS);
    const struct adoption adoption = {allgather, context, rank, size,
                                      calloc((size_t)size, sizeof(struct record))};
    const cliq_status status =
        adoption.all ? adopt(&adoption, options, comm) : cq_fail_memory("the ranks' records");
    free(adoption.all);
    return status;
}

cliq_status cliq_comm_adopt(cliq_allgather_fn *allgather, void *context, int rank, int size,
                            const cliq_options *options, cliq_comm **comm) {
    return CQ_RESULT(comm_adopt(allgather, context, rank, size, options, comm));
}

cliq_status cliq_set_error(cliq_status status, const char *message) {
    return CQ_FAIL(status, "%s", message ? message : "");
}
