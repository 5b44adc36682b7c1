/* The collectives that only move data. Each describes what this rank sends to and receives from every other,
 * and one loop carries that through the trays, a piece of every block at each meeting. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "coll/host.h"

/* One buffer, with a block for each of `ranks`. */
struct side {
    char *base;
    cq_ranks ranks;
    size_t stride; /* from one block to the next; 0 if all ranks have the same block */
    size_t bytes;
    const struct cq_blocks *blocks; /* instead of the two above */
};

struct route {
    struct side send, receive;
    bool has_lanes;  /* a sender has different data for each receiver; else all read the same */
    bool is_one_way; /* no rank both sends and receives */
    bool is_uneven;
    size_t longest; /* block between any two ranks */
};

struct piece {
    char *address;
    size_t bytes;
};

/* The part of a rank's block from byte `at`, of at most `most` bytes. */
CQ_INLINE struct piece piece_of(const struct side *side, int rank, size_t at, size_t most) {
    const size_t bytes = side->blocks ? side->blocks->bytes[rank] : side->bytes;
    if (!(side->ranks & cq_rank_bit(rank)) || at >= bytes)
        return (struct piece){NULL, 0};
    const size_t start = side->blocks ? side->blocks->at[rank] : side->stride * (size_t)rank;
    return (struct piece){side->base + start + at, cq_min(bytes - at, most)};
}

CQ_INLINE void deliver(const struct cq_host *host, struct piece to, const char *from, bool streams) {
    if (!to.address || !from || to.address == from)
        return;
    if (streams)
        host->set->stream(to.address, from, to.bytes);
    else
        cq_copy(to.address, from, to.bytes);
}

CQ_INLINE void stage(struct cq_host *host, const struct route *route, char *area, size_t at, size_t lane) {
    const int own = host->group->rank;
    for (cq_ranks left = route->send.ranks & ~cq_rank_bit(own); left; left &= left - 1) {
        const int rank = cq_lowest_rank(left);
        const struct piece piece = piece_of(&route->send, rank, at, lane);
        if (piece.bytes)
            cq_stage(host, route->is_one_way, area + (route->has_lanes ? cq_lane(own, rank) * lane : 0),
                     piece.address, piece.bytes);
        if (!route->has_lanes)
            break;
    }
}

/* `skip` is what comes before the lanes in a tray; SIZE_MAX if they are in the packet. */
CQ_INLINE void collect(const struct cq_host *host, const struct route *route, size_t skip, size_t at,
                       size_t lane) {
    const int own = host->group->rank;
    const bool streams =
        route->longest * (size_t)__builtin_popcountll(route->receive.ranks) >= host->stream_from;
    deliver(host, piece_of(&route->receive, own, at, lane), piece_of(&route->send, own, at, lane).address,
            streams);
    for (cq_ranks left = route->receive.ranks & ~cq_rank_bit(own); left; left &= left - 1) {
        const int rank = cq_lowest_rank(left);
        const char *area = skip == SIZE_MAX ? (const char *)cq_peer_slot(host->group, rank)->packet.bytes
                                            : cq_peer_tray(host, rank) + skip;
        deliver(host, piece_of(&route->receive, rank, at, lane),
                area + (route->has_lanes ? cq_lane(rank, own) * lane : 0), streams);
    }
}

/* ---- Uneven calls: the first meeting carries each rank's counts, which every rank checks pair by pair ----
 */

struct pair_bytes {
    uint64_t sent, expected;
};

/* Two ranks' counts fit the packet; more take the start of the tray. */
static size_t counts_in_tray(int size) {
    const size_t bytes = (size_t)size * sizeof(struct pair_bytes);
    return bytes <= CQ_PACKET_BYTES ? 0 : bytes;
}

static void write_counts(const struct route *route, int size, struct pair_bytes *row) {
    for (int rank = 0; rank < size; rank++)
        row[rank] = (struct pair_bytes){piece_of(&route->send, rank, 0, SIZE_MAX).bytes,
                                        piece_of(&route->receive, rank, 0, SIZE_MAX).bytes};
}

CQ_INLINE size_t longest_sent(const struct cq_host *host, const struct route *route) {
    size_t longest = 0;
    for (int rank = 0; rank < host->group->size; rank++)
        longest = cq_max(longest, piece_of(&route->send, rank, 0, SIZE_MAX).bytes);
    return longest;
}

static cliq_status check_counts(const struct cq_host *host, const struct cq_call *call, struct route *route) {
    struct cq_group *group = host->group;
    const size_t element = cq_types[call->type].size;
    struct pair_bytes own_row[CQ_MAX_RANKS];
    const struct pair_bytes *rows[CQ_MAX_RANKS];
    write_counts(route, group->size, own_row); /* the peer of a pair may already be reusing the first copy */
    for (int rank = 0; rank < group->size; rank++)
        rows[rank] = counts_in_tray(group->size) ? (const void *)cq_peer_tray(host, rank)
                                                 : cq_peer_slot(group, rank)->packet.words;
    rows[group->rank] = own_row;

    for (int from = 0; from < group->size; from++) {
        for (int to = 0; to < group->size; to++) {
            const uint64_t sent = rows[from][to].sent;
            const uint64_t expected = rows[to][from].expected;
            if (CQ_UNLIKELY(sent != expected))
                return cq_raise(
                    group, CLIQ_ERR_MISMATCH, from == group->rank ? to : from, 0,
                    "ranks disagree in %s: rank %d sends count %" PRIu64 " to rank %d, which expects "
                    "count %" PRIu64,
                    cq_signature_phrase(call->signature).text, from, sent / element, to, expected / element);
            route->longest = cq_max(route->longest, sent);
        }
    }
    return CLIQ_OK;
}

/* ---- With one copy: receivers read the senders' own buffers ---- */

/* The kernel's copy is slower than two through the cache, and pays only where it spreads one rank's work over
 * several, or where the trays have outgrown the cache. */
CQ_INLINE bool is_worth_pulling(const struct cq_host *host, const struct route *route, size_t longest) {
    return route->has_lanes && longest >= host->single_copy_from &&
           (route->is_one_way || host->group->size > 2);
}

static void publish_sources(const struct cq_host *host, const struct route *route) {
    const char **sources = (const char **)cq_own_tray(host);
    for (int rank = 0; rank < host->group->size; rank++)
        sources[rank] = piece_of(&route->send, rank, 0, SIZE_MAX).address;
}

/* From the sources that the senders published in the trays of `turn`. */
static bool read_sources(const struct cq_host *host, const struct route *route, uint64_t turn) {
    const struct cq_group *group = host->group;
    bool has_read = true;
    for (int distance = 1; has_read && distance < group->size; distance++) {
        const int rank = (group->rank + distance) % group->size;
        const struct piece to = piece_of(&route->receive, rank, 0, SIZE_MAX);
        has_read = !to.bytes ||
                   cq_remote_read(&host->remote, rank, to.address,
                                  ((const char *const *)cq_tray(host, rank, turn))[group->rank], to.bytes);
    }
    return has_read;
}

static void copy_own_block(const struct cq_host *host, const struct route *route) {
    const struct piece to = piece_of(&route->receive, host->group->rank, 0, SIZE_MAX);
    deliver(host, to, piece_of(&route->send, host->group->rank, 0, SIZE_MAX).address,
            to.bytes >= host->stream_from);
}

/* If `*is_done` comes out false, on all ranks, the sources are still whole. */
static cliq_status pull(struct cq_host *host, const struct cq_call *call, const struct route *route,
                        bool *is_done) {
    publish_sources(host, route);
    CQ_TRY(cq_all_say(host->group, call->in != call->out, is_done));
    host->trays_passed++;
    if (!*is_done)
        return CLIQ_OK;
    copy_own_block(host, route);
    return cq_all_say(host->group, read_sources(host, route, host->trays_passed), is_done);
}

/* As pull. Those who find the root at the meeting read before they come, which saves the second. */
static cliq_status pull_from_root(struct cq_host *host, const struct cq_call *call, const struct route *route,
                                  bool *is_done) {
    struct cq_group *group = host->group;
    bool has_read = group->rank == call->root;
    if (group->rank == call->root)
        publish_sources(host, route);
    else if (cq_comes_first(group, call->root))
        has_read = read_sources(host, route, host->trays_passed + 1) &&
                   !cq_is_gone(group, call->root); /* else its pid may have been another's */
    cq_say(group, has_read);
    if (group->rank == call->root) /* those who have fallen asleep can read while it copies */
        cq_bell_ring(&group->board->bell);
    copy_own_block(host, route);
    CQ_TRY(cq_hear_all(group, has_read, is_done));
    host->trays_passed++;
    return *is_done ? CLIQ_OK
                    : cq_all_say(group, has_read || read_sources(host, route, host->trays_passed), is_done);
}

/* ---- The loop ---- */

CQ_INLINE cliq_status carry(struct cq_host *host, const struct cq_call *call, struct route route) {
    struct cq_group *group = host->group;
    const int parties = route.has_lanes ? group->size : 2;
    if (!route.is_uneven && route.longest * (size_t)(parties - 1) <= CQ_PACKET_BYTES) {
        stage(host, &route, (char *)cq_own_slot(group)->packet.bytes, 0, route.longest);
        CQ_TRY(cq_meet(group));
        collect(host, &route, SIZE_MAX, 0, route.longest);
        return CLIQ_OK;
    }

    size_t at = 0;
    if (route.is_uneven) {
        const size_t skip = counts_in_tray(group->size);
        at = cq_lane_bytes(host->tray_bytes - skip, parties);
        write_counts(&route, group->size,
                     skip ? (void *)cq_own_tray(host) : cq_own_slot(group)->packet.words);
        if (!is_worth_pulling(host, &route, longest_sent(host, &route)))
            stage(host, &route, cq_own_tray(host) + skip, 0, at);
        CQ_TRY(cq_meet(group));
        host->trays_passed++;
        CQ_TRY(check_counts(host, call, &route));
        if (is_worth_pulling(host, &route, route.longest))
            at = 0;
        else
            collect(host, &route, skip, 0, at);
    }
    bool is_done = false;
    if (is_worth_pulling(host, &route, route.longest))
        CQ_TRY((route.is_one_way ? pull_from_root : pull)(host, call, &route, &is_done));
    size_t lane = cq_min(cq_lane_bytes(host->tray_bytes, parties), cq_round_up(route.longest, CQ_LINE));
    if (route.is_one_way)
        lane = cq_pipelined_piece(host, route.longest, lane);
    for (; !is_done && at < route.longest; at += lane) {
        stage(host, &route, cq_own_tray(host), at, lane);
        CQ_TRY(cq_meet(group));
        host->trays_passed++;
        collect(host, &route, 0, at, lane);
    }
    return CLIQ_OK;
}

/* ---- The collectives ---- */

CQ_INLINE cq_ranks everybody(const struct cq_host *host) {
    return cq_all_ranks(host->group->size);
}

CQ_INLINE cq_ranks at_root(const struct cq_host *host, const struct cq_call *call, cq_ranks ranks) {
    return host->group->rank == call->root ? ranks : 0;
}

CQ_INLINE struct side one_block(const void *buffer, size_t bytes, cq_ranks ranks) {
    return (struct side){(char *)buffer, ranks, 0, bytes};
}

CQ_INLINE struct side even_blocks(const void *buffer, size_t bytes, cq_ranks ranks) {
    return (struct side){(char *)buffer, ranks, bytes, bytes};
}

CQ_INLINE struct side uneven_blocks(const void *buffer, const struct cq_blocks *blocks, cq_ranks ranks) {
    return (struct side){(char *)buffer, ranks, .blocks = blocks};
}

static cliq_status broadcast(struct cq_host *host, const struct cq_call *call, void *data, size_t bytes) {
    return carry(host, call,
                 (struct route){one_block(data, bytes, at_root(host, call, everybody(host))),
                                one_block(data, bytes, cq_rank_bit(call->root)), .is_one_way = true,
                                .longest = bytes});
}

cliq_status cq_host_broadcast(struct cq_host *host, const struct cq_call *call) {
    return broadcast(host, call, call->out, call->bytes);
}

cliq_status cq_host_broadcast_alloc(struct cq_host *host, const struct cq_call *call) {
    const bool is_root = host->group->rank == call->root;
    size_t bytes = call->bytes;
    CQ_TRY(broadcast(host, call, &bytes, sizeof bytes));
    void *fresh = is_root ? NULL : malloc(cq_max(bytes, 1));
    cliq_status status =
        cq_agree(host->group,
                 is_root || fresh ? CLIQ_OK : cq_fail_memory(cq_phrase("the root's %zu bytes", bytes).text));
    if (status == CLIQ_OK)
        status = broadcast(host, call, is_root ? call->out : fresh, bytes);
    if (status != CLIQ_OK || is_root) {
        free(fresh);
        return status;
    }
    *call->new_data = fresh;
    *call->new_bytes = bytes;
    return CLIQ_OK;
}

cliq_status cq_host_allgather(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){one_block(call->in, call->bytes, everybody(host)),
                                even_blocks(call->out, call->bytes, everybody(host)),
                                .longest = call->bytes});
}

cliq_status cq_host_allgatherv(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){one_block(call->in, call->bytes, everybody(host)),
                                uneven_blocks(call->out, call->blocks[CQ_OUT], everybody(host)),
                                .is_uneven = true});
}

cliq_status cq_host_gather(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){one_block(call->in, call->bytes, cq_rank_bit(call->root)),
                                even_blocks(call->out, call->bytes, at_root(host, call, everybody(host))),
                                .is_one_way = true, .longest = call->bytes});
}

cliq_status cq_host_scatter(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){even_blocks(call->in, call->bytes, at_root(host, call, everybody(host))),
                                one_block(call->out, call->bytes, cq_rank_bit(call->root)), .has_lanes = true,
                                .is_one_way = true, .longest = call->bytes});
}

cliq_status cq_host_alltoall(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){even_blocks(call->in, call->bytes, everybody(host)),
                                even_blocks(call->out, call->bytes, everybody(host)), .has_lanes = true,
                                .longest = call->bytes});
}

cliq_status cq_host_alltoallv(struct cq_host *host, const struct cq_call *call) {
    return carry(host, call,
                 (struct route){uneven_blocks(call->in, call->blocks[CQ_IN], everybody(host)),
                                uneven_blocks(call->out, call->blocks[CQ_OUT], everybody(host)),
                                .has_lanes = true, .is_uneven = true});
}
