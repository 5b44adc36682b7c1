/* All-reduce on the host. Every algorithm's first meeting carries the signature, the factor of a scaled sum,
 * and either the data itself or the rank's offer to go without copies. */
#include <string.h>

#include "coll/host.h"

struct job {
    struct cq_host *host;
    const struct cq_call *call;
    cq_reduce_fn *reduce;
    size_t element_bytes;
    bool has_met;
    struct cq_reduction reduction;
    const void *in[CQ_MAX_RANKS];
    void *out[CQ_MAX_RANKS];
    double scale[CQ_MAX_RANKS];
};

CQ_INLINE cliq_status meet_first(struct job *job) {
    struct cq_group *group = job->host->group;
    cq_own_slot(group)->scale = job->call->scale;
    CQ_TRY(cq_meet(group));
    job->has_met = true;
    for (int rank = 0; job->call->op == CQ_SCALED_SUM && rank < group->size; rank++)
        job->scale[rank] = rank == group->rank ? job->call->scale : cq_peer_slot(group, rank)->scale;
    return CLIQ_OK;
}

/* Meets with something staged. A rank that made an offer has staged nothing, so then this gives CLIQ_PENDING:
 * stage again, now that all know that the offer is not taken up. */
CQ_INLINE cliq_status meet_staged(struct job *job) {
    struct cq_group *group = job->host->group;
    if (job->has_met) {
        CQ_TRY(cq_meet(group));
    } else {
        cq_own_slot(group)->packet.words[CQ_IN] = 0;
        CQ_TRY(meet_first(job));
        for (int rank = 0; rank < group->size; rank++) {
            if (CQ_UNLIKELY(rank != group->rank && cq_peer_slot(group, rank)->packet.words[CQ_IN]))
                return CLIQ_PENDING;
        }
    }
    job->host->trays_passed++;
    return CLIQ_OK;
}

CQ_INLINE void reduce(struct job *job, int outs, int streamed, size_t bytes) {
    job->reduction.outs = outs;
    job->reduction.streamed = streamed;
    job->reduce(&job->reduction, 0, bytes >> __builtin_ctzl(job->element_bytes));
}

/* The data shares a cache line with the flag, so one line crosses from each rank. */
static cliq_status by_packet(struct job *job) {
    struct cq_group *group = job->host->group;
    const struct cq_call *call = job->call;
    if (call->bytes)
        memcpy(cq_own_slot(group)->packet.bytes, call->in, call->bytes);
    CQ_TRY(meet_first(job));
    for (int rank = 0; rank < group->size; rank++)
        job->in[rank] = cq_peer_slot(group, rank)->packet.bytes;
    job->in[group->rank] = call->in;
    job->out[0] = call->out;
    reduce(job, 1, 0, call->bytes);
    return CLIQ_OK;
}

/* Every rank stages all of a chunk, and reduces all of it: one meeting. */
static cliq_status one_shot_chunk(struct job *job, size_t at, size_t bytes) {
    const struct cq_host *host = job->host;
    const struct cq_call *call = job->call;
    memcpy(cq_own_tray(host), call->in + at, bytes);
    CQ_TRY(meet_staged(job));
    for (int rank = 0; rank < host->group->size; rank++)
        job->in[rank] = cq_peer_tray(host, rank);
    job->in[host->group->rank] = call->in + at;
    job->out[0] = call->out + at;
    reduce(job, 1, call->bytes >= host->stream_from, bytes);
    return CLIQ_OK;
}

/* A rank's share of `bytes`. Shares start on cache lines, so that no line has two writers. */
struct share {
    size_t at, bytes;
};

static struct share share_of(size_t bytes, int rank, int size) {
    const size_t each = cq_round_up(cq_divide_up(bytes, (size_t)size), CQ_LINE);
    const size_t at = cq_min(each * (size_t)rank, bytes);
    return (struct share){at, cq_min(each, bytes - at)};
}

/* Every rank reduces its share of a chunk, then fetches the others' results: two meetings, least work. */
static cliq_status two_shot_chunk(struct job *job, size_t at, size_t bytes) {
    const struct cq_host *host = job->host;
    const int own_rank = host->group->rank;
    const int size = host->group->size;
    const bool streams = job->call->bytes >= host->stream_from;
    const char *in = job->call->in + at;
    char *out = job->call->out + at;
    const struct share own = share_of(bytes, own_rank, size);
    const size_t after = own.at + own.bytes;

    memcpy(cq_own_tray(host), in, own.at);
    memcpy(cq_own_tray(host) + after, in + after, bytes - after);
    CQ_TRY(meet_staged(job));

    for (int rank = 0; rank < size; rank++)
        job->in[rank] = cq_peer_tray(host, rank) + own.at;
    job->in[own_rank] = in + own.at;
    job->out[0] = out + own.at;
    job->out[1] = cq_own_tray(host) + own.at;
    reduce(job, 2, streams, own.bytes);
    CQ_TRY(meet_staged(job));

    for (int distance = 1; distance < size; distance++) {
        const int rank = (own_rank + distance) % size;
        const struct share theirs = share_of(bytes, rank, size);
        if (streams)
            host->set->stream(out + theirs.at, cq_peer_tray(host, rank) + theirs.at, theirs.bytes);
        else
            memcpy(out + theirs.at, cq_peer_tray(host, rank) + theirs.at, theirs.bytes);
    }
    return CLIQ_OK;
}

static cliq_status by_staging(struct job *job) {
    const struct cq_host *host = job->host;
    const size_t total = job->call->bytes;
    for (size_t at = 0; at < total;) {
        const size_t bytes = cq_min(total - at, host->tray_bytes);
        const cliq_status status =
            total <= host->one_shot_most ? one_shot_chunk(job, at, bytes) : two_shot_chunk(job, at, bytes);
        if (status == CLIQ_OK)
            at += bytes;
        else if (status != CLIQ_PENDING)
            return status;
    }
    return CLIQ_OK;
}

/* Every rank reduces its share straight from and to all ranks' buffers. That needs all to have offered
 * buffers in the same windows, which each can tell for itself; otherwise all stage. */
static cliq_status by_zero_copy(struct job *job) {
    struct cq_group *group = job->host->group;
    const struct cq_call *call = job->call;
    const uint64_t offer[2] = {cq_location(call->window[CQ_IN], call->in),
                               cq_location(call->window[CQ_OUT], call->out)};
    memcpy(cq_own_slot(group)->packet.words, offer, sizeof offer);
    CQ_TRY(meet_first(job));

    const struct share own = share_of(call->bytes, group->rank, group->size);
    for (int rank = 0; rank < group->size; rank++) {
        const uint64_t *theirs = rank == group->rank ? offer : cq_peer_slot(group, rank)->packet.words;
        const char *in = cq_address(call->window[CQ_IN], theirs[CQ_IN], call->bytes);
        char *out = cq_address(call->window[CQ_OUT], theirs[CQ_OUT], call->bytes);
        if (!in || !out)
            return by_staging(job);
        job->in[rank] = in + own.at;
        job->out[rank] = out + own.at;
    }
    job->reduction.prefetch = true;
    reduce(job, group->size, call->bytes >= job->host->stream_from ? group->size : 0, own.bytes);
    return cq_meet_last(group);
}

static cliq_status run(struct job *job) {
    const struct cq_call *call = job->call;
    if (call->bytes <= CQ_PACKET_BYTES)
        return by_packet(job);
    if (job->host->group->size == 1) {
        job->scale[0] = call->scale;
        job->in[0] = call->in;
        job->out[0] = call->out;
        reduce(job, 1, 0, call->bytes);
        return CLIQ_OK;
    }
    return call->window[CQ_IN] && call->window[CQ_OUT] ? by_zero_copy(job) : by_staging(job);
}

cliq_status cq_host_allreduce(struct cq_host *host, const struct cq_call *call) {
    struct job job; /* its arrays are too long to clear on this path */
    job.host = host;
    job.call = call;
    job.reduce = cq_reducer(host->set, call->type, call->op);
    job.element_bytes = cq_types[call->type].size;
    job.has_met = false;
    job.reduction = (struct cq_reduction){job.in, job.out, job.scale, .ins = host->group->size};

    cq_call_begin(host->group, call->signature);
    const cq_float_mode callers = cq_ieee_begin();
    const cliq_status status = run(&job);
    cq_ieee_end(callers);
    return status;
}
