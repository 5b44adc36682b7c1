/* Trains on when ranks die. Kill any but the last while this runs:
 *     cliq run -n 4 --keep-going build/bin/train_on TEXT_FILE [STEPS] */
#include "model.h"

/* Every rank has all of it, so any survivor can stand for the rest. */
static struct {
    float weights[WEIGHTS];
    float history[WEIGHTS];
    int step;
} state;

static cliq_status take_step(cliq_comm *comm, struct text text, int steps) {
    static float sums[SUMS];
    memset(sums, 0, sizeof sums);
    for (int example = cliq_rank(comm); example < BATCH; example += cliq_size(comm))
        learn(text, state.step, example, state.weights, sums);
    const cliq_status status = cliq_allreduce(comm, sums, sums, SUMS, CLIQ_F32, CLIQ_SUM, CLIQ_NOW);
    if (status != CLIQ_OK)
        return status;
    for (int i = 0; i < WEIGHTS; i++)
        update(i, sums, state.weights, state.history);
    if (is_reported(state.step, steps))
        report(comm, state.step, sums[LOSS]);
    state.step++;
    return CLIQ_OK;
}

/* The call that failed here may have succeeded elsewhere, so all take the state of the rank that is furthest.
 */
static cliq_status catch_up(cliq_comm *comm) {
    static char copy[sizeof state]; /* a failed broadcast leaves its buffer undefined */
    int32_t furthest[2] = {state.step, cliq_rank(comm)};
    memcpy(copy, &state, sizeof state);
    cliq_status status = cliq_allreduce(comm, furthest, furthest, 1, CLIQ_I32_INDEX, CLIQ_MAXLOC, CLIQ_NOW);
    if (status == CLIQ_OK)
        status = cliq_broadcast(comm, copy, sizeof copy, CLIQ_BYTE, furthest[1], CLIQ_NOW);
    if (status == CLIQ_OK)
        memcpy(&state, copy, sizeof state);
    return status;
}

int main(int argc, char **argv) {
    int steps;
    const struct text text = read_arguments(argc, argv, &steps);
    cliq_comm *comm;
    must(cliq_init(NULL, &comm));
    setvbuf(stdout, NULL, _IOLBF, 0);

    while (state.step < steps) {
        cliq_status status = take_step(comm, text, steps);
        while (status == CLIQ_ERR_PEER) {
            cliq_comm *rest;
            must(cliq_comm_shrink(comm, NULL, 0, NULL, &rest));
            cliq_comm_free(comm);
            comm = rest;
            if (cliq_rank(comm) == 0)
                printf("going on with %d ranks\n", cliq_size(comm));
            status = catch_up(comm);
        }
        must(status);
    }
    cliq_comm_free(comm);
    free(text.bytes);
    return EXIT_SUCCESS;
}
