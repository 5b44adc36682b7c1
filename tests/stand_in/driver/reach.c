/* Checks a running kernel's addresses, and remembers the answers until a mapping changes. */
#include <string.h>

#include "blocks.h"
#include "contexts.h"
#include "vmm.h"

enum { MULTICAST_ENTRIES = 7, MULTIMEM_BYTES = 16 };
_Static_assert(MOST_PARTS - MOST_DEVICES == 0, "each device has a part");

static struct answers {
    uint64_t version;
    struct reach reach[REACH_ENTRIES];
    struct multicast_parts multicast[MULTICAST_ENTRIES];
} answers_of[MOST_DEVICES], *answers;

static CUcontext running_context;
struct reach *known_reach;

void assume_reach_of(CUcontext context) {
    running_context = context;
    answers = &answers_of[context->ordinal];
    known_reach = answers->reach;
    if (answers->version != ranges_version)
        *answers = (struct answers){ranges_version};
}

void learn_reach(const void *address, size_t bytes, const void *return_address) {
    caller.instruction = (const char *)return_address - 1;
    pthread_mutex_lock(&driver_lock);
    const struct range *range = require_reach(running_context, address, bytes, false);
    known_reach[((uintptr_t)address >> REACH_SHIFT) % REACH_ENTRIES] =
        (struct reach){(uintptr_t)range->base, range->bytes};
    pthread_mutex_unlock(&driver_lock);
    caller.instruction = NULL;
}

int locate_parts(const void *address, char **parts) {
    struct multicast_parts *known =
        &answers->multicast[(uintptr_t)address / MULTICAST_GRANULE % MULTICAST_ENTRIES];
    REQUIRE((uintptr_t)address % MULTIMEM_BYTES == 0, "%p is misaligned", address);
    if ((uintptr_t)address - (uintptr_t)known->base >= known->bytes) {
        pthread_mutex_lock(&driver_lock);
        find_multicast_parts(running_context, address, known);
        pthread_mutex_unlock(&driver_lock);
    }
    for (int i = 0; i < known->count; i++)
        parts[i] = known->part[i] + ((const char *)address - known->base);
    return known->count;
}
