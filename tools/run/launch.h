/* Starting the ranks of a job on this host, and seeing them to their end. */
#pragma once

#include <signal.h>
#include <sys/types.h>

#include "base/clock.h"
#include "base/common.h"

#define DEFAULT_GRACE (5 * CQ_SECOND)

struct plan {
    int ranks;
    bool keep_going;
    bool prefix;
    bool bind;
    bool has_torch_variables; /* ranks get those that PyTorch reads in init_process_group */
    uint64_t grace;           /* how long ranks get to end by themselves */
    const char *program;
    char **arguments; /* from the program's name on */
};

/* Returns the job's exit status. When it does, no process that the job started is left. */
int launch(const struct plan *plan);

/* The body of the supervisor, a child of `front`. All of `handled` are blocked; ranks get `original` back. */
int supervise(const struct plan *plan, pid_t front, const sigset_t *handled, const sigset_t *original);

/* Kills and reaps every child of this process, and the orphans that it inherits by doing so. */
void kill_descendants(void);
