/* A line's rails. Where both ranks have cards of one fabric, they swap addresses over the new socket, and
 * then each says that it is ready. From there on frames go over the first rail. The socket stays, since an
 * idle queue pair learns nothing of a death, and it carries the fault if a rail stops. */
#include <sys/socket.h>

#include "base/log.h"
#include "link/wire_parts.h"

/* A peer's going also stops the rails, and its socket gets this long to show that. */
#define EXCUSE_TIME (500 * CQ_MILLISECOND)

void cq_wire_drop_rails(struct cq_peer *peer) {
    while (peer->rails > 0)
        cq_rail_destroy(peer->rail[--peer->rails]);
}

static void raise_rail_fault(struct cq_wire *wire, const struct cq_peer *peer, cliq_status status) {
    cq_raise(wire->group, status, status == CLIQ_ERR_PEER ? peer->rank : wire->rank, 0,
             "RDMA from rank %d to rank %d failed: %s", wire->rank, peer->rank, cq_error());
}

/* ---- Connecting. A failure is a fault, which the socket can still carry. ---- */

/* Receives are pinned memory for each peer, so they are smaller where there may be many. */
static size_t slot_bytes(const struct cq_wire *wire) {
    return wire->size <= 32 ? 16 * CQ_KIB : 4 * CQ_KIB;
}

static void make_rails(struct cq_wire *wire, struct cq_peer *peer, int count, struct cq_greeting *greeting) {
    cliq_status status = CLIQ_OK;
    while (status == CLIQ_OK && peer->rails < count) {
        const int i = peer->rails;
        status = cq_rail_create(wire->adapters->adapter[i], i == 0 && !peer->pipes.in ? slot_bytes(wire) : 0,
                                &peer->rail[i], &greeting->address[i]);
        peer->rails += status == CLIQ_OK;
    }
    if (status != CLIQ_OK) {
        raise_rail_fault(wire, peer, status);
        cq_wire_drop_rails(peer);
    }
    greeting->rails = (uint8_t)peer->rails;
}

static bool connect_rails(struct cq_wire *wire, struct cq_peer *peer, const struct cq_greeting *theirs) {
    for (int i = 0; i < peer->rails; i++) {
        const cliq_status status = cq_rail_connect(peer->rail[i], &theirs->address[i]);
        if (status != CLIQ_OK) {
            raise_rail_fault(wire, peer, status);
            cq_wire_drop_rails(peer);
        }
    }
    return peer->rails > 0;
}

bool cq_wire_loop_back(struct cq_wire *wire, struct cq_peer *self) {
    struct cq_greeting own;
    make_rails(wire, self, 1, &own);
    return connect_rails(wire, self, &own);
}

void cq_wire_greet(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_greeting own = {.fabric = (uint8_t)wire->adapters->fabric};
    make_rails(wire, peer, wire->adapters->count, &own);
    peer->heard_on_socket = 0;
    cq_net_write(peer->fd, &own, sizeof own, 0);
}

static void answer_greeting(struct cq_wire *wire, struct cq_peer *peer) {
    const int shared = peer->greeting.fabric == wire->adapters->fabric ? peer->greeting.rails : 0;
    while (peer->rails > shared)
        cq_rail_destroy(peer->rail[--peer->rails]);
    if (peer->greeting.fabric != wire->adapters->fabric &&
        !(wire->group->seat.settings.value[CQ_SET_LINKS] & CQ_LINK_TCP))
        raise_rail_fault(wire, peer,
                         CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                                 "one has InfiniBand and the other RoCE; see CLIQ_RDMA_PORTS, "
                                 "or add tcp to CLIQ_LINKS"));
    cq_net_write(peer->fd, &(unsigned char){connect_rails(wire, peer, &peer->greeting)}, 1, 0);
}

cliq_status cq_wire_hear_greeting(struct cq_wire *wire, struct cq_peer *peer) {
    const bool has_addresses = peer->heard_on_socket == sizeof peer->greeting;
    unsigned char is_ready = 0;
    const ssize_t got = has_addresses ? recv(peer->fd, &is_ready, 1, 0)
                                      : recv(peer->fd, (char *)&peer->greeting + peer->heard_on_socket,
                                             sizeof peer->greeting - peer->heard_on_socket, 0);
    if (got <= 0)
        return got < 0 && cq_net_may_retry() ? CLIQ_PENDING : CLIQ_ERR_PEER;
    if (!has_addresses) {
        if ((peer->heard_on_socket += (size_t)got) == sizeof peer->greeting)
            answer_greeting(wire, peer);
        return CLIQ_PENDING;
    }
    peer->heard_on_socket = 0;
    if (!is_ready)
        cq_wire_drop_rails(peer);
    cq_log(&wire->group->seat.settings, wire->rank, "queue pairs to rank %d: %d", peer->rank, peer->rails);
    return CLIQ_OK;
}

/* ---- Completions ---- */

struct line {
    struct cq_wire *wire;
    struct cq_peer *peer;
};

static void hear_bytes(void *context, const char *bytes, size_t count) {
    const struct line *line = context;
    cq_wire_take_bytes(line->wire, line->peer, bytes, count);
}

static void hear_notice(void *context, uint32_t notice) {
    const struct line *line = context;
    cq_wire_hear_notice(line->wire, line->peer, notice);
}

static void complete(void *context, void *owner) {
    const struct line *line = context;
    cq_wire_advance_access(line->wire, line->peer, owner);
}

bool cq_wire_poll_rails(struct cq_wire *wire, struct cq_peer *peer) {
    static const struct cq_rail_listener listener = {hear_bytes, hear_notice, complete};
    bool moved = false;
    for (int i = 0; i < peer->rails; i++)
        moved |= cq_rail_poll(peer->rail[i], &listener, &(struct line){wire, peer});
    return moved;
}

void cq_wire_arm_rails(const struct cq_wire *wire) {
    for (const struct cq_peer *peer = wire->adapters->count ? wire->peers : NULL; peer; peer = peer->next) {
        for (int i = 0; i < peer->rails; i++)
            cq_rail_arm(peer->rail[i]);
    }
}

bool cq_wire_settle_rails(const struct cq_peer *peer) {
    bool is_settled = true;
    for (int i = 0; i < peer->rails; i++)
        is_settled &= cq_rail_status(peer->rail[i]) != CLIQ_OK || cq_rail_settle(peer->rail[i]);
    return is_settled;
}

/* The card that was asked for something wrong stops too, but only the other is told why. So that one speaks
 * first. */
void cq_wire_check_rails(struct cq_wire *wire, struct cq_peer *peer, uint64_t now) {
    for (int i = 0; peer->state == CQ_OPEN && i < peer->rails; i++) {
        const cliq_status status = cq_rail_status(peer->rail[i]);
        if (status != CLIQ_OK && !peer->broken_since)
            peer->broken_since = now;
        if (status != CLIQ_OK && now - peer->broken_since >= (status == CLIQ_ERR_PEER ? 1 : 8) * EXCUSE_TIME)
            raise_rail_fault(wire, peer, status);
    }
    if (peer->broken_since && !peer->pipes.in && cq_fault(wire->group) && peer->fd != CQ_NO_FD &&
        !peer->has_told_on_socket) {
        cq_net_write(peer->fd, cq_recorded_fault(wire->group), sizeof(cliq_fault), 0);
        peer->has_told_on_socket = true;
    }
}

bool cq_wire_hear_on_socket(struct cq_wire *wire, struct cq_peer *peer) {
    const ssize_t got = recv(peer->fd, (char *)&peer->fault + peer->heard_on_socket,
                             sizeof peer->fault - peer->heard_on_socket, 0);
    if (got > 0 && (peer->heard_on_socket += (size_t)got) == sizeof peer->fault) {
        peer->heard_on_socket = 0;
        cq_wire_adopt_fault(wire, &peer->fault);
    }
    return got > 0 || (got < 0 && cq_net_may_retry());
}
