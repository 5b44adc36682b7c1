/* Shrinking after deaths and stalls, on one host and over TCP. */
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "support/program.h"
#include "support/ranks.h"

static uint64_t members_of(const cliq_comm *comm) {
    uint64_t members = 0;
    for (int rank = 0; rank < cliq_size(comm); rank++) {
        CHECK(cliq_world_rank(comm, rank) > cliq_world_rank(comm, rank - 1));
        members |= UINT64_C(1) << cliq_world_rank(comm, rank);
    }
    return members;
}

/* Replaces the rank's communicator. */
static void shrink_to(struct rank *self, const int *drop, size_t count, uint64_t members) {
    cliq_comm *rest;
    OK(cliq_comm_shrink(self->comm, drop, count, &(cliq_options){sizeof(cliq_options), 60}, &rest));
    OK(cliq_comm_free(self->comm));
    self->comm = rest;
    CHECK(members_of(rest) == members && cliq_world_rank(rest, cliq_rank(rest)) == self->rank);
    run_program(rest, (struct program){members, 10, 20 * KIB});
}

static void survive(struct rank *self) {
    const uint64_t victims = *(uint64_t *)self->data;
    if (victims >> self->rank & 1)
        raise(SIGKILL);
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER);
    shrink_to(self, NULL, 0, 0xf & ~victims);
}

TEST(any_ranks_may_die) {
    for (uint64_t victims = 1; victims < 0xf; victims++)
        RUN(4, survive, .victims = victims, .data = &victims);
}

static void copy_and_go_on(struct rank *self) {
    for (int turn = 0; turn < 3; turn++) {
        cliq_comm *rest;
        OK(cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest));
        CHECK(members_of(rest) == 7);
        OK(cliq_barrier(rest, CLIQ_NOW));
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        OK(cliq_comm_free(rest));
    }
    if (self->rank != 1) /* one that leaves needs no majority */
        shrink_to(self, NULL, 0, 5);
}

static void recover_from_abort(struct rank *self) {
    if (self->rank == 2)
        OK(cliq_comm_abort(self->comm, 1, NULL, 0));
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_ABORTED);
    shrink_to(self, NULL, 0, 7);
}

TEST(threads_and_processes_need_not_die) {
    RUN(3, copy_and_go_on);
    RUN(3, copy_and_go_on, .threads = true);
    RUN(3, recover_from_abort, .threads = true);
}

/* What each rank got from each shrink. */
struct history {
    uint64_t seed, victims;
    uint64_t members[6][6];
};

static void kill_self(int signal) {
    (void)signal;
    raise(SIGKILL);
}

static void shrink_until_victims_are_out(struct rank *self) {
    struct history *history = self->data;
    uint64_t state = history->seed * 10 + (uint64_t)self->rank;
    const bool is_victim = history->victims >> self->rank & 1;
    if (is_victim) {
        signal(SIGALRM, kill_self);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 1 + (long)random_size(&state, 30000)}},
                  NULL);
    }
    for (int turn = 0; members_of(self->comm) & history->victims; turn++) {
        cliq_comm *rest;
        while (cliq_barrier(self->comm, CLIQ_NOW) == CLIQ_OK) {
        }
        OK(cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest));
        OK(cliq_comm_free(self->comm));
        history->members[self->rank][turn] = members_of(self->comm = rest);
    }
    CHECK(!is_victim);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
}

TEST(more_ranks_die_meanwhile) {
    struct history *history = allocate_shared(sizeof *history);
    for (uint64_t seed = 0, state = 1; seed < (uses_network() ? 10 : 60); seed++) {
        *history = (struct history){seed, 1 + random_below(&state, 62)};
        RUN(6, shrink_until_victims_are_out, .victims = history->victims, .data = history);
        const int first = __builtin_ctzll(~history->victims);
        for (int rank = first; rank < 6; rank++)
            CHECK(history->victims >> rank & 1 ||
                  memcmp(history->members[rank], history->members[first], sizeof *history->members) == 0);
    }
}

struct stall {
    int silent;
    _Atomic pid_t pid;
    atomic_int finished;
};

/* The silent rank comes back only when the others have freed everything. */
static void drop_the_silent(struct rank *self) {
    struct stall *stall = self->data;
    cliq_comm *rest;
    if (self->rank == stall->silent) {
        stall->pid = getpid();
        raise(SIGSTOP);
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_ABORTED, "without this rank");
        EXPECT(cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest), CLIQ_ERR_ABORTED, "without this rank");
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_ABORTED, "without this rank");
        stall->finished++;
        return;
    }
    while (!stall->pid)
        sleep_for(0.001);
    await_stop(stall->pid);
    EXPECT(cliq_comm_shrink(self->comm, NULL, 0, &(cliq_options){sizeof(cliq_options), 0.5}, &rest),
           CLIQ_ERR_TIMEOUT, rank_text(stall->silent), "drop");
    CHECK(!rest);
    shrink_to(self, &stall->silent, self->rank == 2, 0xf & ~(1U << stall->silent));
    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    for (stall->finished++; stall->finished < 4; sleep_for(0.01)) {
        if (stall->finished == 3)
            kill(stall->pid, SIGCONT);
    }
}

TEST(a_majority_drops_a_silent_rank_that_one_of_them_lists) {
    struct stall *stall = allocate_shared(sizeof *stall);
    for (int silent = 0; silent < 4; silent += 3) {
        *stall = (struct stall){silent};
        RUN(4, drop_the_silent, .data = stall);
    }
}

struct exile {
    uint64_t ranks;
    _Atomic pid_t pid[5];
    atomic_int finished;
};

/* The exiles are stopped within a call or before it, and older news waits for them when they return. */
static void drop_exiles(struct rank *self) {
    struct exile *exile = self->data;
    int drop[5];
    int count = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (exile->ranks >> rank & 1)
            drop[count++] = rank;
    }
    if (exile->ranks >> self->rank & 1) {
        exile->pid[self->rank] = getpid();
        if (self->rank % 2)
            raise(SIGSTOP);
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_ABORTED, "without this rank");
        exile->finished++;
        return;
    }
    for (int i = 0; i < count; i++) {
        while (!exile->pid[drop[i]])
            sleep_for(0.001);
        if (self->rank == 0 && drop[i] % 2 == 0)
            kill(exile->pid[drop[i]], SIGSTOP);
        await_stop(exile->pid[drop[i]]);
    }
    cliq_comm_abort(self->comm, 1, "older news", 0);
    shrink_to(self, drop, (size_t)count, 0x1f & ~exile->ranks);
    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    const bool is_last = ++exile->finished == self->size - count;
    for (int i = 0; is_last && i < count; i++)
        kill(exile->pid[drop[i]], SIGCONT);
}

/* On several hosts: a rank with a neighbour that stays, and then a whole host. */
TEST(a_dropped_rank_that_returns_hears_that_first) {
    struct exile *exile = allocate_shared(sizeof *exile);
    for (int turn = 0; turn < 6; turn++) {
        *exile = (struct exile){turn % 2 ? 0x18 : 0x10};
        RUN(5, drop_exiles, .data = exile);
    }
}

static void drop_each_other(struct rank *self) {
    cliq_comm *rest;
    EXPECT(cliq_comm_shrink(self->comm, (int[]){self->rank ^ 2, self->rank ^ 3}, 2, NULL, &rest),
           CLIQ_ERR_PEER, "majority");
    CHECK(cliq_barrier(self->comm, CLIQ_NOW) == CLIQ_OK || self->rank == 1); /* which may be dropped in it */
    if (self->rank == 1)
        EXPECT(cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest), CLIQ_ERR_ABORTED);
    else
        shrink_to(self, &(int){1}, 1, 0xd);
}

TEST(half_is_no_majority) {
    RUN(4, drop_each_other);
}

static void call_out_of_a_receive(struct rank *self) {
    if (self->rank == 2)
        raise(SIGSTOP);
    if (self->rank == 1)
        EXPECT(cliq_recv(self->comm, NULL, 0, 2, 0, NULL, CLIQ_NOW), CLIQ_ERR_ABORTED, "rank 0 is shrinking");
    shrink_to(self, &(int){2}, self->rank == 0, 3);
}

TEST(a_rank_that_waits_for_a_dropped_one_is_called_out) {
    RUN(3, call_out_of_a_receive, .victims = 1 << 2);
}

static void misuse(struct rank *self) {
    cliq_comm *rest;
    REFUSED(cliq_comm_shrink(NULL, NULL, 0, NULL, &rest), "comm is NULL");
    REFUSED(cliq_comm_shrink(self->comm, NULL, 0, NULL, NULL), "NULL");
    REFUSED(cliq_comm_shrink(self->comm, NULL, 1, NULL, &rest), "drop is NULL");
    if (self->rank == 0)
        REFUSED(cliq_comm_shrink(self->comm, &self->size, 1, NULL, &rest), "drop is 2");
    shrink_to(self, NULL, 0, 3);
}

TEST(bad_arguments_do_nothing) {
    RUN(2, misuse);
}
