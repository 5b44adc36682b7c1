/* The communicator: one object from each layer, and what the public calls share. */
#pragma once

#include "coll/gpu.h"
#include "coll/host.h"

struct cliq_comm {
    struct cq_group group;
    struct cq_host host;
    atomic_bool is_in_collective;
    struct cq_mailbox mailbox;
    struct cq_directory windows;

    struct cq_gpu *gpu; /* this rank's, or NULL */
    bool has_streams;   /* all ranks have a GPU, and these can work together; else see why_no_streams */
    struct cq_streams streams;
    char why_no_streams[CQ_MESSAGE_MAX];

    pthread_mutex_t lock;     /* for the rest */
    unsigned references;      /* the user's, and one for each window */
    struct cliq_win *retired; /* freed windows that stream calls or graphs may still use */
};

void cq_comm_release(cliq_comm *comm);
/* Unmaps the retired windows that nothing needs any more. Called under the lock. */
void cq_reap_windows(cliq_comm *comm);

CQ_COLD cliq_status cq_fail_no_streams(const cliq_comm *comm);
CQ_COLD void cq_error_name_call(const char *function);

/* What a public call returns: puts the function's name before the message of an error. */
CQ_INLINE cliq_status cq_result(const char *function, cliq_status status) {
    if (CQ_UNLIKELY(status > CLIQ_PENDING))
        cq_error_name_call(function);
    return status;
}
#define CQ_RESULT(status) cq_result(__func__, status)

#define CQ_REQUIRE(condition, ...)                                                                           \
    do {                                                                                                     \
        if (CQ_UNLIKELY(!(condition)))                                                                       \
            return CQ_FAIL(CLIQ_ERR_ARGUMENT, __VA_ARGS__);                                                  \
    } while (0)

static inline cliq_status cq_check_rank(const cliq_comm *comm, const char *name, int rank) {
    CQ_REQUIRE(rank >= 0 && rank < comm->group.size, "%s is %d, but ranks go from 0 to %d", name, rank,
               comm->group.size - 1);
    return CLIQ_OK;
}

/* Copies a caller's option struct, which may be older or newer than this library's, to a zeroed `known`. */
cliq_status cq_read_options(const void *given, void *known, size_t known_size);

/* Brackets a collective. Two at once on one rank would mix their data, so the second is refused. */
CQ_INLINE cliq_status cq_collective_begin(cliq_comm *comm) {
    CQ_TRY(cq_fault_check(&comm->group));
    CQ_REQUIRE(!atomic_exchange_explicit(&comm->is_in_collective, true, memory_order_acquire),
               "another thread is in a collective on this communicator; give each thread its own");
    return CLIQ_OK;
}

CQ_INLINE cliq_status cq_collective_end(cliq_comm *comm, cliq_status status) {
    atomic_store_explicit(&comm->is_in_collective, false, memory_order_release);
    return status;
}
