/* What the wire's frames mean. No length that a peer gives is trusted beyond the room that this rank has for
 * it. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/copy.h"
#include "link/wire_parts.h"

void cq_wire_finish(struct cq_wire *wire, struct cq_transfer *transfer, cliq_status status) {
    transfer->status = status;
    if (transfer->on_done) {
        wire->in_background--;
        cq_transfer_report(wire->group, wire->is_closed, transfer);
    }
    if (wire->sleepers)
        pthread_cond_broadcast(&wire->changed);
}

static struct cq_transfer *find_transfer(const struct cq_list *list, uint32_t id) {
    struct cq_node *node = list->first;
    while (node && ((struct cq_transfer *)node)->id != id)
        node = node->next;
    return (struct cq_transfer *)node;
}

/* ---- Sending ---- */

void cq_wire_start_send(struct cq_wire *wire, struct cq_transfer *send, bool is_of_call) {
    struct cq_peer *peer = cq_wire_peer(wire, send->peer);
    if (!peer) {
        cq_wire_finish(wire, send, cq_fault_check(wire->group));
        return;
    }
    struct cq_frame frame = {CQ_WHOLE, is_of_call, .tag = send->tag, .id = send->id = peer->next_id++,
                             .bytes = send->bytes};
    const uint64_t needed = peer->credit_used + send->bytes + CQ_MESSAGE_OVERHEAD;
    if (is_of_call)
        frame.call = wire->calls[wire->call_number % CQ_CALLS_REMEMBERED];
    if (send->bytes <= wire->eager_most && needed - peer->credit_returned <= wire->credit) {
        peer->credit_used = needed;
        frame.length = (uint32_t)send->bytes;
        cq_wire_post(wire, peer, frame, send->data, send);
    } else {
        frame.kind = CQ_OFFER;
        cq_append(&peer->offered, send);
        cq_wire_post(wire, peer, frame, NULL, NULL);
    }
}

/* A piece at a time, so that other frames can pass between. */
static void post_body(struct cq_wire *wire, struct cq_peer *peer, struct cq_transfer *send) {
    const size_t length = cq_min(send->bytes - send->moved, CQ_LONGEST_FRAME);
    cq_wire_post(wire, peer, (struct cq_frame){CQ_BODY, .length = (uint32_t)length, .id = send->id},
                 length ? send->data + send->moved : NULL, send);
}

void cq_wire_sent(struct cq_wire *wire, struct cq_peer *peer, struct cq_transfer *send, size_t length) {
    if ((send->moved += length) == send->bytes)
        cq_wire_finish(wire, send, CLIQ_OK);
    else
        post_body(wire, peer, send);
}

/* ---- Receiving ---- */

static void finish_receive(struct cq_wire *wire, struct cq_transfer *receive) {
    if (receive->envelope_out)
        *receive->envelope_out = receive->envelope;
    cq_wire_finish(wire, receive, receive->envelope.bytes > receive->bytes ? CLIQ_ERR_TRUNCATED : CLIQ_OK);
}

static void give_credit(struct cq_wire *wire, struct cq_peer *peer, size_t bytes) {
    peer->credit_earned += bytes + CQ_MESSAGE_OVERHEAD;
    if (peer->credit_earned - peer->credit_told >= wire->credit / 2 && !peer->outgoing.first &&
        peer->state == CQ_OPEN)
        cq_wire_post(wire, peer, (struct cq_frame){CQ_CREDIT_NOTE}, NULL, NULL);
}

static void accept_offer(struct cq_wire *wire, struct cq_peer *peer, struct cq_transfer *receive,
                         uint32_t id) {
    receive->id = id;
    cq_append(&peer->accepted, receive);
    cq_wire_post(
        wire, peer,
        (struct cq_frame){CQ_ACCEPT, .id = id, .bytes = cq_min(receive->bytes, receive->envelope.bytes)},
        NULL, NULL);
}

static void deliver(struct cq_wire *wire, cliq_message *message, struct cq_transfer *receive) {
    struct cq_peer *peer = wire->peer[message->envelope.source];
    const size_t bytes = cq_min(message->envelope.bytes, receive->bytes);
    receive->envelope = message->envelope;
    if (message->is_offer) {
        accept_offer(wire, peer, receive, message->id);
    } else {
        if (bytes)
            cq_copy(receive->data, message->data, bytes);
        finish_receive(wire, receive);
        give_credit(wire, peer, message->envelope.bytes);
    }
    free(message);
}

void cq_wire_start_receive(struct cq_wire *wire, struct cq_transfer *receive, bool is_of_call,
                           cliq_message *claimed) {
    struct cq_matching *matching = &wire->matching[is_of_call];
    cliq_message *message =
        claimed ? claimed : cq_find_unexpected(matching, receive->peer, receive->tag, true);
    if (claimed)
        cq_take_entry(&matching->claimed, claimed);
    if (message) {
        deliver(wire, message, receive);
        return;
    }
    cq_append(&matching->posted, receive);
    if (receive->peer != CLIQ_ANY_SOURCE) /* so as to see it go */
        cq_wire_peer(wire, receive->peer);
}

void cq_wire_compare_call(struct cq_wire *wire, int rank, int32_t tag, struct cq_signature theirs) {
    const uint32_t age = (wire->call_number - (uint32_t)tag) & INT32_MAX;
    const struct cq_signature own = wire->calls[(uint32_t)tag % CQ_CALLS_REMEMBERED];
    if (age < CQ_CALLS_REMEMBERED && !cq_signatures_equal(own, theirs))
        cq_raise_named_mismatch(wire->group, cq_phrase("collective %" PRId32, tag - 1).text, wire->rank, own,
                                rank, theirs);
}

void cq_wire_refuse_frame(struct cq_wire *wire, const struct cq_peer *peer) {
    cq_wire_raise_own(wire, CQ_FAIL(CLIQ_ERR_SYSTEM, "rank %d sent a frame of kind %u that makes no sense",
                                    peer->rank, peer->frame.kind));
}

void cq_wire_store(struct cq_wire *wire, struct cq_peer *peer, cliq_envelope envelope) {
    const struct cq_frame *frame = &peer->frame;
    if (!(peer->storing = malloc(sizeof *peer->storing + frame->length))) {
        cq_wire_raise_own(wire, cq_fail_memory("a message"));
        return;
    }
    *peer->storing = (cliq_message){
        .envelope = envelope, .is_offer = frame->kind == CQ_OFFER, .id = frame->id, .call = frame->call};
    peer->target = peer->storing->data;
    peer->room = frame->length;
}

static void fill(struct cq_peer *peer, struct cq_transfer *receive) {
    peer->filling = receive;
    peer->room = cq_min(peer->frame.length, receive->bytes - receive->moved);
    peer->target = peer->room ? receive->data + receive->moved : NULL;
    receive->moved += peer->room;
}

static void begin_message(struct cq_wire *wire, struct cq_peer *peer) {
    const struct cq_frame *frame = &peer->frame;
    const cliq_envelope envelope = {peer->rank, frame->tag, frame->bytes};
    if (frame->is_of_call) {
        wire->heard[peer->rank] = (struct cq_diary_series){(uint64_t)frame->tag, frame->call};
        cq_wire_compare_call(wire, peer->rank, frame->tag, frame->call);
    }
    if (cq_fault(wire->group))
        return;
    struct cq_transfer *receive =
        frame->kind == CQ_WHOLE ? cq_take_posted(&wire->matching[frame->is_of_call], &envelope) : NULL;
    if (receive) {
        receive->envelope = envelope;
        fill(peer, receive);
    } else {
        cq_wire_store(wire, peer, envelope);
    }
}

static bool makes_sense(const struct cq_wire *wire, const struct cq_frame *frame) {
    if (frame->kind < CQ_WHOLE || frame->kind > CQ_NOTICES_TAKEN || frame->is_of_call > 1 || frame->tag < 0)
        return false;
    switch (frame->kind) {
    case CQ_WHOLE: return frame->length == frame->bytes && frame->length <= wire->eager_most;
    case CQ_BODY:
    case CQ_WRITE_HERE:
    case CQ_ANSWER: return frame->length <= CQ_LONGEST_FRAME;
    case CQ_FAULT_NOTE: return frame->length == sizeof(cliq_fault);
    case CQ_CRASH_NOTE: return frame->length == 0 && frame->tag < wire->size;
    case CQ_READ: return frame->length == 0 && frame->operand <= CQ_LONGEST_FRAME;
    case CQ_SIGNAL_NOTE: return frame->length == 0 && frame->tag < CLIQ_WIN_CHANNELS;
    default: return frame->length == 0;
    }
}

void cq_wire_begin_frame(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_frame *frame = &peer->frame;
    struct cq_transfer *receive;
    if (!makes_sense(wire, frame)) {
        cq_wire_refuse_frame(wire, peer);
        return;
    }
    peer->credit_returned = frame->credit;
    if (frame->kind == CQ_FAREWELL)
        peer->farewell = frame->tag ? CQ_LEFT : CQ_EXITED;
    if (wire->is_closed || cq_fault(wire->group))
        return;
    if (frame->kind == CQ_WHOLE || frame->kind == CQ_OFFER)
        begin_message(wire, peer);
    else if (frame->kind >= CQ_WRITE_HERE)
        cq_wire_begin_access_frame(wire, peer);
    else if (frame->kind == CQ_FAULT_NOTE)
        cq_wire_store(wire, peer, (cliq_envelope){0});
    else if (frame->kind == CQ_BODY && (receive = find_transfer(&peer->accepted, frame->id)))
        fill(peer, receive);
    else if (frame->kind == CQ_BODY)
        cq_wire_refuse_frame(wire, peer);
}

/* A receive may have been posted, or a call begun, while the message was coming. */
static void end_stored_message(struct cq_wire *wire, const struct cq_peer *peer, cliq_message *message) {
    struct cq_matching *matching = &wire->matching[peer->frame.is_of_call];
    if (peer->frame.is_of_call)
        cq_wire_compare_call(wire, peer->rank, message->envelope.tag, message->call);
    struct cq_transfer *receive = cq_fault(wire->group) ? NULL : cq_take_posted(matching, &message->envelope);
    if (receive) {
        deliver(wire, message, receive);
        return;
    }
    cq_append(&matching->unexpected, message);
    if (wire->sleepers) /* one may be probing */
        pthread_cond_broadcast(&wire->changed);
}

static void hear_accept(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_transfer *send = find_transfer(&peer->offered, peer->frame.id);
    if (!send) {
        cq_wire_refuse_frame(wire, peer);
        return;
    }
    cq_take_entry(&peer->offered, send);
    send->bytes = cq_min(send->bytes, peer->frame.bytes);
    post_body(wire, peer, send);
}

void cq_wire_end_frame(struct cq_wire *wire, struct cq_peer *peer) {
    const struct cq_frame *frame = &peer->frame;
    struct cq_transfer *receive = peer->filling;
    cliq_message *message = peer->storing;
    peer->filling = NULL;
    peer->storing = NULL;
    if (frame->kind >= CQ_WRITE_HERE) {
        if (!wire->is_closed && !cq_fault(wire->group))
            cq_wire_end_access_frame(wire, peer, message);
        free(message);
    } else if (message && frame->kind == CQ_FAULT_NOTE) {
        cq_wire_adopt_fault(wire, message->data);
        free(message);
    } else if (message) {
        end_stored_message(wire, peer, message);
    } else if (receive && frame->kind == CQ_WHOLE) {
        finish_receive(wire, receive);
        give_credit(wire, peer, frame->length);
    } else if (receive && receive->moved == cq_min(receive->bytes, receive->envelope.bytes)) {
        cq_take_entry(&peer->accepted, receive);
        finish_receive(wire, receive);
    } else if (wire->is_closed || cq_fault(wire->group)) {
        return;
    } else if (frame->kind == CQ_ACCEPT) {
        hear_accept(wire, peer);
    } else if (frame->kind == CQ_STILL_IN) {
        cq_wire_compare_call(wire, peer->rank, frame->tag, frame->call);
    } else if (frame->kind == CQ_CRASH_NOTE &&
               (!wire->peer[frame->tag] || wire->peer[frame->tag]->state != CQ_OPEN)) {
        cq_wire_note_absence(wire, frame->tag, CQ_CRASHED); /* an open line may still hold what it sent */
    }
}
