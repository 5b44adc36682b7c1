/* Queueing one-sided operations on streams, and the lanes that they take. */
#include <stdlib.h>
#include <string.h>

#include "base/shared.h"
#include "coll/proxy.h"

#define BOUNCE_BYTES CQ_MIB

/* ---- Lanes. Under the proxy's lock. ---- */

static void free_errands(struct cq_lane *lane, uint64_t last_call) {
    for (struct cq_errand *errand;
         (errand = lane->first) && errand->call <= last_call && errand != lane->running; free(errand)) {
        lane->first = errand->next;
        cq_count_use(&errand->access, -1);
    }
}

static void tidy(struct cq_proxy *proxy) {
    for (size_t i = 0; i < proxy->lanes; i++) {
        struct cq_lane *lane = proxy->lane[i];
        if (!lane->ties) {
            free_errands(lane, proxy->words[i].finished);
        } else if (!lane->queuers && !lane->running && !cq_graph_ties_hold(lane->ties)) {
            free_errands(lane, UINT64_MAX);
            cq_graph_ties_release(lane->ties);
            lane->ties = NULL;
            proxy->duties--;
        }
    }
}

void cq_proxy_tidy(struct cq_proxy *proxy) {
    pthread_mutex_lock(&proxy->lock);
    tidy(proxy);
    pthread_mutex_unlock(&proxy->lock);
}

bool cq_proxy_is_idle(void *context) {
    const struct cq_proxy *proxy = context;
    for (size_t i = 0, lanes = proxy->lanes; i < lanes; i++) {
        if (proxy->gpu->driver->is_event_pending(proxy->lane[i]->latest))
            return false;
    }
    return true;
}

void cq_proxy_free_lanes(struct cq_proxy *proxy) {
    struct cq_visit visit;
    const bool has_entered = proxy->lanes && cq_gpu_enter(proxy->gpu, &visit) == CLIQ_OK;
    for (size_t i = 0; i < proxy->lanes; i++) {
        struct cq_lane *lane = proxy->lane[i];
        lane->running = NULL;
        free_errands(lane, UINT64_MAX);
        cq_graph_ties_release(lane->ties);
        if (has_entered)
            proxy->gpu->driver->destroy_event(lane->latest);
        if (lane->bounce)
            cq_gpu_retire_pinned(proxy->gpu, lane->bounce);
        free(lane);
    }
    if (has_entered)
        cq_gpu_leave(&visit);
    if (proxy->words)
        cq_gpu_retire_pinned(proxy->gpu, proxy->words);
}

static cliq_status add_lane(struct cq_proxy *proxy) {
    if (proxy->lanes == CQ_MOST_LANES)
        return CQ_FAIL(CLIQ_ERR_LIMIT,
                       "%d streams and graphs have one-sided operations already; destroy some graphs",
                       CQ_MOST_LANES);
    struct cq_lane *lane = malloc(sizeof *lane);
    if (!lane)
        return cq_fail_memory("a stream's record");
    *lane = (struct cq_lane){.lock = PTHREAD_MUTEX_INITIALIZER};
    const cliq_status status = proxy->gpu->driver->create_event(&lane->latest);
    if (status != CLIQ_OK) {
        free(lane);
        return status;
    }
    proxy->lane[proxy->lanes] = lane;
    proxy->lanes++;
    return CLIQ_OK;
}

static cliq_status take_lane(struct cq_proxy *proxy, const struct cq_stream_state *state, size_t *index) {
    const uint64_t capture = state->graph ? state->capture : UINT64_MAX;
    tidy(proxy);
    *index = proxy->lanes;
    for (size_t i = proxy->lanes; i-- > 0;) {
        struct cq_lane *lane = proxy->lane[i];
        const bool is_free = !lane->first && !lane->queuers && !lane->ties;
        if (!is_free && lane->stream == state->id && lane->capture == capture) {
            *index = i;
            lane->queuers++;
            return CLIQ_OK;
        }
        *index = is_free ? i : *index;
    }
    if (*index == proxy->lanes)
        CQ_TRY(add_lane(proxy));
    struct cq_lane *lane = proxy->lane[*index];
    if (state->graph && !(lane->ties = cq_graph_ties_create()))
        return cq_fail_memory("a graph's record");
    proxy->duties += state->graph != NULL;
    lane->stream = state->id;
    lane->capture = capture;
    lane->queuers++;
    return CLIQ_OK;
}

/* ---- One call. Under its lane's lock, in the GPU's context. ---- */

struct call {
    struct cq_proxy *proxy;
    const struct cq_access *access;
    void *stream;
    struct cq_stream_state state;
    struct cq_lane *lane;
    struct cq_lane_words *words; /* as the GPU names them */
    size_t piece, at;            /* how far it has been queued */
};

static cliq_status pin(struct cq_gpu *gpu, size_t bytes, void **host, void **device) {
    int fd = CQ_NO_FD;
    CQ_TRY(cq_shared_create("cliq-proxy", bytes, &fd));
    cliq_status status = cq_shared_commit(fd, 0, bytes);
    if (status == CLIQ_OK)
        status = cq_gpu_pin_shared(gpu, fd, bytes, host, device);
    cq_close(&fd);
    return status;
}

/* Pinning may wait for streams that wait for the proxy's thread, so it is done outside the proxy's lock. */
static cliq_status make_gates(struct cq_proxy *proxy) {
    void *host, *device;
    if (proxy->lanes)
        return CLIQ_OK;
    CQ_TRY(pin(proxy->gpu, CQ_MOST_LANES * sizeof *proxy->words, &host, &device));
    pthread_mutex_lock(&proxy->lock);
    const bool is_first = !proxy->words;
    if (is_first) {
        proxy->words = host;
        proxy->words_on_gpu = device;
    }
    pthread_mutex_unlock(&proxy->lock);
    if (!is_first)
        cq_gpu_retire_pinned(proxy->gpu, host);
    return CLIQ_OK;
}

static cliq_status make_errand(const struct call *call, size_t most_pieces, struct cq_errand **errand) {
    if (!(*errand = malloc(sizeof **errand + most_pieces * sizeof *(*errand)->pieces)))
        return cq_fail_memory("a call");
    **errand = (struct cq_errand){*call->access, .call = call->lane->calls + 1, call->state.graph};
    (*errand)->access.pieces = (*errand)->pieces;
    (*errand)->access.count = 0;
    return CLIQ_OK;
}

static void keep_errand(const struct call *call, struct cq_errand *errand) {
    struct cq_lane *lane = call->lane;
    cq_count_use(&errand->access, 1);
    pthread_mutex_lock(&call->proxy->lock);
    *(lane->first ? &lane->last->next : &lane->first) = errand;
    lane->last = errand;
    pthread_mutex_unlock(&call->proxy->lock);
}

static cliq_status run_errand(const struct call *call, struct cq_errand *errand) {
    struct cq_proxy *proxy = call->proxy;
    const struct cq_stream_op ops[] = {{CQ_WRITE, (void *)&call->words->gate, CQ_FULL | (uintptr_t)errand},
                                       {CQ_AWAIT_TOP_CLEAR, (void *)&call->words->gate}};
    keep_errand(call, errand);
    proxy->duties += !errand->is_in_graph;
    cq_bell_ring(&proxy->bell);
    const cliq_status status = proxy->gpu->driver->stream_ops(call->stream, ops, CQ_COUNT_OF(ops));
    proxy->duties -= status != CLIQ_OK && !errand->is_in_graph;
    return status;
}

static cliq_status copy(const struct call *call, char *mine, char *other, size_t bytes) {
    const bool is_put = call->access->kind == CQ_PUT;
    return bytes ? call->proxy->gpu->driver->copy(is_put ? other : mine, is_put ? mine : other, bytes,
                                                  call->stream)
                 : CLIQ_OK;
}

/* A card's writes reach a kernel that is already queued only by way of host memory. */
static bool needs_bounce(const struct call *call, const struct cq_piece *piece) {
    const struct cq_access *access = call->access;
    const struct cq_one_sided *one_sided = call->proxy->one_sided;
    return piece->is_on_device && piece->bytes &&
           (access->kind != CQ_PUT || cq_neighbour(one_sided, access->transfer.peer) != CQ_NOBODY ||
            !cq_direct_rails(access->exposure, one_sided->rank, access->transfer.peer, piece));
}

/* Queues as much as fits through the lane's pinned memory. Only a put has more than one piece. */
static cliq_status queue_round(struct call *call) {
    const struct cq_access *access = call->access;
    struct cq_lane *lane = call->lane;
    struct cq_errand *errand;
    cliq_status status = CLIQ_OK;
    char *bounced = NULL;
    size_t used = 0;
    CQ_TRY(make_errand(call, cq_min(access->count - call->piece, 256), &errand));
    while (status == CLIQ_OK && call->piece < access->count && errand->access.count < 256 &&
           used < BOUNCE_BYTES) {
        struct cq_piece piece = access->pieces[call->piece];
        if (needs_bounce(call, &piece)) {
            bounced = piece.data + call->at;
            piece =
                (struct cq_piece){lane->bounce + used, cq_min(piece.bytes - call->at, BOUNCE_BYTES - used),
                                  piece.offset + call->at, .held = piece.held};
            used += piece.bytes;
            status = access->kind == CQ_PUT ? copy(call, bounced, piece.data, piece.bytes) : CLIQ_OK;
        }
        errand->pieces[errand->access.count++] = piece;
        if ((call->at += piece.bytes) == access->pieces[call->piece].bytes)
            call->piece++, call->at = 0;
    }
    errand->access.trailer = call->piece == access->count ? access->trailer : CQ_NO_TRAILER;
    if (status != CLIQ_OK) {
        free(errand);
        return status;
    }
    CQ_TRY(run_errand(call, errand));
    return access->kind == CQ_PUT ? CLIQ_OK : copy(call, bounced, lane->bounce, used);
}

/* The stream copies by itself, and its errand only holds the windows. */
static cliq_status queue_copies(struct call *call, char *part) {
    const struct cq_access *access = call->access;
    struct cq_errand *errand;
    CQ_TRY(make_errand(call, access->count, &errand));
    memcpy(errand->pieces, access->pieces, (errand->access.count = access->count) * sizeof *access->pieces);
    keep_errand(call, errand);
    for (; call->piece < access->count; call->piece++) {
        const struct cq_piece *piece = &access->pieces[call->piece];
        CQ_TRY(copy(call, piece->data, part + piece->offset, piece->bytes));
    }
    return access->trailer == CQ_NO_TRAILER ? CLIQ_OK : queue_round(call);
}

static char *mapped_part(const struct call *call) {
    const struct cq_access *access = call->access;
    const int neighbour = access->kind == CQ_PUT || access->kind == CQ_GET
                              ? cq_neighbour(call->proxy->one_sided, access->transfer.peer)
                              : CQ_NOBODY;
    const struct cq_part *part = neighbour == CQ_NOBODY ? NULL : &access->exposure->parts.part[neighbour];
    return part && part->way == CQ_BY_POINTER && part->is_on_device ? part->address : NULL;
}

static cliq_status queue_call(struct call *call) {
    const struct cq_one_sided *one_sided = call->proxy->one_sided;
    struct cq_gpu *gpu = call->proxy->gpu;
    struct cq_lane *lane = call->lane;
    char *part = mapped_part(call);
    for (size_t i = 0; !part && !lane->bounce && i < call->access->count; i++) {
        if (needs_bounce(call, &call->access->pieces[i]))
            CQ_TRY(pin(gpu, BOUNCE_BYTES, (void **)&lane->bounce, &(void *){NULL}));
    }
    if (call->state.graph)
        CQ_TRY(cq_graph_ties_add(lane->ties, gpu, &call->state));
    cliq_status status = part ? queue_copies(call, part) : queue_round(call);
    while (status == CLIQ_OK && call->piece < call->access->count)
        status = queue_round(call);
    if (call->state.graph) /* a failed capture runs nothing */
        return status;
    const struct cq_stream_op finish = {CQ_WRITE, (void *)&call->words->finished, ++lane->calls};
    if (status == CLIQ_OK)
        status = gpu->driver->stream_ops(call->stream, &finish, 1);
    const cliq_status recorded = gpu->driver->record_event(lane->latest, call->stream, false);
    if (status == CLIQ_OK && (status = recorded) == CLIQ_OK)
        return CLIQ_OK;
    return cq_raise(one_sided->group, status, one_sided->rank, 0,
                    "rank %d could not queue a one-sided operation: %s", one_sided->rank, cq_error());
}

static cliq_status queue_in_lane(struct call *call) {
    struct cq_proxy *proxy = call->proxy;
    size_t index;
    CQ_TRY(proxy->gpu->driver->inspect_stream(call->stream, proxy->gpu->context, &call->state));
    CQ_TRY(make_gates(proxy));
    pthread_mutex_lock(&proxy->lock);
    cliq_status status = take_lane(proxy, &call->state, &index);
    pthread_mutex_unlock(&proxy->lock);
    CQ_TRY(status);
    call->lane = proxy->lane[index];
    call->words = &proxy->words_on_gpu[index];
    pthread_mutex_lock(&call->lane->lock);
    status = queue_call(call);
    pthread_mutex_unlock(&call->lane->lock);
    pthread_mutex_lock(&proxy->lock);
    call->lane->queuers--;
    pthread_mutex_unlock(&proxy->lock);
    return status;
}

cliq_status cq_proxy_enqueue(struct cq_proxy *proxy, const struct cq_access *access, void *stream) {
    struct cq_visit visit;
    CQ_TRY(cq_gpu_enter(proxy->gpu, &visit));
    cq_reaper_hold(proxy->gpu->reaper);
    const cliq_status status = queue_in_lane(&(struct call){proxy, access, stream});
    cq_reaper_let_go(proxy->gpu->reaper);
    cq_gpu_leave(&visit);
    return status;
}
