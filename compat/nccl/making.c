/* Ids, and every way to make a communicator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "handles.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(cliq_id), "an id is passed on as it is");

/* Seconds that an id's maker gets to answer when the id is not needed. */
enum { SPARE_ID_TIMEOUT = 5 };

/* ---- Ids ---- */

/* Nothing tells yet where the ranks are, so the id listens for other hosts unless the network is ruled out.
 */
static cliq_status make_id(ncclUniqueId *id) {
    const char *links = getenv("CLIQ_LINKS");
    const bool may_span = !links || strcasestr(links, "tcp") || strcasestr(links, "verbs");
    return cliq_id_create(&(cliq_options){sizeof(cliq_options), .flags = may_span ? CLIQ_ACROSS_HOSTS : 0},
                          (cliq_id *)id);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return RESULT(make_id(id));
}
PROFILED(ncclGetUniqueId);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id) {
    return RESULT(WITH(comm, IS_MADE, make_id(id)));
}
PROFILED(ncclCommGetUniqueId);

/* ---- What all ways share ---- */

static cliq_status read_config(const ncclConfig_t *given, const struct ncclComm *parent,
                               struct preferences *preferences) {
    ncclConfig_t config = {.blocking = NCCL_CONFIG_UNDEF_INT, .maxCTAs = NCCL_CONFIG_UNDEF_INT};
    if (!given && parent) {
        *preferences = parent->preferences;
        return CLIQ_OK;
    }
    if (given)
        TRY(read_versioned("config", given, &config, sizeof config));
    REQUIRE(config.blocking == NCCL_CONFIG_UNDEF_INT || config.blocking == 0 || config.blocking == 1,
            "config->blocking is %d; give 0 or 1", config.blocking);
    REQUIRE(config.maxCTAs == NCCL_CONFIG_UNDEF_INT || config.maxCTAs > 0,
            "config->maxCTAs is %d; give 1 or more", config.maxCTAs);
    long blocking = config.blocking;
    read_number("NCCL_COMM_BLOCKING", &blocking);
    *preferences = (struct preferences){blocking != 0, config.maxCTAs > 0 ? (size_t)config.maxCTAs : 0};
    return CLIQ_OK;
}

static cliq_status clear(ncclComm_t *made) {
    REQUIRE(made, "the address for the new communicator is NULL");
    *made = NULL;
    return CLIQ_OK;
}

static cliq_status make_handle(struct task *task, int ordinal, const ncclConfig_t *config) {
    struct preferences preferences;
    TRY(read_config(config, task->subject, &preferences));
    return handle_create(ordinal, preferences, &task->made);
}

static cliq_options options_of(const struct task *task) {
    return (cliq_options){sizeof(cliq_options),
                          .gpu = CLIQ_GPU(task->subject ? task->subject->ordinal : task->made->ordinal),
                          .multiprocessors = task->made ? task->made->preferences.multiprocessors : 0};
}

/* ---- From an id ---- */

static cliq_status join(struct task *task) {
    const cliq_options options = options_of(task);
    if (task->rank == 0 && debug_level() >= SHOWS_VERSION)
        fprintf(stderr, "cliq: version %s, as NCCL %d.%d.%d\n", cliq_version(), REPORTED_VERSION / 10000,
                REPORTED_VERSION / 100 % 100, REPORTED_VERSION % 100);
    cliq_comm *alone;
    /* An id's maker listens until it has been used. */
    if (task->has_spare_id &&
        cliq_comm_create(&task->spare_id, 0, 1,
                         &(cliq_options){sizeof options, SPARE_ID_TIMEOUT, CLIQ_GPU_NONE}, &alone) == CLIQ_OK)
        cliq_comm_free(alone);
    return cliq_comm_create(&task->id, task->rank, task->size, &options, &task->comm);
}

static cliq_status init(ncclComm_t *made, int size, int rank, int count, const ncclUniqueId *ids,
                        const ncclConfig_t *config) {
    struct task task = {join, .result = made, .rank = rank, .size = size};
    int ordinal;
    TRY(clear(made));
    REQUIRE(size >= 1, "the number of ranks is %d; give 1 or more", size);
    REQUIRE(rank >= 0 && rank < size, "rank is %d, but ranks go from 0 to %d", rank, size - 1);
    REQUIRE(ids, "the id is NULL");
    REQUIRE(count >= 1 && count <= size, "the number of ids is %d; give 1 to %d", count, size);
    memcpy(&task.id, ids, sizeof task.id);
    if ((task.has_spare_id = rank < count && memcmp(ids, &ids[rank], sizeof *ids) != 0))
        memcpy(&task.spare_id, &ids[rank], sizeof task.spare_id);
    TRY(current_ordinal(&ordinal));
    TRY(make_handle(&task, ordinal, config));
    return submit(&task);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    return RESULT(init(made, size, rank, 1, &id, NULL));
}
PROFILED(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return RESULT(init(made, size, rank, 1, &id, config));
}
PROFILED(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t *made, int size, int rank, int count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    return RESULT(init(made, size, rank, count, ids, config));
}
PROFILED(ncclCommInitRankScalable);

static cliq_status submit_all(ncclComm_t *made, int size, const int *ordinals) {
    struct task task = {join, .size = size};
    REQUIRE(size >= 1 && size <= CLIQ_MAX_HOST_RANKS, "the number of ranks is %d; give 1 to %d", size,
            CLIQ_MAX_HOST_RANKS);
    TRY(clear(made));
    for (int rank = 0; rank < size; rank++)
        made[rank] = NULL;
    TRY(cliq_id_create(NULL, &task.id));
    for (; task.rank < size; task.rank++) {
        const int ordinal = ordinals ? ordinals[task.rank] : task.rank;
        REQUIRE(ordinal >= 0 && ordinal < INT_MAX, "device %d of the list is %d", task.rank, ordinal);
        task.result = &made[task.rank];
        TRY(make_handle(&task, ordinal, NULL));
        TRY(submit(&task));
    }
    return CLIQ_OK;
}

ncclResult_t ncclCommInitAll(ncclComm_t *made, int size, const int *ordinals) {
    group_begin();
    return RESULT(group_end(submit_all(made, size, ordinals)));
}
PROFILED(ncclCommInitAll);

/* ---- From another communicator ---- */

static cliq_status shrink_to(const struct task *task, const int *excluded, int count, int size,
                             cliq_comm **rest) {
    const cliq_options options = options_of(task);
    TRY(cliq_comm_shrink(task->subject->comm, excluded, (size_t)count, &options, rest));
    const int missing = size - cliq_size(*rest);
    if (missing == 0)
        return CLIQ_OK;
    cliq_comm_free(*rest);
    *rest = NULL;
    return FAIL(CLIQ_ERR_PEER,
                "%d of the ranks that were to stay have died; exclude them with ncclCommShrink", missing);
}

/* A revoked communicator can still have children. In cliq it has failed, so a copy stands in for it. */
static cliq_status with_parent(struct task *task, cliq_status (*step)(struct task *, cliq_comm *)) {
    cliq_comm *copy;
    if (handle_phase(task->subject) != REVOKED)
        return step(task, task->subject->comm);
    TRY(shrink_to(task, NULL, 0, cliq_size(task->subject->comm), &copy));
    struct outcome outcome = {CLIQ_OK};
    note(&outcome, step(task, copy));
    cliq_comm_free(copy);
    return recall(&outcome);
}

static cliq_status divide(struct task *task, cliq_comm *parent) {
    const cliq_options options = options_of(task);
    return cliq_comm_split(parent, task->made ? task->color : CLIQ_NO_COLOR, task->key, &options,
                           &task->comm);
}

static cliq_status run_split(struct task *task) {
    return with_parent(task, divide);
}

static cliq_status split(ncclComm_t comm, int color, int key, ncclComm_t *made, const ncclConfig_t *config) {
    struct task task = {run_split, comm, .result = made, .color = color, .key = key};
    TRY(clear(made));
    REQUIRE(color >= NCCL_SPLIT_NOCOLOR, "color is %d; give 0 or more, or NCCL_SPLIT_NOCOLOR", color);
    if (color != NCCL_SPLIT_NOCOLOR)
        TRY(make_handle(&task, comm->ordinal, config));
    return submit(&task);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made, ncclConfig_t *config) {
    return RESULT(WITH(comm, IS_MADE, split(comm, color, key, made, config)));
}
PROFILED(ncclCommSplit);

/* `ranks` has the `size` that stay, and then the others. A subset leaves the parent working, and needs no
 * majority, so it comes first. */
static cliq_status run_shrink(struct task *task) {
    cliq_comm *parent = task->subject->comm;
    const cliq_options options = options_of(task);
    const cliq_status status =
        cliq_comm_subset(parent, task->ranks, (size_t)task->size, 0, &options, &task->comm);
    if (status == CLIQ_OK || cliq_comm_status(parent, NULL) == CLIQ_OK)
        return status;
    revoke_now(task->subject);
    cliq_comm_drain(parent, CLIQ_FOREVER);
    return shrink_to(task, task->ranks + task->size, cliq_size(parent) - task->size, task->size, &task->comm);
}

static bool is_listed(int rank, const int *ranks, int count) {
    while (count > 0 && ranks[count - 1] != rank)
        count--;
    return count > 0;
}

static cliq_status shrink(ncclComm_t comm, const int *excluded, int count, ncclComm_t *made,
                          const ncclConfig_t *config, int flags) {
    struct task task = {run_shrink, comm, .result = made};
    const int size = cliq_size(comm->comm);
    TRY(clear(made));
    REQUIRE(!(flags & ~NCCL_SHRINK_ABORT), "flags is %#x; give 0 or NCCL_SHRINK_ABORT", (unsigned)flags);
    REQUIRE(excluded && count > 0, "the list of ranks to exclude is empty");
    for (int i = 0; i < count; i++)
        REQUIRE(excluded[i] >= 0 && excluded[i] < size, "the list has %d, but ranks go from 0 to %d",
                excluded[i], size - 1);
    REQUIRE(!is_listed(cliq_rank(comm->comm), excluded, count),
            "the list has the caller; only those who stay call this");
    TRY(make_handle(&task, comm->ordinal, config));
    if (!(task.ranks = malloc((size_t)size * sizeof *task.ranks))) {
        free(task.made);
        return FAIL(CLIQ_ERR_MEMORY, "there is no memory for a list of ranks");
    }
    for (int rank = 0, last = size; rank < size; rank++)
        task.ranks[is_listed(rank, excluded, count) ? --last : task.size++] = rank;
    if (flags & NCCL_SHRINK_ABORT)
        revoke_now(comm);
    return submit(&task);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *made, ncclConfig_t *config,
                            int flags) {
    return RESULT(WITH(comm, IS_MADE, shrink(comm, excluded, count, made, config, flags)));
}
PROFILED(ncclCommShrink);

/* Any one of the old ranks has the id, and the others have zeros. */
static cliq_status share_id(struct task *task, cliq_comm *parent) {
    return cliq_allreduce(parent, &task->id, &task->id, sizeof task->id, CLIQ_BYTE, CLIQ_BOR, CLIQ_NOW);
}

static cliq_status run_grow(struct task *task) {
    TRY(with_parent(task, share_id));
    return join(task);
}

static cliq_status grow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *made,
                        const ncclConfig_t *config) {
    struct task task = {run_grow, comm, .result = made, .rank = cliq_rank(comm->comm), .size = size};
    TRY(clear(made));
    REQUIRE(rank == -1, "rank is %d; the ranks of comm give -1", rank);
    REQUIRE(size > cliq_size(comm->comm), "the number of ranks is %d, but comm has %d already", size,
            cliq_size(comm->comm));
    if (id)
        memcpy(&task.id, id, sizeof task.id);
    TRY(make_handle(&task, comm->ordinal, config));
    return submit(&task);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *made,
                          ncclConfig_t *config) {
    return RESULT(comm ? WITH(comm, IS_MADE, grow(comm, size, id, rank, made, config))
                       : init(made, size, rank, 1, id, config));
}
PROFILED(ncclCommGrow);
