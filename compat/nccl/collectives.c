/* The calls on streams. */
#include "handles.h"

enum kind {
    ALLREDUCE,
    REDUCE_SCATTER,
    REDUCE,
    ALLGATHER,
    ALLTOALL,
    BROADCAST,
    GATHER,
    SCATTER,
    SEND,
    RECEIVE
};

struct call {
    enum kind kind;
    const void *in;
    void *out;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root; /* or peer */
};

/* The rest of it is advice on tuning. */
static cliq_status check_config(const ncclCollConfig_t *given) {
    ncclCollConfig_t config = {0};
    TRY(read_versioned("config", given, &config, sizeof config));
    if (config.launchCompletionEvent)
        return FAIL(CLIQ_ERR_UNSUPPORTED, "cliq does not record config->launchCompletionEvent");
    if (config.algSelection && *config.algSelection && config.forceAlgSelection)
        return FAIL(CLIQ_ERR_UNSUPPORTED,
                    "config->algSelection forces one of NCCL's algorithms, which cliq lacks");
    return CLIQ_OK;
}

static cliq_status queue(const struct call *call, ncclComm_t handle, cliq_when when,
                         const ncclCollConfig_t *config) {
    cliq_comm *comm = handle->comm;
    const void *in = call->in;
    void *out = call->out;
    const size_t count = call->count;
    const cliq_op op = translate_op(call->op);
    cliq_type type;
    size_t bytes;
    TRY(translate_type(call->type, &type));
    REQUIRE(!__builtin_mul_overflow(count, cliq_type_size(type), &bytes),
            "count is %zu, more than any memory holds", count);
    REQUIRE(op, "op is %d, which is neither built in nor a pre-multiplied sum", (int)call->op);
    if (config)
        TRY(check_config(config));
    TRY(group_hold(handle));
    neighbours_note(handle, call->kind >= SEND ? call->root : CLIQ_ALL_RANKS);
    switch (call->kind) {
    case ALLREDUCE: return cliq_allreduce(comm, in, out, count, type, op, when);
    case REDUCE_SCATTER: return cliq_reduce_scatter(comm, in, out, count, type, op, when);
    case REDUCE: return cliq_reduce(comm, in, out, count, type, op, call->root, when);
    case ALLGATHER: return cliq_allgather(comm, in, out, count, type, when);
    case ALLTOALL: return cliq_alltoall(comm, in, out, count, type, when);
    case BROADCAST: return cliq_broadcast_from(comm, in, out, count, type, call->root, when);
    case GATHER: return cliq_gather(comm, in, out, count, type, call->root, when);
    case SCATTER: return cliq_scatter(comm, in, out, count, type, call->root, when);
    case SEND: return cliq_send(comm, in, bytes, call->root, 0, when);
    default: return cliq_recv(comm, out, bytes, call->root, 0, NULL, when);
    }
}

/* Neighbours meet at the end of a group. A lone message to the rank itself is left for cliq to refuse. */
static cliq_status queue_in_step(const struct call *call, ncclComm_t handle, cliq_when when,
                                 const ncclCollConfig_t *config) {
    if (!handle->place.shared_calls || group_is_open() ||
        (call->kind >= SEND && call->root == handle->place.rank))
        return queue(call, handle, when, config);
    group_begin();
    return group_end(queue(call, handle, when, config));
}

#define QUEUE(config, ...)                                                                                   \
    RESULT(WITH(comm, CAN_QUEUE, queue_in_step(&(struct call){__VA_ARGS__}, comm, cliq_on(stream), config)))

/* Defines a collective and its form with a config. The rest of the arguments are its parameters. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define COLLECTIVE(name, kind, op, root, ...)                                                                \
    ncclResult_t name(const void *in, void *out, size_t count, __VA_ARGS__, ncclComm_t comm,                 \
                      cudaStream_t stream) {                                                                 \
        return QUEUE(NULL, kind, in, out, count, type, op, root);                                            \
    }                                                                                                        \
    ncclResult_t name##Config(const void *in, void *out, size_t count, __VA_ARGS__, ncclComm_t comm,         \
                              cudaStream_t stream, const ncclCollConfig_t *config) {                         \
        return QUEUE(config, kind, in, out, count, type, op, root);                                          \
    }                                                                                                        \
    PROFILED(name);                                                                                          \
    PROFILED(name##Config)
// NOLINTEND(bugprone-macro-parentheses)

COLLECTIVE(ncclAllReduce, ALLREDUCE, op, 0, ncclDataType_t type, ncclRedOp_t op);
COLLECTIVE(ncclReduceScatter, REDUCE_SCATTER, op, 0, ncclDataType_t type, ncclRedOp_t op);
COLLECTIVE(ncclReduce, REDUCE, op, root, ncclDataType_t type, ncclRedOp_t op, int root);
COLLECTIVE(ncclAllGather, ALLGATHER, ncclSum, 0, ncclDataType_t type);
COLLECTIVE(ncclAlltoAll, ALLTOALL, ncclSum, 0, ncclDataType_t type);
COLLECTIVE(ncclBroadcast, BROADCAST, ncclSum, root, ncclDataType_t type, int root);
COLLECTIVE(ncclGather, GATHER, ncclSum, root, ncclDataType_t type, int root);
COLLECTIVE(ncclScatter, SCATTER, ncclSum, root, ncclDataType_t type, int root);

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return QUEUE(NULL, BROADCAST, data, data, count, type, ncclSum, root);
}
PROFILED(ncclBcast);

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int to, ncclComm_t comm,
                      cudaStream_t stream) {
    return QUEUE(NULL, SEND, data, NULL, count, type, ncclSum, to);
}
PROFILED(ncclSend);

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int from, ncclComm_t comm,
                      cudaStream_t stream) {
    return QUEUE(NULL, RECEIVE, NULL, data, count, type, ncclSum, from);
}
PROFILED(ncclRecv);
