/* A block's threads, as fibers on the engine's thread. None of this needs the lock. */
#pragma once

#include "kernel_calls.h"
#include "streams.h"

typedef KERNEL_CONVENTION void kernel_function(const void *argument);

struct grid {
    kernel_function *function;
    const void *argument;
    unsigned blocks, threads;
};

struct block *start_block(struct grid grid, unsigned index);
/* Runs its threads for a while. Once it has FINISHED, it is gone. */
enum progress run_block(struct block *block);
/* "block 1, thread 2: " if the caller is one; else "". */
const char *running_thread(void);

/* Called before a context's blocks run. */
void assume_reach_of(CUcontext context);
