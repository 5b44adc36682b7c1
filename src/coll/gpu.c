/* Queueing one collective: sharing or staging its buffers, and choosing its kernel. */
#include "coll/gpu.h"

#include <string.h>

struct job {
    struct cq_queueing queueing;
    const struct cq_call *call;
    const struct cq_device_buffer *buffer;
    enum cq_gpu_algorithm algorithm;
    char *address[2]; /* that the kernel uses: the buffers' own, or in staging memory */
    bool is_staged[2];
    bool takes_turns;
    struct cq_uneven_launch argument; /* its pairs are filled in only for an uneven call */
};

cliq_status cq_streams_check_call(const struct cq_streams *streams, const struct cq_call *call) {
    const struct cq_gpu_limits *limits = &streams->limits;
    if (call->op && !(CQ_OP_BIT(call->op) & CQ_ARITHMETIC_OPS))
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "%s does not run on a stream; sum, prod, min, max, avg and scaled sums do",
                       cq_op_name(call->op));
    /* In a shared queue, one rank's next call would hold up the call of another that it is waiting for. */
    if (limits->most_in_context > limits->hardware_queues)
        return CQ_FAIL(CLIQ_ERR_LIMIT,
                       "%d ranks share a GPU context that has %d hardware queues; raise "
                       "CUDA_DEVICE_MAX_CONNECTIONS (32 at most), or use processes",
                       limits->most_in_context, limits->hardware_queues);
    return CLIQ_OK;
}

static bool is_uneven(const struct cq_call *call) {
    return call->blocks[CQ_OUT];
}

static struct cq_shape shape_of(const struct cq_call *call, int size) {
    const cq_ranks all = call->bytes ? cq_all_ranks(size) : 0;
    const cq_ranks root = all & cq_rank_bit(call->root);
    switch (cq_kind_of(call->signature)) {
    case CQ_REDUCE: return (struct cq_shape){all, root, 0, 0};
    case CQ_REDUCE_SCATTER: return (struct cq_shape){all, all, call->bytes, 0};
    case CQ_BROADCAST: return (struct cq_shape){root, all & ~root, 0, 0};
    case CQ_ALLGATHER: return (struct cq_shape){all, all, 0, call->bytes};
    case CQ_GATHER: return (struct cq_shape){all, root, 0, call->bytes};
    case CQ_SCATTER: return (struct cq_shape){root, all, call->bytes, 0};
    case CQ_ALLTOALL: return (struct cq_shape){all, all, call->bytes, call->bytes};
    default: return (struct cq_shape){all, all, 0, 0};
    }
}

static enum cq_gpu_variant variant_of(const struct cq_call *call) {
    if (is_uneven(call))
        return CQ_UNEVEN;
    if (!call->op || call->bytes == 0)
        return CQ_MOVE;
    switch (call->op == CLIQ_SUM ? call->type : CLIQ_BYTE) {
    case CLIQ_F32: return CQ_SUM_F32;
    case CLIQ_F16: return CQ_SUM_F16;
    case CLIQ_BF16: return CQ_SUM_BF16;
    default: return CQ_GENERAL;
    }
}

/* Offsets count from the first byte that the call uses. */
static void describe_pairs(struct job *job) {
    const struct cq_call *call = job->call;
    const struct cq_blocks *in = call->blocks[CQ_IN];
    const struct cq_blocks *out = call->blocks[CQ_OUT];
    for (int rank = 0; rank < job->argument.launch.size; rank++) {
        struct cq_pair *pair = &job->argument.pair[rank];
        *pair =
            (struct cq_pair){.in_bytes = in ? in->bytes[rank] : call->bytes, .out_bytes = out->bytes[rank]};
        if (in && pair->in_bytes)
            pair->in_at = in->at[rank] - call->used[CQ_IN].at;
        if (pair->out_bytes)
            pair->out_at = out->at[rank] - call->used[CQ_OUT].at;
    }
}

static void describe_call(struct job *job) {
    const struct cq_call *call = job->call;
    struct cq_launch *launch = &job->argument.launch;
    uint64_t factor = call->scale_at ? CQ_FACTOR_ON_BOARD : 0;
    if (call->op == CQ_SCALED_SUM && !call->scale_at)
        memcpy(&factor, &call->scale, sizeof factor);
    *launch = job->queueing.streams->launch;
    launch->call = (struct cq_device_call){{[CQ_CALL_COUNT] = call->signature.count,
                                            [CQ_CALL_WHAT] = call->signature.what,
                                            [CQ_CALL_LOW] = factor & UINT32_MAX,
                                            [CQ_CALL_HIGH] = factor >> 32}};
    launch->bytes = call->bytes;
    launch->shape = shape_of(call, launch->size);
    launch->type = (int32_t)call->type;
    launch->op = call->op;
    if (is_uneven(call))
        describe_pairs(job);
}

/* ---- Buffers ---- */

/* The other ranks whose kernels touch a buffer; see device/kernels/direct.cuh. */
static cq_ranks readers_of(const struct job *job, int side) {
    const struct cq_launch *launch = &job->argument.launch;
    const cq_ranks others = cq_all_ranks(launch->size) & ~cq_rank_bit(launch->rank);
    const bool is_split = !is_uneven(job->call) && launch->shape.in_step == 0 && launch->shape.out_step == 0;
    if (job->algorithm != CQ_TWO_SHOT)
        return job->algorithm == CQ_DELEGATED ? others & cq_rank_bit(0) : 0;
    return side == CQ_IN || is_split ? others : 0;
}

static cliq_status stage_buffers(struct job *job, cq_ranks readers) {
    struct cq_exchange *exchange = &job->queueing.streams->exchange;
    const struct cq_device_buffer *in = &job->buffer[CQ_IN];
    const struct cq_device_buffer *out = &job->buffer[CQ_OUT];
    const bool stays_in_place =
        job->is_staged[CQ_IN] && in->address == out->address && in->bytes == out->bytes && job->call->op;
    size_t bytes = 0;
    size_t at[2] = {0};
    if (job->is_staged[CQ_IN])
        at[CQ_IN] = cq_staging_place(&bytes, in);
    if (job->is_staged[CQ_OUT])
        at[CQ_OUT] = stays_in_place ? at[CQ_IN] : cq_staging_place(&bytes, out);
    char *staging;
    uint64_t location;
    CQ_TRY(cq_exchange_stage(exchange, bytes, readers, &job->queueing.state, &staging, &location));
    for (int side = CQ_IN; side <= CQ_OUT; side++) {
        if (job->is_staged[side])
            job->address[side] = staging + at[side];
        if (job->is_staged[side] && readers_of(job, side))
            job->argument.launch.call.word[CQ_CALL_IN + side] = location + 2 * at[side];
    }
    return job->is_staged[CQ_IN]
               ? cq_queueing_copy(&job->queueing, job->address[CQ_IN], in->address, in->bytes)
               : CLIQ_OK;
}

static cliq_status share_buffers(struct job *job) {
    struct cq_streams *streams = job->queueing.streams;
    struct cq_launch *launch = &job->argument.launch;
    /* In place, an all-to-all would overwrite blocks that peers have yet to read. */
    const bool overwrites_input = cq_kind_of(job->call->signature) == CQ_ALLTOALL &&
                                  job->algorithm != CQ_ONE_SHOT && job->call->in == job->call->out;
    cq_ranks staging_readers = 0;
    for (int side = CQ_IN; side <= CQ_OUT; side++) {
        const struct cq_device_buffer *buffer = &job->buffer[side];
        const cq_ranks readers = readers_of(job, side);
        cliq_status status = CLIQ_OK;
        if (buffer->bytes && (streams->plan == CQ_BY_RELAY || (side == CQ_IN && overwrites_input)))
            status = CLIQ_PENDING;
        else if (buffer->bytes && readers)
            status = cq_exchange_declare(&streams->exchange, buffer, readers, &job->queueing.state,
                                         &launch->call.word[CQ_CALL_IN + side]);
        if (status > CLIQ_PENDING)
            return status;
        job->address[side] = buffer->address;
        job->is_staged[side] = status == CLIQ_PENDING;
        staging_readers |= job->is_staged[side] ? readers : 0;
    }
    if (job->is_staged[CQ_IN] || job->is_staged[CQ_OUT])
        CQ_TRY(stage_buffers(job, staging_readers));
    launch->in = job->address[CQ_IN];
    launch->out = job->address[CQ_OUT];
    return CLIQ_OK;
}

/* Staging would cost rank 0 more than taking turns saves, so it offers only what rank 1 can use in place. */
static cliq_status choose_turns(struct job *job) {
    struct cq_launch *launch = &job->argument.launch;
    job->takes_turns = !is_uneven(job->call) && cq_turns_pay(&job->queueing);
    for (int side = CQ_IN; job->takes_turns && launch->rank == 0 && side <= CQ_OUT; side++) {
        cliq_status status = job->is_staged[side] ? CLIQ_PENDING : CLIQ_OK;
        if (status == CLIQ_OK && job->buffer[side].bytes)
            status = cq_exchange_declare(&job->queueing.streams->exchange, &job->buffer[side], cq_rank_bit(1),
                                         &job->queueing.state, &launch->call.word[CQ_CALL_IN + side]);
        if (status > CLIQ_PENDING)
            return status;
        job->takes_turns = status == CLIQ_OK;
    }
    return CLIQ_OK;
}

static cliq_status unstage_output(const struct job *job) {
    struct cq_extent run;
    for (int rank = 0; job->is_staged[CQ_OUT] &&
                       cq_call_next_written(job->call, job->queueing.streams->ranks, &rank, &run);)
        CQ_TRY(cq_queueing_copy(&job->queueing, job->buffer[CQ_OUT].address + run.at,
                                job->address[CQ_OUT] + run.at, run.bytes));
    return CLIQ_OK;
}

/* The buffer's multicast address, and in `*word` a name for it that is the same on all ranks. */
static char *find_multicast(const struct job *job, int side, uint64_t *word) {
    const struct cq_window *window = job->buffer[side].window;
    if (!window || !window->region.multicast || job->is_staged[side])
        return NULL;
    const size_t offset = (uintptr_t)job->buffer[side].address -
                          (uintptr_t)cq_region_part(&window->region, job->argument.launch.rank);
    if (offset >= window->region.part_bytes)
        return NULL;
    *word = window->origin + offset;
    return window->region.multicast + offset;
}

/* The kernel takes the offers that all ranks have made alike. */
static void offer_multicast(struct job *job) {
    struct cq_launch *launch = &job->argument.launch;
    const enum cq_kind kind = cq_kind_of(job->call->signature);
    const bool is_allreduce = kind == CQ_ALLREDUCE || kind == CQ_ALLREDUCE_RMSNORM;
    if (((uintptr_t)launch->in | (uintptr_t)launch->out | launch->bytes) % CQ_VECTOR_BYTES)
        return;
    if (is_allreduce || kind == CQ_ALLGATHER || kind == CQ_BROADCAST)
        launch->multicast_out =
            find_multicast(job, launch->out ? CQ_OUT : CQ_IN, &launch->call.word[CQ_CALL_MULTICAST_OUT]);
    if ((is_allreduce || kind == CQ_REDUCE_SCATTER) && variant_of(job->call) <= CQ_SUM_BF16 &&
        job->queueing.streams->group->seat.settings.value[CQ_SET_MULTICAST] == CQ_MULTICAST_REDUCES)
        launch->multicast_in = find_multicast(job, CQ_IN, &launch->call.word[CQ_CALL_MULTICAST_IN]);
}

/* ---- Kernels ---- */

/* The same on all ranks. */
static unsigned blocks_of(const struct job *job) {
    const struct cq_gpu_limits *limits = &job->queueing.streams->limits;
    const struct cq_launch *launch = &job->argument.launch;
    const size_t size = (size_t)launch->size;
    const size_t rank_bytes =
        launch->bytes * (launch->shape.out_step ? size : 1); /* that one rank is given */
    if (job->algorithm == CQ_ONE_SHOT)
        return cq_blocks_for(launch->bytes, CQ_UNIT_BYTES, limits->packet_blocks);
    if (is_uneven(job->call))
        return job->algorithm == CQ_DELEGATED ? limits->lone_blocks : limits->blocks;
    if (job->algorithm == CQ_DELEGATED)
        return cq_blocks_for(rank_bytes * (launch->shape.in_step ? size : 1), CQ_VECTOR_BYTES,
                             variant_of(job->call) <= CQ_SUM_BF16 ? limits->lone_sum_blocks
                                                                  : limits->lone_blocks);
    const bool is_split = launch->shape.in_step == 0 && launch->shape.out_step == 0;
    return cq_blocks_for(rank_bytes, CQ_VECTOR_BYTES * (is_split ? size : 1), limits->blocks);
}

static cliq_status launch_collective(struct job *job) {
    const struct cq_gpu *gpu = job->queueing.streams->gpu;
    void *kernel = gpu->kernel[job->algorithm][variant_of(job->call)];
    if (job->algorithm == CQ_DELEGATED) {
        CQ_TRY(choose_turns(job));
        return cq_delegated_enqueue(&job->queueing, &job->argument, is_uneven(job->call), job->takes_turns,
                                    kernel, blocks_of(job));
    }
    if (job->algorithm == CQ_TWO_SHOT)
        offer_multicast(job);
    return gpu->driver->launch(kernel, blocks_of(job), CQ_BLOCK_THREADS, job->queueing.stream,
                               &job->argument);
}

static cliq_status stage_factor(const struct job *job) {
    const struct cq_gpu *gpu = job->queueing.streams->gpu;
    struct cq_launch launch = job->argument.launch;
    launch.in = job->call->scale_at;
    return gpu->driver->launch(gpu->kernel[CQ_STAGE][CQ_MOVE], 1, CQ_BLOCK_THREADS, job->queueing.stream,
                               &launch);
}

static cliq_status relay_collective(const struct job *job, cq_host_collective *on_host) {
    struct cq_call call = *job->call;
    cq_call_redirect(&call, job->address[CQ_IN], job->address[CQ_OUT]);
    call.norm = NULL; /* a kernel does that part */
    CQ_TRY(cq_relay_collective(&job->queueing, &call, on_host));
    return cq_relay_await(&job->queueing);
}

static size_t rows_of(const struct job *job) {
    return job->call->bytes / job->buffer[CQ_WEIGHT].bytes;
}

static size_t chunks_of_row(const struct job *job) {
    return cq_divide_up(job->buffer[CQ_WEIGHT].bytes, CQ_CHUNK_BYTES);
}

/* The same on all ranks, whatever their threads' rounding modes. */
static float reciprocal_of(size_t width) {
    const cq_float_mode callers = cq_ieee_begin();
    const volatile size_t divisor = width; /* volatile keeps the arithmetic between the changes of mode */
    const volatile float reciprocal = 1 / (float)divisor;
    cq_ieee_end(callers);
    return reciprocal;
}

static cliq_status launch_norm(const struct job *job, enum cq_gpu_algorithm algorithm) {
    const struct cq_streams *streams = job->queueing.streams;
    struct cq_norm_launch norm = {.launch = job->argument.launch,
                                  .residual = job->buffer[CQ_RESIDUAL].address,
                                  .weight = job->buffer[CQ_WEIGHT].address,
                                  .rows = rows_of(job),
                                  .chunks = (uint32_t)chunks_of_row(job),
                                  .reciprocal_chunks = (uint32_t)cq_divide_up(1 << 16, chunks_of_row(job)),
                                  .reciprocal_width = reciprocal_of(job->call->norm->width),
                                  .epsilon = job->call->norm->epsilon};
    const size_t blocks =
        algorithm == CQ_FUSED_NORM ? norm.rows * norm.chunks : cq_min(norm.rows, streams->limits.lone_blocks);
    norm.launch.in = job->buffer[CQ_IN].address;
    norm.launch.out = job->buffer[CQ_OUT].address;
    norm.launch.bytes = job->buffer[CQ_WEIGHT].bytes;
    return streams->gpu->driver->launch(streams->gpu->kernel[algorithm][variant_of(job->call)],
                                        (unsigned)blocks, CQ_BLOCK_THREADS, job->queueing.stream, &norm);
}

static enum cq_gpu_algorithm choose_algorithm(const struct job *job) {
    const struct cq_streams *streams = job->queueing.streams;
    const struct cq_gpu_limits *limits = &streams->limits;
    const size_t chunks = chunks_of_row(job);
    if (streams->plan != CQ_SIDE_BY_SIDE)
        return streams->plan == CQ_BY_DELEGATION ? CQ_DELEGATED : CQ_STAGE;
    /* Saving a kernel pays for packets beyond their usual limit. */
    if (chunks && chunks <= CQ_ROW_CHUNKS && job->call->bytes <= 2 * limits->one_shot_most &&
        rows_of(job) * chunks <= limits->packet_blocks)
        return CQ_FUSED_NORM;
    return !is_uneven(job->call) && job->call->bytes <= limits->one_shot_most ? CQ_ONE_SHOT : CQ_TWO_SHOT;
}

static cliq_status queue_work(struct job *job, cq_host_collective *on_host) {
    for (int i = 0; i < CQ_BUFFERS; i++)
        CQ_TRY(cq_queueing_hold(&job->queueing, &job->buffer[i]));
    describe_call(job);
    job->algorithm = choose_algorithm(job);
    if (job->algorithm == CQ_FUSED_NORM)
        return launch_norm(job, CQ_FUSED_NORM);
    CQ_TRY(share_buffers(job));
    if (job->call->scale_at)
        CQ_TRY(stage_factor(job));
    CQ_TRY(job->queueing.streams->plan == CQ_BY_RELAY ? relay_collective(job, on_host)
                                                      : launch_collective(job));
    CQ_TRY(unstage_output(job));
    return job->buffer[CQ_WEIGHT].bytes ? launch_norm(job, CQ_NORMALIZE_ROWS) : CLIQ_OK;
}

/* A root with an output of its own broadcasts as any other does, and then copies. */
static cliq_status queue_broadcast_and_copy(const struct job *job, cq_host_collective *on_host) {
    const struct cq_device_buffer buffers[CQ_BUFFERS] = {job->buffer[CQ_IN]};
    const struct cq_device_buffer *out = &job->buffer[CQ_OUT];
    struct cq_call call = *job->call;
    call.out = (char *)call.in;
    call.used[CQ_OUT].bytes = 0;
    CQ_TRY(cq_queueing_hold(&job->queueing, out));
    CQ_TRY(queue_work(&(struct job){job->queueing, &call, buffers}, on_host));
    return cq_queueing_copy(&job->queueing, out->address, buffers[CQ_IN].address, out->bytes);
}

static cliq_status enqueue(struct job *job, cq_host_collective *on_host) {
    const bool copies = cq_kind_of(job->call->signature) == CQ_BROADCAST && job->buffer[CQ_IN].bytes &&
                        job->buffer[CQ_OUT].bytes;
    CQ_TRY(cq_queueing_begin(&job->queueing));
    return cq_queueing_end(&job->queueing,
                           copies ? queue_broadcast_and_copy(job, on_host) : queue_work(job, on_host),
                           job->call->signature);
}

cliq_status cq_streams_enqueue(struct cq_streams *streams, const struct cq_call *call,
                               cq_host_collective *on_host, const struct cq_device_buffer *buffers,
                               void *stream) {
    struct job job; /* too long to clear on this path */
    job.queueing = (struct cq_queueing){streams, stream};
    job.call = call;
    job.buffer = buffers;
    struct cq_visit visit;
    CQ_TRY(cq_streams_lock(streams));
    cliq_status status = cq_gpu_enter(streams->gpu, &visit);
    if (status == CLIQ_OK) {
        status = enqueue(&job, on_host);
        cq_gpu_leave(&visit);
    }
    cq_streams_unlock(streams);
    return status;
}

cliq_status cq_streams_run(struct cq_streams *streams, const struct cq_call *call,
                           cq_host_collective *on_host, const struct cq_device_buffer *buffers) {
    const struct cq_driver *driver = streams->gpu->driver;
    struct cq_group *group = streams->group;
    struct cq_visit visit;
    cliq_status status = cq_gpu_enter(streams->gpu, &visit);
    if (status == CLIQ_OK) {
        status = cq_streams_enqueue(streams, call, on_host, buffers, streams->own_stream);
        const cliq_status drained = driver->synchronize_stream(streams->own_stream);
        status = status == CLIQ_OK ? drained : status;
        cq_gpu_leave(&visit);
    }
    if (status == CLIQ_OK || status == CLIQ_ERR_CANCELLED)
        return status == CLIQ_OK ? cq_streams_check(streams) : status;
    return cq_raise(group, status, group->rank, 0, "rank %d could not run %s: %s", group->rank,
                    cq_signature_phrase(call->signature).text, cq_error());
}
