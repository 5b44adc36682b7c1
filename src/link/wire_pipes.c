/* Between two ranks of one host, frames go through a pipe in shared memory, and the socket only wakes the
 * wire's thread.
 *
 * Invariant: bytes are written before `written` passes them, and read before `read` does. No thread sleeps
 * through a change of either: it sets its flag and then looks again, and whoever changes one then tests the
 * flag. All of that is sequentially consistent. */
#include <sys/socket.h>

#include "base/copy.h"
#include "boot/meet.h"
#include "link/wire_parts.h"

/* For all that comes to one rank. */
#define BUDGET (2 * CQ_MIB)

struct cq_pipe {
    alignas(CQ_APART) _Atomic uint64_t written;
    alignas(CQ_APART) _Atomic uint64_t read;
    alignas(CQ_APART) char data[];
};

/* A rank's part is its flag, and then a pipe from each other rank. */
static size_t capacity_of(const struct cq_group *group) {
    size_t bytes = 512 * CQ_KIB;
    while (bytes * (size_t)(group->size - 1) > BUDGET)
        bytes /= 2;
    return bytes;
}

static size_t offset_of_pipe(const struct cq_group *group, int index) {
    return CQ_APART + (size_t)index * (sizeof(struct cq_pipe) + capacity_of(group));
}

static struct cq_pipe *pipe_of(const struct cq_wire *wire, int from, int to) {
    return (struct cq_pipe *)(cq_region_part(wire->pipes, to) +
                              offset_of_pipe(wire->group, from - (from > to)));
}

static atomic_bool *sleep_flag(const struct cq_wire *wire, int rank) {
    return (atomic_bool *)cq_region_part(wire->pipes, rank);
}

cliq_status cq_wire_make_pipes(struct cq_region *pipes, struct cq_mailbox *mailbox, cliq_status own) {
    struct cq_group *group = mailbox->group;
    CQ_TRY(cq_agree(group, own));
    if (group->size == 1)
        return CLIQ_OK;
    CQ_TRY(cq_region_create_host(pipes, mailbox, offset_of_pipe(group, group->size - 1), CLIQ_OK));
    cq_close(&pipes->fd);
    return CLIQ_OK;
}

void cq_wire_find_pipes(const struct cq_wire *wire, struct cq_peer *peer) {
    const struct cq_group *group = wire->group;
    for (int rank = 0; wire->pipes && wire->pipes->base && rank < group->size; rank++) {
        if (group->name[rank] == peer->rank && rank != group->rank)
            peer->pipes =
                (struct cq_pipes){pipe_of(wire, rank, group->rank), pipe_of(wire, group->rank, rank),
                                  capacity_of(group), sleep_flag(wire, rank)};
    }
}

void cq_wire_note_sleep(const struct cq_wire *wire, bool is_asleep) {
    if (wire->pipes && wire->pipes->base)
        *sleep_flag(wire, wire->group->rank) = is_asleep;
}

static void wake(const struct cq_peer *peer) {
    if (*peer->pipes.is_peer_asleep && peer->fd != CQ_NO_FD)
        send(peer->fd, "", 1, MSG_NOSIGNAL);
}

/* The two ends work a piece at a time, so that they overlap. */
static size_t piece_at(const struct cq_peer *peer, uint64_t count, size_t bytes) {
    const size_t capacity = peer->pipes.capacity;
    return cq_min(cq_min(bytes, 32 * CQ_KIB), capacity - (count & (capacity - 1)));
}

size_t cq_wire_write_pipe(struct cq_peer *peer, const struct iovec *parts, size_t count) {
    struct cq_pipe *pipe = peer->pipes.out;
    const uint64_t start = atomic_load_explicit(&pipe->written, memory_order_relaxed);
    const uint64_t end = pipe->read + peer->pipes.capacity;
    uint64_t written = start;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        for (size_t at = 0, bytes;
             (bytes = piece_at(peer, written, cq_min(part->iov_len - at, end - written))); at += bytes) {
            if (at)
                atomic_store_explicit(&pipe->written, written, memory_order_release);
            cq_copy(pipe->data + (written & (peer->pipes.capacity - 1)), (const char *)part->iov_base + at,
                    bytes);
            written += bytes;
        }
    }
    if (written != start) {
        pipe->written = written;
        wake(peer);
    }
    return written - start;
}

bool cq_wire_read_pipe(struct cq_wire *wire, struct cq_peer *peer) {
    struct cq_pipe *pipe = peer->pipes.in;
    uint64_t read = atomic_load_explicit(&pipe->read, memory_order_relaxed);
    const uint64_t written = pipe->written;
    if (read == written)
        return false;
    /* Only a writer that has run out of room waits for this. */
    const bool was_crowded = written - read > peer->pipes.capacity / 2;
    for (size_t bytes; (bytes = piece_at(peer, read, written - read)); pipe->read = read += bytes)
        cq_wire_take_bytes(wire, peer, pipe->data + (read & (peer->pipes.capacity - 1)), bytes);
    if (was_crowded || pipe->written != written)
        wake(peer);
    return true;
}

bool cq_wire_hear_waking(struct cq_wire *wire, const struct cq_peer *peer) {
    const ssize_t got = recv(peer->fd, wire->incoming, sizeof wire->incoming, 0);
    return got > 0 || (got < 0 && cq_net_may_retry());
}
