/* Ranks that die, stall, disagree and abort. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#include "support/ranks.h"

/* Far below the tests' CLIQ_TIMEOUT, so an error within it did not come from the deadline. */
#define PROMPTLY 20.0

static cliq_status sum(const struct rank *self, float *buffer, size_t count) {
    return cliq_allreduce(self->comm, buffer, buffer, count, CLIQ_F32, CLIQ_SUM, CLIQ_NOW);
}

static void check_fault_stands(const struct rank *self, cliq_status status, int culprit) {
    cliq_fault fault;
    cliq_win *win;
    EXPECT(cliq_comm_status(self->comm, &fault), status);
    CHECK(fault.status == status && (culprit < 0 || fault.rank == culprit));
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), status, fault.message);
    EXPECT(sum(self, &(float){0}, 1), status, fault.message);
    EXPECT(cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &win), status, fault.message);
    EXPECT(cliq_fd_send(self->comm, NULL, 0, -1, 0), status, fault.message);
}

struct killing {
    int victim;
    size_t count;
    bool in_window;
    long after_microseconds;
};

static void kill_self(int signal) {
    (void)signal;
    raise(SIGKILL);
}

static void sum_until_killed(struct rank *self) {
    const struct killing *killing = self->data;
    cliq_win *win;
    OK(cliq_win_create(self->comm, killing->count * sizeof(float), CLIQ_HOST, NULL, &win));
    float *heap = allocate(killing->count * sizeof(float));
    float *buffer = killing->in_window ? cliq_win_ptr(win, self->rank) : heap;
    if (self->rank == killing->victim) {
        signal(SIGALRM, kill_self);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, killing->after_microseconds}}, NULL);
    }
    const double start = seconds_now();
    cliq_status status;
    do {
        for (size_t i = 0; i < killing->count; i++)
            buffer[i] = 1;
        status = sum(self, buffer, killing->count);
        for (size_t i = 0; status == CLIQ_OK && i < killing->count; i++)
            CHECK(buffer[i] == (float)self->size);
    } while (status == CLIQ_OK);
    EXPECT(status, CLIQ_ERR_PEER, rank_text(killing->victim), "died");
    CHECK(seconds_now() - start < PROMPTLY);
    check_fault_stands(self, CLIQ_ERR_PEER, killing->victim);
    free(heap);
    OK(cliq_win_free(win));
}

TEST(a_rank_is_killed_during_a_collective) {
    uint64_t state = 3;
    for (int trial = 0; trial < 40; trial++) {
        const int size = 2 + trial % 3;
        struct killing killing = {(int)random_below(&state, (size_t)size), 1 + random_size(&state, 300000),
                                  trial % 2, 1 + (long)random_below(&state, 5000)};
        RUN(size, sum_until_killed, .victims = UINT64_C(1) << killing.victim, .data = &killing);
    }
}

static void die_beside_a_stalled_rank(struct rank *self) {
    if (self->rank == 1)
        raise(SIGSTOP);
    if (self->rank == 2 && fork() != 0) /* the child keeps all of the rank's sockets open */
        raise(SIGKILL);
    if (self->rank == 2)
        pause();
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER, "rank 2 died");
}

TEST(a_death_is_seen_past_a_stopped_rank_and_a_forked_child) {
    RUN(3, die_beside_a_stalled_rank, .victims = 6);
}

static void leave_early(struct rank *self) {
    if (self->rank != 1)
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER, "rank 1 freed the communicator", "barrier");
}

TEST(a_rank_frees_the_communicator_too_early) {
    RUN(3, leave_early);
    RUN(2, leave_early, .threads = true);
}

static void finish_and_vanish(struct rank *self) {
    static float buffer[20000];
    OK(sum(self, buffer, COUNT_OF(buffer)));
    if (self->rank == 0)
        _exit(0);
    if (self->rank == 1) /* its fault must not spoil the call that slower ranks are still finishing */
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER);
}

static void outlast_a_finished_rank(struct rank *self) {
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 0)
        _exit(0);
    sleep_for(0.2);
    cliq_fault fault;
    OK(cliq_comm_status(self->comm, &fault));
    CHECK(fault.status == CLIQ_OK && fault.rank == -1);
}

TEST(a_rank_that_has_done_its_part_causes_no_error) {
    for (int trial = 0; trial < 30; trial++)
        RUN(6, finish_and_vanish);
    RUN(3, outlast_a_finished_rank);
}

static void stall(struct rank *self) {
    if (self->rank % 2)
        raise(SIGSTOP);
    const double start = seconds_now();
    const double spent = processor_seconds();
    EXPECT(sum(self, &(float){0}, 1), CLIQ_ERR_TIMEOUT, "rank 1 and rank 3", "allreduce(count 1",
           "CLIQ_TIMEOUT");
    CHECK(seconds_now() - start > 0.5);
    CHECK(processor_seconds() - spent < 0.25); /* it slept */
    check_fault_stands(self, CLIQ_ERR_TIMEOUT, 1);
}

TEST(stopped_ranks_are_named_at_the_deadline) {
    RUN(4, stall, .victims = 10, .timeout = 1);
    setenv("CLIQ_TIMEOUT", "1s", 1);
    RUN(4, stall, .victims = 10);
}

static void arrive_late(struct rank *self) {
    if (self->rank == 1)
        sleep_for(0.3);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
}

TEST(waits_can_go_without_a_deadline) {
    setenv("CLIQ_TIMEOUT", "0", 1);
    RUN(2, arrive_late);
    setenv("CLIQ_TIMEOUT", "50ms", 1);
    RUN(2, arrive_late, .timeout = CLIQ_FOREVER);
}

struct call {
    size_t count; /* SIZE_MAX for a barrier */
    cliq_type type;
    cliq_op op;
    const char *text;
};

static const struct call disagreements[][2] = {
    {{409600, CLIQ_F32, CLIQ_SUM, "count 409600"}, {409598, CLIQ_F32, CLIQ_SUM, "count 409598"}},
    {{1, CLIQ_F32, CLIQ_SUM, "count 1,"}, {400000, CLIQ_F32, CLIQ_SUM, "count 400000"}},
    {{0, CLIQ_F32, CLIQ_SUM, "count 0,"}, {100, CLIQ_F32, CLIQ_SUM, "count 100"}},
    {{4, CLIQ_F32, CLIQ_SUM, "f32"}, {4, CLIQ_I32, CLIQ_SUM, "i32"}},
    {{9000, CLIQ_F16, CLIQ_SUM, " f16"}, {9000, CLIQ_BF16, CLIQ_SUM, "bf16"}},
    {{100, CLIQ_F32, CLIQ_SUM, "sum"}, {100, CLIQ_F32, CLIQ_MAX, "max"}},
    {{100, CLIQ_F32, CLIQ_SUM, "allreduce("}, {SIZE_MAX, CLIQ_F32, CLIQ_SUM, "called barrier"}},
};

static void disagree(struct rank *self) {
    const size_t bytes = 2 * MIB;
    const struct call *both = self->data;
    const struct call *own = &both[self->rank == self->size - 1];
    cliq_win *win;
    OK(cliq_win_create(self->comm, 2 * bytes, CLIQ_HOST, NULL, &win));
    char *heap = allocate(2 * bytes);
    char *in = self->size > 2 ? cliq_win_ptr(win, self->rank) : heap;
    memset(in, 1, bytes);
    EXPECT(own->count == SIZE_MAX
               ? cliq_barrier(self->comm, CLIQ_NOW)
               : cliq_allreduce(self->comm, in, in + bytes, own->count, own->type, own->op, CLIQ_NOW),
           CLIQ_ERR_MISMATCH, both[0].text, both[1].text, rank_text(self->size - 1), "collective 2");
    CHECK(!memchr(in + bytes, 1, bytes) && in[bytes] == 0);
    check_fault_stands(self, CLIQ_ERR_MISMATCH, -1);
    free(heap);
    OK(cliq_win_free(win));
}

TEST(calls_that_disagree_are_both_shown) {
    for (size_t i = 0; i < COUNT_OF(disagreements); i++) {
        RUN(2, disagree, .data = (void *)disagreements[i]);
        RUN(3, disagree, .data = (void *)disagreements[i]);
    }
}

static void *abort_soon(void *comm) {
    sleep_for(0.1);
    OK(cliq_comm_abort(comm, 42, "out of patience", 0));
    return NULL;
}

static void abort_from_another_thread(struct rank *self) {
    pthread_t thread;
    int fd;
    cliq_fault fault;
    const bool aborts = self->rank == 1;
    if (aborts)
        CHECK(pthread_create(&thread, NULL, abort_soon, self->comm) == 0);
    EXPECT(self->rank == 0 ? cliq_fd_recv(self->comm, NULL, 0, 2, CLIQ_FOREVER, NULL, &fd)
                           : cliq_barrier(self->comm, CLIQ_NOW),
           CLIQ_ERR_ABORTED, "rank 1", "42", "out of patience");
    if (aborts)
        pthread_join(thread, NULL);
    check_fault_stands(self, CLIQ_ERR_ABORTED, 1);
    cliq_comm_status(self->comm, &fault);
    CHECK(fault.code == 42);
}

TEST(an_abort_ends_every_wait) {
    RUN(3, abort_from_another_thread);
    RUN(3, abort_from_another_thread, .threads = true);
}

/* Rank 1 is held up in the middle of reading rank 0's buffer, until rank 0 has given up and reused it. */
static atomic_int *stage;
static char *held_page;

static void hold_reader(int signal) {
    (void)signal;
    while (*stage == 0) {
    }
    mprotect(held_page, 4 * KIB, PROT_READ | PROT_WRITE); /* NOLINT(bugprone-signal-handler,cert-sig30-c) */
}

static void reuse_buffer_after_giving_up(struct rank *self) {
    enum { COUNT = 16384 };
    cliq_win *win;
    OK(cliq_comm_create(&self->id, self->rank, 2, &(cliq_options){sizeof(cliq_options), 1 + 59 * self->rank},
                        &self->comm));
    OK(cliq_win_create(self->comm, COUNT * sizeof(float), CLIQ_HOST, NULL, &win));
    if (self->rank == 1) {
        held_page = (char *)cliq_win_ptr(win, 1) - 4 * KIB;
        sigaction(SIGSEGV, &(struct sigaction){.sa_handler = hold_reader}, NULL);
        CHECK(mprotect(held_page, 4 * KIB, PROT_NONE) == 0);
    }
    EXPECT(sum(self, cliq_win_ptr(win, self->rank), COUNT), CLIQ_ERR_TIMEOUT, "rank 1");
    memset(cliq_win_ptr(win, self->rank), 1, COUNT * sizeof(float));
    *stage = 1;
    OK(cliq_win_free(win));
}

TEST(no_rank_succeeds_with_a_buffer_that_its_owner_has_taken_back) {
    if (sysconf(_SC_PAGESIZE) != 4 * KIB)
        skip("needs pages of 4 KiB");
    stage = allocate_shared(sizeof *stage);
    RUN(2, reuse_buffer_after_giving_up, .by_hand = true);
}
