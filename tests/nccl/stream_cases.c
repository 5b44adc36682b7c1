/* The drop-in's calls on streams. */
#include <stdlib.h>

#include "nccl/job.h"
#include "support/reference.h"

enum { MOST_RANKS = 4, BUFFER_BYTES = 2 << 20, UNTOUCHED = 0x5a };

/* By ncclDataType_t, with the bits of two scalars. */
static const struct {
    cliq_type type;
    uint64_t bits[2];
    double value[2];
} types[ncclNumTypes] = {
    {CLIQ_I8, {2, 0xfd}, {2, -3}},
    {CLIQ_U8, {2, 200}, {2, 200}},
    {CLIQ_I32, {2, 0xfffffffd}, {2, -3}},
    {CLIQ_U32, {2, 4000000000}, {2, 4e9}},
    {CLIQ_I64, {2, UINT64_MAX}, {2, -1}},
    {CLIQ_U64, {2, UINT64_MAX - 2}, {2, -3}},
    {CLIQ_F16, {0x3800, 0xbe00}, {0.5, -1.5}},
    {CLIQ_F32, {0x3f000000, 0xbfc00000}, {0.5, -1.5}},
    {CLIQ_F64, {0x3fe0000000000000, 0xbff8000000000000}, {0.5, -1.5}},
    {CLIQ_BF16, {0x3f00, 0xbfc0}, {0.5, -1.5}},
    {CLIQ_F8E4M3, {0x30, 0xbc}, {0.5, -1.5}},
    {CLIQ_F8E5M2, {0x38, 0xbe}, {0.5, -1.5}},
};

enum { HOST_SCALAR = ncclNumOps, DEVICE_SCALAR, OPS };
static const cliq_op ops[OPS] = {CLIQ_SUM, CLIQ_PROD, CLIQ_MAX, CLIQ_MIN, CLIQ_AVG, SCALED_SUM, SCALED_SUM};

enum kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, GATHER, SCATTER, ALLTOALL, KINDS };

/* One collective, which all ranks draw alike. */
struct trial {
    const struct gpu_rank *g;
    ncclComm_t comm;
    char *memory;
    uint64_t state;
    enum kind kind;
    ncclDataType_t type;
    int op, root;
    size_t count, bytes; /* of a block */
};

static ncclResult_t call(const struct trial *t, const void *in, void *out, ncclRedOp_t op, bool has_config) {
    const ncclCollConfig_t config = {sizeof config, NCCL_API_MAGIC, 23200, .maxCTAs = 2,
                                     .forceAlgSelection = 1};
#define CALL(name, ...)                                                                                      \
    (has_config ? name##Config(in, out, t->count, __VA_ARGS__, t->comm, t->g->stream, &config)               \
                : name(in, out, t->count, __VA_ARGS__, t->comm, t->g->stream))
    switch (t->kind) {
    case ALLREDUCE: return CALL(ncclAllReduce, t->type, op);
    case REDUCE: return CALL(ncclReduce, t->type, op, t->root);
    case REDUCE_SCATTER: return CALL(ncclReduceScatter, t->type, op);
    case BROADCAST:
        return in == out && !has_config ? ncclBcast(out, t->count, t->type, t->root, t->comm, t->g->stream)
                                        : CALL(ncclBroadcast, t->type, t->root);
    case ALLGATHER: return CALL(ncclAllGather, t->type);
    case GATHER: return CALL(ncclGather, t->type, t->root);
    case SCATTER: return CALL(ncclScatter, t->type, t->root);
    default: return CALL(ncclAlltoAll, t->type);
    }
}

/* `inputs` has each rank's, with a block for each rank. */
static void work_out(const struct trial *t, const char *inputs, size_t out_blocks, char *wanted) {
    const size_t size = (size_t)t->g->size;
    const bool takes_own_block = t->kind == REDUCE_SCATTER || t->kind >= SCATTER;
    const void *from[MOST_RANKS] = {inputs, inputs, inputs, inputs};
    double scale[MOST_RANKS];
    for (size_t rank = 0; rank < size; rank++) {
        from[rank] = inputs + (rank * size + (takes_own_block ? (size_t)t->g->rank : 0)) * t->bytes;
        scale[rank] = types[t->type].value[rank % 2];
    }
    if (t->kind <= REDUCE_SCATTER)
        reference_reduce(types[t->type].type, ops[t->op], from, scale, t->g->size, wanted, t->count);
    for (size_t block = 0; t->kind > REDUCE_SCATTER && block < out_blocks; block++)
        memcpy(wanted + block * t->bytes,
               from[t->kind == BROADCAST || t->kind == SCATTER ? (size_t)t->root : block], t->bytes);
}

static void run_trial(struct trial *t, size_t most_bytes) {
    const struct gpu_rank *g = t->g;
    const cliq_type type = types[t->type].type;
    const size_t size = (size_t)g->size;
    t->count = random_size(&t->state, most_bytes / cliq_type_size(type));
    t->bytes = t->count * cliq_type_size(type);
    t->root = (int)random_below(&t->state, size);
    const bool is_root = g->rank == t->root;
    const size_t in_blocks = t->kind == REDUCE_SCATTER || t->kind >= SCATTER ? size : 1;
    const size_t out_blocks = t->kind == ALLGATHER || t->kind == GATHER || t->kind == ALLTOALL ? size : 1;
    const bool is_in_place = random_below(&t->state, 3) == 0;
    char *in = t->memory + (is_in_place && in_blocks < out_blocks ? (size_t)g->rank * t->bytes : 0);
    char *out = t->memory + (!is_in_place             ? BUFFER_BYTES / 2
                             : out_blocks < in_blocks ? (size_t)g->rank * t->bytes
                                                      : 0);

    char *inputs = allocate(size * size * t->bytes + 1);
    char *wanted = allocate(size * t->bytes + 1);
    char *got = allocate(size * t->bytes + 1);
    for (size_t rank = 0; rank < size; rank++) {
        if (uses_network()) /* which adds in an order of its own */
            tame_elements(random_next(&t->state), type, ops[t->op], inputs + rank * size * t->bytes,
                          size * t->count);
        else
            random_elements(random_next(&t->state), type, inputs + rank * size * t->bytes, size * t->count);
    }
    work_out(t, inputs, out_blocks, wanted);
    CUDA(cudaMemsetAsync(out, UNTOUCHED, out_blocks * t->bytes + 1, g->stream));
    upload(g, in, inputs + (size_t)g->rank * size * t->bytes, in_blocks * t->bytes);

    ncclRedOp_t op = (ncclRedOp_t)t->op;
    uint64_t scalar = types[t->type].bits[g->rank % 2];
    if (t->op == HOST_SCALAR)
        NCCL(ncclRedOpCreatePreMulSum(&op, &scalar, t->type, ncclScalarHostImmediate, t->comm));
    if (t->op == DEVICE_SCALAR) {
        NCCL(ncclRedOpCreatePreMulSum(&op, g->memory, t->type, ncclScalarDevice, t->comm));
        upload(g, g->memory, &scalar, sizeof scalar);
    }
    /* What a rank does not use is NULL, as vLLM has it. */
    const bool reads = is_root || is_in_place || (t->kind != BROADCAST && t->kind != SCATTER);
    const bool writes = is_root || (t->kind != REDUCE && t->kind != GATHER);
    const bool is_grouped = random_below(&t->state, 2);
    if (is_grouped)
        NCCL(ncclGroupStart());
    NCCL(call(t, reads ? in : NULL, writes ? out : NULL, op, random_below(&t->state, 2)));
    if (t->op >= ncclNumOps)
        NCCL(ncclRedOpDestroy(op, t->comm));
    if (is_grouped)
        NCCL(ncclGroupEnd());
    NCCL(settle(g, t->comm));

    download(g, got, out, out_blocks * t->bytes + 1);
    CHECK(is_in_place || got[out_blocks * t->bytes] == UNTOUCHED);
    if (writes)
        check_elements("a collective", type, got, wanted, out_blocks * t->count);
    free(got);
    free(wanted);
    free(inputs);
}

static void every_collective(struct gpu_rank *g) {
    struct trial t = {g, join(g), .state = (uint64_t)g->size};
    NCCL(ncclMemAlloc((void **)&t.memory, BUFFER_BYTES));
    for (t.type = ncclInt8; t.type < ncclNumTypes; t.type++) {
        for (t.op = 0; t.op < OPS; t.op++) {
            t.kind = (enum kind)random_below(&t.state, BROADCAST);
            run_trial(&t, SCALED(200, 8) * KIB);
        }
        for (t.op = 0, t.kind = BROADCAST; t.kind < KINDS; t.kind++)
            run_trial(&t, SCALED(200, 8) * KIB);
    }
    leave(g, t.comm);
    NCCL(ncclMemFree(t.memory));
}

TEST(every_collective_type_and_operation_between_processes) {
    RUN_GPU(3, every_collective);
}

/* Small enough that calls of both algorithms are drawn. */
TEST(every_collective_type_and_operation_between_threads) {
    setenv("CLIQ_GPU_ONE_SHOT", "128", 1);
    RUN_GPU(2, every_collective, .threads = true);
}

/* Alone, a pre-multiplied sum is a product with the scalar. */
static void random_scalars(struct gpu_rank *g) {
    enum { TRIALS = 24 };
    ncclComm_t comm = join(g);
    for (ncclDataType_t given = ncclInt8; given < ncclNumTypes; given++) {
        const cliq_type type = types[given].type;
        const size_t size = cliq_type_size(type);
        int64_t in[TRIALS], scalars[TRIALS], wanted[TRIALS], got[TRIALS];
        random_elements(given, type, in, TRIALS);
        random_elements(~(uint64_t)given, type, scalars, TRIALS);
        for (size_t i = 0; (type == CLIQ_I64 || type == CLIQ_U64) && i < TRIALS; i++)
            scalars[i] /= 1024;
        reference_reduce(type, CLIQ_PROD, (const void *[]){in, scalars}, NULL, 2, wanted, TRIALS);
        upload(g, g->memory + KIB, scalars, sizeof scalars);
        for (ncclScalarResidence_t place = ncclScalarDevice; place <= ncclScalarHostImmediate; place++) {
            char *all = place == ncclScalarDevice ? g->memory + KIB : (char *)scalars;
            upload(g, g->memory, in, sizeof in);
            for (size_t at = 0; at < TRIALS * size; at += size) {
                ncclRedOp_t op;
                NCCL(ncclRedOpCreatePreMulSum(&op, all + at, given, place, comm));
                NCCL(ncclAllReduce(g->memory + at, g->memory + at, 1, given, op, comm, g->stream));
                NCCL(ncclRedOpDestroy(op, comm));
            }
            download(g, got, g->memory, sizeof got);
            check_elements("a product", type, got, wanted, TRIALS);
        }
    }
    leave(g, comm);
}

TEST(scalars_of_every_type_keep_their_value) {
    RUN_GPU(1, random_scalars);
}

static void inexact_scalars(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    ncclRedOp_t op;
    int64_t scalar = g->rank == 1 ? (INT64_C(1) << 53) + 1 : 1;
    if (g->rank == 1)
        INVALID(ncclRedOpCreatePreMulSum(&op, &scalar, ncclInt64, ncclScalarHostImmediate, comm), "2^53");
    upload(g, g->memory + 8, &scalar, sizeof scalar);
    NCCL(ncclRedOpCreatePreMulSum(&op, g->memory + 8, ncclInt64, ncclScalarDevice, comm));
    if (ncclAllReduce(g->memory, g->memory, 1, ncclInt64, op, comm, g->stream) != ncclSystemError)
        GIVES(settle(g, comm), ncclSystemError, "rank 1", "2^53");
    leave(g, comm);
}

TEST(a_scalar_that_would_be_rounded_is_an_error_between_processes) {
    RUN_GPU(2, inexact_scalars);
}

/* A ring, a message to the rank itself, a broadcast, and a sum whose scalar changes from launch to launch. */
static void replays(struct gpu_rank *g) {
    enum { COUNT = 1000 };
    ncclComm_t comm = join(g);
    ncclRedOp_t op;
    int32_t (*rows)[COUNT] = (void *)g->memory;
    const int previous = (g->rank + g->size - 1) % g->size;
    begin_capture(g);
    NCCL(ncclRedOpCreatePreMulSum(&op, rows[0], ncclInt32, ncclScalarDevice, comm));
    NCCL(ncclGroupStart());
    NCCL(ncclRecv(rows[1], COUNT, ncclInt32, previous, comm, g->stream));
    NCCL(ncclGroupStart());
    NCCL(ncclSend(rows[0], COUNT, ncclInt32, (g->rank + 1) % g->size, comm, g->stream));
    NCCL(ncclSend(rows[0], COUNT, ncclInt32, g->rank, comm, g->stream));
    NCCL(ncclBroadcast(rows[0], rows[4], COUNT, ncclInt32, 1, comm, g->stream));
    NCCL(ncclGroupEnd());
    NCCL(ncclRecv(rows[2], COUNT, ncclInt32, g->rank, comm, g->stream));
    NCCL(ncclGroupEnd());
    NCCL(ncclAllReduce(rows[2], rows[3], COUNT, ncclInt32, op, comm, g->stream));
    NCCL(ncclRedOpDestroy(op, comm));
    cudaGraphExec_t graph = end_capture(g);
    for (int launch = 0; launch < 3; launch++) {
        int32_t squares = 0;
        for (int rank = 0; rank < g->size; rank++)
            squares += (10 * launch + rank) * (10 * launch + rank);
        fill(g, rows[0], 10 * launch + g->rank, COUNT);
        CUDA(cudaGraphLaunch(graph, g->stream));
        NCCL(settle(g, comm));
        check_filled(g, rows[1], 10 * launch + previous, COUNT);
        check_filled(g, rows[3], squares, COUNT);
        check_filled(g, rows[4], 10 * launch + 1, COUNT);
    }
    CUDA(cudaGraphExecDestroy(graph));
    leave(g, comm);
}

TEST(graphs_replay_nested_groups_between_processes) {
    RUN_GPU(3, replays);
}

TEST(graphs_replay_nested_groups_between_threads) {
    RUN_GPU(3, replays, .threads = true);
}

/* Each in turn is late, and waits for the whole GPU, as nccl-tests do, while the others have made their call.
 */
static void take_turns_to_synchronize(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    for (int turn = 0; turn < 4 * g->size; turn++) {
        const bool is_message = turn >= g->size;
        fill(g, g->memory, g->rank + 1, 2);
        if (turn % g->size == g->rank) {
            sleep_for(0.03);
            CUDA(cudaDeviceSynchronize());
        }
        const int previous = (g->rank + g->size - 1) % g->size;
        if (is_message) {
            NCCL(ncclGroupStart());
            NCCL(ncclSend(g->memory + 4, 1, ncclInt32, (g->rank + 1) % g->size, comm, g->stream));
            NCCL(ncclRecv(g->memory, 1, ncclInt32, previous, comm, g->stream));
            NCCL(ncclGroupEnd());
        } else {
            NCCL(queue_word_sum(g, comm));
            CUDA(cudaFree(allocate_kind(g, PLAIN_MEMORY, 1)));
        }
        NCCL(settle(g, comm));
        check_filled(g, g->memory, is_message ? previous + 1 : 10, 1);
        keep_in_step(g);
    }
    leave(g, comm);
}

TEST(threads_may_wait_for_their_whole_gpu) {
    RUN_GPU(4, take_turns_to_synchronize, .threads = true);
}

static void bad_calls(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    char *x = g->memory;
    ncclRedOp_t op;
    ncclCollConfig_t config = {sizeof config, NCCL_API_MAGIC, .algSelection = "Ring", .forceAlgSelection = 1};
    INVALID(ncclAllReduce(x, x, 1, ncclNumTypes, ncclSum, comm, g->stream), "ncclAllReduce", "datatype");
    for (int bad = ncclNumOps; bad < 20; bad++)
        INVALID(ncclAllReduce(x, x, 1, ncclInt32, (ncclRedOp_t)bad, comm, g->stream), "op is");
    INVALID(ncclSend(x, SIZE_MAX / 4 + 2, ncclInt32, 0, comm, g->stream), "count");
    INVALID(ncclBroadcast(x, x + 4, 2, ncclInt32, 0, comm, g->stream), "overlap");
    INVALID(ncclBcast(x, 1, ncclInt32, 1, comm, g->stream), "root is 1");
    INVALID(ncclRedOpDestroy(ncclAvg, comm), "ncclRedOpDestroy");
    INVALID(ncclRedOpCreatePreMulSum(&op, x, ncclInt32, (ncclScalarResidence_t)2, comm), "residence");
    GIVES(ncclAllGatherConfig(x, x, 1, ncclInt32, comm, g->stream, &config), ncclInvalidUsage,
          "algSelection");
    config.launchCompletionEvent = x;
    GIVES(ncclAllGatherConfig(x, x, 1, ncclInt32, comm, g->stream, &config), ncclInvalidUsage,
          "launchCompletionEvent");
    config.size = offsetof(ncclCollConfig_t, algSelection); /* what lies beyond is not read */
    NCCL(ncclAllGatherConfig(x, x, 1, ncclInt32, comm, g->stream, &config));

    fill(g, x, 1, 1);
    fill(g, x + 4, 2, 1);
    NCCL(ncclGroupStart());
    NCCL(ncclBroadcast(x, x + 4, 1, ncclInt32, 0, comm, g->stream));
    INVALID(ncclRecv(x, 1, ncclInt32, 5, comm, g->stream), "ncclRecv");
    INVALID(ncclGroupEnd(), "ncclGroupEnd: ncclRecv", "is 5");
    check_filled(g, x + 4, 2, 1);
    check_members(g, comm, 0, 1);
    leave(g, comm);
}

TEST(bad_calls_do_nothing_and_spoil_their_group) {
    RUN_GPU(1, bad_calls);
}

static void registrations(struct gpu_rank *g) {
    ncclComm_t comm = join(g);
    void *memory;
    void *handle;
    void *found;
    ncclWindow_t window;
    NCCL(ncclMemAlloc(&memory, 5));
    NCCL(ncclGroupStart());
    NCCL(ncclCommRegister(comm, g->memory, 4, &handle));
    NCCL(ncclCommWindowRegister(comm, memory, 5, &window, 1));
    NCCL(ncclGroupEnd());
    NCCL(ncclWinGetUserPtr(comm, window, &found));
    CHECK(found == memory);
    check_members(g, comm, g->rank, 3);
    NCCL(ncclCommWindowDeregister(comm, window));
    INVALID(ncclWinGetUserPtr(comm, window, &found), "not registered");
    NCCL(ncclCommDeregister(comm, handle));
    INVALID(ncclCommDeregister(comm, handle), "not registered");
    INVALID(ncclCommRegister(comm, NULL, 4, &handle), "NULL");
    NCCL(ncclCommRegister(comm, memory, 5, &handle)); /* and left for the communicator to drop */

    struct {
        ncclCommProperties_t known;
        bool later_feature;
    } properties = {{sizeof properties, NCCL_API_MAGIC, .deviceApiSupport = true}, true};
    NCCL(ncclCommQueryProperties(comm, &properties.known));
    CHECK(properties.known.rank == g->rank && properties.known.nRanks == 2);
    CHECK(!properties.known.deviceApiSupport && !properties.later_feature);
    CHECK(ncclTeamLsa(comm).nRanks == 1 && ncclTeamRankToWorld(comm, ncclTeamLsa(comm), 0) == g->rank);
    CHECK(ncclTeamRankToWorld(comm, ncclTeamRail(comm), 1) == 1 &&
          ncclTeamRankToLsa(comm, ncclTeamWorld(comm), g->rank) == 0);
    leave(g, comm);
    NCCL(ncclMemFree(memory));
    INVALID(ncclMemFree(memory), "freed");
    GIVES(ncclMemAlloc(&memory, (size_t)1 << 44), ncclSystemError, "ncclMemAlloc");
}

TEST(registrations_and_properties_between_processes) {
    RUN_GPU(2, registrations);
}
