/* Stream memory operations: writing a word, and waiting for one. */
#include "ranges.h"
#include "streams.h"

enum { MOST_OPERATIONS = 255 };

struct operation {
    void *word;
    uint64_t value;
    unsigned comparison;
    bool is_wait, is_wide;
};

struct batch {
    unsigned count, done;
    struct operation operation[];
};

static void check_word(CUcontext context, const struct operation *operation) {
    const size_t bytes = operation->is_wide ? sizeof(uint64_t) : sizeof(uint32_t);
    REQUIRE((uintptr_t)operation->word % bytes == 0, "%p is misaligned", operation->word);
    const struct range *range = require_reach(context, operation->word, bytes, false);
    REQUIRE(range->kind != MANAGED, "%p is managed memory", operation->word);
}

/* A narrow word is compared in the high half, where its sign counts. */
static bool is_satisfied(const struct operation *wait) {
    const uint64_t word =
        wait->is_wide ? *(_Atomic uint64_t *)wait->word : (uint64_t)*(_Atomic uint32_t *)wait->word << 32;
    const uint64_t value = wait->is_wide ? wait->value : wait->value << 32;
    switch (wait->comparison) {
    case CU_STREAM_WAIT_VALUE_GEQ: return (int64_t)(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return word == value;
    case CU_STREAM_WAIT_VALUE_AND: return word & value;
    default: return ~(word | value) >> (wait->is_wide ? 0 : 32);
    }
}

static enum progress operate(struct task *task) {
    struct batch *batch = task->details;
    const unsigned done_before = batch->done;
    for (; batch->done < batch->count; batch->done++) {
        const struct operation *operation = &batch->operation[batch->done];
        check_word(task->context, operation);
        task->awaited = operation->word;
        if (operation->is_wait && !is_satisfied(operation))
            return batch->done > done_before ? ADVANCED : STUCK;
        if (!operation->is_wait && operation->is_wide)
            *(_Atomic uint64_t *)operation->word = operation->value;
        else if (!operation->is_wait)
            *(_Atomic uint32_t *)operation->word = (uint32_t)operation->value;
    }
    return FINISHED;
}

static struct operation decode(const CUstreamBatchMemOpParams *given) {
    const CUstreamBatchMemOpType type = given->operation;
    const bool is_wide = type == CU_STREAM_MEM_OP_WAIT_VALUE_64 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64;
    if (type == CU_STREAM_MEM_OP_WRITE_VALUE_32 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64)
        return (struct operation){(void *)given->writeValue.address,
                                  is_wide ? given->writeValue.value64 : given->writeValue.value, 0, false,
                                  is_wide};
    REQUIRE(is_wide || type == CU_STREAM_MEM_OP_WAIT_VALUE_32, "the stand-in lacks operation %d", type);
    REQUIRE(given->waitValue.flags <= CU_STREAM_WAIT_VALUE_NOR, "the stand-in lacks flags %#x",
            given->waitValue.flags);
    return (struct operation){(void *)given->waitValue.address,
                              is_wide ? given->waitValue.value64 : given->waitValue.value,
                              given->waitValue.flags, true, is_wide};
}

CUresult cuStreamBatchMemOp(CUstream handle, unsigned operations, CUstreamBatchMemOpParams *given,
                            unsigned flags) {
    ENTER(IN_CONTEXT);
    CUstream stream = find_stream(handle);
    REQUIRE(flags == 0, "flags must be 0");
    REQUIRE(operations && operations <= MOST_OPERATIONS, "a batch has from 1 to %d operations, not %u",
            MOST_OPERATIONS, operations);
    const size_t bytes = sizeof(struct batch) + operations * sizeof(struct operation);
    struct batch *batch = zeroed(bytes);
    for (; batch->count < operations; batch->count++) {
        batch->operation[batch->count] = decode(&given[batch->count]);
        check_word(stream->context, &batch->operation[batch->count]);
    }
    return submit(stream, (struct task){operate, .details = batch, bytes});
}
