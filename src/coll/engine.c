#include "coll/engine.h"

#include "base/copy.h"

/* One direction of a step. */
struct flow {
    int peer;
    char *data;
    size_t bytes, pieces;
};

cliq_status cq_engine_raise_counts(const struct cq_engine *engine, cliq_type type, int sender,
                                   struct cq_phrase sent, int receiver, size_t expected_bytes) {
    return cq_raise(engine->group, CLIQ_ERR_MISMATCH, sender, 0,
                    "ranks disagree in %s: rank %d sends count %s to rank %d, which expects count %zu",
                    cq_signature_phrase(engine->group->call).text, sender, sent.text, receiver,
                    expected_bytes / cq_types[type].size);
}

/* An uneven block ends in a piece that is not full, so any difference in two ranks' counts shows in some
 * piece. */
static struct flow flow_of(const struct cq_run *run, int peer, const struct cq_layout *layout, int block) {
    if (peer == CQ_NO_PEER)
        return (struct flow){CQ_NO_PEER};
    const struct cq_extent extent = cq_block_of(layout, block);
    const size_t pieces =
        layout->blocks ? extent.bytes / CQ_PIECE_BYTES + 1 : cq_divide_up(extent.bytes, CQ_PIECE_BYTES);
    return (struct flow){run->members ? run->members[peer] : peer,
                         extent.bytes ? layout->base + extent.at : NULL, extent.bytes, cq_max(pieces, 1)};
}

static struct cq_transfer piece_of(const struct flow *flow, size_t index) {
    const size_t at = cq_min(index * CQ_PIECE_BYTES, flow->bytes);
    const size_t bytes = cq_min(flow->bytes - at, CQ_PIECE_BYTES);
    return (struct cq_transfer){.data = bytes ? flow->data + at : NULL, bytes, flow->peer};
}

static cliq_status check_length(const struct cq_engine *engine, const struct cq_run *run,
                                const struct flow *in, size_t index, const struct cq_transfer *receive) {
    if (receive->envelope.bytes == receive->bytes)
        return CLIQ_OK;
    const size_t count = (index * CQ_PIECE_BYTES + receive->envelope.bytes) / cq_types[run->type].size;
    return cq_engine_raise_counts(
        engine, run->type, in->peer,
        cq_phrase("%zu%s", count, receive->envelope.bytes == CQ_PIECE_BYTES ? " or more" : ""),
        engine->group->name[engine->group->rank], in->bytes);
}

static void use_piece(const struct cq_engine *engine, const struct cq_run *run, const struct cq_step *step,
                      char *place, size_t bytes) {
    if (step->use == CQ_STORE) {
        cq_copy(place, engine->piece, bytes);
        return;
    }
    const char *own = step->use == CQ_WITH_INPUT ? run->in.base + (place - run->out.base) : place;
    const struct cq_reduction reduction = {(const void *[]){own, engine->piece}, (void *[]){place}, .ins = 2,
                                           .outs = 1};
    cq_reducer(engine->set, run->type, run->op)(&reduction, 0, bytes / cq_types[run->type].size);
}

static cliq_status take_step(const struct cq_engine *engine, const struct cq_run *run,
                             const struct cq_step *step) {
    const struct flow out = flow_of(run, step->to, step->sends_input ? &run->in : &run->out, step->sent);
    const struct flow in = flow_of(run, step->from, &run->out, step->received);
    const bool is_staged = step->use != CQ_STORE || in.data == out.data;
    for (size_t index = 0; index < cq_max(out.pieces, in.pieces); index++) {
        struct cq_transfer send = piece_of(&out, index);
        struct cq_transfer receive = piece_of(&in, index);
        char *place = receive.data;
        receive.data = is_staged ? engine->piece : place;
        CQ_TRY(cq_wire_exchange(engine->wire, index < out.pieces ? &send : NULL,
                                index < in.pieces ? &receive : NULL));
        CQ_TRY(check_length(engine, run, &in, index, &receive));
        if (is_staged && place)
            use_piece(engine, run, step, place, receive.bytes);
    }
    return CLIQ_OK;
}

cliq_status cq_engine_run(const struct cq_engine *engine, const struct cq_run *run) {
    for (int index = 0, length = cq_schedule_length(&run->schedule); index < length; index++) {
        const struct cq_step step = cq_schedule_step(&run->schedule, index);
        CQ_TRY(take_step(engine, run, &step));
    }
    return CLIQ_OK;
}
