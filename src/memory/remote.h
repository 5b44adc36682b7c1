/* Reading another rank's private memory through the kernel, which takes one copy instead of two. Many systems
 * forbid it, so it is only ever a short cut. */
#pragma once

#include "boot/group.h"

struct cq_remote {
    bool is_usable; /* agreed by all ranks */
    pid_t pid[CQ_MAX_RANKS];
};

/* A step of set-up: tries it between all ranks. An error is a fault. */
cliq_status cq_remote_probe(struct cq_remote *remote, struct cq_group *group);

/* A dead rank's process id may be reused, so what this reads counts only if that rank is met afterwards. */
bool cq_remote_read(const struct cq_remote *remote, int rank, void *to, const char *from, size_t bytes);
