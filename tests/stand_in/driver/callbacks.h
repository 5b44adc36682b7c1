/* The one thread on which a process runs its host functions and its user objects' destructors. */
#pragma once

#include "core.h"

struct callback {
    CUhostFn function;
    void *argument;
    enum { NOT_QUEUED, QUEUED, RETURNED } state;
    struct callback *next;
};

/* The struct must last until its state is RETURNED. */
void queue_callback(struct callback *callback);
void start_callbacks(void);
