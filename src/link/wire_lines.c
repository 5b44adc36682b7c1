/* The wire's connections: making them, and serving them. If two ranks call each other at once, the lower
 * one's call stands. */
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
#define LOCK_TIME (10 * CQ_MILLISECOND)
/* A card may acknowledge data just before its completion shows. */
#define LAST_WORDS_TIME (2 * CQ_MILLISECOND)

/* In place of CQ_WELCOME, from a rank that has RDMA ports. Greetings follow. */
enum { WELCOME_WITH_RAILS = 0x80 };

void cq_wire_watch(struct cq_wire *wire, struct cq_peer *peer, uint32_t events) {
    if (events == peer->watched_events)
        return;
    if (epoll_ctl(wire->epoll, peer->watched_events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, peer->fd,
                  &(struct epoll_event){events, {.ptr = peer}}) != 0)
        cq_wire_raise_own(wire, cq_fail_system(errno, "watch a TCP connection"));
    peer->watched_events = events;
}

static void close_socket(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->fd != CQ_NO_FD) /* a forked child may keep the socket open */
        epoll_ctl(wire->epoll, EPOLL_CTL_DEL, peer->fd, NULL);
    cq_close(&peer->fd);
    peer->watched_events = 0;
}

static void hang_up(struct cq_wire *wire, struct cq_peer *peer, enum cq_line_state state) {
    close_socket(wire, peer);
    cq_wire_drop_rails(peer);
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

void cq_wire_lose_socket(struct cq_wire *wire, struct cq_peer *peer) {
    while (cq_wire_poll_line(wire, peer)) {
    }
    if (!peer->rails || peer->pipes.in || peer->farewell != CQ_CRASHED || peer->fd == CQ_NO_FD) {
        end_line(wire, peer, peer->farewell);
        return;
    }
    close_socket(wire, peer);
    peer->redial_at = cq_deadline(LAST_WORDS_TIME);
    eventfd_write(wire->bell, 1);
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
        cq_wire_watch(wire, peer, EPOLLOUT);
}

uint64_t cq_wire_redial_time(const struct cq_peer *peer) {
    const bool is_due = peer->state == CQ_REDIALLING || peer->state == CQ_EXPECTING ||
                        peer->state == CQ_MISSING ||
                        (peer->state == CQ_OPEN && peer->fd == CQ_NO_FD && peer->redial_at);
    return is_due ? peer->redial_at : CQ_NEVER;
}

void cq_wire_redial(struct cq_wire *wire, struct cq_peer *peer, uint64_t now) {
    if (now < cq_wire_redial_time(peer) && (peer->state != CQ_MISSING || may_hear_news(wire)))
        return;
    if (peer->state == CQ_MISSING)
        end_line(wire, peer, peer->farewell);
    else if (peer->state == CQ_OPEN)
        cq_wire_lose_socket(wire, peer);
    else
        dial(wire, peer);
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
    cq_wire_find_pipes(wire, peer);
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
    cq_wire_watch(wire, peer, EPOLLIN);
    if (wire->has_failed && cq_fault(wire->group))
        cq_wire_post(wire, peer, (struct cq_frame){CQ_FAULT_NOTE, .length = sizeof(cliq_fault)},
                     cq_recorded_fault(wire->group), NULL);
    if (wire->is_closed)
        cq_wire_post(wire, peer, (struct cq_frame){CQ_FAREWELL, .tag = wire->was_freed}, NULL, NULL);
    cq_wire_write(wire, peer);
    if (peer->rails || peer->pipes.in) /* they may have news already */
        eventfd_write(wire->bell, 1);
}

static void greet(struct cq_wire *wire, struct cq_peer *peer) {
    peer->state = CQ_GREETING;
    cq_wire_watch(wire, peer, EPOLLIN);
    cq_wire_greet(wire, peer);
}

static void hear_greeting(struct cq_wire *wire, struct cq_peer *peer) {
    const cliq_status status = cq_wire_hear_greeting(wire, peer);
    if (status == CLIQ_OK)
        open_line(wire, peer);
    else if (status != CLIQ_PENDING)
        plan_redial(wire, peer, CQ_REDIALLING, REDIAL_PAUSE);
}

static void ask(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_call_card card = {{wire->id.token, CQ_PROTOCOL_VERSION}, .from = wire->rank, .to = peer->rank};
    const int error = cq_net_outcome(peer->fd);
    memcpy(card.name, wire->id.name, sizeof card.name);
    if (error) {
        fail_to_reach(wire, peer, error);
    } else if (cq_net_write(peer->fd, &card, sizeof card, 0)) {
        peer->state = CQ_ASKING;
        cq_wire_watch(wire, peer, EPOLLIN);
    } else {
        plan_redial(wire, peer, CQ_REDIALLING, REDIAL_PAUSE);
    }
}

static void hear_answer(struct cq_wire *wire, struct cq_peer *peer) {
    unsigned char answer = 0;
    if (recv(peer->fd, &answer, 1, 0) < 0 && cq_net_may_retry())
        return;
    if (answer == CQ_WELCOME)
        open_line(wire, peer);
    else if (answer == WELCOME_WITH_RAILS)
        greet(wire, peer);
    else if (answer == CQ_NOT_HERE && wire->is_set_up)
        miss(wire, peer, CQ_LEFT);
    else if (answer == CQ_CALLS_CROSSED) /* the peer may yet go before its own call comes through */
        plan_redial(wire, peer, CQ_EXPECTING, 100 * REDIAL_PAUSE);
    else
        plan_redial(wire, peer, CQ_REDIALLING, REDIAL_PAUSE);
}

/* Whoever has the lock may be waiting for the port. TSan knows no lock that is timed by a steadier clock. */
static bool lock_soon(struct cq_wire *wire) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const struct timespec until =
        cq_timespec((uint64_t)now.tv_sec * CQ_SECOND + (uint64_t)now.tv_nsec + LOCK_TIME);
    return pthread_mutex_timedlock(&wire->lock, &until) == 0;
}

bool cq_wire_answer(void *context, int connection, const struct cq_call_card *card) {
    struct cq_wire *wire = context;
    if (card->to == wire->rank && card->from < 0) {
        cq_wire_answer_errand(wire, connection, card->from);
        return true;
    }
    if (card->to != wire->rank || card->from >= wire->size || card->from == wire->rank)
        return false;
    if (!lock_soon(wire)) { /* the caller tries again */
        cq_close(&connection);
        return true;
    }
    struct cq_peer *peer = wire->is_closed ? NULL : find_or_add(wire, card->from);
    const bool is_taken = peer && peer->state != CQ_ENDED;
    if (is_taken && (peer->state == CQ_OPEN || peer->state == CQ_GREETING ||
                     (wire->rank < peer->rank && (peer->state == CQ_DIALLING || peer->state == CQ_ASKING)))) {
        cq_net_write(connection, &(unsigned char){CQ_CALLS_CROSSED}, 1, 0);
        cq_close(&connection);
    } else if (is_taken) {
        const bool has_ports = wire->adapters->count;
        cq_net_write(connection, &(unsigned char){has_ports ? WELCOME_WITH_RAILS : CQ_WELCOME}, 1, 0);
        hang_up(wire, peer, CQ_OPEN);
        peer->fd = connection;
        has_ports ? greet(wire, peer) : open_line(wire, peer);
    }
    pthread_mutex_unlock(&wire->lock);
    return is_taken;
}

bool cq_wire_poll_line(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->state != CQ_OPEN)
        return false;
    const bool has_read = peer->pipes.in && cq_wire_read_pipe(wire, peer);
    const bool has_completed = peer->rails && cq_wire_poll_rails(wire, peer);
    const uint64_t written = peer->bytes_written;
    if (has_completed || (peer->pipes.out && peer->outgoing.first))
        cq_wire_write(wire, peer);
    return has_read || has_completed || peer->bytes_written != written;
}

bool cq_wire_poll_lines(struct cq_wire *wire) {
    bool moved = false;
    for (struct cq_peer *peer = wire->adapters->count || wire->group->size > 1 ? wire->peers : NULL; peer;
         peer = peer->next)
        moved |= cq_wire_poll_line(wire, peer);
    return moved;
}

bool cq_wire_serve(struct cq_wire *wire) {
    struct epoll_event events[16];
    const bool moved = cq_wire_poll_lines(wire);
    const int count = epoll_wait(wire->epoll, events, CQ_COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        struct cq_peer *peer = events[i].data.ptr;
        if (peer->state == CQ_DIALLING)
            ask(wire, peer);
        else if (peer->state == CQ_ASKING)
            hear_answer(wire, peer);
        else if (peer->state == CQ_GREETING)
            hear_greeting(wire, peer);
        else if (events[i].events & ~(uint32_t)EPOLLOUT)
            cq_wire_read_socket(wire, peer);
        if (events[i].events & EPOLLOUT)
            cq_wire_write(wire, peer);
    }
    return moved || count > 0;
}
