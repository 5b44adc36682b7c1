/* Noticing that a transfer on the wire waits in vain, and passing bad news on. */
#include <stdlib.h>
#include <string.h>

#include "link/inquest.h"
#include "link/wire_parts.h"

/* A rank that has been stopped may have been dropped meanwhile, which it must learn before any older news. */
static void hear_port_first(const struct cq_wire *wire) {
    if (!cq_fault(wire->group))
        cq_port_catch_up(wire->port);
}

void cq_wire_raise_own(struct cq_wire *wire, cliq_status status) {
    cq_raise(wire->group, status, wire->rank, 0, "rank %d: %s", wire->rank, cq_error());
}

void cq_wire_adopt_fault(struct cq_wire *wire, const void *bytes) {
    cliq_fault fault;
    memcpy(&fault, bytes, sizeof fault);
    hear_port_first(wire);
    cq_raise(wire->group, cq_known_error(fault.status), fault.rank, fault.code, "%.*s",
             (int)sizeof fault.message - 1, fault.message);
}

struct cq_phrase cq_wire_call_phrase(const struct cq_wire *wire) {
    return cq_signature_phrase(wire->calls[wire->call_number % CQ_CALLS_REMEMBERED]);
}

void cq_wire_tell_all(struct cq_wire *wire, struct cq_frame frame, const void *data) {
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        if (peer->state == CQ_OPEN && peer->rank != wire->rank)
            cq_wire_post(wire, peer, frame, data, NULL);
    }
}

/* ---- Through the port ---- */

static void testify(const struct cq_wire *wire, int connection) {
    const struct cq_group *group = wire->group;
    struct cq_testimony testimony;
    int count = 0;
    for (; count < group->size; count++)
        testimony.page[count] = cq_diary_copy(&cq_member(group, count)->diary, group->name[count]);
    for (int rank = 0; rank < wire->size && count < CQ_MAX_RANKS; rank++) {
        const struct cq_diary_series heard = cq_diary_read(&wire->heard[rank]);
        if (heard.count)
            testimony.page[count++] = (struct cq_diary_page){rank, CQ_FROM_HEARSAY, .collectives = heard};
    }
    while (count < CQ_MAX_RANKS)
        testimony.page[count++] = (struct cq_diary_page){-1};
    if (cq_net_write(connection, &(unsigned char){CQ_IS_MEMBER | CQ_HAS_BULLETIN}, 1, 0))
        cq_net_write(connection, &testimony, sizeof testimony, 0);
}

void cq_wire_answer_errand(struct cq_wire *wire, int connection, int purpose) {
    struct cq_group *group = wire->group;
    if (purpose == CQ_ASKS_FOR_DIARIES)
        testify(wire, connection);
    if (purpose == CQ_DROPS_RANK || purpose == CQ_DROPS_HOST) {
        group->board->dropped |=
            purpose == CQ_DROPS_HOST ? cq_all_ranks(group->size) : cq_rank_bit(group->rank);
        cq_raise_dropped(group);
    }
    cq_close(&connection);
}

void cq_wire_examine(void *context, struct cq_laggards *late) {
    struct cq_wire *wire = context;
    hear_port_first(wire);
    cq_inquest_hold(
        (struct cq_bulletins){wire->group, wire->rank, wire->size, 0, wire->port, &wire->id, wire->cards},
        late);
}

/* ---- Absence ---- */

void cq_wire_note_absence(struct cq_wire *wire, int rank, enum cq_presence presence) {
    if (wire->presence[rank] == CQ_CRASHED || rank == wire->rank)
        return;
    wire->absent += wire->presence[rank] == CQ_PRESENT;
    wire->presence[rank] = (uint8_t)presence;
    if (presence == CQ_CRASHED) {
        wire->first_crashed = wire->first_crashed < 0 ? rank : wire->first_crashed;
        cq_wire_tell_all(wire, (struct cq_frame){CQ_CRASH_NOTE, .tag = rank}, NULL);
    }
    pthread_cond_broadcast(&wire->changed);
    cq_bell_ring(&cq_member(wire->group, wire->group->rank)->bell);
}

static void blame(struct cq_wire *wire, int rank, const char *call) {
    hear_port_first(wire);
    cq_raise_named_gone(wire->group, rank, wire->presence[rank] == CQ_LEFT, call);
}

/* A receive from any source may have needed any rank that crashed, but misses those that ended well only when
 * no other is left. */
static int find_deserter(const struct cq_wire *wire, int from, bool is_patient) {
    if (from != CLIQ_ANY_SOURCE)
        return wire->presence[from] == CQ_CRASHED || (wire->presence[from] != CQ_PRESENT && !is_patient)
                   ? from
                   : -1;
    if (wire->first_crashed >= 0 || is_patient || wire->absent < wire->size - 1)
        return wire->first_crashed;
    return wire->rank == 0;
}

/* With nobody left to hear it from, a rank asks the others one by one whether they are there. */
static void look_for_company(struct cq_wire *wire) {
    for (const struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        if (peer->state != CQ_ENDED && peer->rank != wire->rank)
            return;
    }
    for (int rank = 0; rank < wire->size; rank++) {
        if (!wire->peer[rank] && rank != wire->rank) {
            cq_wire_peer(wire, rank);
            return;
        }
    }
}

bool cq_wire_check_source(struct cq_wire *wire, int from, bool is_patient, const char *call) {
    if (wire->absent == 0)
        return true;
    if (from == CLIQ_ANY_SOURCE)
        look_for_company(wire);
    const int deserter = find_deserter(wire, from, is_patient);
    if (deserter >= 0)
        blame(wire, deserter, call);
    return deserter < 0;
}

int cq_wire_find_deserter(struct cq_wire *wire, bool is_patient, bool *has_left) {
    pthread_mutex_lock(&wire->lock);
    if (wire->absent && !wire->is_closed)
        look_for_company(wire);
    const int deserter = wire->absent ? find_deserter(wire, CLIQ_ANY_SOURCE, is_patient) : -1;
    *has_left = deserter >= 0 && wire->presence[deserter] == CQ_LEFT;
    pthread_mutex_unlock(&wire->lock);
    return deserter;
}

static void sweep_accesses(struct cq_wire *wire, struct cq_peer *peer, uint64_t now) {
    const enum cq_presence presence = wire->presence[peer->rank];
    if (presence == CQ_LEFT || presence == CQ_EXITED)
        cq_wire_excuse_flushes(wire, peer);
    const bool is_waiting = peer->to_issue.first || peer->issued.first;
    if (!is_waiting || !peer->accessing_since)
        peer->accessing_since = is_waiting ? now : 0;
    if (is_waiting && presence != CQ_PRESENT)
        blame(wire, peer->rank, "a one-sided operation");
    else if (is_waiting && now - peer->accessing_since >= wire->group->seat.timeout)
        cq_raise_named_late(wire->group, peer->rank, cq_phrase("rank %d", peer->rank).text,
                            "a one-sided operation");
}

static const struct cq_transfer *oldest_send(const struct cq_peer *peer) {
    for (const struct cq_node *node = peer->outgoing.first; node && !peer->offered.first; node = node->next) {
        if (((const struct cq_outgoing *)node)->send)
            return ((const struct cq_outgoing *)node)->send;
    }
    return (const struct cq_transfer *)peer->offered.first;
}

static void sweep_peer(struct cq_wire *wire, struct cq_peer *peer, uint64_t now) {
    if (peer->state == CQ_OPEN && peer->fd != CQ_NO_FD && now >= peer->next_look) {
        peer->next_look = now + CQ_SECOND / 2;
        if (cq_net_is_cut_off(peer->fd))
            cq_wire_lose_socket(wire, peer);
    }
    const struct cq_transfer *send = oldest_send(peer);
    if (wire->presence[peer->rank] != CQ_PRESENT && (send || peer->accepted.first || peer->filling))
        blame(wire, peer->rank, send ? "send" : "recv");
    if (!send || !peer->blocked_since)
        peer->blocked_since = send ? now : 0;
    if (send && now - peer->blocked_since >= wire->group->seat.timeout)
        cq_raise_named_late(wire->group, peer->rank, cq_phrase("rank %d", peer->rank).text,
                            cq_phrase("send(%zu bytes, tag %d)", send->bytes, send->tag).text);
}

void cq_wire_sweep(struct cq_wire *wire, uint64_t now) {
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        cq_wire_check_rails(wire, peer, now);
        sweep_peer(wire, peer, now);
        sweep_accesses(wire, peer, now);
    }
    const bool is_patient = !wire->deserted_since || now - wire->deserted_since < CQ_DESERTION_GRACE;
    bool is_deserted = false;
    for (const struct cq_node *node = wire->matching[0].posted.first; wire->absent && node;
         node = node->next) {
        const struct cq_transfer *receive = (const struct cq_transfer *)node;
        cq_wire_check_source(wire, receive->peer, is_patient && !receive->is_awaited, "recv");
        is_deserted |= find_deserter(wire, receive->peer, false) >= 0;
    }
    if (!is_deserted || !wire->deserted_since)
        wire->deserted_since = is_deserted ? now : 0;
}

/* ---- After a fault ---- */

static void fail_list(struct cq_wire *wire, struct cq_list *list, cliq_status status) {
    for (struct cq_transfer *transfer; (transfer = cq_take_first(list));)
        cq_wire_finish(wire, transfer, status);
}

void cq_wire_fail_all(struct cq_wire *wire, cliq_status status) {
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        if (peer->filling && peer->frame.kind == CQ_WHOLE) /* else it is among the accepted */
            cq_wire_finish(wire, peer->filling, status);
        free(peer->storing);
        peer->storing = NULL;
        peer->filling = NULL;
        peer->room = 0;
        cq_wire_drop_outgoing(wire, peer, status);
        fail_list(wire, &peer->offered, status);
        fail_list(wire, &peer->accepted, status);
        cq_wire_forget_accesses(peer);
        fail_list(wire, &peer->issued, status);
        fail_list(wire, &peer->to_issue, status);
    }
    for (size_t i = 0; i < CQ_COUNT_OF(wire->matching); i++) {
        fail_list(wire, &wire->matching[i].posted, status);
        cq_matching_drop_messages(&wire->matching[i]);
    }
    pthread_cond_broadcast(&wire->changed);
}

void cq_wire_heed_fault(struct cq_wire *wire) {
    const cliq_fault *fault = cq_fault(wire->group);
    if (!fault || wire->has_failed)
        return;
    wire->has_failed = true;
    cq_wire_fail_all(wire, fault->status);
    cq_wire_tell_all(wire, (struct cq_frame){CQ_FAULT_NOTE, .length = sizeof *fault},
                     cq_recorded_fault(wire->group));
}
