/* What a running kernel asks of the driver. Compiles as C and as C++. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

/* This convention passes a struct by address, so all threads share one copy, whatever its type. */
#define KERNEL_CONVENTION __attribute__((ms_abi))

struct coordinate {
    unsigned x;
};

extern struct running {
    struct coordinate thread, block, threads, blocks;
    unsigned polls, loads; /* in this turn */
    unsigned most_polls;
    bool has_advanced; /* some thread has done more than poll */
} running;

/* Each lets the block's other threads run. */
void end_turn(bool was_polling);
bool meet_block(bool vote); /* returns whether any thread voted */
void meet_lanes(void);
uint32_t swap_with_lane(uint32_t value, unsigned distance);

/* Gives each block its own copy of a variable. */
void declare_shared(char *start, const char *end);

/* The addresses that the running kernel is known to reach, by the 2 MiB that they lie in. */
enum { REACH_ENTRIES = 61, REACH_SHIFT = 21 };
extern struct reach {
    uintptr_t base;
    size_t bytes;
} *known_reach;
void learn_reach(const void *address, size_t bytes, const void *return_address);

/* Ends the process unless the kernel may touch these bytes. For functions that the kernel calls. */
__attribute__((always_inline)) static inline void check_reach(const void *address, size_t bytes) {
    const uintptr_t at = (uintptr_t)address;
    const struct reach *known = &known_reach[(at >> REACH_SHIFT) % REACH_ENTRIES];
    if (at < known->base || at + bytes > known->base + known->bytes)
        learn_reach(address, bytes, __builtin_return_address(0));
}

/* Where each device's memory for 16 bytes at a multicast address is; returns how many there are. */
enum { MOST_PARTS = 16 };
int locate_parts(const void *address, char **parts);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
