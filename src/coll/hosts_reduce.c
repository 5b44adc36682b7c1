/* Reductions over several hosts. Each host reduces for itself; its first ranks, as many as the smallest host
 * has, each carry a slice between the hosts; and each host gathers the slices. That goes on a chunk at a
 * time.
 *
 * Each step between hosts rounds to the type. So fp8, which would saturate, and an average of f16, whose sum
 * may overflow, travel as f32. */

#include "base/copy.h"
#include "coll/hosts.h"

/* Up to here fewer steps matter more than fewer bytes. */
#define DOUBLING_MOST (32 * CQ_KIB)

/* How a call's elements travel. */
struct passage {
    cliq_type type;
    cliq_op first_op, op; /* on the host, and between hosts */
    size_t element, wide_element;
    int divisor; /* 1 unless it is an average */
};

static struct passage passage_of(const struct cq_hosts *hosts, const struct cq_call *call) {
    const bool is_average = call->op == CLIQ_AVG;
    const bool widens =
        call->type == CLIQ_F8E4M3 || call->type == CLIQ_F8E5M2 || (call->type == CLIQ_F16 && is_average);
    const cliq_type type = widens ? CLIQ_F32 : call->type;
    return (struct passage){type,
                            is_average ? CLIQ_SUM : call->op,
                            is_average || call->op == CQ_SCALED_SUM ? CLIQ_SUM : call->op,
                            cq_types[call->type].size,
                            cq_types[type].size,
                            is_average ? hosts->map.size : 1};
}

/* Reduces one rank's data by itself, which applies its factor. */
static void take_in(const struct cq_hosts *hosts, const struct cq_call *call, const struct passage *passage,
                    const void *in, void *out, size_t count) {
    const struct cq_reduction alone = {&in, &out, &call->scale, .ins = 1, .outs = 1};
    cq_reducer(hosts->host->set, passage->type, passage->first_op)(&alone, 0, count);
}

static void give_out(const struct cq_call *call, const struct passage *passage, char *result, char *out,
                     size_t count) {
    if (passage->divisor > 1)
        cq_divide(passage->type, result, count, passage->divisor);
    if (passage->type != call->type)
        cq_narrow(call->type, (const float *)result, out, count);
    else if (count && result != out)
        cq_copy(out, result, count * passage->element);
}

static cliq_status between_hosts(const struct cq_hosts *hosts, const struct passage *passage, const char *in,
                                 char *out, size_t bytes) {
    const struct cq_rank_map *map = &hosts->map;
    const size_t each = cq_round_up(cq_divide_up(bytes, (size_t)map->hosts), CQ_LINE);
    const bool doubles = bytes <= DOUBLING_MOST;
    struct cq_run run = {{doubles ? CQ_DOUBLING : CQ_RING_REDUCE, map->host_of[map->rank], map->hosts},
                         map->lane,
                         {(char *)in, bytes, each},
                         {out, bytes, each},
                         passage->type,
                         passage->op};
    CQ_TRY(cq_engine_run(&hosts->engine, &run));
    run.schedule.algorithm = CQ_RING_GATHER;
    return doubles ? CLIQ_OK : cq_engine_run(&hosts->engine, &run);
}

static cliq_status allreduce_chunk(const struct cq_hosts *hosts, const struct cq_call *call,
                                   const struct passage *passage, const char *in, char *out, size_t count) {
    const struct cq_rank_map *map = &hosts->map;
    const size_t bytes = count * passage->wide_element;
    struct cq_call local = {call->signature,     in, out, bytes, .type = passage->type, passage->first_op,
                            .scale = call->scale};
    if (map->local_size > 1)
        CQ_TRY(cq_host_allreduce(hosts->host, &local));
    else if (call->op == CQ_SCALED_SUM)
        take_in(hosts, call, passage, in, out, count);
    in = map->local_size > 1 || call->op == CQ_SCALED_SUM ? out : in;

    const int own = map->local_rank[map->rank];
    const size_t lanes = bytes <= DOUBLING_MOST ? 1 : (size_t)map->fewest;
    const struct cq_layout slices = {out, bytes, cq_round_up(cq_divide_up(bytes, lanes), CQ_LINE)};
    const struct cq_extent slice = cq_block_of(&slices, own);
    if ((size_t)own < lanes)
        CQ_TRY(between_hosts(hosts, passage, bytes ? in + slice.at : NULL, bytes ? out + slice.at : NULL,
                             slice.bytes));
    if (map->local_size == 1)
        return CLIQ_OK;
    if (lanes == 1)
        return cq_host_broadcast(hosts->host, &local);

    size_t tables[2][CQ_MAX_RANKS];
    const struct cq_blocks blocks = {tables[0], tables[1], (size_t)map->local_size};
    for (int rank = 0; rank < map->local_size; rank++) {
        blocks.at[rank] = cq_block_of(&slices, rank).at;
        blocks.bytes[rank] = cq_block_of(&slices, rank).bytes;
    }
    local.in = out + slice.at;
    local.bytes = slice.bytes;
    local.blocks[CQ_OUT] = &blocks;
    return cq_host_allgatherv(hosts->host, &local);
}

cliq_status cq_hosts_allreduce(struct cq_hosts *hosts, const struct cq_call *call, bool wants_result) {
    const struct passage passage = passage_of(hosts, call);
    const size_t total = call->bytes / passage.element;
    const size_t lanes = (size_t)hosts->map.hosts * (size_t)hosts->map.fewest;
    const size_t most = cq_min(lanes * CQ_PIECE_BYTES, hosts->work_bytes) / passage.wide_element;
    if (total == 0)
        return allreduce_chunk(hosts, call, &passage, NULL, NULL, 0);
    for (size_t first = 0; first < total; first += most) {
        const size_t count = cq_min(total - first, most);
        const char *in = call->in + first * passage.element;
        char *out = wants_result ? call->out + first * passage.element : NULL;
        char *result = wants_result && passage.type == call->type ? out : hosts->work;
        if (passage.type != call->type) {
            cq_widen(call->type, in, (float *)result, count);
            in = result;
        }
        CQ_TRY(allreduce_chunk(hosts, call, &passage, in, result, count));
        if (wants_result)
            give_out(call, &passage, result, out, count);
    }
    return CLIQ_OK;
}

/* A ring of all ranks, on a column of every block at a time. */
cliq_status cq_hosts_reduce_scatter(struct cq_hosts *hosts, const struct cq_call *call) {
    const struct passage passage = passage_of(hosts, call);
    const size_t size = (size_t)hosts->map.size;
    const size_t total = call->bytes / passage.element;
    const size_t most = hosts->work_bytes / size / CQ_LINE * CQ_LINE / passage.wide_element;
    size_t first = 0;
    do {
        const size_t count = cq_min(total - first, most);
        const struct cq_layout columns = {hosts->work, size * count * passage.wide_element,
                                          count * passage.wide_element};
        for (size_t block = 0; count && block < size; block++) {
            const char *in = call->in + block * call->bytes + first * passage.element;
            char *column = columns.base + block * columns.each;
            if (passage.type != call->type)
                cq_widen(call->type, in, (float *)column, count);
            take_in(hosts, call, &passage, passage.type != call->type ? column : in, column, count);
        }
        CQ_TRY(
            cq_engine_run(&hosts->engine, &(struct cq_run){{CQ_RING_REDUCE, hosts->map.rank, hosts->map.size},
                                                           NULL,
                                                           columns,
                                                           columns,
                                                           passage.type,
                                                           passage.op}));
        if (count)
            give_out(call, &passage, columns.base + (size_t)hosts->map.rank * columns.each,
                     call->out + first * passage.element, count);
    } while ((first += most) < total);
    return CLIQ_OK;
}
