/* Runs a schedule over the wire, a piece of each block at a time. */
#pragma once

#include "coll/call.h"
#include "coll/schedule.h"
#include "link/wire.h"
#include "reduce/reduce.h"

#define CQ_PIECE_BYTES (512 * CQ_KIB)

/* A buffer of `bytes`, in blocks of `each`, of which the last ones may be short or empty; or in uneven ones.
 */
struct cq_layout {
    char *base;
    size_t bytes, each;
    const struct cq_blocks *blocks;
};

struct cq_engine {
    struct cq_group *group;
    struct cq_wire *wire;
    const struct cq_instruction_set *set;
    char *piece; /* CQ_PIECE_BYTES, for what cannot be received where it belongs */
};

struct cq_run {
    struct cq_schedule schedule;
    const int *members; /* the communicator's rank for each of the schedule's; NULL if they are the same */
    struct cq_layout in, out;
    cliq_type type;
    cliq_op op; /* 0 if the schedule combines nothing; never avg or a scaled sum */
};

static inline struct cq_extent cq_block_of(const struct cq_layout *layout, int block) {
    if (block == CQ_WHOLE_BUFFER)
        return (struct cq_extent){0, layout->bytes};
    if (layout->blocks)
        return (struct cq_extent){layout->blocks->at[block], layout->blocks->bytes[block]};
    const size_t at = cq_min(layout->each * (size_t)block, layout->bytes);
    return (struct cq_extent){at, cq_min(layout->each, layout->bytes - at)};
}

/* Within a call that has been begun on the wire, and in IEEE mode. Any error is a fault. */
cliq_status cq_engine_run(const struct cq_engine *engine, const struct cq_run *run);
/* Raises the fault of an uneven pair. */
CQ_COLD cliq_status cq_engine_raise_counts(const struct cq_engine *engine, cliq_type type, int sender,
                                           struct cq_phrase sent, int receiver, size_t expected_bytes);
