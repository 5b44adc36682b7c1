#include "support/program.h"

#include <stdio.h>
#include <stdlib.h>

enum { GUARD = 0x5a, MARGIN = 64 };

/* What all ranks draw alike. */
struct draw {
    enum collective collective;
    cliq_type type;
    cliq_op op;
    int root, size;
    size_t count;
    uint64_t seed;
    bool is_tame, is_packed;
    bool is_on_stream, may_mix; /* with a device */
};

/* A call that has been made, and is yet to be checked. */
struct call {
    struct draw draw;
    struct step step;
    char *memory, *in, *out;
    size_t memory_bytes;
    char *given_memory;   /* what the call is given: `memory`, or a copy on the device */
    char *input, *wanted; /* what `in` and `out` must hold afterwards */
    bool is_in_place;
    void *new_data;
    size_t new_bytes;
    cliq_request *request;
};

static bool reduces(enum collective collective) {
    return collective <= REDUCE_SCATTER;
}

static uint64_t stir(uint64_t seed, int a, int b) {
    seed += (uint64_t)a * 1000 + (uint64_t)b;
    return random_next(&seed);
}

static struct draw draw_step(uint64_t *state, int size, const struct program *program) {
    struct draw draw = {(enum collective)random_below(state, COLLECTIVES), .size = size,
                        .is_tame = program->twin || uses_network()};
    random_reduction(state, UINT32_MAX, &draw.type, &draw.op);
    if (draw.collective == BROADCAST_ALLOC)
        draw.type = CLIQ_BYTE;
    draw.root = (int)random_below(state, (size_t)size);
    draw.count = random_size(state, program->most_bytes / cliq_type_size(draw.type));
    draw.seed = random_next(state);
    draw.is_packed = random_below(state, 2);
    if (program->device) {
        draw.is_on_stream = draw.collective != BROADCAST_ALLOC && random_below(state, 4);
        draw.may_mix = !draw.is_on_stream && random_below(state, 3) == 0;
    }
    if (draw.is_on_stream && reduces(draw.collective)) {
        random_reduction(state, (1U << (CLIQ_AVG + 1)) - 1 + (1U << SCALED_SUM), &draw.type, &draw.op);
        draw.count = random_size(state, program->most_bytes / cliq_type_size(draw.type));
    }
    return draw;
}

/* ---- The reference: how much goes from each rank to each other, and from where to where ---- */

static size_t count_between(const struct draw *draw, int from, int to) {
    uint64_t state = stir(draw->seed, from, draw->collective == ALLTOALLV ? to : 0);
    switch (draw->collective) {
    case BARRIER: return 0;
    case BROADCAST:
    case BROADCAST_ALLOC:
    case SCATTER: return from == draw->root ? draw->count : 0;
    case REDUCE:
    case GATHER: return to == draw->root ? draw->count : 0;
    case ALLGATHERV:
    case ALLTOALLV: return random_size(&state, draw->count);
    default: return draw->count;
    }
}

static void lay_out(const struct draw *draw, int rank, bool is_in, struct layout *layout) {
    const enum collective kind = draw->collective;
    const bool has_blocks = kind == ALLTOALL || kind == ALLTOALLV ||
                            (is_in ? kind == SCATTER || kind == REDUCE_SCATTER
                                   : kind == ALLGATHER || kind == ALLGATHERV || kind == GATHER);
    /* Uneven blocks may lie in reverse, with gaps. */
    const bool is_loose = !draw->is_packed && (kind == ALLGATHERV || kind == ALLTOALLV);
    layout->total = 0;
    for (int i = 0; i < draw->size; i++) {
        const int peer = is_loose ? draw->size - 1 - i : i;
        layout->count[peer] = is_in ? count_between(draw, rank, peer) : count_between(draw, peer, rank);
        layout->offset[peer] = has_blocks ? layout->total + (is_loose ? (size_t)peer % 3 : 0) : 0;
        if (layout->offset[peer] + layout->count[peer] > layout->total)
            layout->total = layout->offset[peer] + layout->count[peer];
    }
}

static double factor_of(const struct draw *draw, int rank) {
    if (uses_network())
        return (double)(stir(draw->seed, rank, 99) % 3) - 1;
    return ((double)(stir(draw->seed, rank, 99) % 9) - 3) / (is_float(draw->type) ? 3 : 1);
}

static char *input_of(const struct draw *draw, int rank, struct layout *layout) {
    lay_out(draw, rank, true, layout);
    char *input = allocate(layout->total * cliq_type_size(draw->type));
    if (draw->is_tame)
        tame_elements(stir(draw->seed, rank, 77), draw->type, draw->op, input, layout->total);
    else
        random_elements(stir(draw->seed, rank, 77), draw->type, input, layout->total);
    return input;
}

static void work_out_result(const struct draw *draw, int rank, const struct layout *out, char *wanted) {
    const size_t element = cliq_type_size(draw->type);
    char *inputs[MOST_PROGRAM_RANKS];
    const void *blocks[MOST_PROGRAM_RANKS];
    double factors[MOST_PROGRAM_RANKS];
    for (int from = 0; from < draw->size; from++) {
        struct layout theirs;
        inputs[from] = input_of(draw, from, &theirs);
        blocks[from] = inputs[from] + theirs.offset[rank] * element;
        factors[from] = factor_of(draw, from);
        if (!reduces(draw->collective))
            memcpy(wanted + out->offset[from] * element, blocks[from], out->count[from] * element);
    }
    if (reduces(draw->collective))
        reference_reduce(draw->type, draw->op, blocks, factors, draw->size, wanted, out->total);
    for (int from = 0; from < draw->size; from++)
        free(inputs[from]);
}

/* ---- Making calls ---- */

static void place_buffers(struct call *call, int rank, uint64_t *own) {
    const struct step *step = &call->step;
    const enum collective kind = step->collective;
    const size_t element = cliq_type_size(step->type);
    const size_t alignment = alignment_of(step->type);
    const size_t in_bytes = step->in.total * element;
    const size_t out_bytes = step->out.total * element;
    const size_t room = (in_bytes + out_bytes + 4 * (size_t)MARGIN) / 64 * 64;
    call->memory_bytes = 2 * room;
    call->given_memory = call->memory = allocate(2 * room);
    memset(call->memory, GUARD, 2 * room);
    call->in = call->memory + MARGIN + random_below(own, 64 / alignment) * alignment;
    call->out = call->memory + room + MARGIN + random_below(own, 64 / alignment) * alignment;

    call->is_in_place =
        kind == BROADCAST || kind == BROADCAST_ALLOC || (kind != ALLTOALLV && random_below(own, 3) == 0);
    if (call->is_in_place && (kind == SCATTER || kind == REDUCE_SCATTER))
        call->out = call->in + step->in.offset[rank] * element;
    else if (call->is_in_place)
        call->in = call->out + (kind == ALLTOALL ? 0 : step->out.offset[rank] * element);
    memcpy(call->in, call->input, in_bytes);
}

static char *as_given(const struct call *call, const char *buffer) {
    return call->given_memory + (buffer - call->memory);
}

static cliq_status make_call(cliq_comm *comm, struct call *call, cliq_op op, cliq_when when) {
    const struct step *s = &call->step;
    const void *in = s->in.total ? as_given(call, call->in) : NULL;
    void *out = s->out.total ? as_given(call, call->out) : NULL;
    /* These arrays are gone by the time that a background call runs. */
    const struct layout in_layout = s->in;
    const struct layout out_layout = s->out;
    const size_t *in_offsets = call->draw.is_packed ? NULL : in_layout.offset;
    const size_t *out_offsets = call->draw.is_packed ? NULL : out_layout.offset;
    switch (s->collective) {
    case ALLREDUCE: return cliq_allreduce(comm, in, out, s->count, s->type, op, when);
    case REDUCE: return cliq_reduce(comm, in, out, s->count, s->type, op, s->root, when);
    case REDUCE_SCATTER: return cliq_reduce_scatter(comm, in, out, s->count, s->type, op, when);
    case BROADCAST: return cliq_broadcast(comm, out, s->count, s->type, s->root, when);
    case BROADCAST_ALLOC:
        call->new_data = as_given(call, call->out);
        call->new_bytes = cliq_rank(comm) == s->root ? s->count : SIZE_MAX;
        return cliq_broadcast_alloc(comm, &call->new_data, &call->new_bytes, s->root, when);
    case ALLGATHER: return cliq_allgather(comm, in, out, s->count, s->type, when);
    case ALLGATHERV: return cliq_allgatherv(comm, in, out, out_layout.count, out_offsets, s->type, when);
    case GATHER: return cliq_gather(comm, in, out, s->count, s->type, s->root, when);
    case SCATTER: return cliq_scatter(comm, in, out, s->count, s->type, s->root, when);
    case ALLTOALL: return cliq_alltoall(comm, in, out, s->count, s->type, when);
    case ALLTOALLV:
        return cliq_alltoallv(comm, in, in_layout.count, in_offsets, out, out_layout.count, out_offsets,
                              s->type, when);
    default: return cliq_barrier(comm, when);
    }
}

static void begin_call(cliq_comm *comm, const struct device *device, struct draw draw, struct call *calls,
                       int seat, uint64_t *own) {
    struct call *call = &calls[seat];
    const int rank = cliq_rank(comm);
    *call = (struct call){draw, {draw.collective, draw.type, draw.op, draw.root, draw.count}};
    call->input = input_of(&draw, rank, &call->step.in);
    lay_out(&draw, rank, false, &call->step.out);
    const size_t out_bytes = call->step.out.total * cliq_type_size(draw.type);
    call->wanted = memset(allocate(out_bytes), GUARD, out_bytes);
    work_out_result(&draw, rank, &call->step.out, call->wanted);
    place_buffers(call, rank, own);
    if (device && (!draw.may_mix || random_below(own, 2)))
        call->given_memory =
            device->lend(device->context, seat, call->memory, call->memory_bytes, draw.is_on_stream, own);

    if (random_below(own, 20) == 0)
        sleep_for(0.002);
    cliq_op op = draw.op;
    if (draw.op == SCALED_SUM)
        OK(cliq_op_create_scaled_sum(comm, factor_of(&draw, rank), &op));
    if (device && draw.is_on_stream) {
        OK(make_call(comm, call, op, device->begin(device->context, &draw.seed)));
        device->end(device->context, comm);
    } else {
        OK(make_call(comm, call, op, random_below(own, 3) ? CLIQ_NOW : cliq_async(&call->request)));
    }
    if (draw.op == SCALED_SUM)
        OK(cliq_op_free(comm, op));
}

static void end_call(cliq_comm *comm, const struct device *device, struct call *call) {
    const struct step *step = &call->step;
    char what[96];
    if (!call->memory)
        return;
    snprintf(what, sizeof what, "collective %d, op %u, %d ranks, seed %llx", step->collective, step->op,
             call->draw.size, (unsigned long long)call->draw.seed);
    OK(cliq_wait(&call->request, call->draw.seed % 2 ? CLIQ_FOREVER : 100));
    if (device && call->given_memory != call->memory) {
        device->fetch(device->context, call->memory, call->given_memory, call->memory_bytes);
        OK(cliq_comm_status(comm, NULL));
    }
    if (step->collective == BROADCAST_ALLOC && call->new_data != as_given(call, call->out)) {
        CHECK(call->new_data && call->new_bytes == step->count);
        memcpy(call->out, call->new_data, call->new_bytes);
        free(call->new_data);
    }
    check_elements(what, step->type, call->out, call->wanted, step->out.total);
    if (!call->is_in_place) {
        const char *end = call->out + step->out.total * cliq_type_size(step->type);
        check_elements(what, step->type, call->in, call->input, step->in.total);
        for (size_t i = 0; i < MARGIN; i++)
            CHECK_THAT(end[i] == GUARD && *(call->out - 1 - i) == GUARD, "%s overran", what);
    }
    free(call->input);
    free(call->wanted);
    free(call->memory);
    call->memory = NULL;
}

/* cliq's result must equal the reference, so a twin's that equals the reference equals cliq's. */
static bool compare_with_twin(const struct program *program, const struct call *call) {
    const struct step *step = &call->step;
    const size_t element = cliq_type_size(step->type);
    char *out = memset(allocate(step->out.total * element), GUARD, step->out.total * element);
    if (step->collective == BROADCAST || step->collective == BROADCAST_ALLOC)
        memcpy(out, call->input, step->in.total * element);
    const bool is_defined = program->twin->run(program->twin_comm, step, call->input, out);
    for (size_t at = 0; is_defined && reduces(step->collective) && element == 16 && at < step->out.total;
         at++)
        memset(out + at * element + 12, 0, 4); /* a pair's padding */
    if (is_defined)
        check_elements("the twin", step->type, out, call->wanted, step->out.total);
    free(out);
    return is_defined;
}

/* Splits the ranks at random, and runs a shorter program in each part while the parent's calls are pending.
 */
static int run_in_parts(cliq_comm *comm, struct program program, uint64_t seed) {
    const int rank = cliq_rank(comm);
    const int color = (int)(stir(seed, rank, 1) % 3) - 1;
    const int key = (int)(stir(seed, rank, 2) % 5) - 2;
    cliq_comm *part;
    OK(cliq_comm_split(comm, color, key, NULL, &part));
    if (program.twin)
        program.twin_comm = program.twin->split(program.twin_comm, color, key);
    CHECK((color == CLIQ_NO_COLOR) == !part);
    if (!part)
        return 0;
    program.seed = stir(seed, color, 3);
    program.steps /= 16;
    const int compared = run_program(part, program);
    OK(cliq_comm_free(part));
    if (program.twin)
        program.twin->free(program.twin_comm);
    return compared;
}

int run_program(cliq_comm *comm, struct program program) {
    struct call *calls = allocate(MOST_PENDING * sizeof *calls);
    uint64_t shared = program.seed;
    uint64_t own = stir(program.seed, cliq_rank(comm), 0);
    int compared = 0;
    for (int step = 0; step < program.steps; step++) {
        const bool splits = random_below(&shared, 40) == 0;
        for (int i = 0; splits && program.device && i < MOST_PENDING; i++) /* the parts need the seats */
            end_call(comm, program.device, &calls[i]);
        if (splits)
            compared += run_in_parts(comm, program, random_next(&shared));
        const int seat = (int)random_below(&own, MOST_PENDING);
        end_call(comm, program.device, &calls[seat]);
        begin_call(comm, program.device, draw_step(&shared, cliq_size(comm), &program), calls, seat, &own);
        if (program.twin)
            compared += compare_with_twin(&program, &calls[seat]);
    }
    for (int i = 0; i < MOST_PENDING; i++)
        end_call(comm, program.device, &calls[i]);
    free(calls);
    return compared;
}
