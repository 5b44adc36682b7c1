/* The calls that only streams have. The drop-in's suite checks their results for every type. */
#include "gpu/support.h"

static void refusals(struct gpu_rank *g) {
    char *x = g->memory;
    int32_t pageable = 2;
    cliq_op op;
    REFUSED(cliq_broadcast_from(g->comm, x, x + 4, 1, CLIQ_I32, 0, CLIQ_NOW), "not a stream");
    REFUSED(cliq_op_create_scaled_sum_at(g->comm, NULL, CLIQ_I32, &op), "factor is NULL");
    REFUSED(cliq_op_create_scaled_sum_at(g->comm, x + 1, CLIQ_I32, &op), "aligned");
    OK(cliq_op_create_scaled_sum_at(g->comm, x + 8, CLIQ_I32, &op));
    REFUSED(cliq_allreduce(g->comm, x, x, 1, CLIQ_I32, op, CLIQ_NOW), "only a stream");
    REFUSED(cliq_allreduce(g->comm, x, x, 1, CLIQ_F32, op, cliq_on(g->stream)), "f32", "i32");
    OK(cliq_op_create_scaled_sum_at(g->comm, &pageable, CLIQ_I32, &op));
    REFUSED(cliq_allreduce(g->comm, x, x, 1, CLIQ_I32, op, cliq_on(g->stream)), "factor", "pageable");
    REFUSED(cliq_comm_drain(g->comm, -2), "seconds");
    REFUSED(cliq_gpu_alloc(CLIQ_GPU_NONE, 1, (void **)&x), "gpu is -1");
    REFUSED(cliq_group_discard(), "no open group");
}

TEST(bad_arguments_are_refused) {
    RUN_GPU(1, refusals);
}

static void discard_and_drain(struct gpu_rank *g) {
    fill(g, g->memory, 1, 1);
    OK(cliq_group_begin());
    OK(cliq_group_begin());
    OK(queue_sum(g, g->memory, g->memory, 1));
    OK(cliq_group_discard());
    OK(cliq_send(g->comm, g->memory, 4, 1 - g->rank, 0, cliq_on(g->stream)));
    OK(cliq_group_end());
    OK(cliq_comm_drain(g->comm, 0));

    if (g->rank == 1)
        OK(cliq_barrier(g->comm, CLIQ_NOW));
    OK(queue_sum(g, g->memory, g->memory, 1));
    if (g->rank == 0) {
        EXPECT(cliq_comm_drain(g->comm, 0.01), CLIQ_PENDING);
        OK(cliq_barrier(g->comm, CLIQ_NOW));
    }
    OK(cliq_comm_drain(g->comm, CLIQ_FOREVER));
    check_filled(g, g->memory, 2, 1);
}

TEST(a_discarded_group_queues_nothing_and_draining_waits) {
    RUN_GPU(2, discard_and_drain);
}

/* Each rank's factor changes from call to call, while the other may still be in the call before. */
static void changing_factors(struct gpu_rank *g) {
    enum { CALLS = 40 };
    int32_t values[2][CALLS];
    int32_t (*rows)[CALLS] = (void *)g->memory;
    for (int i = 0; i < CALLS; i++) {
        values[0][i] = 1;
        values[1][i] = g->rank ? 100 * i : i;
    }
    upload(g, rows, values, sizeof values);
    for (int i = 0; i < CALLS; i++) {
        cliq_op op;
        OK(cliq_op_create_scaled_sum_at(g->comm, &rows[1][i], CLIQ_I32, &op));
        OK(cliq_allreduce(g->comm, &rows[0][i], &rows[0][i], 1, CLIQ_I32, op, cliq_on(g->stream)));
    }
    OK(finish(g));
    download(g, values, rows, sizeof values);
    for (int i = 0; i < CALLS; i++)
        CHECK(values[0][i] == 101 * i);
}

TEST(factors_in_memory_back_to_back) {
    RUN_GPU(2, changing_factors);
    RUN_GPU(2, changing_factors, .threads = true);
}
