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
    CQ_REQUIRE(options->flags == 0, "options->flags is %#x, but no flags exist", options->flags);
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

static cliq_status start_relay(cliq_comm *comm) {
    CQ_TRY(cq_comm_duplicate(comm, &(cliq_options){.gpu = CLIQ_GPU_NONE}, &comm->twin));
    comm->blocks_through_host = true;
    return cq_agree(&comm->group, cq_relay_start(&comm->streams, &comm->twin->host, &comm->twin->messages));
}

static cliq_status make_streams(cliq_comm *comm) {
    CQ_TRY(cq_reach_create(&comm->reach, &comm->mailbox, comm->gpu));
    const cliq_status verdict =
        cq_streams_create(&comm->streams, &comm->reach, (struct cq_stream_options){comm->multiprocessors});
    if (verdict != CLIQ_OK)
        cq_reach_destroy(&comm->reach);
    return verdict;
}

/* A GPU that the options name must work. One that merely was current may fail, which leaves all ranks with
 * host memory alone. */
static cliq_status set_up_gpu(cliq_comm *comm, int choice, const cliq_comm *parent) {
    struct cq_group *group = &comm->group;
    const bool is_named = choice > CLIQ_GPU_CURRENT;
    cliq_status own = CLIQ_OK;
    if (!parent || choice != CLIQ_GPU_CURRENT)
        own = cq_gpu_open(choice, &comm->gpu);
    else if ((comm->gpu = parent->gpu))
        cq_gpu_retain(comm->gpu);
    cliq_status fatal = is_named ? own : CLIQ_OK;
    if (own == CLIQ_OK && !comm->gpu)
        own = CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "it had no GPU when the communicator was made; make one current "
                                            "first (cudaSetDevice), or name one in the options");
    CQ_TRY(cq_agree(group, fatal));

    cliq_status verdict = cq_agree(group, own);
    if (verdict == CLIQ_OK) {
        verdict = make_streams(comm);
        fatal = is_named ? verdict : CLIQ_OK;
    }
    comm->has_streams = verdict == CLIQ_OK;
    if (comm->has_streams)
        return comm->streams.plan == CQ_BY_RELAY ? start_relay(comm) : CLIQ_OK;
    snprintf(comm->why_no_streams, sizeof comm->why_no_streams, "%s", cq_error());
    cq_log(&group->seat.settings, group->rank, "no GPU collectives: %s", comm->why_no_streams);
    /* A rank that gave up on a meeting must not go on to the next. */
    return atomic_load(&group->board->abandoned_step) ? cq_fault_check(group) : cq_agree(group, fatal);
}

static cliq_status set_up_family(cliq_comm *comm, const cliq_comm *parent) {
    struct {
        uint64_t salt[2];
        int64_t world_rank;
    } own = {.world_rank = parent ? parent->world_rank[parent->group.rank] : comm->group.rank},
      all[CQ_MAX_RANKS];
    CQ_TRY(cq_agree(&comm->group, cq_random_bytes(own.salt, sizeof own.salt)));
    CQ_TRY(cq_gather_small(&comm->group, &own, sizeof own, all));
    for (int rank = 0; rank < comm->group.size; rank++)
        comm->world_rank[rank] = (int)all[rank].world_rank;
    memcpy(comm->salt, all[0].salt, sizeof comm->salt);
    comm->world = parent ? parent->world : comm->salt[0];
    return CLIQ_OK;
}

static cliq_status set_up(cliq_comm *comm, const cliq_options *options, const cliq_comm *parent) {
    cq_call_begin(&comm->group, cq_signature(CQ_SET_UP, 0, 0, 0));
    CQ_TRY(cq_host_create(&comm->host, &comm->mailbox, cq_mailbox_open(&comm->mailbox, &comm->group)));
    CQ_TRY(
        cq_messages_create(&comm->messages, &comm->mailbox, comm->host.set->stream, comm->host.stream_from));
    CQ_TRY(set_up_family(comm, parent));
    comm->multiprocessors =
        options->multiprocessors || !parent ? options->multiprocessors : parent->multiprocessors;
    return set_up_gpu(comm, options->gpu, parent);
}

static void close_comm(cliq_comm *comm) {
    if (comm->has_streams)
        cq_streams_drain(&comm->streams);
    if (comm->group.board)
        cq_group_leave(&comm->group); /* ends the wait of a collective in the background */
    cq_worker_stop(&comm->collectives);
    cq_messages_close(&comm->messages);
    cq_worker_stop(&comm->callbacks);
    if (comm->has_streams && comm->callbacks.has_thread) /* one may have queued a call just before leaving */
        cq_streams_drain(&comm->streams);

    cq_reach_stop_kernels(&comm->reach);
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
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);

    cq_group_close(&comm->group);
    cq_messages_destroy(&comm->messages);
    cq_mailbox_close(&comm->mailbox);
    cq_host_destroy(&comm->host);
    if (comm->twin)
        close_comm(comm->twin);
    cq_comm_release(comm);
}

void cq_comm_release(cliq_comm *comm) {
    if (--comm->references > 0)
        return;
    cq_gpu_release(comm->gpu);
    cq_directory_destroy(&comm->windows);
    free(comm->scaled_sums);
    free(comm);
}

cliq_status cq_comm_create(const struct cq_seat *seat, const cliq_options *options, const cliq_comm *parent,
                           cliq_status own, cliq_comm **result) {
    cliq_comm *comm = malloc(sizeof *comm);
    if (!comm) {
        struct cq_group spare;
        return cq_group_join(&spare, seat, cq_fail_memory("a communicator"));
    }
    *comm = (cliq_comm){.collectives = CQ_IDLE_WORKER,
                        .callbacks = CQ_IDLE_WORKER,
                        .windows = CQ_EMPTY_DIRECTORY,
                        .references = 1,
                        .lock = PTHREAD_MUTEX_INITIALIZER};
    cliq_status verdict = cq_group_join(&comm->group, seat, own);
    if (verdict == CLIQ_OK)
        verdict = set_up(comm, options, parent);
    if (verdict == CLIQ_OK)
        *result = comm;
    else
        close_comm(comm);
    return verdict;
}

static cliq_status create(struct cq_seat *seat, const cliq_options *options, cliq_status own,
                          cliq_comm **result) {
    if (seat->size > CQ_MAX_RANKS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "size is %d, but a communicator has at most %d ranks on a host",
                       seat->size, CQ_MAX_RANKS);
    seat->timeout = choose_timeout(options, &seat->settings);
    if (own == CLIQ_OK && seat->size > 1 && !(seat->settings.value[CQ_SET_LINKS] & CQ_LINK_SHM))
        own = CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "CLIQ_LINKS leaves out shm, the only link that this version has");
    return cq_comm_create(seat, options, NULL, own, result);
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

static cliq_status id_create(const cliq_options *given, cliq_id *packed) {
    cliq_options options;
    struct cq_id id;
    CQ_REQUIRE(packed, "id is NULL");
    CQ_TRY(cq_read_comm_options(given, &options));
    CQ_TRY(cq_id_random(&id));
    cq_id_pack(&id, packed);
    return CLIQ_OK;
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
    CQ_TRY(cq_id_unpack(id, &seat.id));
    return create(&seat, &options, cq_settings_read(&seat.settings), comm);
}

cliq_status cliq_comm_create(const cliq_id *id, int rank, int size, const cliq_options *options,
                             cliq_comm **comm) {
    return CQ_RESULT(cq_comm_create_by_id(id, rank, size, options, comm));
}

int cliq_rank(const cliq_comm *comm) {
    return comm ? comm->group.rank : -1;
}

int cliq_size(const cliq_comm *comm) {
    return comm ? comm->group.size : -1;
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
    cq_raise(&comm->group, CLIQ_ERR_ABORTED, comm->group.rank, code, "rank %d aborted with code %d%s%s",
             comm->group.rank, code, reason ? ": " : "", reason ? reason : "");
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
