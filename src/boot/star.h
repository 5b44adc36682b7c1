/* The rendezvous: until ranks share memory, each has a socket to rank 0, which gathers how they have fared
 * and gives all the same verdict. */
#pragma once

#include "base/settings.h"
#include "boot/id.h"

/* Gives an error once set-up can no longer succeed. Called by one thread at a time. */
struct cq_overseer {
    cliq_status (*check)(void *context);
    void *context;
};

/* Who is joining what. */
struct cq_seat {
    struct cq_id id;
    struct cq_venue venue;
    const int *names; /* of the ranks, if they are one host's part of a larger communicator */
    int rank;
    int size;
    uint64_t timeout;
    struct cq_settings settings;
    /* For ranks that already know each other: an error if there is no point in waiting for `rank`. */
    cliq_status (*check_rank)(const void *context, int rank);
    const void *context;
    struct cq_overseer overseer; /* optional; on several hosts it serves until cq_keeper_end_oversight */
};

struct cq_star {
    const struct cq_seat *seat;
    uint64_t deadline;
    bool is_hub;
    int link[CQ_MAX_RANKS]; /* at the hub, to each other rank; elsewhere link[0], to the hub */
};

/* Both calls take this rank's status so far, explained by cq_error(), and return the shared verdict. */

/* Connects the ranks, and checks that they agree on the size and the settings. Rank 0 gives `*fd`, and the
 * others get a duplicate, or CQ_NO_FD if they have no room for one. Whatever the result, the caller closes
 * the star and `*fd`. */
cliq_status cq_star_open(struct cq_star *star, const struct cq_seat *seat, cliq_status own, int *fd);
cliq_status cq_star_agree(struct cq_star *star, cliq_status own);
void cq_star_close(struct cq_star *star);

cliq_status cq_fail_gone_in_set_up(int rank);
