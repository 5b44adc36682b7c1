/* One-sided operations on the wire, at the rank that makes them. Those for one peer are issued in order: as
 * RDMA work where both cards know the memory, and else as frames for the peer's wire to carry out.
 *
 * Invariant: a signal or a notice is issued on the first rail, or on the socket, behind all earlier puts
 * there, and only once those on other rails have landed. So it implies them all. */
#include <stdlib.h>

#include "link/wire_parts.h"

/* Answers wait in the peer's heap, so only this much is asked for at a time. */
#define MOST_ASKED (4 * (size_t)CQ_LONGEST_FRAME)
/* A rail gets this much before the next has its turn. */
#define STRIPE (256 * CQ_KIB)

static void finish_if_done(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    if (access->is_issued && access->unfinished == 0 && cq_take_entry(&peer->issued, access))
        cq_wire_finish(wire, &access->transfer, CLIQ_OK);
}

void cq_wire_advance_access(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    peer->accessing_since = 0;
    access->unfinished--;
    finish_if_done(wire, peer, access);
}

/* ---- Issuing. Each step returns 0 or false if it has to wait. ---- */

static bool post_frame(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access,
                       struct cq_frame frame, const char *data) {
    frame.id = access->exposure->id;
    const bool is_posted = cq_wire_post_for_access(wire, peer, frame, data, access);
    access->unfinished += is_posted;
    return is_posted;
}

static bool ask(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access, struct cq_frame frame,
                char *answer, size_t bytes) {
    if (peer->bytes_asked >= MOST_ASKED)
        return false;
    struct cq_question *question = malloc(sizeof *question);
    if (!question) {
        cq_wire_raise_own(wire, cq_fail_memory("a one-sided operation"));
        return false;
    }
    *question = (struct cq_question){.access = access, answer, bytes};
    cq_append(&peer->questions, question);
    peer->bytes_asked += bytes + CQ_MESSAGE_OVERHEAD;
    access->unfinished++;
    frame.id = access->exposure ? access->exposure->id : 0;
    cq_wire_post(wire, peer, frame, NULL, NULL);
    return true;
}

static size_t move_by_frame(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access, char *data,
                            size_t bytes, size_t offset) {
    bytes = cq_min(bytes, CQ_LONGEST_FRAME);
    if (access->kind == CQ_GET)
        return ask(wire, peer, access, (struct cq_frame){CQ_READ, .bytes = offset, .operand = bytes}, data,
                   bytes)
                   ? bytes
                   : 0;
    peer->has_framed_puts = true;
    return post_frame(wire, peer, access,
                      (struct cq_frame){CQ_WRITE_HERE, .length = (uint32_t)bytes, .bytes = offset}, data)
               ? bytes
               : 0;
}

static size_t stage(struct cq_peer *peer, int rail, const struct cq_work *work) {
    const size_t bytes = cq_rail_stage(peer->rail[rail], work);
    if (bytes && work->owner)
        ((struct cq_access *)work->owner)->unfinished++;
    return bytes;
}

/* A short put stays on the lowest rail, where its signal can go with it. */
static unsigned choose_rail(struct cq_peer *peer, const struct cq_access *access, unsigned rails) {
    if (access->transfer.bytes <= STRIPE)
        return (unsigned)__builtin_ctz(rails);
    while (!(rails >> peer->striped / STRIPE % CQ_MOST_RAILS & 1))
        peer->striped = (peer->striped / STRIPE + 1) * STRIPE;
    return peer->striped / STRIPE % CQ_MOST_RAILS;
}

static size_t move(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    const struct cq_piece *piece = &access->pieces[access->piece];
    const struct cq_far_part *far = peer->rails > 0 ? &access->exposure->far[peer->rank] : NULL;
    const unsigned known = far ? far->rails & ((1U << peer->rails) - 1) : 0;
    const unsigned direct = cq_direct_rails(access->exposure, wire->rank, peer->rank, piece) & known;
    char *data = piece->data + access->at;
    const size_t offset = piece->offset + access->at;
    if (!known)
        return move_by_frame(wire, peer, access, data, piece->bytes - access->at, offset);

    const unsigned rail = direct ? choose_rail(peer, access, direct) : (unsigned)__builtin_ctz(known);
    const bool is_put = access->kind == CQ_PUT;
    const struct cq_work work = {is_put ? CQ_RDMA_WRITE : CQ_RDMA_READ,
                                 data,
                                 cq_min(piece->bytes - access->at, direct & (direct - 1) ? STRIPE : SIZE_MAX),
                                 direct ? &piece->home->registration.local_key[rail] : NULL,
                                 piece->is_on_device,
                                 far->address + offset,
                                 far->key[rail],
                                 .owner = direct || !is_put ? access : NULL};
    const size_t bytes = stage(peer, (int)rail, &work);
    peer->striped += bytes;
    if (bytes && is_put)
        peer->written_rails |= 1U << rail;
    if (bytes && is_put && far->is_on_device)
        peer->probe[rail] = (struct cq_probe){access->exposure, work.address};
    return bytes;
}

/* A write to a GPU may linger on the bus after it has completed, until a read from there pushes it in. */
static bool read_back(struct cq_peer *peer, int rail, struct cq_access *owner) {
    struct cq_probe *probe = &peer->probe[rail];
    const struct cq_work work = {CQ_RDMA_READ, .bytes = 1, .address = probe->address,
                                 probe->exposure->far[peer->rank].key[rail], .owner = owner};
    if (!stage(peer, rail, &work))
        return false;
    probe->exposure = NULL;
    return true;
}

/* Holds the access, and so those behind it, until the puts on these rails have landed. */
static bool await_landing(struct cq_peer *peer, struct cq_access *access, unsigned rails) {
    for (int rail = 0; rail < peer->rails; rail++) {
        if (!((peer->written_rails & rails) >> rail & 1))
            continue;
        if (peer->probe[rail].exposure) {
            if (!read_back(peer, rail, access))
                return false;
        } else if (cq_rail_stage_marker(peer->rail[rail], access)) {
            access->unfinished++;
        } else {
            return false;
        }
        peer->written_rails &= ~(1U << rail);
        access->has_asked = true;
    }
    return !access->has_asked || access->unfinished == 0;
}

static bool issue_trailer(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    if (!await_landing(peer, access, ~1U))
        return false;
    if (peer->probe[0].exposure) {
        if (!read_back(peer, 0, NULL))
            return false;
        cq_rail_fence(peer->rail[0]);
    }
    if (access->trailer == CQ_SIGNAL)
        return post_frame(wire, peer, access,
                          (struct cq_frame){CQ_SIGNAL_NOTE, .tag = (int32_t)access->label}, NULL);
    const bool is_issued =
        peer->notices_out < CQ_MOST_NOTICES &&
        (peer->rails ? !peer->outgoing.first && cq_rail_stage_notice(peer->rail[0], access->label)
                     : post_frame(wire, peer, access,
                                  (struct cq_frame){CQ_NOTICE_NOTE, .operand = access->label}, NULL));
    peer->notices_out += is_issued;
    return is_issued;
}

/* A card can only compare and swap, so a replacement tries until it has guessed the old value. */
static bool issue_atomic(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    const bool adds = access->kind == CQ_FETCH_ADD;
    const size_t offset = access->pieces->offset;
    if (!access->exposure->cards_do_atomics)
        return ask(wire, peer, access,
                   (struct cq_frame){adds ? CQ_ADD : CQ_SWAP, .bytes = offset, .operand = access->operand},
                   (char *)&access->before, sizeof access->before);
    if (access->unfinished || (access->has_asked && access->before == access->expected))
        return access->unfinished == 0;
    /* Another rank lacks its rails only after a fault, which is on its way. */
    if (!peer->rails && (peer->rank != wire->rank || !cq_wire_loop_back(wire, peer)))
        return false;
    const struct cq_far_part *far = &access->exposure->far[peer->rank];
    access->expected = access->before;
    access->has_asked = stage(peer, 0,
                              &(struct cq_work){adds ? CQ_RDMA_ADD : CQ_RDMA_SWAP_IF, (char *)&access->before,
                                                sizeof access->before, .address = far->address + offset,
                                                far->key[0], access->operand, access->expected, access});
    return adds && access->has_asked;
}

static bool issue_flush(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    if (!await_landing(peer, access, ~0U))
        return false;
    /* Another flush may still be waiting for its answer. */
    if ((peer->has_framed_puts || peer->questions.first) &&
        !ask(wire, peer, access, (struct cq_frame){CQ_READ}, NULL, 0))
        return false;
    peer->has_framed_puts = false;
    return true;
}

static bool issue(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    if (access->kind == CQ_FLUSH)
        return issue_flush(wire, peer, access);
    if (cq_is_atomic(access))
        return issue_atomic(wire, peer, access);
    for (; access->piece < access->count; access->piece++, access->at = 0) {
        for (size_t bytes; access->at < access->pieces[access->piece].bytes; access->at += bytes) {
            if (!(bytes = move(wire, peer, access)))
                return false;
            peer->accessing_since = 0;
        }
    }
    return access->trailer == CQ_NO_TRAILER || issue_trailer(wire, peer, access);
}

void cq_wire_issue(struct cq_wire *wire, struct cq_peer *peer) {
    for (struct cq_access *access; (access = (struct cq_access *)peer->to_issue.first) &&
                                   !cq_fault(wire->group) && issue(wire, peer, access);) {
        cq_append(&peer->issued, cq_take_first(&peer->to_issue));
        access->is_issued = true;
        peer->accessing_since = 0;
        finish_if_done(wire, peer, access);
    }
}

/* ---- Starting ---- */

static void enqueue(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access) {
    access->transfer.status = CLIQ_PENDING;
    wire->in_background += access->transfer.on_done != NULL;
    if (!peer) {
        cq_wire_finish(wire, &access->transfer, cq_fault_check(wire->group));
        return;
    }
    cq_append(&peer->to_issue, access);
    cq_wire_write(wire, peer);
}

/* A flush of all ranks is one for each that needs it. */
struct branch {
    struct cq_access access;
    struct cq_wire *wire;
    struct cq_access *trunk;
};

static void end_branch_of(struct cq_wire *wire, struct cq_access *trunk) {
    if (--trunk->unfinished == 0)
        cq_wire_finish(wire, &trunk->transfer,
                       wire->is_closed ? CLIQ_ERR_CANCELLED : cq_fault_check(wire->group));
}

static void end_branch(struct cq_transfer *transfer, cliq_status status, const char *explanation) {
    struct branch *branch = (struct branch *)transfer;
    (void)status, (void)explanation;
    end_branch_of(branch->wire, branch->trunk);
    free(branch);
}

static bool may_have_puts(const struct cq_peer *peer) {
    return peer &&
           (peer->has_framed_puts || peer->written_rails || peer->to_issue.first || peer->issued.first);
}

static void start_flush(struct cq_wire *wire, struct cq_access *trunk) {
    const bool is_of_all = trunk->transfer.peer == CLIQ_ALL_RANKS;
    trunk->transfer.status = CLIQ_PENDING;
    trunk->unfinished = 1;
    wire->in_background += trunk->transfer.on_done != NULL;
    for (struct cq_peer *peer = is_of_all ? wire->peers : wire->peer[trunk->transfer.peer]; peer;
         peer = is_of_all ? peer->next : NULL) {
        if (!may_have_puts(peer))
            continue;
        struct branch *branch = malloc(sizeof *branch);
        if (!branch) {
            cq_wire_raise_own(wire, cq_fail_memory("a flush"));
            break;
        }
        *branch = (struct branch){{{.peer = peer->rank, .on_done = end_branch}, CQ_FLUSH}, wire, trunk};
        trunk->unfinished++;
        enqueue(wire, peer, &branch->access); /* NOLINT(clang-analyzer-unix.Malloc): it frees itself */
    }
    end_branch_of(wire, trunk);
}

void cq_wire_start_access(struct cq_wire *wire, struct cq_access *access) {
    for (size_t i = 0; i < access->count; i++)
        access->transfer.bytes += access->pieces[i].bytes;
    if (access->kind == CQ_FLUSH)
        start_flush(wire, access);
    else
        enqueue(wire, cq_wire_peer(wire, access->transfer.peer), access);
}

/* ---- Ending early ---- */

void cq_wire_forget_accesses(struct cq_peer *peer) {
    while (peer->questions.first)
        free(cq_take_first(&peer->questions));
    for (int rail = 0; rail < peer->rails; rail++)
        cq_rail_disown(peer->rail[rail]);
}

void cq_wire_excuse_flushes(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_list *const lists[] = {&peer->issued, &peer->to_issue};
    cq_wire_forget_accesses(peer);
    for (size_t i = 0; i < CQ_COUNT_OF(lists); i++) {
        while (lists[i]->first && ((struct cq_access *)lists[i]->first)->kind == CQ_FLUSH)
            cq_wire_finish(wire, cq_take_first(lists[i]), CLIQ_OK);
    }
}
