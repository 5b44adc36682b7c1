/* The processes above this one. A launcher's variables pass down to everything below it, so only the process
 * tree tells which of several launchers is the nearest. */
#pragma once

#include <sys/types.h>

#include "base/common.h"

/* Where an environment variable got its present value. */
struct cq_origin {
    /* How many processes, from this one upwards, started with it: 0 if this one set it, or without /proc. */
    int heirs;
    pid_t giver;    /* the process above them; 0 if it cannot be seen */
    char title[64]; /* the start of the giver's command line */
};

/* The variable must be set. */
struct cq_origin cq_origin_of(const char *variable);
