/* Communicators from a caller's all-gather. */
#include <stdatomic.h>

#include "support/ranks.h"

enum { MOST_RANKS = 4, MOST_BYTES = 1024 };

/* An all-gather that can be used once. */
struct table {
    atomic_int arrived;
    char place[MOST_RANKS][MOST_BYTES];
};

static int gather(void *context, const void *own, void *all, size_t bytes) {
    const struct rank *self = context;
    struct table *table = self->data;
    CHECK(bytes <= MOST_BYTES);
    memcpy(table->place[self->rank], own, bytes);
    atomic_fetch_add(&table->arrived, 1);
    while (atomic_load(&table->arrived) < self->size)
        sleep_for(0.001);
    for (int rank = 0; rank < self->size; rank++)
        memcpy((char *)all + (size_t)rank * bytes, table->place[rank], bytes);
    return 0;
}

static struct table *new_table(void) {
    return allocate_shared(sizeof(struct table));
}

static void adopt_and_add(struct rank *self) {
    int sum = self->rank + 1;
    OK(cliq_comm_adopt(gather, self, self->rank, self->size, NULL, &self->comm));
    CHECK(cliq_rank(self->comm) == self->rank && cliq_size(self->comm) == self->size);
    OK(cliq_allreduce(self->comm, &sum, &sum, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(sum == self->size * (self->size + 1) / 2);
}

TEST(processes_and_threads_adopt) {
    RUN(1, adopt_and_add, .by_hand = true, .data = new_table());
    RUN(4, adopt_and_add, .by_hand = true, .data = new_table());
    RUN(3, adopt_and_add, .by_hand = true, .threads = true, .data = new_table());
}

static void one_has_bad_options(struct rank *self) {
    const cliq_options options = {sizeof options, .timeout = self->rank == 2 ? -5 : 0};
    EXPECT(cliq_comm_adopt(gather, self, self->rank, self->size, &options, &self->comm), CLIQ_ERR_ARGUMENT,
           "cliq_comm_adopt: rank 2: options->timeout");
    CHECK(!self->comm);
}

static void one_has_nowhere_to_put_it(struct rank *self) {
    EXPECT(cliq_comm_adopt(gather, self, self->rank, self->size, NULL, self->rank ? &self->comm : NULL),
           CLIQ_ERR_ARGUMENT, "rank 0: comm is NULL");
}

static void one_has_the_wrong_rank(struct rank *self) {
    EXPECT(cliq_comm_adopt(gather, self, self->rank == 1 ? 7 : self->rank, self->size, NULL, &self->comm),
           CLIQ_ERR_MISMATCH, "place 1", "rank 7");
}

TEST(one_callers_mistake_fails_all) {
    RUN(3, one_has_bad_options, .by_hand = true, .data = new_table());
    RUN(3, one_has_nowhere_to_put_it, .by_hand = true, .data = new_table());
    RUN(3, one_has_the_wrong_rank, .by_hand = true, .data = new_table());
}

static int break_down(void *context, const void *own, void *all, size_t bytes) {
    (void)context, (void)own, (void)all, (void)bytes;
    return 17;
}

TEST(bad_calls) {
    cliq_comm *comm;
    EXPECT(cliq_comm_adopt(break_down, NULL, 0, 2, NULL, &comm), CLIQ_ERR_SYSTEM, "all-gather", "17");
    EXPECT(cliq_comm_adopt(NULL, NULL, 0, 2, NULL, &comm), CLIQ_ERR_ARGUMENT, "allgather");
    EXPECT(cliq_comm_adopt(break_down, NULL, 0, 0, NULL, &comm), CLIQ_ERR_ARGUMENT, "size");
    EXPECT(cliq_comm_adopt(break_down, NULL, 0, 100000, NULL, &comm), CLIQ_ERR_LIMIT, "65536");
    CHECK(!comm);
}
