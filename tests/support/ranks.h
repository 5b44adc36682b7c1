/* Running a function as every rank of a job. */
#pragma once

#include <sys/types.h>

#include "support/harness.h"

struct rank {
    int rank;
    int size;
    cliq_id id;
    cliq_comm *comm; /* freed when the body returns, unless the body has set it to NULL */
    void *data;      /* the job's */
};

struct job {
    int size;
    void (*body)(struct rank *);
    bool threads;                  /* instead of processes */
    bool by_hand;                  /* the body makes its own communicator */
    void (*before)(struct rank *); /* runs before the communicator is made */
    double timeout;
    uint64_t
        victims; /* a bit for each rank that ends by SIGKILL: its own, or one sent once the rest are done */
    void *data;
};

/* Fails the test unless every rank ends as planned. */
void run_job(struct job job);
#define RUN(...) run_job((struct job){__VA_ARGS__})

/* Under tests/on-hosts, which host a job's rank is put on; else 0. */
int host_of(int rank, int size);
/* Moves the calling thread to one of those hosts. */
void move_to_host(int host);

/* Returns once a signal has stopped all of a process's threads. */
void await_stop(pid_t pid);

/* "rank 3", in a buffer that lasts until the thread's next call. */
const char *rank_text(int rank);
