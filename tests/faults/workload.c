#include "faults/workload.h"

#include <stdlib.h>

#include "base/common.h"

enum action {
    SUM,
    SUM_IN_BACKGROUND,
    SUM_IN_WINDOW,
    SUM_IN_DUPLICATE,
    REDUCE_SCATTER,
    BROADCAST,
    ALLGATHER,
    ALLTOALL,
    PASS_ON,
    PUT_ON,
    BARRIER,
    ACTIONS
};
enum { MOST_COUNT = 70000, MOST_BLOCKS = 8 };

static uint32_t in[MOST_BLOCKS * MOST_COUNT], out[MOST_BLOCKS * MOST_COUNT];

uint32_t element(const struct step *step, int rank, size_t index) {
    return (step->salt + (uint32_t)index) * (2 * (uint32_t)rank + 3);
}

cliq_status check_block(const struct step *step, const uint32_t *block, int from, size_t first) {
    for (size_t i = 0; i < step->count; i++) {
        uint32_t wanted = from < 0 ? 0 : element(step, from, first + i);
        for (int rank = 0; from < 0 && rank < cliq_size(step->comm); rank++)
            wanted += element(step, rank, first + i);
        CHECK_THAT(block[i] == wanted, "a wrong result passed for a success, at %zu of %zu", i, step->count);
    }
    return CLIQ_OK;
}

cliq_status check_blocks(const struct step *step, const uint32_t *blocks, size_t first) {
    for (int rank = 0; rank < cliq_size(step->comm); rank++)
        check_block(step, blocks + (size_t)rank * step->count, rank, first);
    return CLIQ_OK;
}

static cliq_status sum(const struct step *step, cliq_comm *comm, uint32_t *data, bool in_background) {
    cliq_request *request = NULL;
    CQ_TRY(cliq_allreduce(comm, data, data, step->count, CLIQ_U32, CLIQ_SUM,
                          in_background ? cliq_async(&request) : CLIQ_NOW));
    CQ_TRY(cliq_wait(&request, CLIQ_FOREVER));
    return check_block(step, data, -1, 0);
}

static cliq_status sum_in_window(const struct step *step) {
    cliq_win *win;
    CQ_TRY(cliq_win_create(step->comm, step->count * sizeof *in, CLIQ_HOST, NULL, &win));
    const cliq_status status =
        sum(step, step->comm, memcpy(cliq_win_ptr(win, cliq_rank(step->comm)), in, step->count * sizeof *in),
            false);
    cliq_win_free(win);
    return status;
}

static cliq_status sum_in_duplicate(const struct step *step) {
    cliq_comm *copy;
    CQ_TRY(cliq_comm_dup(step->comm, NULL, &copy));
    const cliq_status status = sum(step, copy, in, false);
    cliq_comm_free(copy);
    return status;
}

static cliq_status pass_on(const struct step *step) {
    const int size = cliq_size(step->comm);
    const int from = (cliq_rank(step->comm) + size - 1) % size;
    const size_t bytes = step->count * sizeof *in;
    cliq_request *request;
    CQ_TRY(cliq_recv(step->comm, out, bytes, from, 0, NULL, cliq_async(&request)));
    const cliq_status sent = cliq_send(step->comm, in, bytes, (from + 2) % size, 0, CLIQ_NOW);
    const cliq_status status = sent == CLIQ_OK ? cliq_wait(&request, step->patience) : sent;
    if (status == CLIQ_OK)
        return check_block(step, out, from, 0);
    cliq_comm_abort(step->comm, 0, NULL, 0);
    cliq_wait(&request, CLIQ_FOREVER);
    return status;
}

static cliq_status put_on(const struct step *step) {
    const int size = cliq_size(step->comm);
    const int from = (cliq_rank(step->comm) + size - 1) % size;
    cliq_win *win;
    CQ_TRY(cliq_win_create(step->comm, step->count * sizeof *in, CLIQ_HOST, NULL, &win));
    cliq_status status =
        cliq_put_signal(win, in, step->count * sizeof *in, (from + 2) % size, 0, 1, CLIQ_NOW);
    if (status == CLIQ_OK && (status = cliq_wait_signal(win, from, 1, step->patience, CLIQ_NOW)) == CLIQ_OK)
        check_block(step, cliq_win_ptr(win, cliq_rank(step->comm)), from, 0);
    else /* before a put can find the window gone */
        cliq_comm_abort(step->comm, 0, NULL, 0);
    cliq_win_free(win);
    return status;
}

static cliq_status act(const struct step *step, enum action action) {
    cliq_comm *comm = step->comm;
    const size_t count = step->count;
    const size_t own_block = (size_t)cliq_rank(comm) * count;
    const bool has_blocks = action == REDUCE_SCATTER || action == ALLTOALL;
    for (size_t i = 0, total = has_blocks ? count * (size_t)cliq_size(comm) : count; i < total; i++)
        in[i] = element(step, cliq_rank(comm), i);
    switch (action) {
    case SUM:
    case SUM_IN_BACKGROUND: return sum(step, comm, in, action == SUM_IN_BACKGROUND);
    case SUM_IN_WINDOW: return sum_in_window(step);
    case SUM_IN_DUPLICATE: return sum_in_duplicate(step);
    case REDUCE_SCATTER:
        CQ_TRY(cliq_reduce_scatter(comm, in, out, count, CLIQ_U32, CLIQ_SUM, CLIQ_NOW));
        return check_block(step, out, -1, own_block);
    case BROADCAST:
        CQ_TRY(cliq_broadcast(comm, in, count, CLIQ_U32, step->root, CLIQ_NOW));
        return check_block(step, in, step->root, 0);
    case ALLGATHER:
        CQ_TRY(cliq_allgather(comm, in, out, count, CLIQ_U32, CLIQ_NOW));
        return check_blocks(step, out, 0);
    case ALLTOALL:
        CQ_TRY(cliq_alltoall(comm, in, out, count, CLIQ_U32, CLIQ_NOW));
        return check_blocks(step, out, own_block);
    case PUT_ON: return put_on(step);
    case PASS_ON: return pass_on(step);
    default: return cliq_barrier(comm, CLIQ_NOW);
    }
}

struct step draw_step(cliq_comm *comm, struct workload *workload, int number, size_t most_count,
                      int actions) {
    struct step step = {comm, (uint32_t)random_next(&workload->seed)};
    step.count = 1 + random_size(&workload->seed, most_count - 2);
    step.root = (int)random_below(&workload->seed, (size_t)cliq_size(comm));
    step.action = (int)random_below(&workload->seed, (size_t)actions);
    step.patience = workload->patience > 0 ? workload->patience : CLIQ_FOREVER;
    if (number == workload->disagreeing_step) {
        step.action = 0;
        step.count += workload->is_odd;
    }
    return step;
}

void begin_step(cliq_comm *comm, const struct workload *workload, int number) {
    if (workload->progress)
        ++*workload->progress;
    if (number == workload->aborting_step)
        cliq_comm_abort(comm, 1, "as planned", 0);
}

cliq_status run_workload(cliq_comm *comm, struct workload workload) {
    cliq_status status = CLIQ_OK;
    CHECK(cliq_size(comm) <= MOST_BLOCKS);
    for (int number = 0; number < workload.steps && status == CLIQ_OK; number++) {
        const struct step step = draw_step(comm, &workload, number, MOST_COUNT, ACTIONS);
        begin_step(comm, &workload, number);
        status = act(&step, workload.only_sets_up ? SUM_IN_WINDOW : (enum action)step.action);
        if (status == CLIQ_OK && workload.only_sets_up)
            status = act(&step, SUM_IN_DUPLICATE);
    }
    if (status != CLIQ_OK) /* the error may have been a duplicate's */
        cliq_comm_abort(comm, 2, cliq_last_error(), 0);
    return status == CLIQ_PENDING ? CLIQ_ERR_TIMEOUT : status;
}
