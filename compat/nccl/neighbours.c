/* Neighbours are ranks of one communicator in one process and on one GPU. If one has queued a call, another's
 * cudaDeviceSynchronize or cudaFree waits for that, and so never gets to make the matching call. Programs
 * written for a GPU to each rank do this freely, and NCCL lets a call wait for other threads. So neighbours
 * meet before they queue, and again after.
 *
 * Each counts the calls that it shares with each other rank, at every stage, under handles_lock. A pattern of
 * calls that cannot meet this way costs each rank twice FIRST_PATIENCE, after which it hardly waits. */
#include <sched.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "handles.h"

#define FIRST_PATIENCE 2.0 /* seconds */
#define YIELDING_TIME 1e-3

static ncclComm_t all_listed;

static bool are_neighbours(const struct ncclComm *a, const struct ncclComm *b) {
    return a != b && a->place.key == b->place.key && a->ordinal == b->ordinal;
}

cliq_status neighbours_find(ncclComm_t handle, cliq_comm *comm) {
    struct place *place = &handle->place;
    if (getrandom(&place->key, sizeof place->key, 0) != sizeof place->key)
        return FAIL(CLIQ_ERR_SYSTEM, "getrandom failed: %m");
    TRY(cliq_broadcast(comm, &place->key, 1, CLIQ_U64, 0, CLIQ_NOW));
    pthread_mutex_lock(&handles_lock);
    *place = (struct place){place->key, all_listed, cliq_rank(comm), .patience = FIRST_PATIENCE};
    all_listed = handle;
    pthread_mutex_unlock(&handles_lock);
    TRY(cliq_barrier(comm, CLIQ_NOW));

    pthread_mutex_lock(&handles_lock);
    ncclComm_t other = all_listed;
    while (other && !are_neighbours(handle, other))
        other = other->place.next;
    if (other)
        place->shared_calls = calloc((size_t)cliq_size(comm), sizeof *place->shared_calls);
    pthread_mutex_unlock(&handles_lock);
    return !other || place->shared_calls ? CLIQ_OK
                                         : FAIL(CLIQ_ERR_MEMORY, "there is no memory for a communicator");
}

void neighbours_forget(ncclComm_t handle) {
    pthread_mutex_lock(&handles_lock);
    ncclComm_t *link = &all_listed;
    while (*link && *link != handle)
        link = &(*link)->place.next;
    if (*link)
        *link = handle->place.next;
    pthread_mutex_unlock(&handles_lock);
    free(handle->place.shared_calls);
}

void neighbours_note(ncclComm_t handle, int peer) {
    for (int rank = 0; handle->place.shared_calls && rank < cliq_size(handle->comm); rank++)
        handle->place.shared_calls[rank][NOTED] += peer == rank || peer == CLIQ_ALL_RANKS;
}

void neighbours_advance(ncclComm_t handle, enum stage from, enum stage to) {
    struct place *place = &handle->place;
    if (!place->shared_calls)
        return;
    pthread_mutex_lock(&handles_lock);
    place->caller = gettid();
    for (int rank = 0; rank < cliq_size(handle->comm); rank++)
        place->shared_calls[rank][to] = place->shared_calls[rank][from];
    pthread_mutex_unlock(&handles_lock);
}

/* A neighbour that this very thread drives cannot catch up meanwhile. One that has arrived may itself be
 * waiting for a third, as in a ring. */
static bool lacks_a_neighbour(ncclComm_t handle, enum stage stage, pid_t caller, uint64_t search) {
    struct place *own = &handle->place;
    own->latest_search = search;
    for (ncclComm_t other = all_listed; other; other = other->place.next) {
        const struct place *theirs = &other->place;
        if (!are_neighbours(handle, other) || other->phase != OPEN || theirs->caller == caller)
            continue;
        const uint64_t needed = own->shared_calls[theirs->rank][ARRIVED];
        const uint64_t *has = theirs->shared_calls ? theirs->shared_calls[own->rank] : NULL;
        if (needed > (has ? has[stage] : 0))
            return true;
        if (has && needed > has[QUEUED] && theirs->latest_search != search &&
            lacks_a_neighbour(other, stage, caller, search))
            return true;
    }
    return false;
}

static bool is_ahead(ncclComm_t handle, enum stage stage) {
    static uint64_t searches;
    pthread_mutex_lock(&handles_lock);
    const bool is_it =
        handle->phase == OPEN && lacks_a_neighbour(handle, stage, handle->place.caller, ++searches);
    pthread_mutex_unlock(&handles_lock);
    return is_it;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

bool neighbours_await(ncclComm_t handle, enum stage stage) {
    if (!handle->place.shared_calls || !handle->preferences.is_blocking)
        return true;
    for (const double start = seconds_now(); is_ahead(handle, stage);) {
        const double waited = seconds_now() - start;
        if (waited >= handle->place.patience) {
            handle->place.patience /= 2;
            return false;
        }
        if (waited < YIELDING_TIME)
            sched_yield();
        else
            usleep(100);
    }
    return true;
}
