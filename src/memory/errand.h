/* Another library's collective call, made on a thread of its own, so that the wait for it can end. */
#pragma once

#include "memory/reach.h"

/* Runs `run` in the GPU's context on a copy of `data`, and copies that back. All ranks must meet afterwards.
 * If a rank goes or the deadline passes, this raises a fault that names `what`, and leaves the thread behind.
 */
cliq_status cq_errand_run(const struct cq_reach *reach, const char *what, void (*run)(void *), void *data,
                          size_t bytes, bool *is_stranded);
