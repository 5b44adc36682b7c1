#include "memory/directory.h"

#include <stdlib.h>
#include <string.h>

#define ENTRY_BYTES sizeof(struct cq_window *)

/* How many windows start at or below the address. */
static size_t position(const struct cq_directory *directory, const void *address) {
    size_t low = 0;
    for (size_t high = directory->count; low < high;) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)cq_window_start(directory->by_address[middle]) <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

cliq_status cq_directory_make_room(struct cq_directory *directory) {
    pthread_mutex_lock(&directory->lock);
    if (directory->count == directory->capacity) {
        const size_t capacity = cq_max(2 * directory->capacity, 8);
        struct cq_window **grown = realloc(directory->by_address, capacity * ENTRY_BYTES);
        if (grown) {
            directory->by_address = grown;
            directory->capacity = capacity;
        }
    }
    const bool has_room = directory->count < directory->capacity;
    pthread_mutex_unlock(&directory->lock);
    return has_room ? CLIQ_OK : cq_fail_memory("the list of windows");
}

static size_t bytes_to_find(const struct cq_window *window) {
    return window->region.base ? cq_region_bytes(&window->region) : window->region.part_bytes;
}

void cq_directory_add(struct cq_directory *directory, struct cq_window *window) {
    pthread_mutex_lock(&directory->lock);
    window->origin = directory->next_origin;
    directory->next_origin += cq_region_bytes(&window->region);
    const size_t at = position(directory, cq_window_start(window));
    memmove(directory->by_address + at + 1, directory->by_address + at,
            (directory->count - at) * ENTRY_BYTES);
    directory->by_address[at] = window;
    directory->count++;
    directory->lowest = cq_min(directory->lowest, (uintptr_t)cq_window_start(window));
    directory->end = cq_max(directory->end, (uintptr_t)cq_window_start(window) + bytes_to_find(window));
    pthread_mutex_unlock(&directory->lock);
}

void cq_directory_remove(struct cq_directory *directory, const struct cq_window *window) {
    pthread_mutex_lock(&directory->lock);
    const size_t next = position(directory, cq_window_start(window));
    memmove(directory->by_address + next - 1, directory->by_address + next,
            (directory->count - next) * ENTRY_BYTES);
    directory->count--;
    pthread_mutex_unlock(&directory->lock);
}

void cq_directory_destroy(struct cq_directory *directory) {
    free(directory->by_address);
}

static bool holds(const struct cq_window *window, const void *address) {
    return (uintptr_t)address - (uintptr_t)cq_window_start(window) < bytes_to_find(window);
}

static bool may_hold(const struct cq_directory *directory, const void *address) {
    return (uintptr_t)address >= atomic_load_explicit(&directory->lowest, memory_order_relaxed) &&
           (uintptr_t)address < atomic_load_explicit(&directory->end, memory_order_relaxed);
}

void cq_directory_find(struct cq_directory *directory, const void *const address[2],
                       const struct cq_window *found[2]) {
    found[0] = found[1] = NULL;
    if (!may_hold(directory, address[0]) && !may_hold(directory, address[1]))
        return;
    pthread_mutex_lock(&directory->lock);
    for (int i = 0; i < 2; i++) {
        const size_t next = position(directory, address[i]);
        const struct cq_window *window = next ? directory->by_address[next - 1] : NULL;
        if (window && holds(window, address[i]))
            found[i] = window;
    }
    pthread_mutex_unlock(&directory->lock);
}
