/* Prints how soon survivors learn of a death, and how long they then take to shrink. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/ranks.h"

enum { RANKS = 4, TRIALS = 11 };

struct timing {
    size_t ballast;
    _Atomic double killed_at;
    double noticed[RANKS], shrunk[RANKS];
};

static void recover(struct rank *self) {
    struct timing *timing = self->data;
    cliq_comm *rest;
    if (self->rank == 0) {
        volatile char *ballast = allocate(timing->ballast);
        for (size_t at = 0; at < timing->ballast; at += 4 * KIB)
            ballast[at] = 1;
        sleep_for(0.02); /* the others are asleep by then */
        timing->killed_at = seconds_now();
        raise(SIGKILL);
    }
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER);
    const double noticed_at = seconds_now();
    OK(cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest));
    timing->shrunk[self->rank] = seconds_now() - noticed_at;
    timing->noticed[self->rank] = noticed_at - timing->killed_at;
    OK(cliq_comm_free(rest));
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double sorted(double *values, size_t count, size_t index) {
    qsort(values, count, sizeof *values, compare);
    return values[index];
}

TEST(recovery) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct timing *timing = allocate_shared(sizeof *timing);
    for (size_t ballast = 0; ballast <= 2048 * MIB; ballast += 2048 * MIB) {
        double noticed[TRIALS];
        double shrunk[TRIALS];
        for (int trial = 0; trial < TRIALS; trial++) {
            *timing = (struct timing){ballast};
            RUN(RANKS, recover, .victims = 1, .data = timing);
            noticed[trial] = sorted(timing->noticed, RANKS, RANKS - 1);
            shrunk[trial] = sorted(timing->shrunk, RANKS, RANKS - 1);
        }
        printf("%d ranks, %zu MiB killed; the slowest survivor, median of %d: error after %.2f ms, shrink "
               "%.2f ms\n",
               RANKS, ballast / MIB, TRIALS, 1e3 * sorted(noticed, TRIALS, TRIALS / 2),
               1e3 * sorted(shrunk, TRIALS, TRIALS / 2));
    }
}
