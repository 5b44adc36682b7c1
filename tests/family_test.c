/* Communicators made from others. */
#include <pthread.h>
#include <signal.h>

#include "support/program.h"
#include "support/ranks.h"

/* Checks the order of a communicator's ranks, both as it claims and as a gather shows. */
static void check_members(cliq_comm *comm, int own_world_rank, const int *world_ranks, int size) {
    int32_t gathered[CLIQ_MAX_HOST_RANKS];
    CHECK(cliq_size(comm) == size && world_ranks[cliq_rank(comm)] == own_world_rank);
    OK(cliq_allgather(comm, &(int32_t){own_world_rank}, gathered, 1, CLIQ_I32, CLIQ_NOW));
    for (int rank = 0; rank < size; rank++)
        CHECK(gathered[rank] == world_ranks[rank] && cliq_world_rank(comm, rank) == world_ranks[rank]);
    CHECK(cliq_world_rank(comm, size) == -1 && cliq_world_rank(comm, -1) == -1);
}

static cliq_likeness likeness(const cliq_comm *a, const cliq_comm *b) {
    cliq_likeness result;
    OK(cliq_comm_compare(a, b, &result));
    return result;
}

static void split_and_compare(struct rank *self) {
    cliq_comm *copy, *host, *reversed, *half, *stranger;
    OK(cliq_comm_dup(self->comm, NULL, &copy));
    OK(cliq_comm_split_host(self->comm, NULL, &host));
    OK(cliq_comm_split(self->comm, 7, -self->rank, NULL, &reversed));
    OK(cliq_comm_split(reversed, self->rank == 2 ? CLIQ_NO_COLOR : self->rank % 2, 0, NULL, &half));
    OK(cliq_comm_create(&self->id, self->rank, self->size, NULL, &stranger));
    check_members(host, self->rank, (int[]){0, 1, 2, 3, 4}, 5);
    check_members(reversed, self->rank, (int[]){4, 3, 2, 1, 0}, 5);
    CHECK(likeness(copy, copy) == CLIQ_IDENTICAL && likeness(copy, self->comm) == CLIQ_CONGRUENT);
    CHECK(likeness(copy, reversed) == CLIQ_SIMILAR && likeness(copy, stranger) == CLIQ_UNEQUAL);

    /* Each stands alone: it outlives its parent, and another's fault is not its own. */
    OK(cliq_comm_free(reversed));
    OK(cliq_comm_abort(copy, 1, NULL, 0));
    CHECK(!half == (self->rank == 2));
    if (half) {
        check_members(half, self->rank, self->rank % 2 ? (int[]){3, 1} : (int[]){4, 0}, 2);
        CHECK(likeness(half, host) == CLIQ_UNEQUAL);
    }
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    cliq_comm *all[] = {copy, host, half, stranger};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        OK(cliq_comm_free(all[i]));
}

TEST(split_duplicate_translate_and_compare) {
    RUN(5, split_and_compare);
}

struct errand {
    struct rank *self;
    int tag;
    pthread_t thread;
};

static void *use_a_subset(void *argument) {
    const struct errand *errand = argument;
    const int members[] = {3, 0, 2};
    for (uint64_t round = 0; round < 3; round++) {
        cliq_comm *subset;
        cliq_win *win;
        OK(cliq_comm_subset(errand->self->comm, members, 3, errand->tag, NULL, &subset));
        check_members(subset, errand->self->rank, members, 3);
        OK(cliq_win_create(subset, 1, CLIQ_HOST, NULL, &win));
        CHECK(cliq_win_ptr(win, 2) && !cliq_win_ptr(win, 3));
        run_program(subset, (struct program){round + 10 * (uint64_t)errand->tag, 30, 4 * KIB});
        OK(cliq_win_free(win));
        OK(cliq_comm_free(subset));
    }
    return NULL;
}

static void make_subsets_without_rank_1(struct rank *self) {
    struct errand errands[3];
    for (int tag = 0; self->rank != 1 && tag < 3; tag++) {
        errands[tag] = (struct errand){self, tag};
        CHECK(pthread_create(&errands[tag].thread, NULL, use_a_subset, &errands[tag]) == 0);
    }
    for (int tag = 0; self->rank != 1 && tag < 3; tag++)
        pthread_join(errands[tag].thread, NULL);
}

TEST(threads_make_and_use_subsets_that_only_members_create) {
    RUN(4, make_subsets_without_rank_1, .threads = true);
}

static void misuse(struct rank *self) {
    cliq_comm *comm = self->comm;
    cliq_comm *made;
    REFUSED(cliq_comm_split(comm, -2, 0, NULL, &made), "color is -2");
    REFUSED(cliq_comm_dup(comm, NULL, NULL), "NULL");
    REFUSED(cliq_comm_subset(comm, (int[]){self->rank, self->rank}, 2, 0, NULL, &made), "twice");
    REFUSED(cliq_comm_subset(comm, (int[]){self->rank, 4}, 2, 0, NULL, &made), "ranks is 4");
    REFUSED(cliq_comm_subset(comm, (int[]){3 - self->rank}, 1, 0, NULL, &made), "lacks the caller");
    REFUSED(cliq_comm_compare(comm, NULL, &(cliq_likeness){0}), "b is NULL");
    EXPECT(cliq_comm_subset(comm, self->rank ? (int[]){0, 1, 2, 3} : (int[]){0, 2, 1, 3}, 4, 0, NULL, &made),
           CLIQ_ERR_MISMATCH, "order");
    CHECK(!made);
    OK(cliq_barrier(comm, CLIQ_NOW));
}

TEST(bad_lists_and_colors_are_refused) {
    RUN(4, misuse);
}

static void lose_a_member(struct rank *self) {
    cliq_comm *made;
    const int victim = *(int *)self->data;
    if (self->rank == victim)
        raise(SIGKILL);
    EXPECT(cliq_comm_subset(self->comm, (int[]){0, 1, 2}, 3, 0, NULL, &made), CLIQ_ERR_PEER,
           rank_text(victim), "of the parent");
}

TEST(nobody_waits_for_a_dead_member) {
    for (int victim = 0; victim < 2; victim++)
        RUN(3, lose_a_member, .victims = UINT64_C(1) << victim, .data = &victim);
}

static void inherit_the_timeout(struct rank *self) {
    cliq_comm *copy;
    OK(cliq_comm_dup(self->comm, NULL, &copy));
    EXPECT(self->rank ? cliq_recv(copy, NULL, 0, 0, 0, NULL, CLIQ_NOW) : cliq_barrier(copy, CLIQ_NOW),
           CLIQ_ERR_TIMEOUT, "for 1 s");
    OK(cliq_comm_free(copy));
}

TEST(a_child_takes_its_parents_timeout) {
    RUN(2, inherit_the_timeout, .timeout = 1);
}

static void replace_the_default(struct rank *self) {
    cliq_comm *first, *again, *host;
    OK(cliq_default(&first)); /* no launcher started this process */
    OK(cliq_default(&again));
    OK(cliq_default_host(&host));
    CHECK(first == again && cliq_size(first) == 1 && likeness(first, host) == CLIQ_CONGRUENT);

    OK(cliq_default_set(self->comm));
    OK(cliq_default(&again));
    OK(cliq_default_host(&host));
    CHECK(again == self->comm);
    check_members(host, self->rank, (int[]){0, 1}, 2);
    OK(cliq_default_host(&again));
    CHECK(again == host);

    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    OK(cliq_default(&again));
    CHECK(cliq_size(again) == 1);
    OK(cliq_default_set(NULL));
    CHECK(mapped_bytes("memfd:cliq") == 0);
}

TEST(the_default_can_be_replaced) {
    RUN(2, replace_the_default);
}
