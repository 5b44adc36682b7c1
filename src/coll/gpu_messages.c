/* Sends and receives on streams. A sender needs no kernel: the receiver's copies from the sender's buffer.
 *
 *   sender:    writes a parcel for each message; fills its gate to each receiver; later waits until those are
 * empty receiver:  waits until the gate is full; runs the kernel, which empties it after the gate's last
 * parcel Invariant: parcels stay unchanged while a gate that names them is full. A receiver that expects
 * several ranks leaves the waiting to its kernel, which takes them in whatever order they come. */
#include "coll/gpu.h"

enum { RECEIVE_PEER_SHIFT = 1 };

/* Stream operations, passed on in batches. */
struct op_list {
    const struct cq_queueing *queueing;
    size_t count;
    struct cq_stream_op op[CQ_MOST_STREAM_OPS];
};

static cliq_status flush(struct op_list *list) {
    const size_t count = list->count;
    list->count = 0;
    return list->queueing->streams->gpu->driver->stream_ops(list->queueing->stream, list->op, count);
}

static cliq_status add(struct op_list *list, enum cq_stream_op_kind kind, uint64_t *word, uint64_t value) {
    list->op[list->count++] = (struct cq_stream_op){kind, word, value};
    return list->count == CQ_MOST_STREAM_OPS ? flush(list) : CLIQ_OK;
}

static cq_ranks receivers_of(const struct cq_batch *batch) {
    cq_ranks receivers = 0;
    for (size_t i = 0; i < batch->count; i++)
        receivers |= batch->messages[i].is_send ? cq_rank_bit(batch->messages[i].peer) : 0;
    return receivers;
}

/* ---- First step: the sends ---- */

/* A batch runs on its first message's stream. The others are joined to that before, and again after. */
static cliq_status join_streams(const struct cq_batch *batch, bool is_before) {
    const struct cq_queueing *queueing = &batch->queueing;
    const struct cq_driver *driver = queueing->streams->gpu->driver;
    for (size_t i = 1; i < batch->count; i++) {
        void *other = batch->messages[i].stream;
        if (other == queueing->stream || other == batch->messages[i - 1].stream)
            continue;
        CQ_TRY(
            driver->record_event(queueing->streams->junction, is_before ? other : queueing->stream, false));
        CQ_TRY(driver->await_event(queueing->streams->junction, is_before ? queueing->stream : other, false));
    }
    return CLIQ_OK;
}

/* Leaves `location` 0 for a message that must be staged. */
static cliq_status declare(const struct cq_queueing *queueing, struct cq_stream_message *message) {
    struct cq_streams *streams = queueing->streams;
    CQ_TRY(cq_queueing_hold(queueing, &message->buffer));
    const bool is_relayed = streams->plan == CQ_BY_RELAY && message->buffer.bytes;
    message->location = is_relayed ? 0 : 2;
    if (!message->is_send || !message->buffer.bytes || is_relayed)
        return CLIQ_OK;
    const cliq_status status =
        cq_exchange_declare(&streams->exchange, &message->buffer, cq_rank_bit(message->peer),
                            &queueing->state, &message->location);
    if (status == CLIQ_PENDING)
        message->location = 0;
    return status == CLIQ_PENDING ? CLIQ_OK : status;
}

static cliq_status share_buffers(const struct cq_batch *batch) {
    const struct cq_queueing *queueing = &batch->queueing;
    size_t bytes = 0;
    cq_ranks readers = 0;
    for (struct cq_stream_message *message = batch->messages; message < batch->messages + batch->count;
         message++) {
        CQ_TRY(declare(queueing, message));
        if (!message->location) {
            cq_staging_place(&bytes, &message->buffer);
            readers |= queueing->streams->plan == CQ_BY_RELAY ? 0 : cq_rank_bit(message->peer);
        }
    }
    if (bytes == 0)
        return CLIQ_OK;
    char *staging;
    uint64_t location;
    CQ_TRY(cq_exchange_stage(&queueing->streams->exchange, bytes, readers, &queueing->state, &staging,
                             &location));
    bytes = 0;
    for (struct cq_stream_message *message = batch->messages; message < batch->messages + batch->count;
         message++) {
        if (message->location)
            continue;
        const size_t at = cq_staging_place(&bytes, &message->buffer);
        message->staged = staging + at;
        message->location = location + 2 * at;
        if (message->is_send)
            CQ_TRY(
                cq_queueing_copy(queueing, message->staged, message->buffer.address, message->buffer.bytes));
    }
    return CLIQ_OK;
}

static cliq_status post_parcels(const struct cq_batch *batch) {
    const struct cq_launch *launch = &batch->queueing.streams->launch;
    struct op_list list = {&batch->queueing};
    uint64_t next = 0;
    for (cq_ranks left = receivers_of(batch); left; left &= left - 1) {
        const int receiver = cq_lowest_rank(left);
        const uint64_t first = next;
        for (size_t i = 0; i < batch->count; i++) {
            const struct cq_stream_message *message = &batch->messages[i];
            if (!message->is_send || message->peer != receiver)
                continue;
            struct cq_parcel *parcel = &launch->control->parcel[next++];
            CQ_TRY(add(&list, CQ_WRITE, &parcel->bytes, message->buffer.bytes));
            CQ_TRY(add(&list, CQ_WRITE, &parcel->what, cq_message_signature(0, message->tag).what));
            CQ_TRY(add(&list, CQ_WRITE, &parcel->location, message->location));
        }
        CQ_TRY(add(&list, CQ_WRITE, &launch->board->member[launch->rank].send_gate[receiver],
                   CQ_FULL | first << CQ_FIRST_PARCEL_SHIFT | (next - first) << CQ_PARCEL_COUNT_SHIFT));
    }
    return flush(&list);
}

static cliq_status start_sends(struct cq_batch *batch) {
    batch->queueing.stream = batch->messages->stream;
    CQ_TRY(cq_queueing_begin(&batch->queueing));
    batch->has_begun = true;
    CQ_TRY(join_streams(batch, true));
    CQ_TRY(share_buffers(batch));
    return batch->queueing.streams->plan == CQ_BY_RELAY ? cq_relay_batch(batch) : post_parcels(batch);
}

/* ---- Second step: the receives ---- */

static cliq_status launch_receives(const struct cq_queueing *queueing, struct cq_receive_launch *receive,
                                   size_t longest) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_launch *launch = &receive->launch;
    const unsigned teams = (unsigned)__builtin_popcountll(launch->shape.senders);
    if (teams == 1) { /* waiting without a kernel leaves a shared GPU to the sender */
        const int sender = cq_lowest_rank(launch->shape.senders);
        uint64_t *own_gate = &launch->board->member[launch->rank].receive_gate;
        const struct cq_stream_op ops[] = {
            {CQ_WRITE, own_gate, CQ_FULL | (uint64_t)sender << RECEIVE_PEER_SHIFT},
            {CQ_AWAIT_ANY_BIT, &launch->board->member[sender].send_gate[launch->rank], CQ_FULL | CQ_FAULTED},
            {CQ_WRITE, own_gate, 0},
        };
        CQ_TRY(streams->gpu->driver->stream_ops(queueing->stream, ops, CQ_COUNT_OF(ops)));
    }
    const unsigned team_blocks =
        cq_blocks_for(longest, 4 * (size_t)CQ_VECTOR_BYTES, cq_max(streams->limits.blocks / teams, 1));
    return streams->gpu->driver->launch(streams->gpu->kernel[CQ_RECEIVE_KERNEL][CQ_MOVE], teams * team_blocks,
                                        CQ_BLOCK_THREADS, queueing->stream, receive);
}

static cliq_status add_receipt(struct op_list *list, struct cq_receive_launch *argument,
                               struct cq_receipt receipt) {
    const int index = argument->count++;
    struct cq_receipt *stored = &argument->launch.control->receipt[index];
    argument->launch.shape.senders |= cq_rank_bit((int)receipt.from);
    if (index < CQ_PASSED_RECEIPTS) {
        argument->receipt[index] = receipt;
        return CLIQ_OK;
    }
    CQ_TRY(add(list, CQ_WRITE, &stored->location, receipt.location));
    CQ_TRY(add(list, CQ_WRITE, &stored->bytes, receipt.bytes));
    CQ_TRY(add(list, CQ_WRITE, &stored->what, receipt.what));
    return add(list, CQ_WRITE, &stored->from, receipt.from);
}

static cliq_status receive(struct cq_batch *batch) {
    const struct cq_streams *streams = batch->queueing.streams;
    struct cq_receive_launch argument = {streams->launch};
    struct op_list list = {&batch->queueing};
    size_t longest = 0;
    argument.launch.call.word[CQ_CALL_WHAT] = cq_message_signature(0, 0).what;
    for (size_t i = 0; streams->plan != CQ_BY_RELAY && i < batch->count; i++) {
        const struct cq_stream_message *message = &batch->messages[i];
        if (message->is_send)
            continue;
        const uint64_t what = message->tag == CLIQ_ANY_TAG ? 0 : cq_message_signature(0, message->tag).what;
        CQ_TRY(add_receipt(&list, &argument,
                           (struct cq_receipt){cq_at_address(message->buffer.address), message->buffer.bytes,
                                               what, (uint64_t)message->peer}));
        longest = cq_max(longest, message->buffer.bytes);
    }
    CQ_TRY(flush(&list));
    return argument.count ? launch_receives(&batch->queueing, &argument, longest) : CLIQ_OK;
}

/* ---- Third step: waiting for the receivers ---- */

static cliq_status finish(struct cq_batch *batch) {
    const struct cq_queueing *queueing = &batch->queueing;
    const struct cq_streams *streams = queueing->streams;
    const int rank = streams->group->rank;
    struct op_list list = {queueing};
    if (streams->plan == CQ_BY_RELAY)
        CQ_TRY(cq_relay_await(queueing));
    for (cq_ranks left = streams->plan == CQ_BY_RELAY ? 0 : receivers_of(batch); left; left &= left - 1)
        CQ_TRY(add(&list, CQ_AWAIT_TOP_CLEAR,
                   &streams->launch.board->member[rank].send_gate[cq_lowest_rank(left)], 0));
    CQ_TRY(flush(&list));

    for (size_t i = 0; i < batch->count; i++) {
        const struct cq_stream_message *message = &batch->messages[i];
        if (!message->is_send && message->staged)
            CQ_TRY(
                cq_queueing_copy(queueing, message->buffer.address, message->staged, message->buffer.bytes));
    }
    return join_streams(batch, false);
}

static void take_step(struct cq_batch *batch, cliq_status (*step)(struct cq_batch *)) {
    struct cq_visit visit;
    if (batch->status != CLIQ_OK ||
        (batch->status = cq_gpu_enter(batch->queueing.streams->gpu, &visit)) != CLIQ_OK)
        return;
    const struct cq_stream_message *first = batch->messages;
    batch->status = step(batch);
    if (batch->has_begun && (batch->status != CLIQ_OK || step == finish))
        batch->status =
            cq_queueing_end(&batch->queueing, batch->status,
                            cq_message_signature(first->buffer.bytes, first->tag < 0 ? 0 : first->tag));
    cq_gpu_leave(&visit);
}

cliq_status cq_batches_enqueue(struct cq_batch *batches, size_t count) {
    static cliq_status (*const steps[])(struct cq_batch *) = {start_sends, receive, finish};
    static pthread_mutex_t taking_several =
        PTHREAD_MUTEX_INITIALIZER; /* so that their order does not matter */
    cliq_status status = CLIQ_OK;
    if (count > 1)
        pthread_mutex_lock(&taking_several);
    for (size_t i = 0; i < count; i++)
        batches[i].is_locked = (batches[i].status = cq_streams_lock(batches[i].queueing.streams)) == CLIQ_OK;
    if (count > 1)
        pthread_mutex_unlock(&taking_several);

    for (size_t step = 0; step < CQ_COUNT_OF(steps); step++) {
        for (size_t i = 0; i < count; i++)
            take_step(&batches[i], steps[step]);
    }
    for (size_t i = 0; i < count; i++) {
        if (batches[i].is_locked)
            cq_streams_unlock(batches[i].queueing.streams);
        status = batches[i].status == CLIQ_OK ? status : batches[i].status;
    }
    return status;
}

/* ---- The watchdog's part ---- */

/* `gone` was asked before the gates were read, so a rank that did its part and then went is not blamed. */
static void judge(struct cq_group *group, cq_ranks gone, int peer, uint64_t waited, const char *call) {
    if (gone & (cq_rank_bit(peer) | cq_rank_bit(group->rank)))
        cq_raise_gone(group, gone & cq_rank_bit(peer) ? peer : group->rank, call);
    else if (waited >= group->seat.timeout)
        cq_raise_late(group, cq_rank_bit(peer), call);
}

void cq_messages_watch(struct cq_streams *streams, uint64_t now) {
    struct cq_group *group = streams->group;
    struct cq_stream_member *member = streams->board->member;
    struct cq_stream_member *own = &member[group->rank];
    cq_ranks gone = 0;
    cq_ranks sending = 0;
    for (int peer = 0; peer < group->size; peer++) {
        gone |= cq_is_gone(group, peer) ? cq_rank_bit(peer) : 0;
        sending |= *cq_gate(&member[peer].send_gate[group->rank]) & CQ_FULL ? cq_rank_bit(peer) : 0;
    }
    for (int peer = 0; peer < group->size; peer++) {
        if (cq_gate_watch(&own->send_gate[peer], now, &streams->sending_since[peer]))
            judge(group, gone, peer, now - streams->sending_since[peer], "a send on a stream");
    }
    const uint64_t receiving = cq_gate_watch(&own->receive_gate, now, &streams->receiving_since);
    const int sender = (int)cq_bits(receiving, RECEIVE_PEER_SHIFT, 6);
    if (receiving && !(sending & cq_rank_bit(sender)))
        judge(group, gone, sender, now - streams->receiving_since, "a receive on a stream");
}

bool cq_messages_open_gates(const struct cq_streams *streams, uint64_t now) {
    const struct cq_group *group = streams->group;
    struct cq_stream_member *member = streams->board->member;
    bool was_holding = false;
    for (int peer = 0; peer < group->size; peer++) {
        _Atomic uint64_t *gates[] = {cq_gate(&member[group->rank].send_gate[peer]),
                                     cq_gate(&member[peer].send_gate[group->rank])};
        const bool may_be_copying =
            !cq_has_crashed(group, peer) && now - streams->faulted_since < CQ_KERNEL_GRACE;
        for (size_t i = 0; i < CQ_COUNT_OF(gates); i++)
            was_holding |= (may_be_copying && *gates[i] & CQ_FULL) ||
                           atomic_exchange(gates[i], CQ_FAULTED) != CQ_FAULTED;
    }
    return was_holding;
}
