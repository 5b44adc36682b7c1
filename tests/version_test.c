/* Ranks of different protocol versions refuse each other by name. Also runs under tests/on-hosts. */
#include "boot/id.h"
#include "support/ranks.h"

static uint32_t spoken = 41;

/* Takes the place of the library's. */
uint32_t cq_protocol_version(void) {
    return spoken;
}

static void meet_a_newer_rank(struct rank *self) {
    const int newer = *(const int *)self->data;
    const cliq_options options = {sizeof options, .timeout = 60};
    spoken += self->rank == newer;
    /* On one host rank 0 is the judge, and names the first that differs from it. */
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size, &options, &self->comm), CLIQ_ERR_MISMATCH,
           rank_text(newer), "version 41", "version 42", "the same release");
    CHECK(!self->comm);
}

TEST(all_ranks_learn_who_speaks_which_version) {
    for (int size = 2; size <= 4; size += 2) {
        for (int newer = 0; newer < size; newer++)
            RUN(size, meet_a_newer_rank, .by_hand = true, .data = &newer);
    }
}

static void meet(struct rank *self) {
    OK(cliq_barrier(self->comm, CLIQ_NOW));
}

TEST(ranks_of_one_version_meet) {
    RUN(4, meet);
}
