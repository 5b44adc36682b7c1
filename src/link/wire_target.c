/* One-sided operations on the wire, at the rank whose window they reach. Every range is checked again here.
 */
#include <stdlib.h>

#include "link/wire_parts.h"

struct notice {
    struct cq_node node;
    int from;
    uint32_t value;
};

static struct cq_exposure *find_exposure(const struct cq_wire *wire, uint32_t id) {
    struct cq_exposure *exposure = wire->exposures;
    while (exposure && exposure->id != id)
        exposure = exposure->next_on_wire;
    return exposure;
}

/* The frame's window, or NULL after a fault. */
static struct cq_exposure *find_range(struct cq_wire *wire, const struct cq_peer *peer, uint64_t bytes) {
    struct cq_exposure *exposure = find_exposure(wire, peer->frame.id);
    if (!exposure) {
        cq_raise_window_freed(wire->group, wire->rank);
        return NULL;
    }
    const size_t room = cq_own_part(exposure)->bytes;
    if (bytes <= room && peer->frame.bytes <= room - bytes)
        return exposure;
    cq_wire_refuse_frame(wire, peer);
    return NULL;
}

/* ---- Frames ---- */

void cq_wire_begin_access_frame(struct cq_wire *wire, struct cq_peer *peer) {
    const struct cq_frame *frame = &peer->frame;
    const struct cq_question *question = (struct cq_question *)peer->questions.first;
    if (frame->kind == CQ_ANSWER && (!question || question->bytes != frame->length)) {
        cq_wire_refuse_frame(wire, peer);
    } else if (frame->kind == CQ_ANSWER) {
        peer->target = question->answer;
        peer->room = question->bytes;
    } else if (frame->kind == CQ_WRITE_HERE && (peer->writing_to = find_range(wire, peer, frame->length))) {
        const struct cq_part *part = cq_own_part(peer->writing_to);
        if (part->is_on_device) {
            cq_wire_store(wire, peer, (cliq_envelope){0});
        } else {
            peer->target = part->address + frame->bytes;
            peer->room = frame->length;
        }
    }
}

static void answer_read(struct cq_wire *wire, struct cq_peer *peer) {
    const size_t bytes = peer->frame.operand;
    const struct cq_exposure *exposure = bytes ? find_range(wire, peer, bytes) : NULL;
    struct cq_outgoing *answer =
        bytes && !exposure
            ? NULL
            : cq_wire_make_frame(wire, (struct cq_frame){CQ_ANSWER, .length = (uint32_t)bytes});
    if (answer && (!exposure || cq_parts_copy(&exposure->parts, wire->group->rank,
                                              &(struct cq_piece){answer->kept, bytes, peer->frame.bytes}, 1,
                                              false) == CLIQ_OK))
        cq_wire_queue(wire, peer, answer);
    else
        free(answer);
}

static void answer_atomic(struct cq_wire *wire, struct cq_peer *peer) {
    const struct cq_frame *frame = &peer->frame;
    uint64_t word = frame->operand;
    const struct cq_exposure *exposure = find_range(wire, peer, sizeof word);
    if (exposure && ((uintptr_t)cq_own_part(exposure)->address + frame->bytes) % sizeof word)
        cq_wire_refuse_frame(wire, peer);
    else if (exposure && cq_parts_update(&exposure->parts, wire->group->rank, frame->bytes,
                                         frame->kind == CQ_ADD, &word) == CLIQ_OK)
        cq_wire_post(wire, peer, (struct cq_frame){CQ_ANSWER, .length = sizeof word}, &word, NULL);
}

static void hear_answer(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_question *question = cq_take_first(&peer->questions);
    peer->bytes_asked -= question->bytes + CQ_MESSAGE_OVERHEAD;
    cq_wire_advance_access(wire, peer, question->access);
    free(question);
}

/* Nobody can wait for one on a window that has gone. */
static void hear_signal(struct cq_wire *wire, const struct cq_peer *peer) {
    struct cq_exposure *exposure = find_exposure(wire, peer->frame.id);
    if (!exposure)
        return;
    if (!exposure->signals)
        exposure->signals = (uint64_t **)calloc((size_t)wire->size, sizeof *exposure->signals);
    if (exposure->signals && !exposure->signals[peer->rank])
        exposure->signals[peer->rank] = calloc(CLIQ_WIN_CHANNELS, sizeof **exposure->signals);
    if (exposure->signals && exposure->signals[peer->rank])
        exposure->signals[peer->rank][peer->frame.tag]++;
    else
        cq_wire_raise_own(wire, cq_fail_memory("a signal"));
    if (wire->sleepers)
        pthread_cond_broadcast(&wire->changed);
}

void cq_wire_hear_notice(struct cq_wire *wire, struct cq_peer *peer, uint32_t value) {
    if (wire->is_closed || cq_fault(wire->group)) /* its put may have been dropped */
        return;
    struct notice *notice = malloc(sizeof *notice);
    if (!notice) {
        cq_wire_raise_own(wire, cq_fail_memory("a notice"));
        return;
    }
    *notice = (struct notice){.from = peer->rank, value};
    cq_append(&wire->notices, notice);
    cq_bell_ring(&cq_member(wire->group, wire->group->rank)->bell);
}

void cq_wire_end_access_frame(struct cq_wire *wire, struct cq_peer *peer, cliq_message *stored) {
    const struct cq_frame *frame = &peer->frame;
    switch (frame->kind) {
    case CQ_WRITE_HERE:
        if (stored && peer->writing_to)
            cq_parts_copy(&peer->writing_to->parts, wire->group->rank,
                          &(struct cq_piece){stored->data, frame->length, frame->bytes}, 1, true);
        peer->writing_to = NULL;
        break;
    case CQ_READ: answer_read(wire, peer); break;
    case CQ_ADD:
    case CQ_SWAP: answer_atomic(wire, peer); break;
    case CQ_ANSWER: hear_answer(wire, peer); break;
    case CQ_SIGNAL_NOTE: hear_signal(wire, peer); break;
    case CQ_NOTICE_NOTE: cq_wire_hear_notice(wire, peer, (uint32_t)frame->operand); break;
    default: peer->notices_out -= cq_min(peer->notices_out, CQ_MOST_NOTICES / 2);
    }
    if (peer->to_issue.first)
        cq_wire_write(wire, peer);
}

/* ---- The rank's own calls. These take the lock. ---- */

void cq_wire_expose(struct cq_wire *wire, struct cq_exposure *exposure) {
    pthread_mutex_lock(&wire->lock);
    exposure->next_on_wire = wire->exposures;
    wire->exposures = exposure;
    pthread_mutex_unlock(&wire->lock);
}

void cq_wire_withdraw(struct cq_wire *wire, struct cq_exposure *exposure) {
    pthread_mutex_lock(&wire->lock);
    struct cq_exposure **link = &wire->exposures;
    while (*link && *link != exposure)
        link = &(*link)->next_on_wire;
    if (*link)
        *link = exposure->next_on_wire;
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        if (peer->writing_to == exposure) {
            peer->writing_to = NULL;
            peer->room = 0;
        }
        for (int rail = 0; rail < CQ_MOST_RAILS; rail++)
            peer->probe[rail].exposure =
                peer->probe[rail].exposure == exposure ? NULL : peer->probe[rail].exposure;
    }
    for (int rank = 0; exposure->signals && rank < wire->size; rank++)
        free(exposure->signals[rank]);
    free((void *)exposure->signals);
    exposure->signals = NULL;
    pthread_mutex_unlock(&wire->lock);
}

static uint64_t *waiting_signals(const struct cq_vigil *vigil) {
    const struct cq_exposure *exposure = vigil->context;
    uint64_t *counts = exposure->signals ? exposure->signals[vigil->from] : NULL;
    return counts && counts[vigil->tag] ? &counts[vigil->tag] : NULL;
}

static bool check_signal(struct cq_wire *wire, const struct cq_vigil *vigil) {
    return cq_wire_check_open(wire) != CLIQ_OK || waiting_signals(vigil) ||
           !cq_wire_check_source(wire, vigil->from, vigil->is_patient, "wait_signal");
}

cliq_status cq_wire_await_signal(struct cq_wire *wire, const struct cq_access *wait, uint64_t span,
                                 bool is_patient) {
    const struct cq_vigil vigil = {check_signal,     {NULL},     wait->transfer.peer,
                                   (int)wait->label, is_patient, wait->exposure};
    pthread_mutex_lock(&wire->lock);
    if (!wire->is_closed)
        cq_wire_peer(wire, vigil.from);
    cq_wire_keep_vigil(wire, &vigil, span);
    const cliq_status status = cq_wire_check_open(wire);
    uint64_t *count = status == CLIQ_OK ? waiting_signals(&vigil) : NULL;
    if (count)
        --*count;
    pthread_mutex_unlock(&wire->lock);
    return status == CLIQ_OK && !count ? CLIQ_PENDING : status;
}

bool cq_wire_take_notice(struct cq_wire *wire, int *from, uint32_t *value) {
    pthread_mutex_lock(&wire->lock);
    if (!wire->notices.first && !wire->is_closed)
        cq_wire_serve(wire);
    struct notice *notice = cq_take_first(&wire->notices);
    if (notice) {
        struct cq_peer *peer = wire->peer[ *from = notice->from];
        *value = notice->value;
        if (++peer->notices_taken % (CQ_MOST_NOTICES / 2) == 0 && peer->state == CQ_OPEN)
            cq_wire_post(wire, peer, (struct cq_frame){CQ_NOTICES_TAKEN}, NULL, NULL);
    }
    pthread_mutex_unlock(&wire->lock);
    free(notice);
    return notice != NULL;
}
