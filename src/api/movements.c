/* The collectives that only move data, and the barrier. */
#include <stdlib.h>

#include "api/dispatch.h"

/* Completes a call whose buffers, type and root have been filled in. */
CQ_INLINE cliq_status prepare(const cliq_comm *comm, enum cq_kind kind, size_t count, cliq_when when,
                              struct cq_call *call) {
    CQ_TRY(cq_check_when(comm, when));
    CQ_TRY(cq_check_type(call->type));
    CQ_TRY(cq_check_rank(comm, "root", call->root));
    call->signature = cq_with_root(cq_signature(kind, count, call->type, 0), call->root);
    return cq_check_count("count", count, call->type, &call->bytes);
}

static cliq_status barrier(cliq_comm *comm, cliq_when when) {
    CQ_TRY(cq_check_when(comm, when));
    return cq_dispatch(comm, &(struct cq_call){.signature = cq_signature(CQ_BARRIER, 0, 0, 0)},
                       cq_host_barrier, when);
}

cliq_status cliq_barrier(cliq_comm *comm, cliq_when when) {
    return CQ_RESULT(barrier(comm, when));
}

/* ---- Broadcasts ---- */

/* The one buffer is the root's input and the others' output. */
CQ_INLINE void use_data(const cliq_comm *comm, struct cq_call *call) {
    call->in = call->out;
    call->used[comm->rank == call->root ? CQ_IN : CQ_OUT].bytes = call->bytes;
}

static cliq_status broadcast(cliq_comm *comm, struct cq_call *call, size_t count, cliq_when when) {
    CQ_TRY(prepare(comm, CQ_BROADCAST, count, when, call));
    CQ_TRY(cq_check_buffer((struct cq_buffer){"data", call->out, call->bytes}, call->type));
    use_data(comm, call);
    return cq_dispatch(comm, call, cq_host_broadcast, when);
}

cliq_status cliq_broadcast(cliq_comm *comm, void *data, size_t count, cliq_type type, int root,
                           cliq_when when) {
    return CQ_RESULT(
        broadcast(comm, &(struct cq_call){.out = data, .type = type, .root = root}, count, when));
}

static cliq_status broadcast_alloc(cliq_comm *comm, void **data, size_t *bytes, int root, cliq_when when) {
    struct cq_call call = {.type = CLIQ_BYTE, .root = root, .new_data = data, .new_bytes = bytes};
    CQ_TRY(prepare(comm, CQ_BROADCAST_ALLOC, 0, when, &call));
    CQ_REQUIRE(when.kind != CLIQ_WHEN_STREAM, "when is a stream, on which all ranks must know the length");
    CQ_REQUIRE(data, "data is NULL; give the address of a pointer");
    CQ_REQUIRE(bytes, "bytes is NULL");
    if (comm->rank == root) {
        call.out = *data;
        CQ_TRY(cq_check_count("*bytes", *bytes, CLIQ_BYTE, &call.bytes));
        CQ_TRY(cq_check_buffer((struct cq_buffer){"*data", *data, *bytes}, CLIQ_BYTE));
    } else {
        *data = NULL;
        *bytes = 0;
    }
    use_data(comm, &call);
    return cq_dispatch(comm, &call, cq_host_broadcast_alloc, when);
}

cliq_status cliq_broadcast_alloc(cliq_comm *comm, void **data, size_t *bytes, int root, cliq_when when) {
    return CQ_RESULT(broadcast_alloc(comm, data, bytes, root, when));
}

/* ---- Even blocks ---- */

/* How many blocks a buffer has on this rank. */
enum shape { ONE, ALL, ALL_AT_ROOT };

CQ_INLINE size_t blocks_in(const cliq_comm *comm, const struct cq_call *call, enum shape shape) {
    if (shape == ONE)
        return 1;
    return shape == ALL || comm->rank == call->root ? (size_t)comm->size : 0;
}

CQ_INLINE cliq_status move_even(cliq_comm *comm, enum cq_kind kind, struct cq_call *call, size_t count,
                                enum shape in, enum shape out, cq_host_collective *collective,
                                cliq_when when) {
    CQ_TRY(prepare(comm, kind, count, when, call));
    const size_t in_bytes = call->bytes * blocks_in(comm, call, in);
    const size_t out_bytes = call->bytes * blocks_in(comm, call, out);
    const size_t own_block = call->bytes * (size_t)comm->rank;
    CQ_TRY(cq_check_buffers(call, in_bytes, out_bytes,
                            (in == ONE ? own_block : 0) - (out == ONE ? own_block : 0)));
    return cq_dispatch(comm, call, collective, when);
}

cliq_status cliq_allgather(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                           cliq_when when) {
    struct cq_call call = {.in = in, .out = out, .type = type};
    return CQ_RESULT(move_even(comm, CQ_ALLGATHER, &call, count, ONE, ALL, cq_host_allgather, when));
}

cliq_status cliq_gather(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, int root,
                        cliq_when when) {
    struct cq_call call = {.in = in, .out = out, .type = type, .root = root};
    return CQ_RESULT(move_even(comm, CQ_GATHER, &call, count, ONE, ALL_AT_ROOT, cq_host_gather, when));
}

cliq_status cliq_scatter(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, int root,
                         cliq_when when) {
    struct cq_call call = {.in = in, .out = out, .type = type, .root = root};
    return CQ_RESULT(move_even(comm, CQ_SCATTER, &call, count, ALL_AT_ROOT, ONE, cq_host_scatter, when));
}

cliq_status cliq_alltoall(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                          cliq_when when) {
    struct cq_call call = {.in = in, .out = out, .type = type};
    return CQ_RESULT(move_even(comm, CQ_ALLTOALL, &call, count, ALL, ALL, cq_host_alltoall, when));
}

/* ---- Uneven blocks ---- */

/* For `in` and `out`. Only a communicator on several hosts can need the heap. */
struct tables {
    struct cq_blocks blocks[2];
    size_t *on_heap;
    size_t on_stack[4 * CQ_MAX_RANKS];
};

static cliq_status make_tables(const cliq_comm *comm, struct tables *tables) {
    const size_t count = (size_t)comm->size;
    size_t *room =
        count <= CQ_MAX_RANKS ? tables->on_stack : (tables->on_heap = malloc(4 * count * sizeof *room));
    if (!room)
        return cq_fail_memory("the counts");
    tables->blocks[CQ_IN] = (struct cq_blocks){room, room + count, count};
    tables->blocks[CQ_OUT] = (struct cq_blocks){room + 2 * count, room + 3 * count, count};
    return CLIQ_OK;
}

/* Turns counts and offsets into bytes, and checks the buffer that they describe. */
static cliq_status read_blocks(const cliq_comm *comm, struct cq_buffer *buffer, const size_t *counts,
                               const size_t *offsets, cliq_type type, struct cq_blocks *blocks) {
    CQ_REQUIRE(counts, "the counts of %s are NULL", buffer->name);
    for (int rank = 0; rank < comm->size; rank++) {
        CQ_TRY(cq_check_count("one of the counts", counts[rank], type, &blocks->bytes[rank]));
        blocks->at[rank] = buffer->bytes;
        if (offsets && counts[rank])
            CQ_TRY(cq_check_count("one of the offsets", offsets[rank], type, &blocks->at[rank]));
        buffer->bytes = cq_max(buffer->bytes, blocks->at[rank] + blocks->bytes[rank]);
    }
    return cq_check_buffer(*buffer, type);
}

static struct cq_extent extent_of(const struct cq_blocks *blocks, int size) {
    size_t begin = SIZE_MAX;
    size_t end = 0;
    for (int rank = 0; rank < size; rank++) {
        if (blocks->bytes[rank]) {
            begin = cq_min(begin, blocks->at[rank]);
            end = cq_max(end, blocks->at[rank] + blocks->bytes[rank]);
        }
    }
    return end ? (struct cq_extent){begin, end - begin} : (struct cq_extent){0};
}

/* The first of `count` blocks of `out` that overlaps the bytes at `address`, or CQ_NOBODY. */
static int find_overlap(const struct cq_call *call, int count, uintptr_t address, size_t bytes) {
    const struct cq_blocks *blocks = call->blocks[CQ_OUT];
    for (int rank = 0; rank < count; rank++) {
        if (cq_overlap((uintptr_t)call->out + blocks->at[rank], blocks->bytes[rank], address, bytes))
            return rank;
    }
    return CQ_NOBODY;
}

static cliq_status check_blocks_apart(const struct cq_call *call, int size) {
    const struct cq_blocks *blocks = call->blocks[CQ_OUT];
    size_t reached = 0;
    for (int rank = 0; rank < size; rank++) {
        const int other =
            blocks->at[rank] >= reached
                ? CQ_NOBODY
                : find_overlap(call, rank, (uintptr_t)call->out + blocks->at[rank], blocks->bytes[rank]);
        CQ_REQUIRE(other == CQ_NOBODY, "the offsets make blocks %d and %d of out overlap", other, rank);
        reached = cq_max(reached, blocks->at[rank] + blocks->bytes[rank]);
    }
    return CLIQ_OK;
}

static cliq_status allgatherv(cliq_comm *comm, struct cq_call *call, const size_t *counts,
                              const size_t *offsets, struct tables *tables, cliq_when when) {
    struct cq_buffer out = {"out", call->out, 0};
    CQ_TRY(prepare(comm, CQ_ALLGATHERV, 0, when, call));
    CQ_TRY(make_tables(comm, tables));
    struct cq_blocks blocks = tables->blocks[CQ_OUT];
    CQ_TRY(read_blocks(comm, &out, counts, offsets, call->type, &blocks));
    call->blocks[CQ_OUT] = &blocks;
    call->bytes = blocks.bytes[comm->rank];
    CQ_TRY(cq_check_buffer((struct cq_buffer){"in", call->in, call->bytes}, call->type));
    CQ_TRY(check_blocks_apart(call, comm->size));
    CQ_REQUIRE((uintptr_t)call->in == (uintptr_t)call->out + blocks.at[comm->rank] ||
                   find_overlap(call, comm->size, (uintptr_t)call->in, call->bytes) == CQ_NOBODY,
               "in overlaps out, but is not this rank's own block");
    call->used[CQ_IN].bytes = call->bytes;
    call->used[CQ_OUT] = extent_of(&blocks, comm->size);
    return cq_dispatch(comm, call, cq_host_allgatherv, when);
}

cliq_status cliq_allgatherv(cliq_comm *comm, const void *in, void *out, const size_t *counts,
                            const size_t *offsets, cliq_type type, cliq_when when) {
    struct tables tables;
    tables.on_heap = NULL;
    const cliq_status status = allgatherv(comm, &(struct cq_call){.in = in, .out = out, .type = type}, counts,
                                          offsets, &tables, when);
    free(tables.on_heap);
    return CQ_RESULT(status);
}

static cliq_status alltoallv(cliq_comm *comm, struct cq_call *call, const size_t *const counts[2],
                             const size_t *const offsets[2], struct tables *tables, cliq_when when) {
    struct cq_blocks *blocks = tables->blocks;
    struct cq_buffer buffers[2] = {{"in", call->in, 0}, {"out", call->out, 0}};
    CQ_TRY(prepare(comm, CQ_ALLTOALLV, 0, when, call));
    CQ_TRY(make_tables(comm, tables));
    for (int side = CQ_IN; side <= CQ_OUT; side++) {
        CQ_TRY(read_blocks(comm, &buffers[side], counts[side], offsets[side], call->type, &blocks[side]));
        call->blocks[side] = &blocks[side];
        call->used[side] = extent_of(&blocks[side], comm->size);
    }
    CQ_TRY(check_blocks_apart(call, comm->size));
    const uintptr_t in = (uintptr_t)call->in;
    const bool may_overlap =
        cq_overlap(in, buffers[CQ_IN].bytes, (uintptr_t)call->out, buffers[CQ_OUT].bytes);
    for (int rank = 0; may_overlap && rank < comm->size; rank++)
        CQ_REQUIRE(find_overlap(call, comm->size, in + blocks[CQ_IN].at[rank], blocks[CQ_IN].bytes[rank]) ==
                       CQ_NOBODY,
                   "block %d of in overlaps out; keep them apart", rank);
    return cq_dispatch(comm, call, cq_host_alltoallv, when);
}

cliq_status cliq_alltoallv(cliq_comm *comm, const void *in, const size_t *in_counts, const size_t *in_offsets,
                           void *out, const size_t *out_counts, const size_t *out_offsets, cliq_type type,
                           cliq_when when) {
    struct tables tables;
    tables.on_heap = NULL;
    const cliq_status status = alltoallv(comm, &(struct cq_call){.in = in, .out = out, .type = type},
                                         (const size_t *[]){in_counts, out_counts},
                                         (const size_t *[]){in_offsets, out_offsets}, &tables, when);
    free(tables.on_heap);
    return CQ_RESULT(status);
}
