#include "coll/call.h"

#include <string.h>

size_t cq_call_room(const struct cq_call *call) {
    size_t count = 0;
    for (int side = CQ_IN; side <= CQ_OUT; side++)
        count += call->blocks[side] ? call->blocks[side]->count : 0;
    return 2 * count * sizeof(size_t);
}

void cq_call_keep(struct cq_kept_call *kept, const struct cq_call *call, cq_host_collective *on_host,
                  void *room) {
    size_t *tables = room;
    kept->call = *call;
    kept->on_host = on_host;
    if (call->norm) {
        kept->norm = *call->norm;
        kept->call.norm = &kept->norm;
    }
    for (int side = CQ_IN; side <= CQ_OUT; side++) {
        const struct cq_blocks *blocks = call->blocks[side];
        if (blocks) {
            const size_t bytes = blocks->count * sizeof *tables;
            kept->blocks[side] =
                (struct cq_blocks){memcpy(tables, blocks->at, bytes),
                                   memcpy(tables + blocks->count, blocks->bytes, bytes), blocks->count};
            tables += 2 * blocks->count;
            kept->call.blocks[side] = &kept->blocks[side];
        }
    }
}

char *cq_call_buffer(const struct cq_call *call, int buffer, size_t *bytes) {
    if (buffer <= CQ_OUT) {
        *bytes = call->used[buffer].bytes;
        return *bytes ? (buffer == CQ_IN ? (char *)call->in : call->out) + call->used[buffer].at : NULL;
    }
    *bytes = 0;
    if (!call->norm || call->bytes == 0)
        return NULL;
    *bytes = buffer == CQ_RESIDUAL ? call->bytes : call->norm->width * cq_types[call->type].size;
    return buffer == CQ_RESIDUAL ? call->norm->residual : (char *)call->norm->weight;
}

void cq_call_redirect(struct cq_call *call, char *in, char *out) {
    const bool has_one_buffer =
        call->in == call->out && call->used[CQ_OUT].bytes == 0; /* a broadcast's root */
    if (in)
        call->in = in - call->used[CQ_IN].at;
    if (out)
        call->out = out - call->used[CQ_OUT].at;
    else if (has_one_buffer)
        call->out = (char *)call->in;
    call->window[CQ_IN] = call->window[CQ_OUT] = NULL;
}

bool cq_call_next_written(const struct cq_call *call, int size, int *rank, struct cq_extent *run) {
    const struct cq_blocks *blocks = call->blocks[CQ_OUT];
    *run = (struct cq_extent){0, !blocks && *rank == 0 ? call->used[CQ_OUT].bytes : 0};
    if (!blocks)
        *rank = size;
    for (; blocks && *rank < size; ++*rank) {
        const size_t at = blocks->at[*rank] - call->used[CQ_OUT].at;
        if (run->bytes == 0)
            run->at = at;
        else if (blocks->bytes[*rank] && at != run->at + run->bytes)
            break;
        run->bytes += blocks->bytes[*rank];
    }
    return run->bytes > 0;
}
