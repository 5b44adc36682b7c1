/* Making communicators: it ends alike on all ranks, keeps strangers out, and leaves nothing behind. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "boot/id.h"
#include "support/ranks.h"

static cliq_status create(struct rank *self, int rank, int size, double timeout) {
    return cliq_comm_create(&self->id, rank, size, &(cliq_options){sizeof(cliq_options), timeout},
                            &self->comm);
}

static void check_it_works(struct rank *self) {
    int32_t value = self->rank + 1;
    CHECK(cliq_rank(self->comm) == self->rank && cliq_size(self->comm) == self->size);
    OK(cliq_allreduce(self->comm, &value, &value, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(value == self->size * (self->size + 1) / 2);
}

TEST(alone_a_process_is_a_world_of_one) {
    struct rank self = {0, 1};
    OK(cliq_init(NULL, &self.comm));
    check_it_works(&self);
    OK(cliq_comm_free(self.comm));
}

TEST(a_launcher_that_cannot_be_used_is_an_error) {
    cliq_comm *comm;
    setenv("PMI_SIZE", "2", 1);
    CHECK(cliq_init(NULL, &comm) > CLIQ_PENDING && !comm && strstr(cliq_last_error(), "PMI_"));
    unsetenv("PMI_SIZE");
    setenv("CLIQ_RANK", "1", 1);
    EXPECT(cliq_init(NULL, &comm), CLIQ_ERR_ARGUMENT, "CLIQ_JOB");
}

static void start_late(struct rank *self) {
    if (self->rank == *(int *)self->data)
        sleep_for(0.2);
}

TEST(ranks_may_start_in_any_order) {
    for (int late = 0; late < 3; late++)
        RUN(3, check_it_works, .before = start_late, .data = &late);
}

static void stay_away(struct rank *self) {
    const int absent = *(int *)self->data;
    if (self->rank != absent)
        EXPECT(create(self, self->rank, self->size, self->rank == 1 ? 1 : 2), CLIQ_ERR_TIMEOUT,
               rank_text(absent));
}

TEST(a_rank_that_never_comes_is_named) {
    RUN(3, stay_away, .by_hand = true, .data = &(int){2});
    RUN(3, stay_away, .by_hand = true, .data = &(int){0});
}

static void *kill_soon(void *unused) {
    sleep_for(0.3);
    raise(SIGKILL);
    return unused;
}

static void die_while_joining(struct rank *self) {
    const int victim = *(int *)self->data;
    pthread_t killer;
    if (self->rank == victim)
        pthread_create(&killer, NULL, kill_soon, NULL);
    /* One rank is always missing, so that set-up is still going on. */
    EXPECT(create(self, self->rank, self->size + 1, 3), CLIQ_ERR_PEER, rank_text(victim));
}

TEST(a_rank_dies_during_set_up) {
    for (int victim = 0; victim < 2; victim++)
        RUN(3, die_while_joining, .by_hand = true, .victims = UINT64_C(1) << victim, .data = &victim);
}

static void differ_in_size(struct rank *self) {
    EXPECT(create(self, self->rank, 3 + (self->rank == 2), 0), CLIQ_ERR_MISMATCH, "size is 3", "4 on rank 2");
}

static void share_a_rank(struct rank *self) {
    const int twice = *(int *)self->data;
    EXPECT(create(self, self->rank == 2 ? twice : self->rank, 3, 0), CLIQ_ERR_MISMATCH, "two",
           rank_text(twice));
}

TEST(ranks_that_disagree_on_the_job_all_fail) {
    RUN(3, differ_in_size, .by_hand = true);
    for (int twice = 0; twice < 2; twice++)
        RUN(3, share_a_rank, .by_hand = true, .data = &twice);
}

struct odd_setting {
    const char *name, *value;
    cliq_status status;
};

static void set_on_one_rank(struct rank *self) {
    const struct odd_setting *odd = self->data;
    if (self->rank == 2) /* rank 1 is on its second try before this rank has heard of the first */
        sleep_for(0.2);
    for (int rank = 0; rank < 2; rank++) {
        if (self->rank == rank)
            setenv(odd->name, odd->value, 1);
        EXPECT(create(self, self->rank, self->size, 0), odd->status, odd->name, rank_text(rank));
        unsetenv(odd->name);
    }
}

TEST(a_bad_or_conflicting_setting_on_one_rank_fails_all) {
    RUN(3, set_on_one_rank, .by_hand = true,
        .data = &(struct odd_setting){"CLIQ_SPIN", "soon", CLIQ_ERR_ARGUMENT});
    RUN(3, set_on_one_rank, .by_hand = true,
        .data = &(struct odd_setting){"CLIQ_CHUNK", "8K", CLIQ_ERR_MISMATCH});
}

/* Raises one rank's descriptor limit step by step, so that each step of set-up fails in turn. */
static void run_out_of_descriptors(struct rank *self) {
    const int pinched = *(int *)self->data;
    const int open_before = count_entries("/proc/self/fd");
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    int failures = 0;
    /* A rank needs one socket to tell the others at all; rank 0 needs its listener and a caller's. */
    for (int spare = pinched == 0 ? 2 : 1;; spare++, failures++) {
        int taken[64];
        int count = 0;
        if (self->rank == pinched) {
            setrlimit(RLIMIT_NOFILE, &(struct rlimit){COUNT_OF(taken), limit.rlim_max});
            while ((taken[count] = dup(STDERR_FILENO)) >= 0)
                count++;
            for (int i = 0; i < spare && count > 0; i++)
                close(taken[--count]);
        }
        const cliq_status status = create(self, self->rank, self->size, 0);
        while (count > 0)
            close(taken[--count]);
        setrlimit(RLIMIT_NOFILE, &limit);
        if (status == CLIQ_OK)
            break;
        if (self->rank == pinched || status != CLIQ_ERR_PEER)
            EXPECT(status, CLIQ_ERR_LIMIT, "ulimit -n");
        CHECK(self->rank == pinched || strstr(cliq_last_error(), rank_text(pinched)));
        CHECK(count_entries("/proc/self/fd") == open_before && mapped_bytes("memfd:cliq") == 0);
    }
    CHECK(failures > 0);
    check_it_works(self);
}

TEST(a_rank_runs_out_of_descriptors_at_each_step) {
    for (int pinched = 0; pinched < 2; pinched++)
        RUN(3, run_out_of_descriptors, .by_hand = true, .data = &pinched);
}

static void send_junk(int connection, size_t bytes) {
    static char junk[4096] = "not a report";
    cq_socket_send(connection, &(struct iovec){junk, bytes}, 1, STDERR_FILENO);
}

/* Before it joins, rank 1 plays a crowd of silent and babbling callers, and a rank with the wrong token. */
static void meddle(struct rank *self) {
    struct cq_id id;
    if (self->rank != 1)
        return;
    OK(cq_id_unpack(&self->id, &id, &(struct cq_venue){0}));
    const struct cq_socket_name hub = cq_socket_name(id.name, "hub");
    for (size_t i = 0; i < 300; i++) {
        int connection;
        while (cq_socket_connect(&hub, &connection) == CLIQ_PENDING)
            sleep_for(0.001);
        if (i % 2)
            send_junk(connection, 1 + 13 * i);
    }
    struct rank impostor = *self;
    id.token.bytes[5] ^= 1;
    cq_id_pack(&id, &(struct cq_venue){0}, &impostor.id);
    EXPECT(create(&impostor, 1, self->size, 0.3), CLIQ_ERR_TIMEOUT);
}

TEST(callers_without_the_token_are_dropped) {
    RUN(2, check_it_works, .before = meddle);
}

static void create_and_free(struct rank *self) {
    int descriptors = 0;
    int threads = 0;
    for (int round = 0; round < 50; round++) {
        cliq_win *win;
        OK(create(self, self->rank, self->size, 0));
        OK(cliq_win_create(self->comm, 100, CLIQ_HOST, NULL, &win));
        check_it_works(self);
        OK(cliq_fd_send(self->comm, NULL, 0, STDERR_FILENO, self->rank)); /* never received */
        OK(cliq_comm_free(self->comm));
        self->comm = NULL;
        OK(cliq_win_free(win));
        if (round == 0) {
            descriptors = count_entries("/proc/self/fd");
            threads = count_entries("/proc/self/task");
        }
    }
    sleep_for(0.05); /* a thread that has been joined is listed a moment longer */
    CHECK(count_entries("/proc/self/fd") == descriptors && count_entries("/proc/self/task") <= threads);
    CHECK(mapped_bytes("memfd:cliq") == 0);
}

TEST(an_id_can_be_used_again_and_nothing_leaks) {
    RUN(3, create_and_free, .by_hand = true);
}

static void check_footprint(struct rank *self) {
    char *buffer = allocate(4 * MIB);
    OK(cliq_allreduce(self->comm, buffer, buffer, 4 * MIB, CLIQ_U8, CLIQ_SUM, CLIQ_NOW));
    free(buffer);
    const size_t shared = mapped_bytes("memfd:cliq"); /* messages that wait in the heap may add 3 MiB */
    CHECK_THAT(shared > 0 && shared / (size_t)self->size <= 4 * MIB, "%zu bytes", shared);
    CHECK(mapped_bytes("/dev/shm") == 0);
    for (int fd = STDERR_FILENO + 1; fd < 100; fd++)
        CHECK(((bool *)self->data)[fd] || fcntl(fd, F_GETFD) != 0); /* closed, or close-on-exec */
}

TEST(memory_is_small_and_nameless_and_descriptors_are_not_inherited) {
    bool was_open[100];
    for (int fd = 0; fd < 100; fd++)
        was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    RUN(2, check_footprint, .data = was_open);
    RUN(64, check_footprint, .data = was_open);
}

static void make_a_window(struct rank *self) {
    cliq_win *win;
    OK(cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &win));
    check_it_works(self);
    OK(cliq_win_free(win));
}

TEST(sixty_four_threads_fit_the_usual_descriptor_limit) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}) == 0);
    RUN(64, make_a_window, .threads = true);
}
