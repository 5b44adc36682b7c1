/* Stands between the static library and the C library, by the linker's --wrap. */
#pragma once

#include <stdatomic.h>

/* Makes the process's `nth` allocation or system call from now fail, and then sets `*has_failed`. With 0,
 * none fails. */
void fail_call(long nth, atomic_bool *has_failed);

/* Likewise, but kills the process there. It counts from the first TCP message, before which no other host can
 * know of the rank. */
void die_at_call(long nth, atomic_bool *has_failed);

struct holdings {
    long allocations, threads;
};

struct holdings holdings(void);
