#include "ranges.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "contexts.h"
#include "settings.h"

char *arena;
struct range *ranges;
_Atomic uint64_t ranges_version = 1;

static size_t own_start; /* differs between processes, so that a peer's pointer is of no use */
static size_t next_fresh;
static struct span *spans; /* in order of address */
static bool is_hidden;

static void *map_trap(void *address, size_t bytes) {
    address = mmap(address, bytes, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
    MUST(address != MAP_FAILED);
    return address;
}

void reserve_arena(void) {
    arena = map_trap(NULL, 2 * HALF_ARENA);
    own_start = (size_t)(getpid() % 128) << 33;
    next_fresh = HALF_ARENA + own_start;
}

/* Leaves a gap after each span, for accesses that overrun it. */
static struct span *take_span_from(size_t start, size_t bytes, size_t alignment) {
    uintptr_t base = round_up((uintptr_t)arena + start, alignment);
    struct span **link = &spans;
    for (; *link && (uintptr_t)(*link)->base < base + bytes + GRANULE; link = &(*link)->next) {
        const uintptr_t after = round_up((uintptr_t)(*link)->base + (*link)->bytes + GRANULE, alignment);
        base = after > base ? after : base;
    }
    if (!is_in_arena((char *)base + bytes))
        return NULL;
    struct span *span = zeroed(sizeof *span);
    *span = (struct span){*link, (char *)base, bytes};
    return *link = span;
}

struct span *take_span(size_t bytes, size_t alignment, bool reuses_soon) {
    if (bytes > HALF_ARENA || alignment > HALF_ARENA)
        return NULL;
    struct span *span = reuses_soon ? NULL : take_span_from(next_fresh, bytes, alignment);
    if (!span)
        span = take_span_from(own_start, bytes, alignment);
    if (span && !reuses_soon)
        next_fresh = (size_t)(span->base - arena) + bytes;
    return span;
}

struct span *find_span(const void *address) {
    struct span *span = spans;
    while (span && (uintptr_t)address - (uintptr_t)span->base >= span->bytes)
        span = span->next;
    return span;
}

void free_span(struct span *span) {
    struct span **link = &spans;
    while (*link != span)
        link = &(*link)->next;
    *link = span->next;
    free(span);
}

static char *first_page(const struct range *range) {
    return range->base - (uintptr_t)range->base % PAGE;
}

static size_t whole_pages(const struct range *range) {
    return round_up((uintptr_t)range->base % PAGE + range->bytes, PAGE);
}

static int protection_of(const struct range *range) {
    return is_hidden || (range->kind == MAPPED && !range->access) ? PROT_NONE : PROT_READ | PROT_WRITE;
}

static void protect(const struct range *range) {
    if (range->storage)
        MUST(mprotect(first_page(range), whole_pages(range), protection_of(range)) == 0);
}

struct range *add_range(struct range range) {
    static uint64_t latest_id;
    range.next = ranges;
    range.buffer_id = ++latest_id;
    if (range.storage)
        map_storage(first_page(&range), whole_pages(&range), protection_of(&range), range.storage->offset);
    ranges = zeroed(sizeof range);
    *ranges = range;
    return ranges;
}

void remove_range(struct range *range) {
    struct range **link = &ranges;
    while (*link != range)
        link = &(*link)->next;
    *link = range->next;
    ranges_version++;
    if (range->storage) {
        map_trap(first_page(range), whole_pages(range));
        drop_storage(range->storage);
    }
    free(range);
}

struct range *find_overlap(const void *address, size_t bytes) {
    const uintptr_t start = (uintptr_t)address;
    struct range *range = ranges;
    while (range && start - (uintptr_t)range->base >= range->bytes && (uintptr_t)range->base - start >= bytes)
        range = range->next;
    return range;
}

struct range *find_range(const void *address) {
    return find_overlap(address, 1);
}

void set_access(struct range *range, unsigned access) {
    range->access = access;
    ranges_version++;
    protect(range);
}

void hide_device_memory(bool hides) {
    if (!settings.guards || hides == is_hidden)
        return;
    is_hidden = hides;
    for (const struct range *range = ranges; range; range = range->next)
        protect(range);
}

static bool may_reach(CUcontext context, const struct range *range, bool is_copy) {
    switch (range->kind) {
    case PLAIN_MEMORY:
        return is_copy || range->context == context || context->peers >> range->context->number & 1;
    case POOLED:
    case OPENED: return is_copy || range->context == context;
    case MAPPED: return is_copy ? range->access != 0 : range->access >> context->number & 1;
    default: return true;
    }
}

const struct range *require_reach(CUcontext context, const void *address, size_t bytes, bool is_copy) {
    const struct range *range = find_range(address);
    const char *end = (const char *)address + bytes;
    REQUIRE(range, "%p is %s", address,
            is_in_arena(address) ? "a device address at which nothing is mapped"
                                 : "neither device memory nor pinned");
    /* Neighbouring mappings in one reservation serve as one buffer. */
    for (const struct range *part = range;;) {
        REQUIRE(part->kind != MULTICAST, "%p is a multicast address, which only multimem instructions take",
                address);
        REQUIRE(may_reach(context, part, is_copy), "device %d has been given no access to %p",
                context->ordinal, address);
        if (end <= part->base + part->bytes)
            return range;
        part = part->kind == MAPPED ? find_range(part->base + part->bytes) : NULL;
        REQUIRE(part, "%zu bytes at %p overrun the %zu at %p", bytes, address, range->bytes,
                (void *)range->base);
    }
}
