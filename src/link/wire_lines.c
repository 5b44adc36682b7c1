/* The wire's connections: making them, and moving bytes. If two ranks call each other at once, the lower
 * one's call stands. Frames to the rank itself need no socket. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "link/wire_parts.h"

#define REDIAL_PAUSE (2 * CQ_MILLISECOND)
/* For a fault to come round by other lines. */
#define NEWS_TIME CQ_SECOND

static void flush(struct cq_wire *wire, struct cq_peer *peer);

/* ---- Connecting ---- */

static void watch(struct cq_wire *wire, struct cq_peer *peer, uint32_t events) {
    if (events == peer->watched_events)
        return;
    if (epoll_ctl(wire->epoll, peer->watched_events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, peer->fd,
                  &(struct epoll_event){events, {.ptr = peer}}) != 0)
        cq_wire_raise_own(wire, cq_fail_system(errno, "watch a TCP connection"));
    peer->watched_events = events;
}

static void hang_up(struct cq_wire *wire, struct cq_peer *peer, enum cq_line_state state) {
    if (peer->fd != CQ_NO_FD) /* a forked child may keep the socket open */
        epoll_ctl(wire->epoll, EPOLL_CTL_DEL, peer->fd, NULL);
    cq_close(&peer->fd);
    peer->watched_events = 0;
    peer->state = state;
}

void cq_wire_hang_up(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->fd != CQ_NO_FD)
        shutdown(peer->fd, SHUT_WR);
    hang_up(wire, peer, CQ_ENDED);
}

static void end_line(struct cq_wire *wire, struct cq_peer *peer, enum cq_presence presence) {
    hang_up(wire, peer, CQ_ENDED);
    cq_wire_note_absence(wire, peer->rank, presence);
}

static void plan_redial(struct cq_wire *wire, struct cq_peer *peer, enum cq_line_state state,
                        uint64_t pause) {
    hang_up(wire, peer, state);
    peer->redial_at = cq_deadline(pause);
    eventfd_write(wire->bell, 1);
}

/* A rank that went because of a fault has said so to those that it knew, and is not to blame. */
static void miss(struct cq_wire *wire, struct cq_peer *peer, enum cq_presence presence) {
    peer->farewell = presence;
    plan_redial(wire, peer, CQ_MISSING, NEWS_TIME);
}

static bool may_hear_news(const struct cq_wire *wire) {
    for (const struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        if (peer->state == CQ_OPEN && peer->rank != wire->rank)
            return true;
    }
    return false;
}

static void fail_to_reach(struct cq_wire *wire, struct cq_peer *peer, int error) {
    if (error == ECONNREFUSED || error == ECONNRESET) {
        miss(wire, peer, CQ_EXITED);
        return;
    }
    hang_up(wire, peer, CQ_ENDED);
    const struct cq_phrase doing =
        cq_phrase("connect to rank %d at %s (CLIQ_INTERFACE chooses the address)", peer->rank,
                  cq_endpoint_phrase(wire->cards[peer->rank].endpoint).text);
    cq_wire_raise_own(wire, cq_fail_system(error, doing.text));
}

static void dial(struct cq_wire *wire, struct cq_peer *peer) {
    const int error = cq_net_dial(wire->cards[peer->rank].endpoint, &peer->fd);
    peer->state = CQ_DIALLING;
    if (error)
        fail_to_reach(wire, peer, error);
    else
        watch(wire, peer, EPOLLOUT);
}

void cq_wire_redial(struct cq_wire *wire, struct cq_peer *peer, uint64_t now) {
    if ((peer->state == CQ_REDIALLING || peer->state == CQ_EXPECTING) && now >= peer->redial_at)
        dial(wire, peer);
    else if (peer->state == CQ_MISSING && (now >= peer->redial_at || !may_hear_news(wire)))
        end_line(wire, peer, peer->farewell);
}

static struct cq_peer *find_or_add(struct cq_wire *wire, int rank) {
    struct cq_peer *peer = wire->peer[rank];
    if (peer)
        return peer;
    if (!(peer = malloc(sizeof *peer))) {
        cq_wire_raise_own(wire, cq_fail_memory("a connection"));
        return NULL;
    }
    *peer =
        (struct cq_peer){rank, wire->peers, rank == wire->rank ? CQ_OPEN : CQ_NO_LINE, CQ_CRASHED, CQ_NO_FD};
    return wire->peer[rank] = wire->peers = peer;
}

struct cq_peer *cq_wire_peer(struct cq_wire *wire, int rank) {
    struct cq_peer *peer = find_or_add(wire, rank);
    if (peer && peer->state == CQ_NO_LINE && wire->presence[rank] != CQ_PRESENT)
        peer->state = CQ_ENDED;
    if (peer && peer->state == CQ_NO_LINE)
        dial(wire, peer);
    return peer;
}

static void open_line(struct cq_wire *wire, struct cq_peer *peer) {
    peer->state = CQ_OPEN;
    peer->farewell = CQ_CRASHED;
    pthread_cond_broadcast(&wire->changed);
    watch(wire, peer, EPOLLIN);
    if (wire->has_failed && cq_fault(wire->group))
        cq_wire_post(wire, peer, (struct cq_frame){CQ_FAULT_NOTE, .length = sizeof(cliq_fault)},
                     cq_fault(wire->group), NULL);
    flush(wire, peer);
}

static void ask(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_call_card card = {{wire->id.token, CQ_PROTOCOL_VERSION}, .from = wire->rank, .to = peer->rank};
    const int error = cq_net_outcome(peer->fd);
    memcpy(card.name, wire->id.name, sizeof card.name);
    if (error) {
        fail_to_reach(wire, peer, error);
    } else if (cq_net_write(peer->fd, &card, sizeof card, 0)) {
        peer->state = CQ_ASKING;
        watch(wire, peer, EPOLLIN);
    } else {
        plan_redial(wire, peer, CQ_REDIALLING, REDIAL_PAUSE);
    }
}

static void hear_answer(struct cq_wire *wire, struct cq_peer *peer) {
    unsigned char answer = 0;
    if (recv(peer->fd, &answer, 1, 0) < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (answer == CQ_WELCOME)
        open_line(wire, peer);
    else if (answer == CQ_NOT_HERE && wire->is_set_up)
        miss(wire, peer, CQ_LEFT);
    else if (answer == CQ_CALLS_CROSSED) /* the peer may yet go before its own call comes through */
        plan_redial(wire, peer, CQ_EXPECTING, 100 * REDIAL_PAUSE);
    else
        plan_redial(wire, peer, CQ_REDIALLING, REDIAL_PAUSE);
}

bool cq_wire_answer(void *context, int connection, const struct cq_call_card *card) {
    struct cq_wire *wire = context;
    if (card->to != wire->rank || card->from < 0 || card->from >= wire->size || card->from == wire->rank)
        return false;
    pthread_mutex_lock(&wire->lock);
    struct cq_peer *peer = wire->is_closed ? NULL : find_or_add(wire, card->from);
    const bool is_taken = peer && peer->state != CQ_ENDED;
    if (is_taken && (peer->state == CQ_OPEN ||
                     (wire->rank < peer->rank && (peer->state == CQ_DIALLING || peer->state == CQ_ASKING)))) {
        cq_net_write(connection, &(unsigned char){CQ_CALLS_CROSSED}, 1, 0);
        cq_close(&connection);
    } else if (is_taken) {
        cq_net_write(connection, &(unsigned char){CQ_WELCOME}, 1, 0);
        hang_up(wire, peer, CQ_OPEN);
        peer->fd = connection;
        open_line(wire, peer);
    }
    pthread_mutex_unlock(&wire->lock);
    return is_taken;
}

/* ---- Reading ---- */

static void advance_frame(struct cq_wire *wire, struct cq_peer *peer, size_t bytes) {
    const size_t kept = cq_min(bytes, peer->room);
    peer->target = kept ? peer->target + kept : peer->target;
    peer->room -= kept;
    if ((peer->still_to_come -= bytes) > 0)
        return;
    peer->frame_heard = 0;
    cq_wire_end_frame(wire, peer);
}

static void take_bytes(struct cq_wire *wire, struct cq_peer *peer, const char *bytes, size_t count) {
    while (count > 0) {
        size_t taken;
        if (peer->frame_heard < sizeof peer->frame) {
            taken = cq_min(count, sizeof peer->frame - peer->frame_heard);
            memcpy((char *)&peer->frame + peer->frame_heard, bytes, taken);
            if ((peer->frame_heard += taken) == sizeof peer->frame) {
                peer->still_to_come = peer->frame.length;
                peer->room = 0;
                cq_wire_begin_frame(wire, peer);
                advance_frame(wire, peer, 0);
            }
        } else {
            taken = cq_min(count, peer->still_to_come);
            if (peer->room)
                memcpy(peer->target, bytes, cq_min(taken, peer->room));
            advance_frame(wire, peer, taken);
        }
        bytes += taken;
        count -= taken;
    }
}

bool cq_wire_read(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->state != CQ_OPEN || peer->fd == CQ_NO_FD)
        return false;
    /* Long data goes straight to its place. */
    const size_t direct =
        peer->frame_heard == sizeof peer->frame ? cq_min(peer->room, peer->still_to_come) : 0;
    const bool is_direct = direct >= sizeof wire->incoming / 8;
    const ssize_t got = recv(peer->fd, is_direct ? peer->target : wire->incoming,
                             is_direct ? direct : sizeof wire->incoming, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    if (got <= 0)
        end_line(wire, peer, peer->farewell);
    else if (is_direct)
        advance_frame(wire, peer, (size_t)got);
    else
        take_bytes(wire, peer, wire->incoming, (size_t)got);
    return true;
}

/* ---- Writing ---- */

/* Returns whether all of it has gone. */
static bool write_frame(struct cq_wire *wire, struct cq_peer *peer, struct cq_outgoing *outgoing) {
    const size_t head = sizeof outgoing->frame;
    if (outgoing->written == 0)
        outgoing->frame.credit = peer->credit_told = peer->credit_earned;
    if (peer->rank == wire->rank) {
        take_bytes(wire, peer, (const char *)&outgoing->frame, head);
        take_bytes(wire, peer, outgoing->data, outgoing->frame.length);
        return true;
    }
    const size_t of_head = cq_min(outgoing->written, head);
    const size_t of_data = outgoing->written - of_head;
    struct iovec parts[] = {
        {(char *)&outgoing->frame + of_head, head - of_head},
        {outgoing->data ? (char *)outgoing->data + of_data : NULL, outgoing->frame.length - of_data}};
    const ssize_t sent = sendmsg(peer->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    /* What became of the peer is for the reading side to say, after it has read all that the peer sent. */
    peer->cannot_write = sent < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM;
    if (sent <= 0)
        return false;
    peer->blocked_since = outgoing->send ? 0 : peer->blocked_since;
    return (outgoing->written += (size_t)sent) == head + outgoing->frame.length;
}

static void flush(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->state != CQ_OPEN || peer->is_writing)
        return;
    peer->is_writing = true;
    for (struct cq_outgoing *outgoing; !peer->cannot_write &&
                                       (outgoing = (struct cq_outgoing *)peer->outgoing.first) &&
                                       write_frame(wire, peer, outgoing);) {
        cq_take_first(&peer->outgoing);
        if (outgoing->send)
            cq_wire_sent(wire, peer, outgoing->send, outgoing->frame.length);
        free(outgoing);
    }
    peer->is_writing = false;
    if (peer->fd != CQ_NO_FD)
        watch(wire, peer, EPOLLIN | (peer->outgoing.first && !peer->cannot_write ? EPOLLOUT : 0U));
}

static struct cq_outgoing *make_outgoing(struct cq_frame frame, const void *data, struct cq_transfer *send) {
    const size_t kept = send ? 0 : frame.length;
    struct cq_outgoing *outgoing = malloc(sizeof *outgoing + kept);
    if (!outgoing)
        return NULL;
    *outgoing = (struct cq_outgoing){.frame = frame, .data = send ? data : outgoing->kept, .send = send};
    if (kept && data)
        memcpy(outgoing->kept, data, kept);
    return outgoing;
}

void cq_wire_post(struct cq_wire *wire, struct cq_peer *peer, struct cq_frame frame, const void *data,
                  struct cq_transfer *send) {
    struct cq_outgoing *outgoing = make_outgoing(frame, data, send);
    if (!outgoing) {
        cq_wire_raise_own(wire, cq_fail_memory("a message"));
        if (send)
            cq_wire_finish(wire, send, cq_fault_check(wire->group));
        return;
    }
    const bool is_first = !peer->outgoing.first;
    cq_append(&peer->outgoing, outgoing);
    if (is_first)
        flush(wire, peer);
}

void cq_wire_drop_outgoing(struct cq_wire *wire, struct cq_peer *peer, cliq_status status) {
    struct cq_list dropped = peer->outgoing;
    peer->outgoing = (struct cq_list){0};
    for (struct cq_outgoing *outgoing; (outgoing = cq_take_first(&dropped)); free(outgoing)) {
        struct cq_outgoing *rest =
            outgoing->written ? make_outgoing(outgoing->frame, outgoing->data, NULL) : NULL;
        peer->cannot_write |= outgoing->written && !rest;
        if (rest) {
            rest->written = outgoing->written;
            cq_append(&peer->outgoing, rest);
        }
        if (outgoing->send)
            cq_wire_finish(wire, outgoing->send, status);
    }
}

bool cq_wire_serve(struct cq_wire *wire) {
    struct epoll_event events[16];
    const int count = epoll_wait(wire->epoll, events, CQ_COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        struct cq_peer *peer = events[i].data.ptr;
        if (peer->state == CQ_DIALLING)
            ask(wire, peer);
        else if (peer->state == CQ_ASKING)
            hear_answer(wire, peer);
        else if (events[i].events & ~(uint32_t)EPOLLOUT)
            cq_wire_read(wire, peer);
        if (events[i].events & EPOLLOUT)
            flush(wire, peer);
    }
    return count > 0;
}
