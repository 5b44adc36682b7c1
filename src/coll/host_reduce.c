/* The collectives that reduce. Every algorithm's first meeting carries the signature, the factor of a scaled
 * sum, and either the data itself or the rank's offer to go without copies. */
#include <string.h>

#include "base/copy.h"
#include "coll/host.h"

struct job {
    struct cq_host *host;
    const struct cq_call *call;
    cq_reduce_fn *reduce;
    bool wants_result;
    bool others_want_result;
    bool streams;
    cq_float_mode callers_mode;
    bool has_met;
    struct cq_reduction reduction;
    const void *in[CQ_MAX_RANKS];
    void *out[CQ_MAX_RANKS];
    double scale[CQ_MAX_RANKS];
};

/* What is needed only to reduce waits until the peers have been told of this rank's arrival. */
CQ_INLINE void prepare_reduction(struct job *job) {
    const struct cq_host *host = job->host;
    const struct cq_call *call = job->call;
    job->reduce = cq_reducer(host->set, call->type, call->op);
    job->streams =
        call->bytes >= host->stream_from && call->in != call->out; /* in place, its lines are cached */
    job->reduction = (struct cq_reduction){job->in, job->out, job->scale, .ins = host->group->size};
    /* Conversions fill the processor's window with work, which leaves it too few loads in flight. */
    const bool converts = call->type >= CLIQ_F8E4M3 && call->type <= CLIQ_BF16;
    job->reduction.prefetch = converts ? call->bytes > (host->group->size == 2 ? 2 * CQ_KIB : CQ_LINE)
                                       : call->bytes >= host->prefetch_from && !job->streams;
    job->callers_mode = cq_ieee_begin();
}

/* Part of a message. */
struct share {
    size_t at, bytes;
};

CQ_INLINE cliq_status meet_first(struct job *job, const char *wanted, size_t wanted_bytes) {
    struct cq_group *group = job->host->group;
    cq_own_slot(group)->scale = job->call->scale;
    cq_arrive(group);
    if (!job->has_met)
        prepare_reduction(job);
    CQ_TRY(cq_await_others(group, wanted, wanted_bytes));
    job->has_met = true;
    for (int rank = 0; job->call->op == CQ_SCALED_SUM && rank < group->size; rank++)
        job->scale[rank] = rank == group->rank ? job->call->scale : cq_peer_slot(group, rank)->scale;
    return CLIQ_OK;
}

/* Meets with something staged. A rank that made an offer has staged nothing, so then this gives CLIQ_PENDING:
 * stage again, now that all know that the offer is not taken up. `wanted` is what this rank goes on to reduce
 * from the trays; a reduction has too many instructions to keep many lines on their way by itself. */
CQ_INLINE cliq_status meet_staged(struct job *job, struct share wanted) {
    struct cq_group *group = job->host->group;
    const char *lines = cq_tray(job->host, !group->rank, job->host->trays_passed + 1) + wanted.at;
    const size_t bytes = group->size == 2 ? cq_min(wanted.bytes, job->host->fetched_at_meeting) : 0;
    if (job->has_met) {
        cq_arrive(group);
        CQ_TRY(cq_await_others(group, lines, bytes));
    } else {
        cq_own_slot(group)->packet.words[CQ_IN] = 0;
        CQ_TRY(meet_first(job, lines, bytes));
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
    job->reduce(&job->reduction, 0, bytes >> __builtin_ctz(cq_types[job->call->type].size));
}

CQ_INLINE void reduce_to_result(struct job *job, const char *own, size_t at, size_t bytes) {
    job->in[(unsigned)job->host->group->rank % CQ_MAX_RANKS] = own;
    job->out[0] = job->call->out + at;
    reduce(job, 1, job->streams, bytes);
}

/* The data shares a cache line with the flag, so one line crosses from each rank. */
static cliq_status by_packet(struct job *job) {
    struct cq_group *group = job->host->group;
    const struct cq_call *call = job->call;
    if (call->bytes)
        memcpy(cq_own_slot(group)->packet.bytes, call->in, call->bytes);
    CQ_TRY(meet_first(job, NULL, 0));
    for (int rank = 0; rank < group->size; rank++)
        job->in[rank] = cq_peer_slot(group, rank)->packet.bytes;
    if (job->wants_result && call->bytes)
        reduce_to_result(job, call->in, 0, call->bytes);
    return CLIQ_OK;
}

/* Every rank stages all of a chunk, and reduces all of it: one meeting. */
CQ_INLINE cliq_status one_shot_chunk(struct job *job, size_t at, size_t bytes) {
    struct cq_host *host = job->host;
    if (job->others_want_result)
        cq_stage(host, !job->wants_result, cq_own_tray(host), job->call->in + at, bytes);
    CQ_TRY(meet_staged(job, (struct share){0, job->wants_result ? bytes : 0}));
    for (int rank = 0; rank < host->group->size; rank++)
        job->in[rank] = cq_peer_tray(host, rank);
    if (job->wants_result)
        reduce_to_result(job, job->call->in + at, at, bytes);
    return CLIQ_OK;
}

/* A rank's share of `bytes`. Shares start on cache lines, so that no line has two writers. */
CQ_INLINE struct share share_of(size_t bytes, int rank, int size) {
    /* A division would show in a short call between two. */
    const size_t each = cq_round_up(size == 2 ? (bytes + 1) / 2 : cq_divide_up(bytes, (size_t)size), CQ_LINE);
    const size_t at = cq_min(each * (size_t)rank, bytes);
    return (struct share){at, cq_min(each, bytes - at)};
}

/* Every rank reduces its share of a chunk, then fetches the others' results: two meetings, least work. */
static cliq_status two_shot_chunk(struct job *job, size_t at, size_t bytes) {
    const struct cq_host *host = job->host;
    const int own_rank = host->group->rank;
    const int size = host->group->size;
    const char *in = job->call->in + at;
    const struct share own = share_of(bytes, own_rank, size);
    const size_t after = own.at + own.bytes;

    if (own.at)
        cq_copy(cq_own_tray(host), in, own.at);
    if (after < bytes)
        cq_copy(cq_own_tray(host) + after, in + after, bytes - after);
    CQ_TRY(meet_staged(job, own));

    for (int rank = 0; rank < size; rank++)
        job->in[rank] = cq_peer_tray(host, rank) + own.at;
    job->in[own_rank] = in + own.at;
    int outs = 0;
    if (job->wants_result)
        job->out[outs++] = job->call->out + at + own.at;
    if (job->others_want_result)
        job->out[outs++] = cq_own_tray(host) + own.at;
    reduce(job, outs, job->wants_result && job->streams, own.bytes);
    CQ_TRY(meet_staged(job, (struct share){0}));

    for (int distance = 1; job->wants_result && distance < size; distance++) {
        const int rank = own_rank + distance - (own_rank + distance < size ? 0 : size);
        const struct share theirs = share_of(bytes, rank, size);
        char *out = job->call->out + at + theirs.at;
        if (job->streams)
            host->set->stream(out, cq_peer_tray(host, rank) + theirs.at, theirs.bytes);
        else
            cq_copy(out, cq_peer_tray(host, rank) + theirs.at, theirs.bytes);
    }
    return CLIQ_OK;
}

/* Stages a chunk of every other rank's block in that rank's lane, and reduces a chunk of its own. */
static cliq_status scattering_chunk(struct job *job, size_t at, size_t bytes) {
    const struct cq_host *host = job->host;
    const struct cq_call *call = job->call;
    struct cq_group *group = host->group;
    const bool in_packet = call->bytes * (size_t)(group->size - 1) <= CQ_PACKET_BYTES;
    const size_t lane = in_packet ? bytes : cq_round_up(bytes, CQ_LINE);
    char *area = in_packet ? (char *)cq_own_slot(group)->packet.bytes : cq_own_tray(host);
    for (int rank = 0; rank < group->size; rank++) {
        if (rank != group->rank)
            cq_copy(area + cq_lane(group->rank, rank) * lane, call->in + (size_t)rank * call->bytes + at,
                    bytes);
    }
    CQ_TRY(in_packet ? meet_first(job, NULL, 0) : meet_staged(job, (struct share){0, bytes}));
    for (int rank = 0; rank < group->size; rank++)
        job->in[rank] =
            (in_packet ? (const char *)cq_peer_slot(group, rank)->packet.bytes : cq_peer_tray(host, rank)) +
            cq_lane(rank, group->rank) * lane;
    reduce_to_result(job, call->in + (size_t)group->rank * call->bytes + at, at, bytes);
    return CLIQ_OK;
}

CQ_INLINE cliq_status in_chunks(struct job *job, cliq_status (*do_chunk)(struct job *, size_t, size_t),
                                size_t chunk) {
    for (size_t at = 0; at < job->call->bytes;) {
        const size_t bytes = cq_min(job->call->bytes - at, chunk);
        const cliq_status status = do_chunk(job, at, bytes);
        if (status == CLIQ_OK)
            at += bytes;
        else if (status != CLIQ_PENDING)
            return status;
    }
    return CLIQ_OK;
}

CQ_INLINE cliq_status by_staging(struct job *job) {
    const struct cq_host *host = job->host;
    if (job->call->bytes <= host->one_shot_most || host->group->size == 1)
        return in_chunks(job, one_shot_chunk, host->tray_bytes);
    return in_chunks(job, two_shot_chunk, host->tray_bytes);
}

/* Every rank reduces its share straight from and to all ranks' buffers. That needs all to have offered
 * buffers in the same windows, which each can tell for itself; otherwise all stage. */
static cliq_status by_zero_copy(struct job *job) {
    struct cq_group *group = job->host->group;
    const struct cq_call *call = job->call;
    const uint64_t offer[2] = {cq_location(call->window[CQ_IN], call->in),
                               cq_location(call->window[CQ_OUT], call->out)};
    memcpy(cq_own_slot(group)->packet.words, offer, sizeof offer);
    CQ_TRY(meet_first(job, NULL, 0));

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
    reduce(job, group->size,
           call->bytes >= job->host->zero_copy_streams_from && call->in != call->out ? group->size : 0,
           own.bytes);
    return cq_meet_last(group);
}

static cliq_status select_allreduce(struct job *job) {
    const struct cq_call *call = job->call;
    if (call->bytes <= CQ_PACKET_BYTES)
        return by_packet(job);
    return call->window[CQ_IN] && call->window[CQ_OUT] ? by_zero_copy(job) : by_staging(job);
}

static cliq_status select_reduce(struct job *job) {
    const struct cq_host *host = job->host;
    job->wants_result = host->group->rank == job->call->root;
    job->others_want_result = !job->wants_result;
    if (job->call->bytes <= CQ_PACKET_BYTES)
        return by_packet(job);
    /* A root with one peer keeps pace with it, so sharing out the work would only add traffic. */
    if (host->group->size == 2)
        return in_chunks(job, one_shot_chunk, cq_pipelined_piece(host, job->call->bytes, host->tray_bytes));
    return by_staging(job);
}

static cliq_status select_reduce_scatter(struct job *job) {
    if (job->call->bytes == 0)
        return meet_first(job, NULL, 0);
    return in_chunks(job, scattering_chunk, cq_lane_bytes(job->host->tray_bytes, job->host->group->size));
}

CQ_INLINE cliq_status run(struct cq_host *host, const struct cq_call *call,
                          cliq_status (*select)(struct job *)) {
    struct job job; /* its arrays are too long to clear on this path */
    job.host = host;
    job.call = call;
    job.wants_result = true;
    job.others_want_result = host->group->size > 1;
    job.has_met = false;
    job.callers_mode = CQ_IEEE_MODE;
    const cliq_status status = select(&job);
    cq_ieee_end(job.callers_mode);
    return status;
}

cliq_status cq_host_allreduce(struct cq_host *host, const struct cq_call *call) {
    return run(host, call, select_allreduce);
}

cliq_status cq_host_reduce(struct cq_host *host, const struct cq_call *call) {
    return run(host, call, select_reduce);
}

cliq_status cq_host_reduce_scatter(struct cq_host *host, const struct cq_call *call) {
    return run(host, call, select_reduce_scatter);
}

void cq_host_normalize(const struct cq_host *host, const struct cq_call *call) {
    const struct cq_norm *norm = call->norm;
    const size_t row_bytes = norm->width * cq_types[call->type].size;
    const cq_float_mode callers = cq_ieee_begin();
    for (size_t at = 0; at < call->bytes; at += row_bytes)
        host->set->normalize[call->type](call->out + at, norm->residual + at, norm->weight, norm->width,
                                         norm->epsilon);
    cq_ieee_end(callers);
}

cliq_status cq_host_allreduce_rmsnorm(struct cq_host *host, const struct cq_call *call) {
    CQ_TRY(cq_host_allreduce(host, call));
    if (call->norm)
        cq_host_normalize(host, call);
    return CLIQ_OK;
}
