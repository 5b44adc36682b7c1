/* The process's address space as the GPUs see it. Device addresses come from one arena, whose unused parts
 * fault. */
#pragma once

#include "machine.h"

enum range_kind { PLAIN_MEMORY, POOLED, OPENED, MAPPED, MULTICAST, MANAGED, HOST_ALLOCATED, REGISTERED };

struct range {
    struct range *next;
    enum range_kind kind;
    char *base;
    size_t bytes;
    uint64_t buffer_id;
    CUcontext context;       /* that made it; NULL under VMM */
    struct storage *storage; /* which the range holds; NULL for host memory */
    struct handle *handle;   /* under VMM */
    unsigned access;         /* under VMM: a bit for each device's number */
    unsigned opens;
};

/* A stretch of the arena. */
struct span {
    struct span *next;
    char *base;
    size_t bytes;
    bool is_reservation;
};

#define HALF_ARENA ((size_t)1 << 43)
extern char *arena;
extern struct range *ranges;
/* Changes whenever some access stops being allowed. */
extern _Atomic uint64_t ranges_version;

void reserve_arena(void);

/* Needs no lock. */
static inline bool is_in_arena(const void *address) {
    return (uintptr_t)address - (uintptr_t)arena < 2 * HALF_ARENA;
}

/* NULL if there is no room. Unless it `reuses_soon`, an address stays a trap for long after it is freed. */
struct span *take_span(size_t bytes, size_t alignment, bool reuses_soon);
struct span *find_span(const void *address);
void free_span(struct span *span);

/* Maps the storage, if there is any, so that its start is at the page that holds `base`. */
struct range *add_range(struct range range);
void remove_range(struct range *range);
struct range *find_range(const void *address);
struct range *find_overlap(const void *address, size_t bytes);
void set_access(struct range *range, unsigned access);

/* Returns the range at `address`. It is a misuse unless the context may reach all of the bytes. Copies need
 * no peer access. */
const struct range *require_reach(CUcontext context, const void *address, size_t bytes, bool is_copy);

/* The host and the engine share their page tables, so device memory can be hidden only while that is idle. */
void hide_device_memory(bool hides);
