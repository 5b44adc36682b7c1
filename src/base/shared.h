/* Anonymous shared memory: it has no name, needs no /dev/shm, and goes when its last user does. */
#pragma once

#include "base/common.h"

/* The size is sealed, so no process can make another fault by shrinking it. */
cliq_status cq_shared_create(const char *label, size_t bytes, int *fd);
cliq_status cq_shared_map(int fd, size_t bytes, void **address);
/* Backs a range with pages now, near the calling thread, so that touching it later cannot raise SIGBUS. */
cliq_status cq_shared_commit(int fd, size_t offset, size_t bytes);
void cq_shared_unmap(void *address, size_t bytes);
