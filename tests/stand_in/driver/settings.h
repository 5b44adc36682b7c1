/* The variables that stand_in.h lists. */
#pragma once

#include "core.h"

enum fabric { FABRIC_ABSENT, FABRIC_REFUSED, FABRIC_UNIMPORTABLE, FABRIC_WORKING };

/* A device's number is the same in all processes; its ordinal is its place among the visible ones. */
struct settings {
    int visible;
    int number_of[MOST_DEVICES];
    bool has_peer_access, has_multicast, is_mig, has_vmm;
    enum fabric fabric;
    unsigned clique;
    int multiprocessors;
    size_t memory_bytes;
    unsigned queue_depth;
    bool guards, checks_leaks, traces;
    uint64_t seed;
    uint64_t patience; /* nanoseconds */
};

extern struct settings settings;
void read_settings(void);
