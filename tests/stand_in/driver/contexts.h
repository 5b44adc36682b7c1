/* Devices and their primary contexts, the only kind here. */
#pragma once

#include "core.h"

struct CUctx_st {
    int ordinal, number;
    unsigned retains;
    unsigned peers;          /* a bit for the number of each device whose plain memory it may reach */
    const char *obstruction; /* the call that is holding up the other threads */
    bool lets_copies_pass;   /* those that need no pageable memory */
    unsigned resident_threads;
    CUstream default_stream;
};

bool is_initialized(void);
/* Not having one is a misuse. */
CUcontext current_context(void);
/* NULL if the ordinal names no device. */
CUcontext context_of(int ordinal);
/* -1 if this process cannot see the device. */
int ordinal_of(int number);
bool can_reach(int number, int other_number);

/* Waits until no other thread obstructs the context. */
void await_turn(CUcontext context);
/* Waits for that too, then holds up other threads until clear_obstruction. */
void obstruct(CUcontext context, bool lets_copies_pass);
void clear_obstruction(CUcontext context);
