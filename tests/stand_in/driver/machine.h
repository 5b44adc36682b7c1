/* What the processes have in common: the devices' memory, and a bell. */
#pragma once

#include "core.h"

enum { NO_DEVICE = -1 };

/* One allocation. It lives while any process holds it or has a descriptor of it. */
struct storage {
    uint64_t id;
    uint64_t offset; /* in the machine's file */
    size_t bytes;
    int device; /* its number; NO_DEVICE for the state of a multicast object */
    unsigned handle_types;
    _Atomic bool was_freed_by_owner;
};

void join_machine(void);

/* Each of these three returns NULL, or storage that this process then holds once more. */
struct storage *create_storage(int device, size_t bytes, unsigned handle_types);
struct storage *hold_storage(uint64_t id);
struct storage *import_storage(int fd);
void drop_storage(struct storage *storage);
/* Returns -1 if the process has no descriptor to spare. */
int export_storage(const struct storage *storage);

/* Maps part of the machine's file, anywhere if `address` is NULL. */
void *map_storage(void *address, size_t bytes, int protection, uint64_t offset);
size_t free_bytes(int device);

/* An engine rings when it has done what another may be waiting for. These need no lock. */
uint32_t count_rings(void);
void ring_bell(void);
void await_bell(uint32_t rings_heard, uint64_t nanoseconds);
