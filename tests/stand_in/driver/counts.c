/* Counts what the process holds, so that tests can find leaks. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "contexts.h"

static struct stand_in_counts held;

void count(enum stand_in_resource resource, long change) {
    held.of[resource] += change;
}

struct stand_in_counts stand_in_count(void) {
    pthread_mutex_lock(&driver_lock);
    const struct stand_in_counts counts = held;
    pthread_mutex_unlock(&driver_lock);
    return counts;
}

const char *stand_in_leaks(const struct stand_in_counts *before) {
    static const char *const nouns[STAND_IN_RESOURCES] = {
        "allocations",     "handles",        "reservations", "mappings", "IPC opens", "multicast objects",
        "multicast binds", "pinned ranges",  "streams",      "events",   "graphs",    "user objects",
        "modules",         "context retains"};
    static _Thread_local char text[STAND_IN_RESOURCES * 48];
    const struct stand_in_counts after = stand_in_count();
    size_t length = 0;
    for (int i = 0; i < STAND_IN_RESOURCES; i++) {
        if (after.of[i] != before->of[i])
            length += (size_t)snprintf(text + length, sizeof text - length, "%s%+ld %s", length ? ", " : "",
                                       after.of[i] - before->of[i], nouns[i]);
    }
    return length ? text : NULL;
}

/* User objects are destroyed in the background, so they get a moment. */
static void check_leaks(void) {
    const struct stand_in_counts nothing = {{0}};
    const uint64_t deadline = now() + SECOND;
    for (const char *leaks; is_initialized() && (leaks = stand_in_leaks(&nothing)); usleep(1000))
        REQUIRE(now() < deadline, "leaked at exit: %s", leaks);
}

void check_leaks_at_exit(void) {
    atexit(check_leaks);
}
