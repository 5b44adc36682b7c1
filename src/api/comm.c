/* Making, watching and freeing communicators. */
#include "api/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/grouping.h"
#include "base/log.h"
#include "base/machine.h"
#include "boot/ending.h"
#include "boot/launcher.h"

cliq_status cq_read_comm_options(const cliq_options *given, cliq_options *options) {
    CQ_TRY(cq_read_options(given, options, sizeof *options));
    CQ_REQUIRE(options->timeout >= 0 || options->timeout == CLIQ_FOREVER,
               "options->timeout is %g; give seconds, CLIQ_FOREVER, or 0 for the default", options->timeout);
    CQ_REQUIRE(options->gpu >= CLIQ_GPU_NONE, "options->gpu is %d; give CLIQ_GPU(ordinal) or CLIQ_GPU_NONE",
               options->gpu);
    CQ_REQUIRE(!(options->flags & ~CLIQ_ACROSS_HOSTS), "options->flags is %#x; give 0 or CLIQ_ACROSS_HOSTS",
               options->flags);
    return CLIQ_OK;
}

static uint64_t choose_timeout(const cliq_options *options, const struct cq_settings *settings) {
    if (options->timeout != 0)
        return cq_span(options->timeout);
    const uint64_t setting = settings->value[CQ_SET_TIMEOUT];
    return setting ? cq_span(cq_seconds(setting)) : CQ_NEVER;
}

cliq_status cq_fail_no_streams(const cliq_comm *comm) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "the communicator cannot use a GPU or its streams: %s",
                   comm->why_no_streams);
}

bool cq_device_calls_are_idle(cliq_comm *comm) {
    return !comm->has_streams || cq_streams_are_idle(&comm->streams);
}

/* Where CLIQ_LINKS keeps them apart, threads of one context count as ranks on different hosts. The rules for
 * sharing a context bind them all the same. */
static cliq_status count_in_context(cliq_comm *comm) {
    struct cq_gpu_limits *limits = &comm->streams.limits;
    uint64_t *contexts = malloc((size_t)comm->size * sizeof *contexts);
    int count = 0;
    cliq_status status = cq_comm_agree(comm, contexts ? CLIQ_OK : cq_fail_memory("a communicator"));
    if (status == CLIQ_OK && contexts)
        status = cq_comm_gather(comm, &comm->gpu->context_id, sizeof *contexts, contexts);
    for (int rank = 0; status == CLIQ_OK && contexts && rank < comm->size; rank++)
        count += contexts[rank] == comm->gpu->context_id;
    if (count > limits->most_in_context)
        limits->most_in_context = count;
    free(contexts);
    return status;
}

static cliq_status start_relay(cliq_comm *comm) {
    if (comm->spread)
        CQ_TRY(count_in_context(comm));
    CQ_TRY(cq_comm_duplicate(comm, &(cliq_options){.gpu = CLIQ_GPU_NONE}, &comm->twin));
    comm->blocks_through_host = true;
    if (comm->spread)
        comm->twin->spread->hosts.wire_of_puts = comm->messages.wire;
    return cq_comm_agree(comm, cq_relay_start(&comm->streams, &comm->twin->host, &comm->twin->messages));
}

static cliq_status make_streams(cliq_comm *comm) {
    CQ_TRY(cq_reach_create(&comm->reach, &comm->mailbox, comm->gpu));
    const cliq_status verdict = cq_streams_create(
        &comm->streams, &comm->reach,
        (struct cq_stream_options){comm->multiprocessors, false, comm->spread ? comm->size : 0});
    if (verdict != CLIQ_OK)
        cq_reach_destroy(&comm->reach);
    return verdict;
}

static cliq_status open_gpu(cliq_comm *comm, int choice, const cliq_comm *parent) {
    if (!comm->gpu && (!parent || choice != CLIQ_GPU_CURRENT))
        return cq_gpu_open(choice, &comm->gpu);
    if (!comm->gpu && (comm->gpu = parent->gpu))
        cq_gpu_retain(comm->gpu);
    return CLIQ_OK;
}

/* A GPU that the options name must work. One that merely was current may fail, which leaves all ranks with
 * host memory alone. */
static cliq_status set_up_gpu(cliq_comm *comm, int choice, const cliq_comm *parent) {
    struct cq_group *group = &comm->group;
    const bool is_named = choice > CLIQ_GPU_CURRENT;
    cliq_status own = open_gpu(comm, choice, parent);
    cliq_status fatal = is_named ? own : CLIQ_OK;
    if (own == CLIQ_OK && !comm->gpu)
        own = CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "it had no GPU when the communicator was made; make one current "
                                            "first (cudaSetDevice), or name one in the options");
    CQ_TRY(cq_comm_agree(comm, fatal));

    cliq_status verdict = cq_comm_agree(comm, own);
    if (verdict == CLIQ_OK) {
        verdict = make_streams(comm);
        fatal = is_named ? verdict : CLIQ_OK;
        comm->has_streams = verdict == CLIQ_OK;
        if (comm->spread) /* the other hosts may have made theirs */
            CQ_TRY(cq_comm_share_verdict(comm, verdict));
    }
    if (comm->has_streams)
        return comm->streams.plan == CQ_BY_RELAY ? start_relay(comm) : CLIQ_OK;
    snprintf(comm->why_no_streams, sizeof comm->why_no_streams, "%s", cq_error());
    cq_log(&group->seat.settings, group->rank, "no GPU collectives: %s", comm->why_no_streams);
    /* A rank that gave up on a meeting must not go on to the next. */
    return atomic_load(&group->board->abandoned_step) ? cq_fault_check(group) : cq_comm_agree(comm, fatal);
}

static cliq_status inherit_ranks(cliq_comm *comm, const struct cq_descent *descent) {
    if (!descent->parent)
        return CLIQ_OK;
    if (!(comm->world_rank = malloc((size_t)comm->size * sizeof *comm->world_rank)))
        return cq_fail_memory("a communicator");
    for (int rank = 0; rank < comm->size; rank++)
        comm->world_rank[rank] = cliq_world_rank(descent->parent, descent->members[rank]);
    return CLIQ_OK;
}

static cliq_status set_up_family(cliq_comm *comm, const struct cq_descent *descent) {
    cliq_status own = inherit_ranks(comm, descent);
    if (own == CLIQ_OK && comm->rank == 0)
        own = cq_random_bytes(comm->salt, sizeof comm->salt);
    CQ_TRY(cq_comm_agree(comm, own));
    const struct cq_call sharing = {comm->group.call,  (char *)comm->salt, (char *)comm->salt,
                                    sizeof comm->salt, .type = CLIQ_BYTE,  CLIQ_BOR};
    CQ_TRY(comm->spread ? cq_hosts_allreduce(&comm->spread->hosts, &sharing, true)
                        : cq_host_allreduce(&comm->host, &sharing));
    comm->world = descent->parent ? descent->parent->world : comm->salt[0];
    return CLIQ_OK;
}

/* The wire comes first, so that a host that fails can tell the others. */
static cliq_status set_up_links(cliq_comm *comm) {
    struct cq_spread *spread = comm->spread;
    struct cq_group *group = &comm->group;
    cliq_status own = cq_mailbox_open(&comm->mailbox, group);
    if (!spread) {
        CQ_TRY(cq_host_create(&comm->host, &comm->mailbox, own));
        return cq_messages_create(&comm->messages, &comm->mailbox, &comm->host.remote, comm->host.set->stream,
                                  comm->host.stream_from);
    }
    if ((own = cq_wire_make_pipes(&spread->pipes, &comm->mailbox, own)) == CLIQ_OK)
        own = cq_open_adapters(comm);
    if (own != CLIQ_OK) /* before anything else can overwrite the message */
        cq_raise(group, own, comm->rank, 0, "%s", cq_error());
    const cliq_status wired =
        cq_wire_create(group, &spread->id, comm->rank, comm->size,
                       (struct cq_wire_means){spread->cards, spread->port, &spread->adapters, &spread->pipes},
                       &comm->messages.wire);
    comm->one_sided.wire = spread->hosts.wire_of_puts = comm->messages.wire;
    const cliq_status verdict = cq_host_create(&comm->host, &comm->mailbox, wired == CLIQ_OK ? own : wired);
    if (verdict != CLIQ_OK)
        return cq_raise(group, verdict, comm->rank, 0, "%s", cq_error());
    comm->host.hosts = &spread->hosts;
    spread->hosts.host = &comm->host;
    spread->hosts.engine =
        (struct cq_engine){group, comm->messages.wire, comm->host.set, spread->hosts.engine.piece};
    return cq_hosts_begin(&spread->hosts, group->call);
}

static cliq_status set_up(cliq_comm *comm, const cliq_options *options, const struct cq_descent *descent) {
    const cliq_comm *parent = descent->parent;
    cq_call_begin(&comm->group, cq_signature(CQ_SET_UP, 0, 0, 0));
    if (comm->spread) /* to choose the nearest card; if it fails, so will the later try, which counts */
        open_gpu(comm, options->gpu, parent);
    cliq_status status = set_up_links(comm);
    if (status == CLIQ_OK)
        status = set_up_family(comm, descent);
    /* A child's ranks learn of a death or a shortage through its parent, and may have left the child long
     * since. */
    const bool knows_alone = !parent || status == CLIQ_ERR_ARGUMENT || status == CLIQ_ERR_UNSUPPORTED ||
                             status == CLIQ_ERR_MISMATCH;
    if (comm->messages.wire && (status == CLIQ_OK || knows_alone))
        cq_wire_end_set_up(comm->messages.wire);
    CQ_TRY(status);
    comm->multiprocessors =
        options->multiprocessors || !parent ? options->multiprocessors : parent->multiprocessors;
    return set_up_gpu(comm, options->gpu, parent);
}

static void close_comm(cliq_comm *comm) {
    if (comm->has_streams)
        cq_streams_drain(&comm->streams);
    if (comm->group.board)
        cq_group_leave(&comm->group); /* ends the wait of a collective in the background */
    cq_messages_close(&comm->messages);
    cq_one_sided_stop(comm);
    cq_worker_stop(&comm->collectives);
    cq_worker_stop(&comm->callbacks);
    if (comm->has_streams && comm->callbacks.has_thread) /* one may have queued a call just before leaving */
        cq_streams_drain(&comm->streams);

    cq_reach_stop_kernels(&comm->reach);
    cq_proxy_stop(comm->proxy);
    cq_keeper_stop(&comm->group);
    pthread_mutex_lock(&comm->lock);
    if (comm->blocking)
        cq_streams_destroy(comm->blocking);
    free(comm->blocking);
    if (comm->has_streams) {
        cq_streams_destroy(&comm->streams);
        cq_reach_destroy(&comm->reach);
    }
    comm->has_streams = false;
    cq_one_sided_destroy(comm);
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);

    cq_group_close(&comm->group);
    cq_messages_destroy(&comm->messages);
    cq_mailbox_close(&comm->mailbox);
    cq_host_destroy(&comm->host);
    if (comm->spread) { /* windows may outlive this, and need the rest */
        cq_port_release(comm->spread->port);
        comm->spread->port = NULL;
    }
    if (comm->twin)
        close_comm(comm->twin);
    cq_comm_release(comm);
}

void cq_comm_release(cliq_comm *comm) {
    if (--comm->references > 0)
        return;
    cq_gpu_release(comm->gpu);
    cq_directory_destroy(&comm->windows);
    cq_spread_destroy(comm->spread);
    free(comm->world_rank);
    free(comm->scaled_sums);
    free(comm);
}

cliq_status cq_comm_create(const struct cq_seat *seat, const cliq_options *options, struct cq_descent descent,
                           cliq_status own, cliq_comm **result) {
    cliq_comm *comm = malloc(sizeof *comm);
    if (!comm) {
        struct cq_group spare;
        const cliq_status verdict = cq_group_join(&spare, seat, cq_fail_memory("a communicator"));
        cq_spread_destroy(descent.spread);
        return verdict;
    }
    *comm = (cliq_comm){.rank = descent.spread ? descent.spread->hosts.map.rank : seat->rank,
                        .size = descent.spread ? descent.spread->hosts.map.size : seat->size,
                        .spread = descent.spread,
                        .collectives = CQ_IDLE_WORKER,
                        .callbacks = CQ_IDLE_WORKER,
                        .windows = CQ_EMPTY_DIRECTORY,
                        .one_sided = {&comm->group, .map = descent.spread ? &descent.spread->hosts.map : NULL,
                                      .notices = CQ_NO_REGION, .sending = PTHREAD_MUTEX_INITIALIZER,
                                      .lock = PTHREAD_MUTEX_INITIALIZER},
                        .references = 1,
                        .lock = PTHREAD_MUTEX_INITIALIZER};
    comm->one_sided.rank = comm->rank;
    cliq_status verdict = cq_group_join(&comm->group, seat, own);
    if (verdict == CLIQ_OK)
        verdict = set_up(comm, options, &descent);
    else if (descent.spread && !descent.parent)
        verdict = cq_spread_pass_on(descent.spread, seat, verdict);
    if (verdict == CLIQ_OK)
        *result = comm;
    else
        close_comm(comm);
    return verdict;
}

static cliq_status create(struct cq_seat *seat, const cliq_options *options, cliq_status own,
                          cliq_comm **result) {
    seat->timeout = choose_timeout(options, &seat->settings);
    return cq_comm_create_world(seat, options, own, result);
}

static cliq_status init(const cliq_options *given, cliq_comm **world) {
    cliq_options options;
    struct cq_seat seat = {0};
    CQ_REQUIRE(world, "world is NULL");
    *world = NULL;
    CQ_TRY(cq_read_comm_options(given, &options));
    const cliq_status own = cq_settings_read(&seat.settings);
    seat.timeout = choose_timeout(&options, &seat.settings);
    CQ_TRY(cq_launcher_find_seat(&seat));
    return create(&seat, &options, own, world);
}

cliq_status cliq_init(const cliq_options *options, cliq_comm **world) {
    return CQ_RESULT(init(options, world));
}

cliq_status cq_id_create(bool spans_hosts, cliq_id *packed) {
    struct cq_id id;
    struct cq_venue venue = {0};
    CQ_TRY(cq_id_random(&id));
    if (spans_hosts)
        CQ_TRY(cq_desk_open(&id, false, &venue));
    cq_id_pack(&id, &venue, packed);
    return CLIQ_OK;
}

static cliq_status id_create(const cliq_options *given, cliq_id *packed) {
    cliq_options options;
    CQ_REQUIRE(packed, "id is NULL");
    CQ_TRY(cq_read_comm_options(given, &options));
    return cq_id_create(options.flags & CLIQ_ACROSS_HOSTS, packed);
}

cliq_status cliq_id_create(const cliq_options *options, cliq_id *id) {
    return CQ_RESULT(id_create(options, id));
}

cliq_status cq_comm_create_by_id(const cliq_id *id, int rank, int size, const cliq_options *given,
                                 cliq_comm **comm) {
    cliq_options options;
    struct cq_seat seat = {.rank = rank, .size = size};
    CQ_REQUIRE(comm, "comm is NULL");
    *comm = NULL;
    CQ_REQUIRE(id, "id is NULL");
    CQ_REQUIRE(size >= 1, "size is %d, but must be at least 1", size);
    CQ_REQUIRE(rank >= 0 && rank < size, "rank is %d, but ranks go from 0 to %d", rank, size - 1);
    CQ_TRY(cq_read_comm_options(given, &options));
    CQ_TRY(cq_id_unpack(id, &seat.id, &seat.venue));
    return create(&seat, &options, cq_settings_read(&seat.settings), comm);
}

cliq_status cliq_comm_create(const cliq_id *id, int rank, int size, const cliq_options *options,
                             cliq_comm **comm) {
    return CQ_RESULT(cq_comm_create_by_id(id, rank, size, options, comm));
}

int cliq_rank(const cliq_comm *comm) {
    return comm ? comm->rank : -1;
}

int cliq_size(const cliq_comm *comm) {
    return comm ? comm->size : -1;
}

static cliq_status comm_status(cliq_comm *comm, cliq_fault *fault) {
    CQ_REQUIRE(comm, "comm is NULL");
    const cliq_status status =
        comm->has_streams ? cq_streams_check(&comm->streams) : cq_fault_check(&comm->group);
    if (fault)
        *fault = status == CLIQ_OK ? (cliq_fault){.rank = -1} : *cq_fault(&comm->group);
    return status;
}

cliq_status cliq_comm_status(cliq_comm *comm, cliq_fault *fault) {
    return CQ_RESULT(comm_status(comm, fault));
}

static cliq_status comm_abort(cliq_comm *comm, int code, const char *reason, uint32_t flags) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(!(flags & ~CLIQ_ABORT_JOB), "flags is %#x; give 0 or CLIQ_ABORT_JOB", flags);
    cq_raise(&comm->group, CLIQ_ERR_ABORTED, comm->rank, code, "rank %d aborted with code %d%s%s", comm->rank,
             code, reason ? ": " : "", reason ? reason : "");
    return flags & CLIQ_ABORT_JOB ? cq_end_job(&comm->group, code) : CLIQ_OK;
}

cliq_status cliq_comm_abort(cliq_comm *comm, int code, const char *reason, uint32_t flags) {
    return CQ_RESULT(comm_abort(comm, code, reason, flags));
}

static cliq_status comm_free(cliq_comm *comm) {
    if (!comm)
        return CLIQ_OK;
    CQ_REQUIRE(!cq_is_worker_thread(&comm->callbacks), "a callback cannot free its own communicator");
    CQ_REQUIRE(!cq_group_holds(comm), "this thread's open group has calls on the communicator; end it first");
    cq_default_forget(comm);
    close_comm(comm);
    return CLIQ_OK;
}

cliq_status cliq_comm_free(cliq_comm *comm) {
    return CQ_RESULT(comm_free(comm));
}
