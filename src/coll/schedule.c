#include "coll/schedule.h"

static const struct cq_step idle = {CQ_NO_PEER, CQ_WHOLE_BUFFER, CQ_NO_PEER, CQ_WHOLE_BUFFER};

static int floor_log2(int value) {
    return 31 - __builtin_clz((unsigned)value);
}

static int wrap(int rank, int size) {
    return (rank % size + size) % size;
}

/* The ranks beyond the largest power of two hand their data in first, and get the result last. */
static struct cq_step doubling(int rank, int size, int index) {
    const int rounds = floor_log2(size);
    const int core = 1 << rounds;
    const int guest = rank + core < size ? rank + core : CQ_NO_PEER;
    struct cq_step step = idle;
    if (rank >= core && index == 0) {
        step.to = rank - core;
        step.sends_input = true;
    } else if (rank >= core) {
        step.from = index > rounds ? rank - core : CQ_NO_PEER;
    } else if (index == 0) {
        step.from = guest;
        step.use = CQ_WITH_INPUT;
    } else if (index > rounds) {
        step.to = guest;
    } else {
        step.to = step.from = rank ^ 1 << (index - 1);
        step.sends_input = index == 1 && guest == CQ_NO_PEER;
        step.use = step.sends_input ? CQ_WITH_INPUT : CQ_WITH_OUTPUT;
    }
    return step;
}

static struct cq_step ring(int rank, int size, int index, bool reduces) {
    const int sent = rank - index - reduces;
    return (struct cq_step){wrap(rank + 1, size), wrap(sent, size),      wrap(rank - 1, size),
                            wrap(sent - 1, size), reduces && index == 0, reduces ? CQ_WITH_INPUT : CQ_STORE};
}

static struct cq_step tree(const struct cq_schedule *schedule, int index) {
    const int place = wrap(schedule->rank - schedule->root, schedule->size);
    const int reach = 1 << index;
    struct cq_step step = idle;
    if (place < reach && place + reach < schedule->size)
        step.to = wrap(schedule->rank + reach, schedule->size);
    else if (place >= reach && place < 2 * reach)
        step.from = wrap(schedule->rank - reach, schedule->size);
    return step;
}

/* Two ranks swap their blocks in the same step, so that it can be done in place. */
static struct cq_step pairwise(int rank, int size, int index) {
    const int partner = wrap(index - rank, size);
    return partner == rank ? idle : (struct cq_step){partner, partner, partner, partner, true};
}

static struct cq_step star(const struct cq_schedule *schedule, int index) {
    const bool is_root = schedule->rank == schedule->root;
    const int peer = is_root ? wrap(schedule->root + 1 + index, schedule->size) : schedule->root;
    const int block = is_root ? peer : CQ_WHOLE_BUFFER;
    return is_root == (schedule->algorithm == CQ_FROM_ROOT)
               ? (struct cq_step){peer, block, CQ_NO_PEER, CQ_WHOLE_BUFFER, true}
               : (struct cq_step){CQ_NO_PEER, CQ_WHOLE_BUFFER, peer, block};
}

int cq_schedule_length(const struct cq_schedule *schedule) {
    const int size = schedule->size;
    if (size == 1)
        return 0;
    switch (schedule->algorithm) {
    case CQ_DOUBLING: return floor_log2(size) + 2;
    case CQ_TREE: return floor_log2(size - 1) + 1;
    case CQ_PAIRWISE: return size;
    case CQ_TO_ROOT:
    case CQ_FROM_ROOT: return schedule->rank == schedule->root ? size - 1 : 1;
    default: return size - 1;
    }
}

struct cq_step cq_schedule_step(const struct cq_schedule *schedule, int index) {
    switch (schedule->algorithm) {
    case CQ_DOUBLING: return doubling(schedule->rank, schedule->size, index);
    case CQ_RING_REDUCE: return ring(schedule->rank, schedule->size, index, true);
    case CQ_RING_GATHER: return ring(schedule->rank, schedule->size, index, false);
    case CQ_TREE: return tree(schedule, index);
    case CQ_PAIRWISE: return pairwise(schedule->rank, schedule->size, index);
    default: return star(schedule, index);
    }
}
