/* One rank's view of the ranks of its communicator: who they are, who is alive, and what has gone wrong. */
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include "boot/board.h"
#include "boot/star.h"

/* The ranks that a timeout blames; the first is the one to look at. */
struct cq_laggards {
    bool of_collective;
    int count;
    struct cq_diary_page page[CQ_MAX_RANKS];
};

/* Improves on what one host knows of them. */
struct cq_examiner {
    void (*examine)(void *context, struct cq_laggards *late);
    void *context;
};

struct cq_group {
    struct cq_board *board;
    int rank;
    int size;
    unsigned spins;           /* looks at a peer's slot before a wait consults the clock */
    uint64_t step;            /* meetings that this rank has entered */
    struct cq_diary *diary;   /* its own */
    struct cq_signature call; /* the latest collective that it has begun */
    atomic_bool is_plain;     /* known to have one host, no GPU and no trace, so that calls need no detour */
    struct cq_trace *trace;   /* or NULL */
    int board_fd;
    struct cq_patience patience;
    struct cq_seat seat;
    pthread_mutex_t fault_lock;
    atomic_bool is_shrinking;
    int name[CQ_MAX_RANKS]; /* each rank's number in the whole communicator, by which errors name it */
    void (*sign_off)(void *context); /* see boot/exit.h */
    void *sign_off_context;
    const struct cq_examiner *_Atomic examiner; /* NULL on one host */
    struct cq_keeper *keeper;
    struct cq_group *next_in_process;
};

/* Collective. `own` is this rank's status so far; the result is shared by all ranks. */
cliq_status cq_group_join(struct cq_group *group, const struct cq_seat *seat, cliq_status own);
/* Tells the others that this rank will take no further part. */
void cq_group_leave(struct cq_group *group);
/* Leaves, and frees what cq_group_join made. */
void cq_group_close(struct cq_group *group);

static inline struct cq_member *cq_member(const struct cq_group *group, int rank) {
    return &group->board->member[rank];
}

/* Once this is seen, everything that the rank ever wrote is visible: look again before blaming it. */
static inline bool cq_is_gone(const struct cq_group *group, int rank) {
    const struct cq_member *member = cq_member(group, rank);
    return (atomic_load(&member->life) & FUTEX_OWNER_DIED) || atomic_load(&member->has_left);
}

/* Gone without having said that it was done: killed, or exited with an error. */
static inline bool cq_has_crashed(const struct cq_group *group, int rank) {
    const struct cq_member *member = cq_member(group, rank);
    return cq_is_gone(group, rank) && !atomic_load(&member->has_left) &&
           !atomic_load(&member->has_exited_well);
}

/* Whether that rank must take turns with others on its processors. */
bool cq_is_crowded(const struct cq_group *group, int rank);

/* Makes every sleeping wait and every keeper, on every rank, look again. */
void cq_group_rouse(const struct cq_group *group);
