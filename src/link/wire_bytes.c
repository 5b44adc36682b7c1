/* Frames as a stream of bytes, over a line's pipe, first rail or socket. Those to the rank itself need none.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/copy.h"
#include "link/wire_parts.h"

enum { FRAMES_AT_ONCE = 32 };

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

void cq_wire_take_bytes(struct cq_wire *wire, struct cq_peer *peer, const char *bytes, size_t count) {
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
                cq_copy(peer->target, bytes, cq_min(taken, peer->room));
            advance_frame(wire, peer, taken);
        }
        bytes += taken;
        count -= taken;
    }
}

bool cq_wire_read_socket(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->state != CQ_OPEN || peer->fd == CQ_NO_FD)
        return false;
    if (peer->pipes.in || peer->rails) {
        if (!(peer->pipes.in ? cq_wire_hear_waking(wire, peer) : cq_wire_hear_on_socket(wire, peer)))
            cq_wire_lose_socket(wire, peer);
        return true;
    }
    /* Long data goes straight to its place. */
    const size_t direct =
        peer->frame_heard == sizeof peer->frame ? cq_min(peer->room, peer->still_to_come) : 0;
    const bool is_direct = direct >= sizeof wire->incoming / 8;
    const ssize_t got = recv(peer->fd, is_direct ? peer->target : wire->incoming,
                             is_direct ? direct : sizeof wire->incoming, 0);
    if (got < 0 && cq_net_may_retry())
        return false;
    if (got <= 0)
        cq_wire_lose_socket(wire, peer);
    else if (is_direct)
        advance_frame(wire, peer, (size_t)got);
    else
        cq_wire_take_bytes(wire, peer, wire->incoming, (size_t)got);
    return true;
}

/* ---- Writing ---- */

/* Returns how many bytes have gone. */
static size_t write_parts(struct cq_wire *wire, struct cq_peer *peer, struct iovec *parts, size_t count) {
    if (peer->rank == wire->rank) {
        cq_wire_take_bytes(wire, peer, parts[0].iov_base, parts[0].iov_len);
        cq_wire_take_bytes(wire, peer, parts[1].iov_base, parts[1].iov_len);
        return parts[0].iov_len + parts[1].iov_len;
    }
    if (peer->pipes.out)
        return cq_wire_write_pipe(peer, parts, count);
    if (peer->rails)
        return cq_rail_stage_bytes(peer->rail[0], parts, count);
    const ssize_t sent =
        sendmsg(peer->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, MSG_NOSIGNAL);
    /* What became of the peer is for the reading side to say, after it has read all that the peer sent. */
    peer->cannot_write = sent < 0 && !cq_net_may_retry();
    return sent > 0 ? (size_t)sent : 0;
}

static void count_written(struct cq_wire *wire, struct cq_peer *peer, size_t bytes) {
    while (bytes > 0) {
        struct cq_outgoing *outgoing = (struct cq_outgoing *)peer->outgoing.first;
        const size_t left = sizeof outgoing->frame + outgoing->frame.length - outgoing->written;
        peer->blocked_since = outgoing->send ? 0 : peer->blocked_since;
        if (outgoing->written == 0)
            peer->credit_told = outgoing->frame.credit;
        if (bytes < left) {
            outgoing->written += bytes;
            return;
        }
        bytes -= left;
        cq_take_first(&peer->outgoing);
        if (outgoing->send)
            cq_wire_sent(wire, peer, outgoing->send, outgoing->frame.length);
        if (outgoing->access)
            cq_wire_advance_access(wire, peer, outgoing->access);
        free(outgoing);
    }
}

/* Returns whether the line may take more. */
static bool write_frames(struct cq_wire *wire, struct cq_peer *peer) {
    struct iovec parts[2 * FRAMES_AT_ONCE];
    size_t count = 0;
    size_t total = 0;
    for (struct cq_node *node = peer->outgoing.first; node && count < CQ_COUNT_OF(parts); node = node->next) {
        struct cq_outgoing *outgoing = (struct cq_outgoing *)node;
        const size_t of_head = cq_min(outgoing->written, sizeof outgoing->frame);
        const size_t of_data = outgoing->written - of_head;
        if (outgoing->written == 0)
            outgoing->frame.credit = peer->credit_earned;
        parts[count++] = (struct iovec){(char *)&outgoing->frame + of_head, sizeof outgoing->frame - of_head};
        parts[count++] = (struct iovec){outgoing->data ? (char *)outgoing->data + of_data : NULL,
                                        outgoing->frame.length - of_data};
        total += sizeof outgoing->frame + outgoing->frame.length - outgoing->written;
    }
    const size_t written = count && !peer->cannot_write ? write_parts(wire, peer, parts, count) : 0;
    peer->bytes_written += written;
    count_written(wire, peer, written);
    /* A pipe's reader wakes only a writer that has found it full. */
    return written && (written == total || peer->rank == wire->rank || peer->pipes.out);
}

void cq_wire_write(struct cq_wire *wire, struct cq_peer *peer) {
    if (peer->state != CQ_OPEN || peer->is_writing)
        return;
    peer->is_writing = true;
    do {
        if (peer->to_issue.first)
            cq_wire_issue(wire, peer);
    } while (write_frames(wire, peer));
    peer->is_writing = false;
    for (int rail = 0; rail < peer->rails; rail++)
        cq_rail_post(peer->rail[rail]);
    if (peer->fd != CQ_NO_FD && !peer->rails && !peer->pipes.out)
        cq_wire_watch(wire, peer, EPOLLIN | (peer->outgoing.first && !peer->cannot_write ? EPOLLOUT : 0U));
}

/* ---- Queueing ---- */

static struct cq_outgoing *make_outgoing(struct cq_wire *wire, struct cq_frame frame, const void *data,
                                         bool keeps_data) {
    const size_t kept = keeps_data ? frame.length : 0;
    struct cq_outgoing *outgoing = malloc(sizeof *outgoing + kept);
    if (!outgoing) {
        cq_wire_raise_own(wire, cq_fail_memory("a message"));
        return NULL;
    }
    *outgoing = (struct cq_outgoing){.frame = frame, .data = keeps_data ? outgoing->kept : data};
    if (kept && data)
        cq_copy(outgoing->kept, data, kept);
    return outgoing;
}

struct cq_outgoing *cq_wire_make_frame(struct cq_wire *wire, struct cq_frame frame) {
    return make_outgoing(wire, frame, NULL, true);
}

void cq_wire_queue(struct cq_wire *wire, struct cq_peer *peer, struct cq_outgoing *outgoing) {
    const bool is_first = !peer->outgoing.first;
    cq_append(&peer->outgoing, outgoing);
    if (is_first)
        cq_wire_write(wire, peer);
}

void cq_wire_post(struct cq_wire *wire, struct cq_peer *peer, struct cq_frame frame, const void *data,
                  struct cq_transfer *send) {
    struct cq_outgoing *outgoing = make_outgoing(wire, frame, data, !send);
    if (outgoing) {
        outgoing->send = send;
        cq_wire_queue(wire, peer, outgoing);
    } else if (send) {
        cq_wire_finish(wire, send, cq_fault_check(wire->group));
    }
}

bool cq_wire_post_for_access(struct cq_wire *wire, struct cq_peer *peer, struct cq_frame frame,
                             const void *data, struct cq_access *access) {
    struct cq_outgoing *outgoing = make_outgoing(wire, frame, data, false);
    if (!outgoing)
        return false;
    outgoing->access = access;
    cq_append(&peer->outgoing, outgoing);
    return true;
}

void cq_wire_drop_outgoing(struct cq_wire *wire, struct cq_peer *peer, cliq_status status) {
    struct cq_list dropped = peer->outgoing;
    peer->outgoing = (struct cq_list){0};
    for (struct cq_outgoing *outgoing; (outgoing = cq_take_first(&dropped)); free(outgoing)) {
        struct cq_outgoing *rest =
            outgoing->written ? make_outgoing(wire, outgoing->frame, outgoing->data, true) : NULL;
        peer->cannot_write |= outgoing->written && !rest;
        if (rest) {
            rest->written = outgoing->written;
            cq_append(&peer->outgoing, rest);
        }
        if (outgoing->send)
            cq_wire_finish(wire, outgoing->send, status);
    }
}
