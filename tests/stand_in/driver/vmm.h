/* Handles to memory and to multicast objects. */
#pragma once

#include "ranges.h"

/* More than a granule of memory, so that code which minds only one of the two is caught. */
#define MULTICAST_GRANULE (2 * GRANULE)

struct handle {
    enum tag tag;
    struct storage *storage; /* held while the handle has references or mappings */
    unsigned references, mappings;
    bool is_imported;
    struct multicast *multicast; /* NULL for memory */
};

/* Takes over the hold on the storage. */
CUmemGenericAllocationHandle create_handle(struct storage *storage, bool is_imported);
struct handle *find_handle(CUmemGenericAllocationHandle handle);
unsigned exportable_types(const struct handle *handle);
CUresult check_handle_types(unsigned long long types);

/* This process's view of a multicast object. */
struct multicast *open_multicast(const struct storage *storage);
void close_multicast(struct multicast *multicast);
size_t multicast_bytes(const struct multicast *multicast);
void require_whole_team(const struct multicast *multicast);
bool is_in_team(const struct multicast *multicast, int number);

/* A stretch of multicast addresses, and where each device's memory for its start can be reached. */
struct multicast_parts {
    const char *base;
    size_t bytes;
    int count;
    char *part[MOST_DEVICES];
};
void find_multicast_parts(CUcontext context, const void *address, struct multicast_parts *parts);
