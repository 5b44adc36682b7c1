/* Runs every schedule for all its ranks at once. A send ends only when its receiver is in the matching step,
 * so a schedule that passes needs no buffering to be free from deadlock. */
#include <stdlib.h>

#include "coll/schedule.h"
#include "support/harness.h"

struct player {
    struct cq_schedule schedule;
    int index, length;
    struct cq_step step;
    bool has_sent, has_received;
    bool is_ready; /* listed as able to go on */
    uint32_t arrived;
};

struct world {
    int size, blocks; /* of a rank's output */
    struct player *player;
    uint32_t *output;
    int *ready, waiting;
};

/* Sums of these tell which inputs went into a block, and how often. */
static uint32_t input(int rank, int block) {
    uint64_t state = (uint64_t)rank << 32 | (uint32_t)block;
    return (uint32_t)random_next(&state);
}

static uint32_t *output(const struct world *world, int rank, int block) {
    CHECK(block >= CQ_WHOLE_BUFFER && block < world->blocks);
    return &world->output[(size_t)rank * (size_t)world->blocks +
                          (size_t)(block == CQ_WHOLE_BUFFER ? 0 : block)];
}

static void enter_step(struct player *player) {
    if (player->index == player->length)
        return;
    player->step = cq_schedule_step(&player->schedule, player->index);
    player->has_sent = player->step.to == CQ_NO_PEER;
    player->has_received = player->step.from == CQ_NO_PEER;
}

static void try_transfer(struct world *world, int from, int to, int woken) {
    CHECK(from >= 0 && from < world->size && to >= 0 && to < world->size && from != to);
    struct player *sender = &world->player[from];
    struct player *receiver = &world->player[to];
    if (sender->has_sent || receiver->has_received || sender->step.to != to || receiver->step.from != from)
        return;
    receiver->arrived =
        sender->step.sends_input ? input(from, sender->step.sent) : *output(world, from, sender->step.sent);
    sender->has_sent = receiver->has_received = true;
    if (!world->player[woken].is_ready)
        world->ready[world->waiting++] = woken;
    world->player[woken].is_ready = true;
}

static void play(struct world *world, int rank) {
    struct player *player = &world->player[rank];
    player->is_ready = false;
    while (player->index < player->length) {
        const struct cq_step *step = &player->step;
        if (!player->has_sent)
            try_transfer(world, rank, step->to, step->to);
        if (!player->has_received)
            try_transfer(world, step->from, rank, step->from);
        if (!player->has_sent || !player->has_received)
            return;
        if (step->from != CQ_NO_PEER) {
            uint32_t *place = output(world, rank, step->received);
            *place = player->arrived + (step->use == CQ_WITH_INPUT    ? input(rank, step->received)
                                        : step->use == CQ_WITH_OUTPUT ? *place
                                                                      : 0);
        }
        player->index++;
        enter_step(player);
    }
}

static void check_rank(const struct world *world, const struct cq_schedule *schedule, uint32_t whole_sum) {
    const int rank = schedule->rank;
    const bool is_root = rank == schedule->root;
    uint32_t block_sum = 0;
    for (int other = 0; other < world->size; other++) {
        block_sum += schedule->algorithm == CQ_RING_REDUCE ? input(other, rank) : 0;
        if (schedule->algorithm == CQ_RING_GATHER || (schedule->algorithm == CQ_TO_ROOT && is_root))
            CHECK(other == rank || *output(world, rank, other) == input(other, CQ_WHOLE_BUFFER));
        if (schedule->algorithm == CQ_PAIRWISE)
            CHECK(other == rank || *output(world, rank, other) == input(other, rank));
    }
    if (schedule->algorithm == CQ_DOUBLING)
        CHECK(world->size == 1 || *output(world, rank, CQ_WHOLE_BUFFER) == whole_sum);
    if (schedule->algorithm == CQ_RING_REDUCE)
        CHECK(world->size == 1 || *output(world, rank, rank) == block_sum);
    if (schedule->algorithm == CQ_TREE)
        CHECK(*output(world, rank, CQ_WHOLE_BUFFER) == input(schedule->root, CQ_WHOLE_BUFFER));
    if (schedule->algorithm == CQ_FROM_ROOT)
        CHECK(is_root || *output(world, rank, CQ_WHOLE_BUFFER) == input(schedule->root, rank));
}

static void simulate(enum cq_algorithm algorithm, int size, int root) {
    const size_t count = (size_t)size;
    struct world world = {
        size, algorithm == CQ_DOUBLING || algorithm == CQ_TREE || algorithm == CQ_FROM_ROOT ? 1 : size,
        allocate(count * sizeof *world.player), .ready = allocate(count * sizeof *world.ready)};
    uint32_t whole_sum = 0;
    world.output = allocate(count * (size_t)world.blocks * sizeof *world.output);
    for (int rank = 0; rank < size; rank++) {
        struct player *player = &world.player[rank];
        *player = (struct player){
            {algorithm, rank, size, root}, .has_sent = true, .has_received = true, .is_ready = true};
        player->length = cq_schedule_length(&player->schedule);
        enter_step(player);
        if (algorithm == CQ_RING_GATHER || (algorithm == CQ_TREE && rank == root))
            *output(&world, rank, algorithm == CQ_TREE ? 0 : rank) = input(rank, CQ_WHOLE_BUFFER);
        whole_sum += input(rank, CQ_WHOLE_BUFFER);
        world.ready[world.waiting++] = rank;
    }
    while (world.waiting)
        play(&world, world.ready[--world.waiting]);
    for (int rank = 0; rank < size; rank++) {
        CHECK_THAT(world.player[rank].index == world.player[rank].length,
                   "algorithm %d: rank %d of %d is stuck in step %d", algorithm, rank, size,
                   world.player[rank].index);
        check_rank(&world, &world.player[rank].schedule, whole_sum);
    }
    free(world.player);
    free(world.output);
    free(world.ready);
}

TEST(every_schedule_on_1_to_64_ranks) {
    for (int algorithm = 0; algorithm < CQ_ALGORITHMS; algorithm++) {
        for (int size = 1; size <= 64; size++) {
            for (int root = 0; root < size; root += 1 + size / 5)
                simulate((enum cq_algorithm)algorithm, size, root);
        }
    }
}

TEST(every_schedule_on_thousands_of_ranks) {
    for (int algorithm = 0; algorithm < CQ_ALGORITHMS; algorithm++) {
        simulate((enum cq_algorithm)algorithm, 1000, 999);
        simulate((enum cq_algorithm)algorithm, 1024, 0);
        simulate((enum cq_algorithm)algorithm, 4096, 17);
    }
}
