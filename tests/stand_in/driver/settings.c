#include "settings.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct settings settings;

static int read_number(const char *name, int usual, int lowest, int highest) {
    const char *text = getenv(name);
    if (!text)
        return usual;
    char *end;
    const long value = strtol(text, &end, 10);
    REQUIRE(end != text && !*end && value >= lowest && value <= highest, "%s is \"%s\", not from %d to %d",
            name, text, lowest, highest);
    return (int)value;
}

static bool read_switch(const char *name, bool usual) {
    return read_number(name, usual, 0, 1);
}

static enum fabric read_fabric(void) {
    static const char *const names[] = {"absent", "refused", "unimportable", "working"};
    const char *text = getenv("STAND_IN_FABRIC");
    if (!text)
        return FABRIC_REFUSED;
    for (enum fabric fabric = FABRIC_ABSENT; fabric <= FABRIC_WORKING; fabric++) {
        if (strcmp(text, names[fabric]) == 0)
            return fabric;
    }
    misuse("STAND_IN_FABRIC is \"%s\", not absent, refused, unimportable or working", text);
}

/* As with the real driver, the list ends at its first entry that names no device. */
static void choose_visible(int devices) {
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    for (; !text && settings.visible < devices; settings.visible++)
        settings.number_of[settings.visible] = settings.visible;
    for (char *end; text && settings.visible < devices; text = *end == ',' ? end + 1 : NULL) {
        const long number = strtol(text, &end, 10);
        if (end == text || number < 0 || number >= devices)
            break;
        settings.number_of[settings.visible++] = (int)number;
    }
    if (settings.is_mig && settings.visible > 1)
        settings.visible = 1;
}

void read_settings(void) {
    const bool is_mig = read_switch("STAND_IN_MIG", false);
    const bool has_peer_access = read_switch("STAND_IN_PEER_ACCESS", true) && !is_mig;
    const bool has_vmm = read_switch("STAND_IN_VMM", true);
    settings = (struct settings){
        .has_peer_access = has_peer_access,
        .has_multicast = read_switch("STAND_IN_MULTICAST", false) && has_peer_access && has_vmm,
        .is_mig = is_mig,
        .has_vmm = has_vmm,
        .fabric = has_vmm ? read_fabric() : FABRIC_ABSENT,
        .clique = (unsigned)read_number("STAND_IN_CLIQUE", 1, 0, INT_MAX),
        .multiprocessors = read_number("STAND_IN_MULTIPROCESSORS", 8, 1, 256),
        .memory_bytes = (size_t)read_number("STAND_IN_MEMORY", 16384, 0, 1 << 20) * MIB,
        .queue_depth = (unsigned)read_number("STAND_IN_QUEUE_DEPTH", 1024, 1, INT_MAX),
        .guards = read_switch("STAND_IN_GUARD", true),
        .checks_leaks = read_switch("STAND_IN_CHECK_LEAKS", false),
        .traces = read_switch("STAND_IN_TRACE", false),
        .seed = (uint64_t)read_number("STAND_IN_SEED", 1, 0, INT_MAX),
        .patience = (uint64_t)read_number("STAND_IN_PATIENCE", 10, 1, INT_MAX) * SECOND,
    };
    choose_visible(read_number("STAND_IN_DEVICES", 1, 0, MOST_DEVICES));
}
