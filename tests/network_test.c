/* Communicators over TCP: under tests/on-hosts between hosts, and with CLIQ_LINKS=tcp on one. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

#include "support/norm.h"
#include "support/program.h"
#include "support/ranks.h"

/* Half of the tests' CLIQ_TIMEOUT, so an error within it did not come from the deadline. */
#define PROMPTLY 30.0

static void follow_program(struct rank *self) {
    run_program(self->comm, *(struct program *)self->data);
}

TEST(random_programs) {
    RUN(4, follow_program, .data = &(struct program){1, unless_emulated(300, 40), 40 * KIB});
    RUN(4, follow_program, .data = &(struct program){2, unless_emulated(30, 4), 1200 * KIB});
    RUN(2, follow_program, .threads = true,
        .data = &(struct program){3, unless_emulated(100, 10), 300 * KIB});
    RUN(7, follow_program, .data = &(struct program){4, unless_emulated(80, 6), 70 * KIB});
}

static void check_same_on_all(cliq_comm *comm, const char *data, size_t bytes) {
    char *first = memcpy(allocate(bytes), data, bytes);
    OK(cliq_broadcast(comm, first, bytes, CLIQ_BYTE, 0, CLIQ_NOW));
    CHECK(memcmp(first, data, bytes) == 0);
    free(first);
}

static void reduce_wild_numbers(struct rank *self) {
    uint64_t shared = 9;
    for (uint64_t trial = 0; trial < 40; trial++) {
        cliq_type type;
        cliq_op op;
        random_reduction(&shared, (1U << (CLIQ_AVG + 1)) - 1, &type, &op);
        const size_t count = trial < 2 ? 3 * MIB / cliq_type_size(type) + 1 : random_size(&shared, 60000);
        const size_t bytes = count * cliq_type_size(type);
        char *data = allocate(3 * bytes);
        random_elements(100 * trial + (uint64_t)self->rank, type, data, count);
        for (size_t run = 1; run <= 2; run++)
            OK(cliq_allreduce(self->comm, data, data + run * bytes, count, type, op, CLIQ_NOW));
        CHECK(memcmp(data + bytes, data + 2 * bytes, bytes) == 0);
        check_same_on_all(self->comm, data + bytes, bytes);
        free(data);
    }
    /* Sums that the type could not hold on the way. */
    uint16_t large = 0x7bff;
    uint8_t extreme = self->rank < 2 ? 0x7e : self->rank < 4 ? 0xfe : 0x38;
    OK(cliq_allreduce(self->comm, &large, &large, 1, CLIQ_F16, CLIQ_AVG, CLIQ_NOW));
    OK(cliq_allreduce(self->comm, &extreme, &extreme, 1, CLIQ_F8E4M3, CLIQ_SUM, CLIQ_NOW));
    CHECK(large == 0x7bff && extreme == 0x38);
}

static void normalize(struct rank *self) {
    struct norm_case drawn = draw_norm_case(100, 3, 5000, self->rank, self->size);
    OK(cliq_allreduce_rmsnorm(self->comm, drawn.in, drawn.in, drawn.residual, drawn.weight, drawn.rows,
                              drawn.width, drawn.type, drawn.epsilon, CLIQ_NOW));
    check_norm_case(&drawn, drawn.in, drawn.residual);
}

TEST(the_same_bits_on_every_rank_and_in_every_run) {
    RUN(5, reduce_wild_numbers);
    RUN(2, normalize);
}

static void look_around(struct rank *self) {
    cliq_comm *host;
    cliq_win *win;
    int neighbours = 0;
    OK(cliq_comm_split_host(self->comm, NULL, &host));
    OK(cliq_win_create(self->comm, 4, CLIQ_HOST, NULL, &win));
    *(int *)cliq_win_ptr(win, self->rank) = 10 + self->rank;
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    for (int rank = 0; rank < self->size; rank++) {
        const bool is_near = host_of(rank, self->size) == host_of(self->rank, self->size);
        const int *part = cliq_win_ptr(win, rank);
        CHECK(!is_near || cliq_world_rank(host, neighbours++) == rank);
        CHECK((getenv("CLIQ_LINKS") ? rank == self->rank : is_near) ? part && *part == 10 + rank : !part);
        if (!part)
            REFUSED(cliq_fd_send(self->comm, NULL, 0, -1, rank), "shares no memory");
    }
    CHECK(cliq_size(host) == neighbours);
    OK(cliq_win_free(win));
    OK(cliq_comm_free(host));

    cliq_comm *subset;
    const int members[] = {3, 0, 2};
    if (self->rank == 1)
        return;
    OK(cliq_comm_subset(self->comm, members, 3, 0, NULL, &subset));
    CHECK(members[cliq_rank(subset)] == self->rank);
    run_program(subset, (struct program){5, 20, 4 * KIB});
    OK(cliq_comm_free(subset));
}

TEST(hosts_windows_and_subsets) {
    RUN(4, look_around);
}

static int descriptors_before;

static void count_descriptors(struct rank *self) {
    (void)self;
    descriptors_before = count_entries("/proc/self/fd");
}

static void count_sockets(struct rank *self) {
    int32_t sum = 1;
    OK(cliq_allreduce(self->comm, &sum, &sum, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(sum == self->size);
    CHECK(count_entries("/proc/self/fd") - descriptors_before < 20);
    OK(cliq_barrier(self->comm, CLIQ_NOW)); /* later calls connect more */
    int32_t *all = allocate((size_t)self->size * sizeof *all);
    OK(cliq_allgather(self->comm, &self->rank, all, 1, CLIQ_I32, CLIQ_NOW));
    for (int rank = 0; rank < self->size; rank++)
        CHECK(all[rank] == rank);

    /* Uneven calls, whose tables outgrow those of a host. The odd ranks give nothing. */
    size_t counts[CLIQ_MAX_HOST_RANKS + 1], own_counts[CLIQ_MAX_HOST_RANKS + 1];
    int32_t passed[CLIQ_MAX_HOST_RANKS + 1];
    cliq_request *request;
    for (int rank = 0; rank < self->size; rank++) {
        counts[rank] = rank % 2 == 0;
        own_counts[rank] = self->rank % 2 == 0;
        passed[rank] = 100 * self->rank + rank;
    }
    OK(cliq_allgatherv(self->comm, &self->rank, all, counts, NULL, CLIQ_I32, CLIQ_NOW));
    for (int rank = 0; rank < self->size; rank += 2)
        CHECK(all[rank / 2] == rank);
    OK(cliq_alltoallv(self->comm, passed, own_counts, NULL, all, counts, NULL, CLIQ_I32,
                      cliq_async(&request)));
    memset(counts, 0, sizeof counts);
    OK(cliq_wait(&request, CLIQ_FOREVER));
    for (int rank = 0; rank < self->size; rank += 2)
        CHECK(all[rank / 2] == 100 * rank + self->rank);
    free(all);
}

TEST(ranks_connect_only_to_those_that_they_need) {
    RUN(getenv("TEST_HOSTS") ? 65 : 40, count_sockets, .before = count_descriptors);
}

/* ---- Faults ---- */

static void kill_self(int signal) {
    (void)signal;
    raise(SIGKILL);
}

static int until_the_end[2];

static void sum_until_killed(struct rank *self) {
    const int trial = *(int *)self->data;
    const size_t count = (size_t[]){1, 5000, 400000}[trial % 3];
    float *buffer = allocate(count * sizeof *buffer);
    const double start = seconds_now();
    cliq_status status = cliq_barrier(self->comm, CLIQ_NOW);
    if (self->rank == trial % self->size) {
        if (trial % 5 == 0 && fork() == 0) { /* a child must not keep its sockets open */
            close(until_the_end[1]);
            _exit((int)read(until_the_end[0], &(char){0}, 1));
        }
        signal(SIGALRM, kill_self);
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 20000 + 300 * trial}}, NULL);
    }
    while (status == CLIQ_OK) {
        for (size_t i = 0; i < count; i++)
            buffer[i] = 1;
        status = cliq_allreduce(self->comm, buffer, buffer, count, CLIQ_F32, CLIQ_SUM, CLIQ_NOW);
        for (size_t i = 0; status == CLIQ_OK && i < count; i++)
            CHECK(buffer[i] == (float)self->size);
    }
    EXPECT(status, CLIQ_ERR_PEER, rank_text(trial % self->size), "died");
    CHECK(seconds_now() - start < PROMPTLY);
    free(buffer);
}

/* Only the tree tells rank 3 of the death. */
static void wait_for_anybody(struct rank *self) {
    if (self->rank == 2) {
        sleep_for(0.3);
        raise(SIGKILL);
    }
    if (self->rank == 3)
        EXPECT(cliq_recv(self->comm, NULL, 0, CLIQ_ANY_SOURCE, 0, NULL, CLIQ_NOW), CLIQ_ERR_PEER, "rank 2");
    else
        EXPECT(cliq_recv(self->comm, NULL, 0, 3, 0, NULL, CLIQ_NOW), CLIQ_ERR_PEER, "rank 2");
}

TEST(a_killed_rank_is_named_by_all) {
    CHECK(pipe(until_the_end) == 0);
    for (int trial = 0; trial < unless_emulated(12, 3); trial++)
        RUN(4, sum_until_killed, .victims = UINT64_C(1) << trial % 4, .data = &trial);
    CHECK(close(until_the_end[0]) == 0 && close(until_the_end[1]) == 0);
    RUN(4, wait_for_anybody, .victims = 1 << 2);
}

static cliq_status call_oddly(const struct rank *self, int way) {
    static int32_t in[300000], out[300000];
    const bool is_odd = self->rank == 3;
    const size_t usual[] = {5, 131072, 7, 0}; /* whole pieces on the wire */
    const size_t odd[] = {5, 262144, 7, 0};
    switch (way) {
    case 0: return cliq_allreduce(self->comm, in, out, is_odd ? 2 : 200000, CLIQ_I32, CLIQ_SUM, CLIQ_NOW);
    case 1: return cliq_allreduce(self->comm, in, out, 9, CLIQ_I32, is_odd ? CLIQ_MAX : CLIQ_SUM, CLIQ_NOW);
    case 2:
        return cliq_scatter(self->comm, in, out, 9, CLIQ_I32, is_odd ? 0 : 3, CLIQ_NOW); /* nobody sends */
    case 3:
        return is_odd ? cliq_barrier(self->comm, CLIQ_NOW)
                      : cliq_allgather(self->comm, in, out, 9, CLIQ_I32, CLIQ_NOW);
    default: return cliq_allgatherv(self->comm, in, out, is_odd ? odd : usual, NULL, CLIQ_I32, CLIQ_NOW);
    }
}

static void disagree(struct rank *self) {
    static const char *const words[][2] = {{"count 2,", "count 200000"},
                                           {"sum", "max"},
                                           {"root 0", "root 3"},
                                           {"barrier", "allgather"},
                                           {"sends count", "expects count"}};
    const int way = *(int *)self->data;
    CHECK(way >= 0 && way < (int)COUNT_OF(words));
    const double start = seconds_now();
    cliq_status status = call_oddly(self, way);
    if (way == 4 && status == CLIQ_OK) /* all that this rank was sent was as it expected */
        status = cliq_barrier(self->comm, CLIQ_NOW);
    EXPECT(status, CLIQ_ERR_MISMATCH, words[way][0], words[way][1], "rank 3");
    CHECK(seconds_now() - start < PROMPTLY);
}

TEST(calls_that_disagree_are_both_shown) {
    for (int way = 0; way < 5; way++)
        RUN(4, disagree, .data = &way);
}

static void abort_or_wait(struct rank *self) {
    cliq_fault fault;
    if (self->rank == 3) {
        sleep_for(0.2);
        OK(cliq_comm_abort(self->comm, 42, "enough", 0));
    }
    EXPECT(self->rank ? cliq_barrier(self->comm, CLIQ_NOW) : cliq_probe(self->comm, 1, 0, CLIQ_FOREVER, NULL),
           CLIQ_ERR_ABORTED, "rank 3", "enough");
    CHECK(cliq_comm_status(self->comm, &fault) == CLIQ_ERR_ABORTED && fault.rank == 3 && fault.code == 42);
}

/* Most ranks have no line to the last, and call it just as it goes. */
static void call_one_that_aborts(struct rank *self) {
    atomic_bool *has_gone = self->data;
    const int last = self->size - 1;
    if (self->rank == last) {
        OK(cliq_comm_abort(self->comm, 1, "enough", 0));
        OK(cliq_comm_free(self->comm));
        self->comm = NULL;
        *has_gone = true;
        return;
    }
    for (const double start = seconds_now(); !*has_gone && seconds_now() - start < 0.0001 * self->rank;)
        sched_yield();
    EXPECT(cliq_recv(self->comm, NULL, 0, last, 0, NULL, CLIQ_NOW), CLIQ_ERR_ABORTED, "enough");
}

TEST(a_rank_that_goes_after_a_fault_is_not_blamed) {
    for (int trial = 0; trial < 15; trial++)
        RUN(12, call_one_that_aborts, .data = allocate_shared(sizeof(atomic_bool)));
}

static void leave_early(struct rank *self) {
    if (self->rank == 3)
        sleep_for(0.2);
    else
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER, "rank 3 freed", "barrier");
}

static void stall(struct rank *self) {
    cliq_comm *hasty;
    OK(cliq_comm_dup(self->comm, &(cliq_options){sizeof(cliq_options), 2}, &hasty));
    const double spent = processor_seconds();
    if (self->rank == 0)
        EXPECT(cliq_barrier(hasty, CLIQ_NOW), CLIQ_ERR_TIMEOUT, "rank 1 kept barrier");
    CHECK(processor_seconds() - spent < 0.5);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    OK(cliq_comm_free(hasty));
}

static void finish_and_vanish(struct rank *self) {
    static float buffer[200000];
    OK(cliq_allreduce(self->comm, buffer, buffer, COUNT_OF(buffer), CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    if (self->rank % 2)
        exit(EXIT_SUCCESS);
}

TEST(aborts_departures_and_stalls) {
    RUN(4, abort_or_wait);
    RUN(4, leave_early);
    RUN(2, stall);
    for (int trial = 0; trial < unless_emulated(10, 2); trial++)
        RUN(5, finish_and_vanish);
}
