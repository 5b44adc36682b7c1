/* The one-sided calls. */
#include <stdlib.h>
#include <string.h>

#include "api/dispatch.h"
#include "api/window.h"

/* ---- Checks ---- */

static cliq_status check_window(const cliq_win *win, cliq_when when) {
    if (!win && when.kind == CLIQ_WHEN_ASYNC && when.arg)
        *(cliq_request **)when.arg = NULL;
    CQ_REQUIRE(win, "win is NULL");
    CQ_TRY(cq_check_when(win->comm, when));
    CQ_REQUIRE(!win->comm->is_closed, "the window's communicator has been freed");
    return CLIQ_OK;
}

static cliq_status check_channel(int channel) {
    CQ_REQUIRE(channel >= 0 && channel < CLIQ_WIN_CHANNELS, "channel is %d, but channels go from 0 to %d",
               channel, CLIQ_WIN_CHANNELS - 1);
    return CLIQ_OK;
}

static cliq_status check_range(const struct cq_access *access, const struct cq_piece *piece) {
    const struct cq_exposure *exposure = access->exposure;
    const int rank = access->transfer.peer;
    const size_t room = exposure->far ? exposure->far[rank].bytes : exposure->parts.part[rank].bytes;
    CQ_REQUIRE(piece->bytes <= room && piece->offset <= room - piece->bytes,
               "offset is %zu and bytes is %zu, but rank %d's part of the window has %zu bytes",
               piece->offset, piece->bytes, rank, room);
    if (!cq_is_atomic(access)) {
        CQ_REQUIRE(piece->data || piece->bytes == 0, "data is NULL, but bytes is %zu", piece->bytes);
        return CLIQ_OK;
    }
    const uint64_t start =
        exposure->far ? exposure->far[rank].address : (uintptr_t)exposure->parts.part[rank].address;
    CQ_REQUIRE((start + piece->offset) % sizeof(uint64_t) == 0,
               "offset is %zu, where rank %d's memory is not aligned to 8 bytes", piece->offset, rank);
    return CLIQ_OK;
}

static cliq_status locate(cliq_comm *comm, const char *name, struct cq_piece *piece, cliq_when when) {
    struct cq_device_buffer buffer;
    CQ_TRY(cq_buffer_inspect(comm->gpu, &comm->windows, name, piece->data, piece->data ? piece->bytes : 0,
                             &buffer));
    piece->is_on_device = buffer.facts.kind == CQ_DEVICE_MEMORY;
    if (when.kind != CLIQ_WHEN_STREAM)
        return CLIQ_OK;
    /* The stream alone may touch managed memory, and what a graph allocates. */
    piece->is_on_device |= buffer.bytes && buffer.facts.kind != CQ_PINNED_MEMORY;
    return cq_buffer_check_reach(comm->gpu, name, &buffer, when.arg);
}

/* ---- Running ---- */

static cliq_status find_proxy(cliq_comm *comm, struct cq_proxy **proxy) {
    if ((*proxy = comm->proxy))
        return CLIQ_OK;
    pthread_mutex_lock(&comm->lock);
    cliq_status status = cq_check_still_open(&comm->one_sided);
    if (status == CLIQ_OK && !(*proxy = comm->proxy) &&
        (status = cq_proxy_create(&comm->one_sided, comm->gpu, proxy)) == CLIQ_OK)
        comm->proxy = *proxy;
    pthread_mutex_unlock(&comm->lock);
    return status;
}

struct background {
    cliq_request request;
    struct cq_access access;
    struct cq_piece pieces[];
};

static void complete(struct cq_access *access, cliq_status status, const char *explanation) {
    cq_count_use(access, -1);
    cq_request_complete(access->context, status, explanation);
}

static cliq_status start_in_background(cliq_comm *comm, const struct cq_access *access,
                                       cliq_request **result) {
    struct cq_proxy *proxy = NULL;
    cliq_request *request;
    if (access->kind == CQ_AWAIT_SIGNAL)
        CQ_TRY(find_proxy(comm, &proxy));
    const size_t bytes = access->count * sizeof *access->pieces;
    CQ_TRY(cq_request_create(comm, CQ_ONE_SIDED_REQUEST, sizeof(struct background) + bytes, &request));
    struct background *kept = (struct background *)request;
    kept->access = *access;
    kept->access.pieces = bytes ? memcpy(kept->pieces, access->pieces, bytes) : NULL;
    kept->access.on_done = complete;
    kept->access.context = request;
    cq_count_use(access, 1);
    const cliq_status status = proxy ? cq_proxy_await_signal(proxy, &kept->access)
                                     : cq_access_start(&comm->one_sided, &kept->access);
    if (status == CLIQ_OK) {
        *result = request;
    } else {
        cq_count_use(access, -1);
        cq_request_destroy(request);
    }
    return status;
}

static cliq_status start(cliq_comm *comm, struct cq_access *access, cliq_when when) {
    struct cq_proxy *proxy;
    if (when.kind == CLIQ_WHEN_NOW)
        return cq_access_start(&comm->one_sided, access);
    CQ_TRY(cq_check_still_open(&comm->one_sided));
    if (when.kind == CLIQ_WHEN_ASYNC)
        return start_in_background(comm, access, when.arg);
    CQ_TRY(find_proxy(comm, &proxy));
    return cq_proxy_enqueue(proxy, access, when.arg);
}

/* The target has been checked. */
static cliq_status run_untraced(cliq_win *win, struct cq_access *access, cliq_when when) {
    cliq_comm *comm = win->comm;
    access->exposure = &win->exposure;
    if (when.kind == CLIQ_WHEN_STREAM && !comm->has_streams)
        return cq_fail_no_streams(comm);
    for (size_t i = 0; i < access->count; i++) {
        CQ_TRY(check_range(access, &access->pieces[i]));
        if (comm->gpu)
            CQ_TRY(locate(comm, cq_is_atomic(access) ? "before" : "data", &access->pieces[i], when));
    }
    /* A stream keeps its source's window, and a card needs that window's key. */
    if (when.kind != CLIQ_WHEN_STREAM && !(comm->spread && comm->spread->adapters.count))
        return start(comm, access, when);
    win->exposure.users++;
    for (size_t i = 0; i < access->count; i++) {
        if (access->pieces[i].data && access->pieces[i].bytes)
            cq_find_home(&comm->one_sided, &win->exposure, &access->pieces[i]);
    }
    const cliq_status status = start(comm, access, when);
    cq_count_use(access, -1);
    return status;
}

_Static_assert(CQ_AWAIT_SIGNAL == 5 && CQ_NOTICE == 2, "the trace names accesses in this order");

static void trace_access(struct cq_trace *trace, const struct cq_access *access, enum cq_traced_kind kind) {
    const unsigned what = access->trailer ? CQ_AWAIT_SIGNAL + (unsigned)access->trailer : access->kind;
    struct cq_signature call = {0, cq_traced_access(what, access->transfer.peer)};
    for (size_t i = 0; i < access->count; i++)
        call.count += access->pieces[i].bytes;
    cq_trace_begin(trace, (struct cq_traced){kind, call});
}

static cliq_status run(cliq_win *win, struct cq_access *access, cliq_when when) {
    struct cq_trace *trace = win->comm->group.trace;
    const bool blocks = when.kind == CLIQ_WHEN_NOW;
    if (CQ_UNLIKELY(trace))
        trace_access(trace, access, blocks ? CQ_TRACED_ACCESS : CQ_TRACED_POSTED_ACCESS);
    return cq_trace_end(blocks ? trace : NULL, run_untraced(win, access, when));
}

/* For a call with one piece. `name` is that of the target's argument. */
static cliq_status run_one(cliq_win *win, const char *name, struct cq_access access, struct cq_piece piece,
                           cliq_when when) {
    CQ_TRY(check_window(win, when));
    CQ_TRY(cq_check_rank(win->comm, name, access.transfer.peer));
    if (access.trailer == CQ_SIGNAL)
        CQ_TRY(check_channel((int)access.label));
    access.pieces = &piece;
    access.count = 1;
    return run(win, &access, when);
}

/* ---- The calls ---- */

static cliq_status put(cliq_win *win, struct cq_piece piece, int to, enum cq_trailer trailer, uint32_t label,
                       cliq_when when) {
    return run_one(win, "to", (struct cq_access){{.peer = to}, CQ_PUT, .trailer = trailer, label}, piece,
                   when);
}

cliq_status cliq_put(cliq_win *win, const void *data, size_t bytes, int to, size_t offset, cliq_when when) {
    return CQ_RESULT(put(win, (struct cq_piece){(char *)data, bytes, offset}, to, CQ_NO_TRAILER, 0, when));
}

cliq_status cliq_put_signal(cliq_win *win, const void *data, size_t bytes, int to, size_t offset, int channel,
                            cliq_when when) {
    return CQ_RESULT(
        put(win, (struct cq_piece){(char *)data, bytes, offset}, to, CQ_SIGNAL, (uint32_t)channel, when));
}

cliq_status cliq_put_notice(cliq_win *win, const void *data, size_t bytes, int to, size_t offset,
                            uint32_t notice, cliq_when when) {
    return CQ_RESULT(put(win, (struct cq_piece){(char *)data, bytes, offset}, to, CQ_NOTICE, notice, when));
}

cliq_status cliq_get(cliq_win *win, void *data, size_t bytes, int from, size_t offset, cliq_when when) {
    return CQ_RESULT(run_one(win, "from", (struct cq_access){{.peer = from}, CQ_GET},
                             (struct cq_piece){data, bytes, offset}, when));
}

cliq_status cliq_fetch_add(cliq_win *win, int rank, size_t offset, uint64_t addend, uint64_t *before,
                           cliq_when when) {
    return CQ_RESULT(run_one(win, "rank", (struct cq_access){{.peer = rank}, CQ_FETCH_ADD, .operand = addend},
                             (struct cq_piece){(char *)before, sizeof *before, offset}, when));
}

cliq_status cliq_fetch_replace(cliq_win *win, int rank, size_t offset, uint64_t value, uint64_t *before,
                               cliq_when when) {
    return CQ_RESULT(run_one(win, "rank", (struct cq_access){{.peer = rank}, CQ_REPLACE, .operand = value},
                             (struct cq_piece){(char *)before, sizeof *before, offset}, when));
}

static cliq_status put_batch(cliq_win *win, const cliq_piece *given, size_t count, int to, int channel,
                             cliq_when when) {
    CQ_TRY(check_window(win, when));
    CQ_TRY(cq_check_rank(win->comm, "to", to));
    CQ_REQUIRE(given || count == 0, "pieces is NULL, but count is %zu", count);
    CQ_REQUIRE(count < CQ_BEYOND_ANY_MEMORY, "count is %zu, more than any memory holds", count);
    if (channel != CLIQ_NO_SIGNAL)
        CQ_TRY(check_channel(channel));
    struct cq_piece *pieces = malloc(cq_max(count, 1) * sizeof *pieces);
    if (!pieces)
        return cq_fail_memory("a batch");
    for (size_t i = 0; i < count; i++)
        pieces[i] = (struct cq_piece){(char *)given[i].data, given[i].bytes, given[i].offset};
    const cliq_status status = run(win,
                                   &(struct cq_access){{.peer = to},
                                                       CQ_PUT,
                                                       NULL,
                                                       pieces,
                                                       count,
                                                       channel == CLIQ_NO_SIGNAL ? CQ_NO_TRAILER : CQ_SIGNAL,
                                                       (uint32_t)channel},
                                   when);
    free(pieces);
    return status;
}

cliq_status cliq_put_batch(cliq_win *win, const cliq_piece *pieces, size_t count, int to, int channel,
                           cliq_when when) {
    return CQ_RESULT(put_batch(win, pieces, count, to, channel, when));
}

static cliq_status flush(cliq_win *win, int rank, cliq_when when) {
    CQ_TRY(check_window(win, when));
    if (rank != CLIQ_ALL_RANKS)
        CQ_TRY(cq_check_rank(win->comm, "rank", rank));
    return run(win, &(struct cq_access){{.peer = rank}, CQ_FLUSH}, when);
}

cliq_status cliq_flush(cliq_win *win, int rank, cliq_when when) {
    return CQ_RESULT(flush(win, rank, when));
}

static cliq_status wait_signal(cliq_win *win, int from, int channel, double seconds, cliq_when when) {
    CQ_TRY(check_window(win, when));
    CQ_TRY(cq_check_rank(win->comm, "from", from));
    CQ_TRY(check_channel(channel));
    CQ_TRY(cq_check_seconds(seconds));
    struct cq_access wait = {{.peer = from}, CQ_AWAIT_SIGNAL, &win->exposure, .label = (uint32_t)channel};
    if (when.kind == CLIQ_WHEN_NOW) {
        if (seconds != 0)
            cq_wait_begin(win->comm, CQ_AWAITS_SIGNAL, from, channel, 0);
        const cliq_status status =
            cq_signal_await(&win->comm->one_sided, &wait, cq_span(seconds), cq_span(seconds) != CQ_NEVER);
        return seconds != 0 ? cq_wait_end(win->comm, status) : status;
    }
    CQ_REQUIRE(seconds == CLIQ_FOREVER,
               "seconds is %g, but only a call that blocks takes a time; give CLIQ_FOREVER", seconds);
    return run(win, &wait, when);
}

cliq_status cliq_wait_signal(cliq_win *win, int from, int channel, double seconds, cliq_when when) {
    return CQ_RESULT(wait_signal(win, from, channel, seconds, when));
}

static cliq_status wait_notice(cliq_comm *comm, double seconds, int *from, uint32_t *notice) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(notice, "notice is NULL");
    CQ_TRY(cq_check_seconds(seconds));
    if (seconds != 0)
        cq_wait_begin(comm, CQ_AWAITS_SIGNAL, CLIQ_ANY_SOURCE, CLIQ_ANY_TAG, 0);
    const cliq_status status = cq_notice_await(&comm->one_sided, cq_span(seconds), from, notice);
    return seconds != 0 ? cq_wait_end(comm, status) : status;
}

cliq_status cliq_wait_notice(cliq_comm *comm, double seconds, int *from, uint32_t *notice) {
    return CQ_RESULT(wait_notice(comm, seconds, from, notice));
}
