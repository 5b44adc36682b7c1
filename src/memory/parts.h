/* How the ranks of one host reach each other's parts of a window, and signal on it. Ranks are those of the
 * host. */
#pragma once

#include "memory/region.h"
#include "memory/remote.h"

struct cq_part {
    char *address; /* as this rank names it, or its owner if the way is through the kernel */
    size_t bytes;
    enum { CQ_NO_WAY, CQ_BY_POINTER, CQ_THROUGH_KERNEL } way;
    bool is_on_device;
    void *opened; /* an IPC mapping that holds it */
};

struct cq_parts {
    struct cq_group *group;
    const struct cq_gpu *gpu;
    const struct cq_remote *remote;
    struct cq_region control;
    bool is_registered; /* the memory is the program's own */
    bool is_whole;      /* every rank has a way to every part */
    struct cq_part part[CQ_MAX_RANKS];
};

/* A stretch of a part, and the caller's end of it. */
struct cq_piece {
    char *data;
    size_t bytes, offset;
    bool is_on_device;
    struct cq_exposure *home; /* the window in whose own part `data` lies, if that matters */
    struct cq_exposure *held; /* that which the caller's data lay in, even once `data` is a copy */
};

/* Steps of a collective call, which return a shared verdict. The caller sets `gpu` and `remote`, and must
 * destroy the parts in any case. */
cliq_status cq_parts_of_region(struct cq_parts *parts, struct cq_mailbox *mailbox,
                               const struct cq_region *region);
cliq_status cq_parts_register(struct cq_parts *parts, struct cq_mailbox *mailbox, char *memory, size_t bytes);
/* Once it returns, no peer's copy reaches this rank's registered memory. Needs the group. */
void cq_parts_withdraw(struct cq_parts *parts);
void cq_parts_destroy(struct cq_parts *parts);

/* For a part to which there is a way; the kernel's takes only host memory. Any error is a fault. */
cliq_status cq_parts_copy(const struct cq_parts *parts, int rank, const struct cq_piece *pieces, size_t count,
                          bool writes);
/* Adds `*word` to the one at `offset`, or replaces that, and sets `*word` to what was there. */
cliq_status cq_parts_update(const struct cq_parts *parts, int rank, size_t offset, bool adds, uint64_t *word);

/* A rank that takes a signal sees what its sender wrote before. */
void cq_parts_signal(const struct cq_parts *parts, int to, int channel);
bool cq_parts_take_signal(const struct cq_parts *parts, int from, int channel);

/* The fault of a rank that has let go of a window too soon. `name` is its rank in the whole communicator. */
CQ_COLD cliq_status cq_raise_window_freed(struct cq_group *group, int name);
