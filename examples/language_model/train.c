/* cliq run -n 2 build/bin/train TEXT_FILE [STEPS] */
#include "model.h"

int main(int argc, char **argv) {
    static float weights[WEIGHTS];
    static float history[WEIGHTS];
    int steps;
    const struct text text = read_arguments(argc, argv, &steps);

    cliq_comm *world;
    cliq_win *win;
    must(cliq_init(NULL, &world));
    /* Any memory would do, but the all-reduce copies nothing that lies in a window. */
    must(cliq_win_create(world, SUMS * sizeof(float), CLIQ_HOST, NULL, &win));
    float *sums = cliq_win_ptr(win, cliq_rank(world));

    for (int step = 0; step < steps; step++) {
        memset(sums, 0, SUMS * sizeof(float));
        for (int example = cliq_rank(world); example < BATCH; example += cliq_size(world))
            learn(text, step, example, weights, sums);
        must(cliq_allreduce(world, sums, sums, SUMS, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
        for (int i = 0; i < WEIGHTS; i++)
            update(i, sums, weights, history);
        if (is_reported(step, steps))
            report(world, step, sums[LOSS]);
    }
    cliq_win_free(win);
    cliq_comm_free(world);
    free(text.bytes);
    return EXIT_SUCCESS;
}
