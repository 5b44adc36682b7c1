/* Making and ending the drop-in's communicators, and their faults. */
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "nccl/job.h"

static bool has_thread(const char *name) {
    glob_t paths;
    bool has_one = false;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &paths) == 0);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        char line[32];
        FILE *file = fopen(paths.gl_pathv[i], "re");
        has_one |= file && fgets(line, sizeof line, file) && strstr(line, name);
        if (file)
            fclose(file);
    }
    globfree(&paths);
    return has_one;
}

static void await_no_thread(const char *name) {
    for (const double start = seconds_now(); has_thread(name); sleep_for(0.01))
        CHECK_THAT(seconds_now() - start < 30, "a thread %s is left", name);
}

/* ---- Making ---- */

static void forms_of_init(struct gpu_rank *g) {
    ncclComm_t comm;
    ncclConfig_t config = config_with(1);
    config.maxCTAs = 2;
    NCCL(ncclCommInitRankConfig(&comm, g->size, id_from(g, 2), g->rank, &config));
    check_members(g, comm, g->rank, 7);
    NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    INVALID(queue_word_sum(g, comm), "suspended");
    NCCL(ncclCommResume(comm));
    check_members(g, comm, g->rank, 7);
    NCCL(ncclCommFinalize(comm));
    INVALID(ncclCommFinalize(comm), "finalized");
    leave(g, comm);
    INVALID(ncclCommDestroy(comm), "destroyed");

    ncclUniqueId ids[2] = {id_from(g, 0)};
    ids[1] = id_from(g, 2);
    NCCL(ncclCommInitRankScalable(&comm, g->size, 2 - g->rank, 2, ids, NULL));
    check_members(g, comm, 2 - g->rank, 7);
    leave(g, comm);
    await_no_thread("cliq-desk"); /* of the id that was not needed */

    GIVES(ncclCommInitRank(&comm, g->rank == 1 ? 4 : 3, id_from(g, 0), g->rank), ncclInvalidUsage, "size");
    CHECK(!comm);
    keep_in_step(g); /* the id's maker must live to tell all */
}

TEST(every_form_of_init_between_processes) {
    RUN_GPU(3, forms_of_init);
}

/* Rank 1 starts each step only once rank 0 has seen it in progress. */
static void without_blocking(struct gpu_rank *g) {
    ncclComm_t comm;
    ncclComm_t part;
    ncclConfig_t config = config_with(0);
    const ncclUniqueId id = id_from(g, 0);
    if (g->rank == 1)
        keep_in_step(g);
    GIVES(ncclCommInitRankConfig(&comm, 2, id, g->rank, &config), ncclInProgress);
    if (g->rank == 0) {
        GIVES(async_error(comm), ncclInProgress);
        INVALID(queue_word_sum(g, comm), "not ready");
        keep_in_step(g);
    }
    NCCL(await_change(comm, ncclInProgress));
    check_members(g, comm, g->rank, 3);

    if (g->rank == 1)
        keep_in_step(g);
    GIVES(ncclCommSplit(comm, 0, -g->rank, &part, NULL), ncclInProgress);
    if (g->rank == 0) {
        CHECK(async_error(comm) == ncclInProgress && async_error(part) == ncclInProgress);
        keep_in_step(g);
    }
    NCCL(await_change(comm, ncclInProgress));
    check_members(g, part, 1 - g->rank, 3);
    GIVES(ncclCommFinalize(part), ncclInProgress);
    NCCL(await_change(part, ncclInProgress));
    leave(g, part);
    leave(g, comm);

    GIVES(ncclCommInitRankConfig(&comm, 2, id_from(g, 0), 0, &config), ncclInProgress);
    GIVES(await_change(comm, ncclInProgress), ncclInvalidUsage, "two callers");
    keep_in_step(g);
    NCCL(ncclCommAbort(comm));
}

TEST(init_and_split_without_blocking_between_processes) {
    RUN_GPU(2, without_blocking);
}

static void families(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    ncclComm_t parts[2];
    NCCL(ncclGroupStart());
    NCCL(ncclCommSplit(comm, g->rank % 2, -g->rank, &parts[0], NULL));
    NCCL(ncclCommSplit(comm, g->rank == 1 ? NCCL_SPLIT_NOCOLOR : 7, 0, &parts[1], NULL));
    NCCL(ncclGroupEnd());
    check_members(g, parts[0], g->rank < 2, g->rank % 2 ? 10 : 5);
    leave(g, parts[0]);
    CHECK(!parts[1] == (g->rank == 1));
    if (parts[1])
        check_members(g, parts[1], g->rank - (g->rank > 1), 13);
    leave(g, parts[1]);

    /* Half of the ranks leave the others out, and then take them in again. */
    ncclComm_t half = NULL;
    ncclComm_t grown;
    ncclUniqueId id = {{0}};
    if (g->rank >= 2) {
        INVALID(ncclCommShrink(comm, (int[]){2, 3}, 2, &half, NULL, 0), "caller");
        NCCL(ncclCommShrink(comm, (int[]){1, 0}, 2, &half, NULL, 0));
        check_members(g, half, g->rank - 2, 12);
    }
    if (g->rank == 3)
        NCCL(ncclCommGetUniqueId(half, &id));
    OK(cliq_broadcast(g->comm, &id, sizeof id, CLIQ_BYTE, 3, CLIQ_NOW));
    NCCL(ncclCommGrow(half, 4, g->rank == 2 ? NULL : &id, half ? -1 : g->rank + 2, &grown, NULL));
    check_members(g, grown, (g->rank + 2) % 4, 15);
    check_members(g, comm, g->rank, 15);
    leave(g, grown);
    leave(g, half);
    leave(g, comm);
}

TEST(split_shrink_and_grow_between_processes) {
    RUN_GPU(4, families);
}

/* ---- One thread for all ranks ---- */

enum { DRIVEN = 3 };

static void drive(struct gpu_rank *ranks, ncclComm_t *comms, const int *ordinals) {
    for (int rank = 0; rank < DRIVEN; rank++) {
        CUDA(cudaSetDevice(ordinals[rank]));
        fill(&ranks[rank], ranks[rank].memory, 1 << rank, 1);
    }
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < DRIVEN; rank++)
        NCCL(queue_word_sum(&ranks[rank], comms[rank]));
    NCCL(ncclGroupEnd());
    for (int rank = 0; rank < DRIVEN; rank++)
        NCCL(ncclCommDestroy(comms[rank]));
    for (int rank = 0; rank < DRIVEN; rank++) {
        CUDA(cudaSetDevice(ordinals[rank]));
        check_filled(&ranks[rank], ranks[rank].memory, 7, 1);
    }
}

static void one_thread(struct gpu_rank *g) {
    struct gpu_rank ranks[DRIVEN] = {{0}};
    ncclComm_t comms[DRIVEN];
    ncclComm_t copies[DRIVEN];
    int ordinals[DRIVEN];
    int count;
    const ncclUniqueId id = id_from(g, 0);
    CUDA(cudaGetDeviceCount(&count));
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < DRIVEN; rank++) {
        CUDA(cudaSetDevice(ordinals[rank] = (rank + 1) % count));
        CUDA(cudaStreamCreateWithFlags(&ranks[rank].stream, cudaStreamNonBlocking));
        NCCL(ncclMemAlloc((void **)&ranks[rank].memory, 4));
        NCCL(ncclCommInitRank(&comms[rank], DRIVEN, id, rank));
    }
    NCCL(ncclGroupEnd());
    NCCL(ncclGroupStart());
    for (int rank = 0; rank < DRIVEN; rank++)
        NCCL(ncclCommSplit(comms[rank], 0, 0, &copies[rank], NULL));
    NCCL(ncclGroupEnd());
    drive(ranks, comms, ordinals);
    drive(ranks, copies, ordinals);
    NCCL(ncclCommInitAll(comms, DRIVEN, ordinals));
    drive(ranks, comms, ordinals);

    INVALID(ncclCommInitAll(comms, 2, (int[]){0, count}), "sees");
    CHECK(!comms[0] && !comms[1]);
    for (int rank = 0; rank < DRIVEN; rank++) {
        CUDA(cudaStreamDestroy(ranks[rank].stream));
        NCCL(ncclMemFree(ranks[rank].memory));
    }
    CUDA(cudaSetDevice(0));
}

TEST(one_thread_drives_all_ranks) {
    RUN_GPU(1, one_thread);
}

/* ---- Ending ---- */

static void destroy_at_once(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    fill(g, g->memory, 1 << g->rank, 1);
    if (g->rank == 1)
        delay(g->stream, 300);
    NCCL(queue_word_sum(g, comm));
    NCCL(ncclCommDestroy(comm));
    check_filled(g, g->memory, 3, 1);

    comm = join(g);
    check_members(g, comm, g->rank, 3);
    keep_in_step(g);
    if (g->rank == 0)
        NCCL(ncclCommAbort(comm));
    keep_in_step(g);
    if (g->rank == 1) { /* an idle rank's abort is no fault until it is needed */
        NCCL(async_error(comm));
        if (queue_word_sum(g, comm) != ncclRemoteError)
            GIVES(settle(g, comm), ncclRemoteError, "rank 0");
        NCCL(ncclCommDestroy(comm));
    }
}

TEST(destroy_lets_calls_finish_between_processes) {
    RUN_GPU(2, destroy_at_once);
}

static void *abort_soon(void *comms) {
    sleep_for(0.1);
    NCCL(ncclGroupStart());
    for (ncclComm_t *comm = comms; *comm; comm++)
        NCCL(ncclCommAbort(*comm));
    NCCL(ncclGroupEnd());
    return NULL;
}

/* Rank 1 never makes its calls, and the one that is aborted first waits behind the other. */
static void abort_from_a_thread(struct gpu_rank *g) {
    ncclComm_t comms[3] = {join(g)};
    comms[1] = join(g);
    if (g->rank == 0) {
        pthread_t thread;
        NCCL(queue_word_sum(g, comms[1]));
        NCCL(queue_word_sum(g, comms[0]));
        CHECK(pthread_create(&thread, NULL, abort_soon, comms) == 0);
        CUDA(cudaStreamSynchronize(g->stream));
        CHECK(pthread_join(thread, NULL) == 0);
        INVALID(queue_word_sum(g, comms[0]), "aborted");
    }
    for (int i = 0; g->rank == 1 && i < 2; i++) {
        GIVES(await_change(comms[i], ncclSuccess), ncclRemoteError, "rank 0", "ncclCommAbort");
        NCCL(ncclCommAbort(comms[i]));
    }
    keep_in_step(g);
}

TEST(abort_from_another_thread_ends_calls_between_processes) {
    RUN_GPU(2, abort_from_a_thread);
}

static void *abort_once_it_exists(void *comm) {
    while (!__atomic_load_n((ncclComm_t *)comm, __ATOMIC_ACQUIRE))
        sleep_for(0.001);
    NCCL(ncclCommAbort(*(ncclComm_t *)comm));
    return NULL;
}

/* The other rank comes only after the abort, and so lets the set-up end that was left behind. */
static void abort_in_set_up(struct gpu_rank *g) {
    for (int blocking = 0; blocking <= 1; blocking++) {
        ncclComm_t comm = NULL;
        ncclComm_t late;
        ncclConfig_t config = config_with(blocking);
        pthread_t thread;
        const ncclUniqueId id = id_from(g, 0);
        CHECK(pthread_create(&thread, NULL, abort_once_it_exists, &comm) == 0);
        GIVES(ncclCommInitRankConfig(&comm, 2, id, 0, &config), blocking ? ncclRemoteError : ncclInProgress);
        CHECK(pthread_join(thread, NULL) == 0);
        if (ncclCommInitRank(&late, 2, id, 1) == ncclSuccess && queue_word_sum(g, late) == ncclSuccess)
            GIVES(settle(g, late), ncclRemoteError, "rank 0");
        NCCL(ncclCommAbort(late));
    }
    await_no_thread("cliq-nccl");
}

TEST(abort_ends_an_init) {
    RUN_GPU(1, abort_in_set_up);
}

static void revoking(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    ncclComm_t part;
    if (g->rank == 0)
        NCCL(queue_word_sum(g, comm));
    keep_in_step(g);
    INVALID(ncclCommRevoke(comm, 1), "flags");
    NCCL(ncclCommRevoke(comm, 0));
    NCCL(settle(g, comm));
    INVALID(queue_word_sum(g, comm), "revoked");
    INVALID(ncclCommFinalize(comm), "revoked");
    NCCL(ncclCommSplit(comm, g->rank == 1, 0, &part, NULL));
    check_members(g, part, g->rank / 2, g->rank == 1 ? 2 : 5);
    leave(g, part);
    leave(g, comm);
}

TEST(a_revoked_communicator_can_be_split_between_processes) {
    RUN_GPU(3, revoking);
}

/* ---- Faults ---- */

static void surviving(struct gpu_rank *g) {
    const int flags = *(int *)g->data;
    ncclComm_t comm = join(g);
    ncclComm_t rest;
    /* The job's own communicator would fail at the death, so it goes first. */
    OK(cliq_comm_free(g->comm));
    g->comm = g->self->comm = NULL;
    if (g->rank == 1) {
        sleep_for(0.2);
        raise(SIGKILL);
    }
    /* With the flag, a survivor stops the others' calls, perhaps before they are made. */
    if (queue_word_sum(g, comm) == ncclSuccess && !flags)
        GIVES(settle(g, comm), ncclRemoteError, "rank 1");
    NCCL(ncclCommShrink(comm, (int[]){1}, 1, &rest, NULL, flags));
    NCCL(async_error(comm)); /* PyTorch waits for this */
    check_members(g, rest, g->rank / 2, 5);
    NCCL(ncclCommDestroy(comm));
    NCCL(ncclCommDestroy(rest));
}

TEST(survivors_shrink_between_processes) {
    for (int flags = 0; flags <= NCCL_SHRINK_ABORT; flags++)
        RUN_GPU(3, surviving, .victims = 2, .data = &flags);
}

static void disagreeing(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    if (ncclAllReduce(g->memory, g->memory, 409600 - 2 * (size_t)g->rank, ncclInt8, ncclSum, comm,
                      g->stream) == ncclSuccess)
        GIVES(ncclCommFinalize(comm), ncclInvalidUsage, "409600", "409598");
    GIVES(async_error(comm), ncclInvalidUsage, "409600", "409598");
    leave(g, comm);
}

TEST(calls_that_differ_are_an_error_between_processes) {
    RUN_GPU(2, disagreeing);
}
