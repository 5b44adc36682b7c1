/* What an ncclComm_t points to, and the work that threads do for it.
 *
 * Any thread may abort a communicator while others are in calls on it, which cliq_comm_free forbids. So the
 * program, each call, each task and each open group hold a reference, and whoever drops the last one frees
 * it. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "common.h"

enum phase { OPEN, SUSPENDED, FINALIZED, REVOKED, CLOSED };

struct preferences {
    bool is_blocking;
    size_t multiprocessors;
};

enum stage { NOTED, ARRIVED, QUEUED, STAGES };

/* See neighbours.c. */
struct place {
    uint64_t key; /* the same for all ranks of a communicator */
    ncclComm_t next;
    int rank;
    pid_t caller;                     /* the thread of its latest call */
    uint64_t (*shared_calls)[STAGES]; /* by rank; NULL if it has no neighbours */
    uint64_t latest_search;
    double patience;
};

struct ncclComm {
    uint64_t magic;
    int ordinal;
    struct preferences preferences;
    struct place place;

    /* Under handles_lock. */
    cliq_comm *comm;        /* NULL until it has been made, and constant from then on */
    struct outcome failure; /* to make it */
    enum phase phase;
    unsigned references;
    uint64_t tasks_started, tasks_finished;
    bool has_told_of_fault;
    struct ncclWindow_vidmem *registrations;
};

/* A registered buffer or window. cliq finds buffers by itself, so this only remembers the address. */
struct ncclWindow_vidmem {
    struct ncclWindow_vidmem *next;
    void *memory;
};

/* ---- handles.c ---- */

extern pthread_mutex_t handles_lock;

/* With one reference, the program's. */
cliq_status handle_create(int ordinal, struct preferences preferences, ncclComm_t *handle);

enum need {
    EXISTS,    /* not destroyed or aborted */
    IS_MADE,   /* so `comm` is set */
    CAN_QUEUE, /* open, with nothing in the background */
};

/* Gives the caller a reference, unless it fails. */
cliq_status handle_take(ncclComm_t handle, enum need need);
/* Drops it, and passes on the status of the call that the program is about to get. */
cliq_status handle_drop(ncclComm_t handle, cliq_status status);
/* The status of `call`, which is made while the caller has a reference. */
#define WITH(handle, need, call)                                                                             \
    __extension__({                                                                                          \
        const cliq_status taken = handle_take(handle, need);                                                 \
        taken == CLIQ_OK ? handle_drop(handle, call) : taken;                                                \
    })
/* The two halves of handle_drop. The first needs the lock, and says whether the second must follow, without
 * it. */
bool handle_count_down(ncclComm_t handle, cliq_status status);
void handle_dispose(ncclComm_t handle);
/* Moves a handle from one of the phases in the mask `from`. */
cliq_status handle_change_phase(ncclComm_t handle, unsigned from, enum phase to);
enum phase handle_phase(ncclComm_t handle);

/* ---- neighbours.c ---- */

/* Collective: the last step in making a communicator. */
cliq_status neighbours_find(ncclComm_t handle, cliq_comm *comm);
void neighbours_forget(ncclComm_t handle);
/* Counts a call with that peer, or with CLIQ_ALL_RANKS. */
void neighbours_note(ncclComm_t handle, int peer);
void neighbours_advance(ncclComm_t handle, enum stage from, enum stage to);
/* Waits until they have brought the calls that they share with this rank to that stage; false if it gave up.
 */
bool neighbours_await(ncclComm_t handle, enum stage stage);

/* ---- tasks.c ---- */

/* A call that waits for peers or for the GPU. Each gets a thread, so that one caller can make it for several
 * ranks in a group, or go on meanwhile. Those of one communicator run in turn. */
struct task {
    cliq_status (*run)(struct task *task);
    ncclComm_t subject; /* NULL for an init */
    ncclComm_t made;    /* NULL if it makes none */
    ncclComm_t *result; /* where the program has that */
    bool closes;        /* it has the program's reference to the subject */

    /* The call's arguments. */
    cliq_id id, spare_id;
    bool has_spare_id;
    int rank, size, color, key;
    int *ranks; /* which the task frees */

    cliq_comm *comm; /* what it has made */
    struct outcome outcome;
    struct task *next;
    uint64_t turn;
    bool is_awaited, is_done;
};

/* Copies a task, and takes its references. Sets `*result`. */
cliq_status task_create(const struct task *wanted, struct task **task);
/* Takes over a list of tasks. CLIQ_PENDING if some go on in the background. */
cliq_status tasks_run(struct task *first, bool are_cancelled);
/* After a handle has been aborted: releases those who wait for its tasks. */
void tasks_wake_waiters(void);

/* ---- groups.c ---- */

/* Runs a task, now or at the end of the thread's open group. */
cliq_status submit(const struct task *wanted);
/* Has the thread's open group, if any, keep a reference until its end. */
cliq_status group_hold(ncclComm_t handle);
bool group_is_open(void);
void group_begin(void);
/* An error in `own` spoils the group. */
cliq_status group_end(cliq_status own);

/* ---- ending.c ---- */

/* Stops the calls of a communicator that has been made. */
void revoke_now(ncclComm_t handle);
