/* The communicator: one object from each layer, and what the public calls share. */
#pragma once

#include "base/worker.h"
#include "coll/gpu.h"
#include "coll/proxy.h"
#include "link/messages.h"

#define CQ_BEYOND_ANY_MEMORY ((size_t)1 << 48)

/* What a communicator on several hosts has besides. */
struct cq_spread {
    struct cq_id id;
    struct cq_card *cards; /* by rank */
    struct cq_port *port;
    struct cq_adapters adapters;
    struct cq_region pipes;
    struct cq_reach reach; /* a wide one; surveyed at the first device window */
    atomic_bool has_fabric;
    struct cq_hosts hosts;
};

/* A wire between the ranks of one host. */
struct cq_loop {
    struct cq_card cards[CQ_MAX_RANKS];
    struct cq_port *port;
    struct cq_wire *wire;
};

struct cliq_comm {
    int rank, size;
    struct cq_group group; /* this host's ranks */
    struct cq_host host;
    struct cq_spread *spread; /* NULL on one host */
    atomic_bool is_in_collective;
    struct cq_worker collectives; /* those that run in the background */
    struct cq_worker callbacks;
    struct cq_messages messages;
    struct cq_mailbox mailbox;
    struct cq_directory windows;
    struct cq_one_sided one_sided;
    struct cq_loop *loop; /* these two are made when first needed */
    struct cq_proxy *_Atomic proxy;
    atomic_bool is_closed; /* though windows or requests may still refer to it */

    struct cq_gpu *gpu; /* this rank's, or NULL */
    bool has_streams;   /* all ranks have a GPU, and these can work together; else see why_no_streams */
    struct cq_reach reach;
    size_t multiprocessors;
    struct cq_streams streams;
    cliq_comm *twin; /* on which a relay makes its calls */
    /* Blocking and background calls on device memory, made when first needed. They have their own series, so
     * that a call on a stream never waits for one. */
    struct cq_streams *blocking;
    bool blocks_through_host;
    char why_no_streams[CQ_MESSAGE_MAX];

    uint64_t world;   /* random; the same for all that descend from one communicator */
    int *world_rank;  /* by rank; NULL in a world */
    uint64_t salt[2]; /* random and shared, to name subsets by */

    _Atomic unsigned references; /* the user's, and one for each window and request */
    _Atomic unsigned requests;
    pthread_mutex_t lock;     /* for the rest */
    struct cliq_win *retired; /* freed windows that stream calls or graphs may still use */
    struct cq_scaled_sum *scaled_sums;
};

/* Where a communicator comes from; all zero for a world on one host. */
struct cq_descent {
    const cliq_comm *parent;
    const int *members;       /* each rank's in the parent */
    struct cq_spread *spread; /* which the communicator takes over */
};

/* Collective. The seat is that among this host's ranks. `own` is this rank's status so far: even after an
 * error it joins, so that the others learn of it. */
cliq_status cq_comm_create(const struct cq_seat *seat, const cliq_options *options, struct cq_descent descent,
                           cliq_status own, cliq_comm **result);
/* The same for a seat among all ranks, which may be on several hosts. */
cliq_status cq_comm_create_world(const struct cq_seat *seat, const cliq_options *options, cliq_status own,
                                 cliq_comm **result);
cliq_status cq_comm_create_child(const struct cq_seat *seat, const cliq_options *options,
                                 struct cq_descent descent, cliq_comm **result);
/* Tells the other hosts why this host's ranks could not meet, and returns that. */
cliq_status cq_spread_pass_on(struct cq_spread *spread, const struct cq_seat *seat, cliq_status verdict);
void cq_spread_destroy(struct cq_spread *spread);
cliq_status cq_id_create(bool spans_hosts, cliq_id *packed);

/* The library's own collective calls: the first begins one, and the others are its steps, on all hosts. */
cliq_status cq_comm_begin(cliq_comm *comm, struct cq_signature call);
cliq_status cq_comm_agree(cliq_comm *comm, cliq_status own);
/* Spreads a verdict that this host's ranks share. */
cliq_status cq_comm_share_verdict(cliq_comm *comm, cliq_status verdict);
/* As cq_gather_small. */
cliq_status cq_comm_gather(cliq_comm *comm, const void *own, size_t bytes, void *all);

/* A rank's place among this host's, or CQ_NOBODY if it has none. */
static inline int cq_local_rank(const cliq_comm *comm, int rank) {
    return rank < 0 || rank >= comm->size ? CQ_NOBODY : cq_neighbour(&comm->one_sided, rank);
}

cliq_status cq_comm_create_by_id(const cliq_id *id, int rank, int size, const cliq_options *given,
                                 cliq_comm **comm);
cliq_status cq_read_comm_options(const cliq_options *given, cliq_options *options);
/* Collective. As cliq_comm_dup, for a communicator that is still being set up. */
cliq_status cq_comm_duplicate(cliq_comm *comm, const cliq_options *options, cliq_comm **copy);
void cq_default_forget(cliq_comm *comm);
void cq_comm_release(cliq_comm *comm);
/* Whether every call on device memory that was made outside a graph has finished. */
bool cq_device_calls_are_idle(cliq_comm *comm);
/* Unmaps the retired windows that nothing needs any more. Called under the lock. */
void cq_reap_windows(cliq_comm *comm);

/* The first follows the closing of the messages. The second is called under the lock, once the keeper has
 * stopped. */
void cq_one_sided_stop(cliq_comm *comm);
void cq_one_sided_destroy(cliq_comm *comm);
/* Steps of a collective call. Sets `*reach` to the wide one if fabric handles work between all ranks. */
cliq_status cq_spread_find_reach(cliq_comm *comm, const struct cq_reach **reach);
/* This rank's RDMA ports, if it has any. */
cliq_status cq_open_adapters(cliq_comm *comm);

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
    CQ_REQUIRE(rank >= 0 && rank < comm->size, "%s is %d, but ranks go from 0 to %d", name, rank,
               comm->size - 1);
    return CLIQ_OK;
}

/* Replaces a rank by its place on this host. */
static inline cliq_status cq_check_local_rank(const cliq_comm *comm, const char *name, int *rank) {
    CQ_TRY(cq_check_rank(comm, name, *rank));
    const int local = cq_local_rank(comm, *rank);
    CQ_REQUIRE(local >= 0, "%s is %d, which shares no memory with this rank", name, *rank);
    *rank = local;
    return CLIQ_OK;
}

static inline cliq_status cq_check_seconds(double seconds) {
    CQ_REQUIRE(seconds >= 0 || seconds == CLIQ_FOREVER, "seconds is %g; give 0 or more, or CLIQ_FOREVER",
               seconds);
    return CLIQ_OK;
}

/* Copies a caller's option struct, which may be older or newer than this library's, to a zeroed `known`. */
cliq_status cq_read_options(const void *given, void *known, size_t known_size);

/* Brackets a collective. Two at once on one rank would mix their data, so the second is refused. */
CQ_INLINE cliq_status cq_collective_enter(cliq_comm *comm) {
    CQ_TRY(cq_fault_check(&comm->group));
    CQ_REQUIRE(!atomic_exchange_explicit(&comm->is_in_collective, true, memory_order_acquire),
               "another thread is in a collective on this communicator; give each thread its own");
    return CLIQ_OK;
}

CQ_INLINE cliq_status cq_collective_end(cliq_comm *comm, cliq_status status) {
    atomic_store_explicit(&comm->is_in_collective, false, memory_order_release);
    return status;
}

/* Enters a collective that runs on the calling thread, after those in the background. */
CQ_INLINE cliq_status cq_collective_begin(cliq_comm *comm) {
    CQ_TRY(cq_collective_enter(comm));
    if (CQ_UNLIKELY(atomic_load_explicit(&comm->collectives.unfinished, memory_order_acquire)))
        cq_worker_drain(&comm->collectives);
    /* Checked again, since a background call may have given up on a meeting meanwhile. */
    const cliq_status status = cq_fault_check(&comm->group);
    return status == CLIQ_OK ? CLIQ_OK : cq_collective_end(comm, status);
}
