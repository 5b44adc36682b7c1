/* The collectives that reduce, and their operations. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "api/dispatch.h"

/* A scaled sum's handle is its slot plus MOST_SCALED_SUMS times a number that the process does not soon
 * reuse, so a stale handle, or another communicator's, is refused. It also fits an int, as NCCL's must. */
enum { MOST_SCALED_SUMS = 1024 };

struct cq_scaled_sum {
    cliq_op handle; /* 0 if the slot is free */
    double factor;
    const char *factor_at; /* where the GPU reads it instead, as an element of `type` */
    cliq_type type;
};

static cliq_status add_scaled_sum(cliq_comm *comm, struct cq_scaled_sum sum, cliq_op *op) {
    static _Atomic uint32_t created;
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(op, "op is NULL");
    pthread_mutex_lock(&comm->lock);
    if (!comm->scaled_sums)
        comm->scaled_sums = calloc(MOST_SCALED_SUMS, sizeof *comm->scaled_sums);
    struct cq_scaled_sum *sums = comm->scaled_sums;
    uint32_t slot = 0;
    while (sums && slot < MOST_SCALED_SUMS && sums[slot].handle)
        slot++;
    if (sums && slot < MOST_SCALED_SUMS) {
        *op = sum.handle = (1 + created++ % (INT32_MAX / MOST_SCALED_SUMS)) * MOST_SCALED_SUMS + slot;
        sums[slot] = sum;
    }
    pthread_mutex_unlock(&comm->lock);
    if (slot == MOST_SCALED_SUMS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "the communicator has %d scaled sums already; free some",
                       MOST_SCALED_SUMS);
    return sums ? CLIQ_OK : cq_fail_memory("an operation");
}

cliq_status cliq_op_create_scaled_sum(cliq_comm *comm, double factor, cliq_op *op) {
    /* One NaN stands for CQ_FACTOR_ON_BOARD. */
    return CQ_RESULT(
        add_scaled_sum(comm, (struct cq_scaled_sum){.factor = isnan(factor) ? NAN : factor}, op));
}

static cliq_status add_scaled_sum_at(cliq_comm *comm, const void *factor, cliq_type type, cliq_op *op) {
    CQ_TRY(cq_check_type(type));
    CQ_REQUIRE(factor, "factor is NULL");
    CQ_TRY(cq_check_buffer((struct cq_buffer){"factor", factor, cq_types[type].size}, type));
    return add_scaled_sum(comm, (struct cq_scaled_sum){.factor_at = factor, type}, op);
}

cliq_status cliq_op_create_scaled_sum_at(cliq_comm *comm, const void *factor, cliq_type type, cliq_op *op) {
    return CQ_RESULT(add_scaled_sum_at(comm, factor, type, op));
}

static cliq_status find_scaled_sum(cliq_comm *comm, cliq_op op, bool frees, struct cq_scaled_sum *found) {
    pthread_mutex_lock(&comm->lock);
    struct cq_scaled_sum *sum = comm->scaled_sums ? &comm->scaled_sums[op % MOST_SCALED_SUMS] : NULL;
    const bool exists = sum && op && sum->handle == op;
    if (exists)
        *found = *sum;
    if (exists && frees)
        sum->handle = 0;
    pthread_mutex_unlock(&comm->lock);
    CQ_REQUIRE(exists, "op is %u, which is %s a scaled sum of this communicator", op,
               frees ? "not" : "neither built in nor");
    return CLIQ_OK;
}

static cliq_status op_free(cliq_comm *comm, cliq_op op) {
    CQ_REQUIRE(comm, "comm is NULL");
    return find_scaled_sum(comm, op, true, &(struct cq_scaled_sum){0});
}

cliq_status cliq_op_free(cliq_comm *comm, cliq_op op) {
    return CQ_RESULT(op_free(comm, op));
}

static cliq_status locate_factor(cliq_comm *comm, const struct cq_scaled_sum *sum, cliq_when when,
                                 struct cq_call *call) {
    struct cq_device_buffer buffer;
    CQ_REQUIRE(when.kind == CLIQ_WHEN_STREAM, "op has its factor in memory, which only a stream can read");
    CQ_REQUIRE(call->type == sum->type, "type is %s, but op's factor is %s", cq_type_name(call->type),
               cq_type_name(sum->type));
    if (!comm->has_streams)
        return cq_fail_no_streams(comm);
    CQ_TRY(cq_buffer_inspect(comm->gpu, &comm->windows, "op's factor", sum->factor_at,
                             cq_types[sum->type].size, &buffer));
    call->scale_at = buffer.address;
    return cq_buffer_check_reach(comm->gpu, "op's factor", &buffer, when.arg);
}

static cliq_status resolve_scaled_sum(cliq_comm *comm, cliq_when when, struct cq_call *call) {
    struct cq_scaled_sum sum;
    CQ_TRY(find_scaled_sum(comm, call->op, false, &sum));
    if (sum.factor_at)
        CQ_TRY(locate_factor(comm, &sum, when, call));
    const double factor = call->scale = sum.factor;
    CQ_REQUIRE(cq_is_float(call->type) ||
                   (factor >= -0x1p63 && factor < 0x1p63 && factor == (double)(int64_t)factor),
               "op scales by %g, but type %s needs a whole factor", factor, cq_type_name(call->type));
    call->op = CQ_SCALED_SUM;
    return CLIQ_OK;
}

/* Completes a call whose buffers, type, operation and root have been filled in. */
CQ_INLINE cliq_status prepare(cliq_comm *comm, enum cq_kind kind, size_t count, cliq_when when,
                              struct cq_call *call) {
    CQ_TRY(cq_check_when(comm, when));
    CQ_TRY(cq_check_type(call->type));
    if (CQ_UNLIKELY(call->op < CLIQ_SUM || call->op >= CQ_SCALED_SUM))
        CQ_TRY(resolve_scaled_sum(comm, when, call));
    CQ_REQUIRE(cq_types[call->type].ops & CQ_OP_BIT(call->op), "op %s makes no sense for type %s",
               cq_op_name(call->op), cq_type_name(call->type));
    call->signature = cq_with_root(cq_signature(kind, count, call->type, call->op), call->root);
    return cq_check_count("count", count, call->type, &call->bytes);
}

static cliq_status allreduce(cliq_comm *comm, struct cq_call *call, size_t count, cliq_when when) {
    CQ_TRY(prepare(comm, CQ_ALLREDUCE, count, when, call));
    CQ_TRY(cq_check_buffers(call, call->bytes, call->bytes, 0));
    if (call->bytes >= comm->host.zero_copy_from && when.kind != CLIQ_WHEN_STREAM)
        CQ_TRY(cq_find_host_windows(comm, call));
    return cq_dispatch(comm, call, cq_host_allreduce, when);
}

cliq_status cliq_allreduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                           cliq_op op, cliq_when when) {
    return CQ_RESULT(
        allreduce(comm, &(struct cq_call){.in = in, .out = out, .type = type, .op = op}, count, when));
}

static cliq_status check_norm(const struct cq_call *call) {
    const struct cq_norm *norm = call->norm;
    const struct cq_buffer buffers[CQ_BUFFERS] = {
        {"in", call->in, call->bytes},
        {"out", call->out, call->bytes},
        {"residual", norm->residual, call->bytes},
        {"weight", norm->weight, call->bytes ? norm->width * cq_types[call->type].size : 0}};
    CQ_REQUIRE(call->type >= CLIQ_F16 && call->type <= CLIQ_F32, "type is %s; give f32, f16 or bf16",
               cq_type_name(call->type));
    CQ_REQUIRE(norm->epsilon >= 0 && norm->epsilon <= FLT_MAX, "epsilon is %g; give 0 or more",
               norm->epsilon);
    for (int i = CQ_RESIDUAL; i < CQ_BUFFERS; i++) {
        CQ_TRY(cq_check_buffer(buffers[i], call->type));
        for (int j = i == CQ_WEIGHT ? CQ_OUT : CQ_IN; j < i; j++)
            CQ_REQUIRE(!cq_overlap((uintptr_t)buffers[i].address, buffers[i].bytes,
                                   (uintptr_t)buffers[j].address, buffers[j].bytes),
                       "%s and %s overlap; keep them apart", buffers[j].name, buffers[i].name);
    }
    return CLIQ_OK;
}

static cliq_status allreduce_rmsnorm(cliq_comm *comm, struct cq_call *call, size_t rows, cliq_when when) {
    const size_t width = call->norm->width;
    size_t count;
    if (__builtin_mul_overflow(rows, width, &count))
        count = SIZE_MAX;
    CQ_TRY(prepare(comm, CQ_ALLREDUCE_RMSNORM, count, when, call));
    CQ_REQUIRE(width >= 1 && width <= INT32_MAX, "width is %zu; give 1 to %d", width, INT32_MAX);
    call->signature = cq_with_root(call->signature, (int)width);
    CQ_TRY(cq_check_buffers(call, call->bytes, call->bytes, 0));
    CQ_TRY(check_norm(call));
    if (call->bytes >= comm->host.zero_copy_from && when.kind != CLIQ_WHEN_STREAM)
        CQ_TRY(cq_find_host_windows(comm, call));
    return cq_dispatch(comm, call, cq_host_allreduce_rmsnorm, when);
}

cliq_status cliq_allreduce_rmsnorm(cliq_comm *comm, const void *in, void *out, void *residual,
                                   const void *weight, size_t rows, size_t width, cliq_type type,
                                   float epsilon, cliq_when when) {
    const struct cq_norm norm = {residual, weight, width, epsilon};
    struct cq_call call = {.in = in, .out = out, .type = type, .op = CLIQ_SUM, .norm = &norm};
    return CQ_RESULT(allreduce_rmsnorm(comm, &call, rows, when));
}

static cliq_status reduce(cliq_comm *comm, struct cq_call *call, size_t count, cliq_when when) {
    CQ_TRY(prepare(comm, CQ_REDUCE, count, when, call));
    CQ_TRY(cq_check_rank(comm, "root", call->root));
    const bool is_root = comm->rank == call->root;
    CQ_TRY(cq_check_buffers(call, call->bytes, is_root ? call->bytes : 0, 0));
    return cq_dispatch(comm, call, cq_host_reduce, when);
}

cliq_status cliq_reduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, cliq_op op,
                        int root, cliq_when when) {
    return CQ_RESULT(reduce(
        comm, &(struct cq_call){.in = in, .out = out, .type = type, .op = op, .root = root}, count, when));
}

static cliq_status reduce_scatter(cliq_comm *comm, struct cq_call *call, size_t count, cliq_when when) {
    CQ_TRY(prepare(comm, CQ_REDUCE_SCATTER, count, when, call));
    CQ_TRY(cq_check_buffers(call, call->bytes * (size_t)comm->size, call->bytes,
                            -(call->bytes * (size_t)comm->rank)));
    return cq_dispatch(comm, call, cq_host_reduce_scatter, when);
}

cliq_status cliq_reduce_scatter(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                                cliq_op op, cliq_when when) {
    return CQ_RESULT(
        reduce_scatter(comm, &(struct cq_call){.in = in, .out = out, .type = type, .op = op}, count, when));
}
