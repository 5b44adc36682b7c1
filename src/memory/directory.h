/* A communicator's windows, found by address.
 *
 * Ranks map a window at different addresses, so they name a byte by its location: its offset in the run of
 * all windows that the communicator has ever made, laid end to end. Locations are never reused, and 0 is
 * none. If a window's parts do not lie side by side, only the rank's own can be found. */
#pragma once

#include "memory/region.h"

struct cq_window {
    struct cq_region region;
    uint64_t origin;            /* the location of the first byte of rank 0's part */
    struct cq_graph_ties *ties; /* device windows only */
};

struct cq_directory {
    pthread_mutex_t lock;
    struct cq_window **by_address;
    size_t count, capacity;
    /* Every window lies between these, which are read without the lock. They only move apart, and a thread
     * can have a window's address only after they have. */
    _Atomic uintptr_t lowest, end;
    uint64_t next_origin;
};

#define CQ_EMPTY_DIRECTORY                                                                                   \
    ((struct cq_directory){.lock = PTHREAD_MUTEX_INITIALIZER, .lowest = UINTPTR_MAX, .next_origin = 1})

/* Makes sure that the next cq_directory_add cannot fail. */
cliq_status cq_directory_make_room(struct cq_directory *directory);
/* Gives the window its origin. All ranks add the same windows in the same order. */
void cq_directory_add(struct cq_directory *directory, struct cq_window *window);
void cq_directory_remove(struct cq_directory *directory, const struct cq_window *window);
void cq_directory_destroy(struct cq_directory *directory);

/* The windows in which two addresses lie; NULL for one that lies in none. */
void cq_directory_find(struct cq_directory *directory, const void *const address[2],
                       const struct cq_window *found[2]);

/* The first byte by which a window can be found. */
static inline char *cq_window_start(const struct cq_window *window) {
    return window->region.base ? window->region.base : cq_region_part(&window->region, window->region.rank);
}

/* For windows whose parts lie side by side, as is cq_address. */
static inline uint64_t cq_location(const struct cq_window *window, const void *address) {
    return window->origin + (uint64_t)((const char *)address - window->region.base);
}

/* The bytes from an address in a window to the end of the part that it lies in. */
static inline size_t cq_room_in_part(const struct cq_window *window, const void *address) {
    const size_t offset = (size_t)((const char *)address - cq_window_start(window));
    return window->region.part_bytes - offset % window->region.part_bytes;
}

/* NULL unless all `bytes` from that location lie in this window. */
static inline char *cq_address(const struct cq_window *window, uint64_t location, size_t bytes) {
    const uint64_t offset = location - window->origin;
    return offset <= cq_region_bytes(&window->region) - bytes ? window->region.base + offset : NULL;
}
