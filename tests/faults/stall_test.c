/* What a timeout says, and that an abort ends every kind of wait: on one host, over TCP and on several hosts.
 */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/ranks.h"

enum { RANKS = 5 };

struct stall {
    uint64_t late;
    bool are_stopped;
    atomic_int finished;
};

/* Returns a communicator with a short deadline, on which the late ranks have made one call. They get NULL. */
static cliq_comm *leave_some_behind(struct rank *self) {
    struct stall *stall = self->data;
    const int punctual = RANKS - __builtin_popcountll(stall->late);
    cliq_comm *hasty;
    OK(cliq_comm_dup(self->comm, &(cliq_options){sizeof(cliq_options), 3}, &hasty));
    OK(cliq_allreduce(hasty, &(int32_t){0}, &(int32_t){0}, 1, CLIQ_I32, CLIQ_MAX, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (!(stall->late >> self->rank & 1))
        return hasty;
    if (stall->are_stopped)
        raise(SIGSTOP);
    while (stall->finished < punctual)
        sleep_for(0.01);
    OK(cliq_comm_free(hasty));
    return NULL;
}

static void check_blame(struct rank *self, cliq_comm *hasty) {
    struct stall *stall = self->data;
    cliq_fault fault;
    char words[32];
    EXPECT(cliq_comm_status(hasty, &fault), CLIQ_ERR_TIMEOUT,
           "in collective 1, allreduce(count 1, i32, max)");
    CHECK_THAT(stall->late >> fault.rank & 1, "rank %d is blamed: %s", fault.rank, fault.message);
    for (int rank = 0; rank < RANKS; rank++) {
        snprintf(words, sizeof words, "; rank %d ", rank);
        CHECK_THAT((strstr(fault.message, words) != NULL) == (stall->late >> rank & 1), "rank %d: %s", rank,
                   fault.message);
    }
    OK(cliq_comm_free(hasty));
    stall->finished++;
}

static void wait_in_a_barrier(struct rank *self) {
    cliq_comm *hasty = leave_some_behind(self);
    if (!hasty)
        return;
    EXPECT(cliq_barrier(hasty, CLIQ_NOW), CLIQ_ERR_TIMEOUT, "kept barrier waiting");
    check_blame(self, hasty);
}

static void wait_in_a_send(struct rank *self) {
    static char data[4 * MIB];
    cliq_comm *hasty = leave_some_behind(self);
    if (!hasty)
        return;
    EXPECT(self->rank == 0 ? cliq_send(hasty, data, sizeof data, RANKS - 1, 7, CLIQ_NOW)
                           : cliq_recv(hasty, NULL, 0, 0, 0, NULL, CLIQ_NOW),
           CLIQ_ERR_TIMEOUT, "rank 4 kept send");
    check_blame(self, hasty);
}

/* Jobs mostly wait, so they run side by side. */
static void run_one_way(struct rank *way) {
    struct stall *stall = allocate_shared(sizeof *stall);
    stall->late = (uint64_t[]){0x12, 0x10, 0x10}[way->rank / 2];
    stall->are_stopped = way->rank % 2;
    RUN(RANKS, way->rank < 4 ? wait_in_a_barrier : wait_in_a_send,
        .victims = stall->are_stopped ? stall->late : 0, .data = stall);
}

TEST(a_timeout_names_just_the_late_ranks_and_their_last_call) {
    RUN(6, run_one_way, .by_hand = true);
}

/* ---- Aborts ---- */

enum wait {
    IN_BARRIER,
    IN_RECEIVE,
    IN_SEND,
    IN_PROBE,
    IN_REQUEST,
    IN_SIGNAL,
    IN_BACKGROUND_SIGNAL,
    IN_NOTICE,
    IN_SUBSET,
    WAITS
};

struct waiter {
    cliq_comm *comm;
    cliq_win *win;
    enum wait wait;
    pthread_t thread;
};

/* Each waits for rank 0, which does nothing. */
static cliq_status wait_in_vain(const struct waiter *waiter) {
    static const char data[4 * MIB];
    cliq_comm *comm = waiter->comm;
    cliq_request *request;
    cliq_status status;
    switch (waiter->wait) {
    case IN_BARRIER: return cliq_barrier(comm, CLIQ_NOW);
    case IN_RECEIVE: return cliq_recv(comm, NULL, 0, 0, 1, NULL, CLIQ_NOW);
    case IN_SEND: return cliq_send(comm, data, sizeof data, 0, 1, CLIQ_NOW);
    case IN_PROBE: return cliq_probe(comm, CLIQ_ANY_SOURCE, 2, CLIQ_FOREVER, NULL);
    case IN_SIGNAL: return cliq_wait_signal(waiter->win, 0, 0, CLIQ_FOREVER, CLIQ_NOW);
    case IN_NOTICE: return cliq_wait_notice(comm, CLIQ_FOREVER, NULL, &(uint32_t){0});
    case IN_SUBSET:
        return cliq_comm_subset(comm, (int[]){0, cliq_rank(comm)}, 2, 0, NULL, &(cliq_comm *){NULL});
    case IN_REQUEST: status = cliq_recv(comm, NULL, 0, 0, 3, NULL, cliq_async(&request)); break;
    default: status = cliq_wait_signal(waiter->win, 0, 1, CLIQ_FOREVER, cliq_async(&request));
    }
    return status == CLIQ_OK ? cliq_wait(&request, CLIQ_FOREVER) : status;
}

static void *expect_abort(void *waiter) {
    EXPECT(wait_in_vain(waiter), CLIQ_ERR_ABORTED, "enough");
    return NULL;
}

static void wait_in_every_way(struct rank *self) {
    atomic_int *ready = self->data;
    struct waiter waiters[WAITS];
    cliq_win *win;
    OK(cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &win));
    for (int wait = 0; self->rank > 0 && wait < WAITS; wait++) {
        waiters[wait] = (struct waiter){self->comm, win, (enum wait)wait};
        CHECK(pthread_create(&waiters[wait].thread, NULL, expect_abort, &waiters[wait]) == 0);
    }
    for (++*ready; *ready < self->size;)
        sleep_for(0.001);
    sleep_for(0.2);
    const double start = seconds_now();
    if (self->rank == 1)
        OK(cliq_comm_abort(self->comm, 1, "enough", 0));
    for (int wait = 0; self->rank > 0 && wait < WAITS; wait++)
        CHECK(pthread_join(waiters[wait].thread, NULL) == 0);
    for (++*ready; *ready < 2 * self->size;)
        sleep_for(0.001);
    CHECK(seconds_now() - start < 30); /* half of the deadline */
    OK(cliq_win_free(win));
}

TEST(an_abort_from_another_thread_ends_every_kind_of_wait) {
    RUN(4, wait_in_every_way, .data = allocate_shared(sizeof(atomic_int)));
}
