/* The fault campaign: seeded random programs, in which ranks are killed, stopped, delayed and cut off at
 * random moments, or abort or disagree. Survivors shrink and go on. No rank may hang, crash, leak, or report
 * success with a wrong result.
 *
 * CAMPAIGN_TRIALS and CAMPAIGN_SEED choose the trials, and CAMPAIGN_HARM, such as "cut", gives all one harm.
 * A seed fixes the plan, but not the scheduler's part. */
#pragma once

#include "faults/workload.h"

enum harm { KILL, STOP, DELAY, ABORT, DISAGREE, CUT, FAIL_CALL, HARMS };

struct campaign {
    cliq_status (*work)(cliq_comm *comm, struct workload workload);
    /* Calls `take_part`, and checks that it has leaked nothing. */
    void (*audit)(void (*take_part)(void));
    /* If set, it runs once in each process, and a process that survives a trial serves in the next. */
    void (*prepare)(int rank);
    /* For the two below; as in failing.h. */
    void (*fail_call)(long nth, atomic_bool *has_failed);
    int trials, most_ranks, most_steps;
    double short_timeout; /* of a trial with a stopped rank */
    double stride;        /* about the seconds that a set-up takes for each rank */
};

/* The first six trials have every harm but CUT, which needs tests/on-hosts. */
void run_campaign(const struct campaign *chosen);
/* On one of two ranks, in making a communicator, a window, a duplicate and a shrunken one. */
void fail_each_call(const struct campaign *chosen, int victim, bool over_tcp);
/* Kills one of four ranks at each of its calls in making a communicator on several hosts. */
void die_at_each_call(const struct campaign *chosen, int victim);
