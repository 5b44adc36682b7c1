#include "coll/hosts.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/copy.h"

/* ---- Set-up ---- */

static cliq_status place_ranks(struct cq_rank_map *map, const struct cq_card *cards, bool shares_memory,
                               int *counts) {
    for (int rank = 0; rank < map->size; rank++) {
        int host = shares_memory ? map->hosts - 1 : -1; /* from the latest, which is the likeliest */
        while (host >= 0 && cards[map->leaders[host]].host != cards[rank].host)
            host--;
        if (host < 0)
            map->leaders[host = map->hosts++] = rank;
        map->host_of[rank] = host;
        if ((map->local_rank[rank] = counts[host]++) == CQ_MAX_RANKS)
            return CQ_FAIL(CLIQ_ERR_LIMIT, "the host of rank %d has more than %d ranks", rank, CQ_MAX_RANKS);
    }
    map->fewest = CQ_MAX_RANKS;
    for (int rank = 0; rank < map->size; rank++) {
        const int host = map->host_of[rank];
        map->fewest = counts[host] < map->fewest ? counts[host] : map->fewest;
        if (map->local_rank[rank] == map->local_rank[map->rank])
            map->lane[host] = rank;
        if (host == map->host_of[map->rank])
            map->neighbours[map->local_size++] = rank;
    }
    return CLIQ_OK;
}

cliq_status cq_hosts_lay_out(struct cq_hosts *hosts, const struct cq_card *cards, int rank, int size,
                             bool shares_memory) {
    enum { TABLES = 5 };
    const size_t count = (size_t)size;
    int *tables = calloc(TABLES * count, sizeof *tables);
    *hosts = (struct cq_hosts){.work_bytes = cq_max(4 * CQ_PIECE_BYTES, count * CQ_LINE)};
    hosts->map.host_of = tables;
    hosts->engine.piece = aligned_alloc(CQ_LINE, CQ_PIECE_BYTES + hosts->work_bytes);
    if (!tables || !hosts->engine.piece)
        return cq_fail_memory("a communicator");
    hosts->work = hosts->engine.piece + CQ_PIECE_BYTES;
    hosts->map = (struct cq_rank_map){
        rank, size, .host_of = tables, tables + count, tables + 2 * count, tables + 3 * count};
    return place_ranks(&hosts->map, cards, shares_memory, tables + 4 * count);
}

void cq_hosts_destroy(struct cq_hosts *hosts) {
    free(hosts->map.host_of);
    free(hosts->engine.piece);
}

/* ---- Moving data ---- */

static cliq_status run_on_all(const struct cq_hosts *hosts, enum cq_algorithm algorithm,
                              const struct cq_call *call, struct cq_layout in, struct cq_layout out) {
    const struct cq_schedule schedule = {algorithm, hosts->map.rank, hosts->map.size, call->root};
    return cq_engine_run(&hosts->engine, &(struct cq_run){schedule, NULL, in, out, call->type});
}

static cliq_status copy_own_block(const struct cq_hosts *hosts, const struct cq_call *call,
                                  const struct cq_layout *in, int sent, const struct cq_layout *out,
                                  int received) {
    const struct cq_extent from = cq_block_of(in, sent);
    const struct cq_extent to = cq_block_of(out, received);
    if (from.bytes != to.bytes)
        return cq_engine_raise_counts(&hosts->engine, call->type, hosts->map.rank,
                                      cq_phrase("%zu", from.bytes / cq_types[call->type].size),
                                      hosts->map.rank, to.bytes);
    if (to.bytes && in->base + from.at != out->base + to.at)
        cq_copy(out->base + to.at, in->base + from.at, to.bytes);
    return CLIQ_OK;
}

/* Blocks go straight from rank to rank, whatever their hosts. */
static cliq_status move_blocks(const struct cq_hosts *hosts, const struct cq_call *call,
                               enum cq_algorithm algorithm) {
    const int rank = hosts->map.rank;
    const size_t all = call->bytes * (size_t)hosts->map.size;
    const bool has_one_input = algorithm == CQ_RING_GATHER || algorithm == CQ_TO_ROOT;
    const bool has_one_output = algorithm == CQ_FROM_ROOT;
    const struct cq_layout in = {(char *)call->in, has_one_input ? call->bytes : all, call->bytes,
                                 call->blocks[CQ_IN]};
    const struct cq_layout out = {call->out, has_one_output ? call->bytes : all, call->bytes,
                                  call->blocks[CQ_OUT]};
    if (rank == call->root || (algorithm != CQ_TO_ROOT && algorithm != CQ_FROM_ROOT))
        CQ_TRY(copy_own_block(hosts, call, &in, has_one_input ? CQ_WHOLE_BUFFER : rank, &out,
                              has_one_output ? CQ_WHOLE_BUFFER : rank));
    return run_on_all(hosts, algorithm, call, in, out);
}

static cliq_status broadcast_on_host(const struct cq_hosts *hosts, struct cq_call piece, int local_root) {
    piece.root = local_root;
    return hosts->map.local_size > 1 ? cq_host_broadcast(hosts->host, &piece) : CLIQ_OK;
}

/* In pieces, so that each host passes one on while the next is coming. */
static cliq_status broadcast(const struct cq_hosts *hosts, char *data, size_t bytes, int root) {
    const struct cq_rank_map *map = &hosts->map;
    const struct cq_schedule schedule = {CQ_TREE, map->host_of[map->rank], map->hosts, map->host_of[root]};
    size_t at = 0;
    do {
        const struct cq_layout whole = {bytes ? data + at : NULL, cq_min(bytes - at, CQ_PIECE_BYTES)};
        const struct cq_call piece = {hosts->host->group->call, whole.base, whole.base, whole.bytes,
                                      .type = CLIQ_BYTE};
        if (schedule.rank == schedule.root)
            CQ_TRY(broadcast_on_host(hosts, piece, map->local_rank[root]));
        if (map->local_rank[map->rank] == 0)
            CQ_TRY(cq_engine_run(&hosts->engine,
                                 &(struct cq_run){schedule, map->leaders, whole, whole, CLIQ_BYTE}));
        if (schedule.rank != schedule.root)
            CQ_TRY(broadcast_on_host(hosts, piece, 0));
    } while ((at += CQ_PIECE_BYTES) < bytes);
    return CLIQ_OK;
}

static cliq_status broadcast_alloc(struct cq_hosts *hosts, const struct cq_call *call) {
    const bool is_root = hosts->map.rank == call->root;
    size_t bytes = call->bytes;
    CQ_TRY(broadcast(hosts, (char *)&bytes, sizeof bytes, call->root));
    char *fresh = is_root ? NULL : malloc(cq_max(bytes, 1));
    cliq_status status = cq_hosts_agree(
        hosts,
        is_root || fresh
            ? CLIQ_OK
            : cq_fail_memory(cq_phrase("the root's %zu bytes at rank %d", bytes, hosts->map.rank).text));
    if (status == CLIQ_OK)
        status = broadcast(hosts, is_root ? call->out : fresh, bytes, call->root);
    if (status == CLIQ_OK && !is_root) {
        *call->new_data = fresh;
        *call->new_bytes = bytes;
    } else {
        free(fresh);
    }
    return status;
}

/* ---- The library's own steps ---- */

cliq_status cq_hosts_begin(struct cq_hosts *hosts, struct cq_signature call) {
    hosts->host->group->call = call;
    return cq_wire_begin_call(hosts->engine.wire, call);
}

cliq_status cq_hosts_agree(struct cq_hosts *hosts, cliq_status own) {
    struct {
        int64_t status;
        char message[CQ_MESSAGE_MAX];
    } verdict = {own};
    int32_t first = own == CLIQ_OK ? INT32_MAX : hosts->map.rank;
    if (own != CLIQ_OK)
        snprintf(verdict.message, sizeof verdict.message, "%s", cq_error());
    const struct cq_call vote = {hosts->host->group->call, (char *)&first, (char *)&first, sizeof first,
                                 .type = CLIQ_I32,         CLIQ_MIN};
    CQ_TRY(cq_fault_check(hosts->host->group));
    CQ_TRY(cq_hosts_allreduce(hosts, &vote, true));
    if (first < 0 || first >= hosts->map.size)
        return own;
    CQ_TRY(broadcast(hosts, (char *)&verdict, sizeof verdict, first));
    return CQ_FAIL(cq_known_error(verdict.status), "%.*s", (int)sizeof verdict.message - 1, verdict.message);
}

cliq_status cq_hosts_gather(struct cq_hosts *hosts, void *all, size_t bytes) {
    const struct cq_layout layout = {all, bytes * (size_t)hosts->map.size, bytes};
    return run_on_all(hosts, CQ_RING_GATHER, &(struct cq_call){.type = CLIQ_BYTE}, layout, layout);
}

/* ---- The program's calls ---- */

static cliq_status run_call(struct cq_hosts *hosts, const struct cq_call *call) {
    switch (cq_kind_of(call->signature)) {
    case CQ_BARRIER:
        CQ_TRY(cq_wire_access(hosts->wire_of_puts, &(struct cq_access){{.peer = CLIQ_ALL_RANKS}, CQ_FLUSH}));
        return cq_hosts_allreduce(hosts, &(struct cq_call){call->signature, .type = CLIQ_BYTE, CLIQ_BOR},
                                  true);
    case CQ_REDUCE: return cq_hosts_allreduce(hosts, call, hosts->map.rank == call->root);
    case CQ_REDUCE_SCATTER: return cq_hosts_reduce_scatter(hosts, call);
    case CQ_BROADCAST: return broadcast(hosts, call->out, call->bytes, call->root);
    case CQ_BROADCAST_ALLOC: return broadcast_alloc(hosts, call);
    case CQ_ALLGATHER:
    case CQ_ALLGATHERV: return move_blocks(hosts, call, CQ_RING_GATHER);
    case CQ_GATHER: return move_blocks(hosts, call, CQ_TO_ROOT);
    case CQ_SCATTER: return move_blocks(hosts, call, CQ_FROM_ROOT);
    case CQ_ALLTOALL:
    case CQ_ALLTOALLV: return move_blocks(hosts, call, CQ_PAIRWISE);
    default: return cq_hosts_allreduce(hosts, call, true);
    }
}

cliq_status cq_hosts_collective(struct cq_host *host, const struct cq_call *call) {
    CQ_TRY(cq_hosts_begin(host->hosts, call->signature));
    const cq_float_mode callers = cq_ieee_begin();
    const cliq_status status = run_call(host->hosts, call);
    cq_ieee_end(callers);
    if (status == CLIQ_OK && call->norm)
        cq_host_normalize(host, call);
    return status;
}
