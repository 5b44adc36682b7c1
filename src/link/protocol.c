#include "link/protocol.h"

#include <stdlib.h>

#include "base/copy.h"
#include "base/shared.h"
#include "boot/fault.h"

enum kind {
    NEW,    /* a send that has yet to choose between the next two */
    WHOLE,  /* starts a message that is sent at once */
    OFFER,  /* announces one that is not */
    ACCEPT, /* asks for an offer's body, or as much of it as fits */
    BODY,   /* starts that */
    MORE,   /* continues a WHOLE or a BODY */
    READ,   /* instead of ACCEPT: how much of a lent body is still to be read */
};

/* Of a lent body, read in one go under the lock. */
#define BORROWED_PIECE CQ_MIB

/* ---- Ending ---- */

static void report_done(struct cq_messages *messages, struct cq_transfer *transfer) {
    messages->in_background--;
    cq_transfer_report(messages->group, messages->is_closed, transfer);
}

CQ_INLINE void finish(struct cq_messages *messages, struct cq_transfer *transfer, cliq_status status) {
    transfer->status = status;
    if (transfer->on_done)
        report_done(messages, transfer);
}

CQ_INLINE void finish_receive(struct cq_messages *messages, struct cq_transfer *transfer) {
    if (transfer->envelope_out)
        *transfer->envelope_out = transfer->envelope;
    finish(messages, transfer, transfer->envelope.bytes > transfer->bytes ? CLIQ_ERR_TRUNCATED : CLIQ_OK);
}

static void fail_list(struct cq_messages *messages, struct cq_list *list, cliq_status status) {
    for (struct cq_transfer *transfer; (transfer = cq_take_first(list));)
        finish(messages, transfer, status);
}

void cq_protocol_fail_all(struct cq_messages *messages, cliq_status status) {
    for (int rank = 0; rank < messages->group->size; rank++) {
        struct cq_channel *channel = &messages->channels[rank];
        fail_list(messages, &channel->to_write, status);
        fail_list(messages, &channel->offered, status);
        fail_list(messages, &channel->to_accept, status);
        fail_list(messages, &channel->accepted, status);
        if (channel->filling)
            finish(messages, channel->filling, status);
        channel->filling = NULL;
        channel->storing = NULL;
    }
    fail_list(messages, &messages->matching.posted, status);
    cq_matching_drop_messages(&messages->matching);
    messages->writing = 0;
}

void cq_protocol_cancel(struct cq_messages *messages, struct cq_transfer *transfer) {
    if (cq_take_entry(&messages->matching.posted, transfer))
        finish(messages, transfer, CLIQ_ERR_CANCELLED);
}

/* A peer would wait for the message that this rank cannot carry, so this is a fault. */
static void raise_local_failure(struct cq_messages *messages, cliq_status status) {
    const int rank = messages->group->rank;
    cq_raise(messages->group, status, rank, 0, "rank %d could not carry a message: %s", rank, cq_error());
}

/* ---- Writing ---- */

/* A ring gets its pages when it is first used; until then the receiver does not look at it. */
static bool connect_ring(struct cq_messages *messages, int rank) {
    const struct cq_ring *ring = &messages->channels[rank].out;
    const cliq_status status =
        cq_shared_commit(messages->fd, (size_t)(ring->data - messages->memory), messages->ring_bytes);
    if (status != CLIQ_OK) {
        raise_local_failure(messages, status);
        return false;
    }
    messages->connected |= cq_rank_bit(rank);
    atomic_fetch_or(&cq_member(messages->group, rank)->senders, cq_rank_bit(messages->group->rank));
    return true;
}

CQ_INLINE bool take_credit(const struct cq_messages *messages, struct cq_channel *channel, size_t bytes) {
    const uint64_t needed = channel->credit_used + bytes + CQ_MESSAGE_OVERHEAD;
    if (bytes > messages->eager_most)
        return false;
    if (needed - channel->credit_seen > messages->credit)
        channel->credit_seen = atomic_load_explicit(&channel->out.read->credit, memory_order_relaxed);
    if (needed - channel->credit_seen > messages->credit)
        return false;
    channel->credit_used = needed;
    return true;
}

static size_t write_offer(const struct cq_messages *messages, struct cq_channel *channel) {
    const struct cq_transfer *send = (struct cq_transfer *)channel->to_write.first;
    struct cq_loan loan = {0};
    /* The kernel's copy cannot bypass the cache. */
    if (messages->lends && send->bytes > messages->eager_most && send->bytes < messages->stream_from)
        loan = (struct cq_loan){send->data, sched_getcpu()};
    if (!cq_ring_write(&channel->out, (struct cq_label){.kind = OFFER, .tag = send->tag, .id = send->id},
                       send->bytes, (const char *)&loan, &(size_t){sizeof loan}))
        return 0;
    cq_append(&channel->offered, cq_take_first(&channel->to_write));
    return CQ_LINE;
}

/* Writes the next cell of the first send; returns the room that this took, or 0. */
CQ_INLINE size_t write_send(struct cq_messages *messages, struct cq_channel *channel) {
    struct cq_transfer *send = (struct cq_transfer *)channel->to_write.first;
    if (send->next_kind == NEW) {
        send->next_kind = take_credit(messages, channel, send->bytes) ? WHOLE : OFFER;
        send->id = channel->next_id++;
    }
    if (send->next_kind == OFFER)
        return write_offer(messages, channel);
    /* Pieces let the receiver copy out while the sender copies in. */
    const size_t piece = cq_min(cq_max(send->bytes / 4, 4 * CQ_KIB), channel->out.data_bytes / 8);
    size_t length = cq_min(send->bytes - send->moved, piece);
    const struct cq_label label = {.kind = send->next_kind, .tag = send->tag, .id = send->id};
    if (!cq_ring_write(&channel->out, label, send->bytes, length ? send->data + send->moved : NULL, &length))
        return 0;

    send->moved += length;
    if (send->moved == send->bytes)
        finish(messages, cq_take_first(&channel->to_write), CLIQ_OK);
    else
        send->next_kind = MORE;
    return length + CQ_LINE;
}

static size_t write_accept(struct cq_channel *channel) {
    const struct cq_transfer *receive = (struct cq_transfer *)channel->to_accept.first;
    if (!cq_ring_write(&channel->out, (struct cq_label){.kind = ACCEPT, .id = receive->id},
                       cq_min(receive->bytes, receive->envelope.bytes), NULL, &(size_t){0}))
        return 0;
    cq_append(&channel->accepted, cq_take_first(&channel->to_accept));
    return CQ_LINE;
}

/* Tells the sender of each piece, so that its deadline does not count the reading. */
static size_t borrow(struct cq_messages *messages, int rank) {
    struct cq_channel *channel = &messages->channels[rank];
    struct cq_transfer *receive = (struct cq_transfer *)channel->to_accept.first;
    const size_t wanted = cq_min(receive->bytes, receive->envelope.bytes);
    const size_t length = cq_min(wanted - receive->moved, BORROWED_PIECE);
    if (length && !cq_remote_read(messages->remote, rank, receive->data + receive->moved,
                                  receive->borrowed + receive->moved, length)) {
        receive->borrowed = NULL;
        receive->moved = 0;
        return write_accept(channel);
    }
    receive->moved += length;
    atomic_thread_fence(memory_order_seq_cst);
    if (cq_fault(messages->group) || cq_is_gone(messages->group, rank) ||
        !cq_ring_write(&channel->out, (struct cq_label){.kind = READ, .id = receive->id},
                       wanted - receive->moved, NULL, &(size_t){0}))
        return 0;
    if (receive->moved == wanted)
        finish_receive(messages, cq_take_first(&channel->to_accept));
    return length + CQ_LINE;
}

CQ_INLINE bool write_channel(struct cq_messages *messages, int rank) {
    struct cq_channel *channel = &messages->channels[rank];
    if (CQ_UNLIKELY(!(messages->connected & cq_rank_bit(rank))) && !connect_ring(messages, rank))
        return false;
    size_t written = 0;
    while (written < channel->out.data_bytes && (channel->to_accept.first || channel->to_write.first)) {
        const struct cq_transfer *receive = (struct cq_transfer *)channel->to_accept.first;
        const size_t room = !receive            ? write_send(messages, channel)
                            : receive->borrowed ? borrow(messages, rank)
                                                : write_accept(channel);
        if (room == 0)
            break;
        written += room;
        channel->blocked_since = 0;
        cq_bell_ring(&cq_member(messages->group, rank)->bell);
    }
    if (channel->to_accept.first || channel->to_write.first)
        messages->writing |= cq_rank_bit(rank);
    else
        messages->writing &= ~cq_rank_bit(rank);
    return written > 0;
}

void cq_protocol_send(struct cq_messages *messages, struct cq_transfer *transfer) {
    cq_append(&messages->channels[transfer->peer].to_write, transfer);
    write_channel(messages, transfer->peer);
}

/* ---- Matching ---- */

static void take_offer(struct cq_messages *messages, struct cq_transfer *receive,
                       const cliq_envelope *envelope, uint32_t id, struct cq_loan loan) {
    receive->envelope = *envelope;
    receive->id = id;
    /* On two processors the ring's two copies run side by side, and beat the kernel's one. */
    receive->borrowed = loan.data && loan.processor == sched_getcpu() ? loan.data : NULL;
    cq_append(&messages->channels[envelope->source].to_accept, receive);
    if (receive->borrowed) /* left to whoever waits, so that a call in the background returns at once */
        messages->writing |= cq_rank_bit(envelope->source);
    else
        write_channel(messages, envelope->source);
}

CQ_INLINE void take_whole(struct cq_messages *messages, struct cq_transfer *receive,
                          const cliq_envelope *envelope) {
    receive->envelope = *envelope;
    _Atomic uint64_t *credit = &messages->channels[envelope->source].in.read->credit;
    atomic_store_explicit(
        credit, atomic_load_explicit(credit, memory_order_relaxed) + envelope->bytes + CQ_MESSAGE_OVERHEAD,
        memory_order_relaxed);
}

CQ_INLINE void fill(const struct cq_messages *messages, struct cq_transfer *receive, const char *data,
                    size_t length) {
    length = cq_min(length, receive->bytes - receive->moved);
    if (length && receive->envelope.bytes >= messages->stream_from)
        messages->stream(receive->data + receive->moved, data, length);
    else if (length)
        cq_copy(receive->data + receive->moved, data, length);
    receive->moved += length;
}

void cq_protocol_receive(struct cq_messages *messages, struct cq_transfer *transfer, cliq_message *claimed) {
    cliq_message *message =
        claimed ? claimed : cq_find_unexpected(&messages->matching, transfer->peer, transfer->tag, true);
    if (!message) {
        cq_append(&messages->matching.posted, transfer);
        return;
    }
    if (claimed)
        cq_take_entry(&messages->matching.claimed, claimed);
    if (message->is_offer) {
        take_offer(messages, transfer, &message->envelope, message->id, message->loan);
        free(message);
        return;
    }
    struct cq_channel *channel = &messages->channels[message->envelope.source];
    take_whole(messages, transfer, &message->envelope);
    fill(messages, transfer, message->data, message->arrived);
    if (channel->storing == message) {
        channel->storing = NULL;
        channel->filling = transfer;
    } else {
        finish_receive(messages, transfer);
    }
    free(message);
}

/* ---- Reading ---- */

CQ_INLINE bool read_head(struct cq_messages *messages, int rank, const struct cq_cell *cell) {
    struct cq_channel *channel = &messages->channels[rank];
    const cliq_envelope envelope = {rank, cell->label.tag, cell->bytes};
    const bool is_offer = cell->label.kind == OFFER;
    struct cq_transfer *receive = cq_take_posted(&messages->matching, &envelope);
    cliq_message *message = NULL;
    struct cq_loan loan = {0};
    if (is_offer)
        memcpy(&loan, cell->data, sizeof loan);
    if (receive && is_offer) {
        take_offer(messages, receive, &envelope, cell->label.id, loan);
    } else if (receive) {
        take_whole(messages, receive, &envelope);
    } else if ((message = malloc(sizeof *message + (is_offer ? 0 : envelope.bytes)))) {
        *message =
            (cliq_message){.envelope = envelope, .is_offer = is_offer, .id = cell->label.id, .loan = loan};
        cq_append(&messages->matching.unexpected, message);
    } else {
        raise_local_failure(messages, cq_fail_memory("a message"));
        return false;
    }
    if (!is_offer) {
        channel->filling = receive;
        channel->storing = message;
        channel->still_to_come = envelope.bytes;
    }
    return true;
}

CQ_INLINE void read_data(struct cq_messages *messages, struct cq_channel *channel,
                         const struct cq_cell *cell) {
    const size_t length = cq_min(cell->label.length, channel->still_to_come);
    const char *data = cq_ring_data(&channel->in, cell);
    if (channel->filling) {
        fill(messages, channel->filling, data, length);
    } else if (channel->storing) {
        cq_copy(channel->storing->data + channel->storing->arrived, data, length);
        channel->storing->arrived += length;
    }
    if ((channel->still_to_come -= length) > 0)
        return;
    if (channel->filling)
        finish_receive(messages, channel->filling);
    channel->filling = NULL;
    channel->storing = NULL;
}

static void read_answer(struct cq_messages *messages, int rank, const struct cq_cell *cell) {
    struct cq_channel *channel = &messages->channels[rank];
    for (struct cq_node *previous = NULL, *node = channel->offered.first; node;
         previous = node, node = node->next) {
        struct cq_transfer *send = (struct cq_transfer *)node;
        if (send->id != cell->label.id)
            continue;
        channel->blocked_since = 0;
        if (cell->label.kind == ACCEPT) {
            send->bytes = cq_min(send->bytes, cell->bytes);
            send->next_kind = BODY;
            cq_append(&channel->to_write, cq_take_after(&channel->offered, previous));
            messages->writing |= cq_rank_bit(rank);
        } else if (cell->bytes == 0) {
            finish(messages, cq_take_after(&channel->offered, previous), CLIQ_OK);
        }
        return;
    }
}

CQ_INLINE bool read_channel(struct cq_messages *messages, int rank, const struct cq_transfer *goal) {
    struct cq_channel *channel = &messages->channels[rank];
    size_t room = 0;
    for (const struct cq_cell *cell; room < channel->in.data_bytes && (cell = cq_ring_peek(&channel->in));) {
        const unsigned kind = cell->label.kind;
        if ((kind == WHOLE || kind == OFFER) && !read_head(messages, rank, cell))
            break;
        if (kind == BODY) {
            channel->filling = cq_take_first(&channel->accepted);
            channel->still_to_come = cell->bytes;
        }
        if (kind == ACCEPT || kind == READ)
            read_answer(messages, rank, cell);
        else if (kind != OFFER)
            read_data(messages, channel, cell);
        room += (size_t)cell->label.length + CQ_LINE;
        cq_ring_release(&channel->in, cell);
        if (goal && goal->status != CLIQ_PENDING)
            break; /* the next message may yet get a receive, which saves storing it */
    }
    if (room)
        cq_bell_ring(&cq_member(messages->group, rank)->bell);
    return room > 0;
}

bool cq_protocol_move(struct cq_messages *messages, const struct cq_transfer *goal) {
    struct cq_member *own = cq_member(messages->group, messages->group->rank);
    const cq_ranks senders = atomic_load_explicit(&own->senders, memory_order_acquire);
    const cq_ranks later = senders & ~cq_all_ranks(messages->last_read + 1);
    const cq_ranks turns[] = {later, senders & ~later};
    bool moved = false;
    for (size_t turn = 0; turn < CQ_COUNT_OF(turns); turn++) {
        for (cq_ranks left = turns[turn]; left && !(goal && goal->status != CLIQ_PENDING); left &= left - 1) {
            if (read_channel(messages, cq_lowest_rank(left), goal)) {
                messages->last_read = cq_lowest_rank(left);
                moved = true;
            }
        }
    }
    for (cq_ranks left = messages->writing; left; left &= left - 1)
        moved |= write_channel(messages, cq_lowest_rank(left));
    return moved;
}
