#include <inttypes.h>
#include <stdlib.h>

#include "api/window.h"
#include "boot/trace.h"

/* These two are called under the communicator's lock. */
static void destroy(cliq_win *win) {
    cq_withdraw(win->comm, &win->exposure);
    cq_exposure_destroy(&win->exposure);
    cq_region_destroy(&win->window.region);
    cq_signals_destroy(&win->signals);
    cq_graph_ties_release(win->window.ties);
    free(win);
}

void cq_reap_windows(cliq_comm *comm) {
    if (!comm->retired)
        return;
    if (comm->proxy)
        cq_proxy_tidy(comm->proxy);
    for (cliq_win **link = &comm->retired; *link;) {
        cliq_win *win = *link;
        if (win->exposure.users ||
            (win->window.ties && comm->has_streams &&
             (cq_graph_ties_hold(win->window.ties) || !cq_device_calls_are_idle(comm)))) {
            link = &win->next_retired;
        } else {
            *link = win->next_retired;
            destroy(win);
        }
    }
}

static cliq_status prepare(cliq_comm *comm, cliq_space space, cliq_win **win) {
    if (!(*win = calloc(1, sizeof **win)))
        return cq_fail_memory("a window");
    (*win)->comm = comm;
    (*win)->window.region = CQ_NO_REGION;
    (*win)->exposure.parts.control = CQ_NO_REGION;
    (*win)->signals = CQ_NO_SIGNALS;
    if (space == CLIQ_DEVICE && !((*win)->window.ties = cq_graph_ties_create()))
        return cq_fail_memory("a window");
    return cq_directory_make_room(&comm->windows);
}

/* `options` is NULL for the program's own memory. */
static struct cq_signature signature_of(size_t bytes, cliq_space space, const cliq_win_options *options) {
    const enum cq_kind kind = space == CLIQ_HOST ? CQ_HOST_WINDOW : CQ_DEVICE_WINDOW;
    return cq_with_root(cq_signature(kind, options ? bytes : 0, 0, 0),
                        options ? (int)options->flags : CQ_OWN_MEMORY);
}

static cliq_status create_region(cliq_comm *comm, size_t bytes, cliq_space space, uint64_t flags,
                                 cliq_status own, struct cq_region *region) {
    const struct cq_reach *reach = &comm->reach;
    if (space == CLIQ_HOST)
        return cq_region_create_host(region, &comm->mailbox, bytes, own);
    if (comm->spread) {
        CQ_TRY(cq_comm_agree(comm, own));
        CQ_TRY(cq_spread_find_reach(comm, &reach));
    }
    const enum cq_region_use use =
        flags & CLIQ_WIN_NO_MULTICAST || reach->size < comm->size ? CQ_FOR_UNICAST_DATA : CQ_FOR_DATA;
    return flags & CLIQ_WIN_NVSHMEM ? cq_region_create_nvshmem(region, reach, bytes, use, own)
                                    : cq_region_create_device(region, reach, bytes, use, own);
}

static cliq_status create_together(cliq_comm *comm, struct cq_exposed what, cliq_space space,
                                   const cliq_win_options *options, cliq_win **result) {
    pthread_mutex_lock(&comm->lock);
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);

    cliq_win *win;
    struct cq_region region = CQ_NO_REGION;
    const cliq_status own = prepare(comm, space, &win);
    cliq_status verdict = cq_comm_begin(comm, signature_of(what.bytes, space, options));
    if (verdict == CLIQ_OK)
        verdict = cq_comm_share_verdict(
            comm, options ? create_region(comm, what.bytes, space, options->flags, own, &region)
                          : cq_agree(&comm->group, own));
    if (!win) {
        cq_region_destroy(&region);
        return verdict;
    }
    win->window.region = region;
    what.region = options ? &region : NULL;
    if (verdict == CLIQ_OK)
        verdict = cq_expose(comm, &win->exposure, &what);
    if (verdict != CLIQ_OK) {
        pthread_mutex_lock(&comm->lock);
        destroy(win);
        pthread_mutex_unlock(&comm->lock);
        return verdict;
    }
    if (options)
        cq_directory_add(&comm->windows, &win->window);
    comm->references++;
    *result = win;
    return CLIQ_OK;
}

static cliq_status run_creation(cliq_comm *comm, struct cq_exposed what, cliq_space space,
                                const cliq_win_options *options, cliq_win **win) {
    CQ_TRY(cq_collective_begin(comm));
    cq_trace_begin(comm->group.trace,
                   (struct cq_traced){CQ_TRACED_COLLECTIVE, signature_of(what.bytes, space, options),
                                      cq_collective_number(comm->group.diary) + 1});
    return cq_collective_end(
        comm, cq_trace_end(comm->group.trace, create_together(comm, what, space, options, win)));
}

static cliq_status fail_several_hosts(const char *what) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "%s needs ranks that share memory; see cliq_comm_split_host", what);
}

static cliq_status win_create(cliq_comm *comm, size_t bytes, cliq_space space, const cliq_win_options *given,
                              cliq_win **win) {
    cliq_win_options options;
    CQ_REQUIRE(win, "win is NULL");
    *win = NULL;
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(space == CLIQ_HOST || space == CLIQ_DEVICE, "space is %d; give CLIQ_HOST or CLIQ_DEVICE",
               (int)space);
    CQ_TRY(cq_read_options(given, &options, sizeof options));
    CQ_REQUIRE(!(options.flags & ~(uint64_t)(CLIQ_WIN_NO_MULTICAST | CLIQ_WIN_NVSHMEM)),
               "options->flags is %#" PRIx64 "; give CLIQ_WIN_NO_MULTICAST, CLIQ_WIN_NVSHMEM, both or 0",
               options.flags);
    CQ_REQUIRE(space == CLIQ_DEVICE || !options.flags,
               "options->flags is not 0, but only device windows have flags");
    if (comm->spread && options.flags & CLIQ_WIN_NVSHMEM)
        return fail_several_hosts("a window from NVSHMEM");
    if (space == CLIQ_DEVICE && !comm->has_streams)
        return cq_fail_no_streams(comm);
    return run_creation(comm, (struct cq_exposed){.bytes = bytes, options.rdma_ports}, space, &options, win);
}

cliq_status cliq_win_create(cliq_comm *comm, size_t bytes, cliq_space space, const cliq_win_options *options,
                            cliq_win **win) {
    return CQ_RESULT(win_create(comm, bytes, space, options, win));
}

static cliq_status win_register(cliq_comm *comm, void *memory, size_t bytes, const cliq_win_options *given,
                                cliq_win **win) {
    cliq_win_options options;
    CQ_REQUIRE(win, "win is NULL");
    *win = NULL;
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(memory || bytes == 0, "memory is NULL, but bytes is %zu", bytes);
    CQ_REQUIRE(bytes < CQ_BEYOND_ANY_MEMORY, "bytes is %zu, more than any memory holds", bytes);
    CQ_TRY(cq_read_options(given, &options, sizeof options));
    CQ_REQUIRE(!options.flags, "options->flags is not 0, but registered memory has no flags");
    if (comm->gpu)
        CQ_TRY(cq_buffer_inspect(comm->gpu, &comm->windows, "memory", memory, bytes,
                                 &(struct cq_device_buffer){0}));
    return run_creation(comm, (struct cq_exposed){NULL, memory, bytes, options.rdma_ports}, CLIQ_HOST, NULL,
                        win);
}

cliq_status cliq_win_register(cliq_comm *comm, void *memory, size_t bytes, const cliq_win_options *options,
                              cliq_win **win) {
    return CQ_RESULT(win_register(comm, memory, bytes, options, win));
}

/* Which of the region's parts is that rank's, or CQ_NOBODY. */
static int part_of(const cliq_win *win, int rank) {
    const bool has_all = win->window.region.parts == win->comm->size;
    return has_all && rank >= 0 && rank < win->comm->size ? rank : cq_local_rank(win->comm, rank);
}

void *cliq_win_ptr(const cliq_win *win, int rank) {
    if (win && rank == win->comm->rank)
        return cq_own_part(&win->exposure)->address;
    const int part = win ? part_of(win, rank) : CQ_NOBODY;
    return part == CQ_NOBODY ? NULL : cq_region_part(&win->window.region, part);
}

void *cliq_win_multicast(const cliq_win *win) {
    return win ? win->window.region.multicast : NULL;
}

static cliq_status multicast_support(const cliq_comm *comm) {
    CQ_REQUIRE(comm, "comm is NULL");
    if (comm->spread && comm->spread->has_fabric)
        return cq_reach_check_multicast(&comm->spread->reach);
    if (comm->spread)
        return CQ_FAIL(
            CLIQ_ERR_UNSUPPORTED,
            "across hosts, multicast needs fabric handles that work between all ranks, 64 at most; they are "
            "tried at the first device window, and CLIQ_VERBOSE says why they failed");
    return comm->has_streams ? cq_reach_check_multicast(&comm->reach) : cq_fail_no_streams(comm);
}

cliq_status cliq_multicast_support(cliq_comm *comm) {
    return CQ_RESULT(multicast_support(comm));
}

static cliq_status make_signals(cliq_win *win) {
    cliq_comm *comm = win->comm;
    CQ_TRY(cq_collective_begin(comm));
    cq_call_begin(&comm->group,
                  cq_with_root(cq_signature(CQ_DEVICE_WINDOW, win->window.origin, 0, 0), CQ_VIEW_OF_WINDOW));
    return cq_collective_end(comm, cq_signals_create(&win->signals, &comm->reach, &win->window.region));
}

static cliq_status win_get_device(cliq_win *win, cliq_device *device) {
    CQ_REQUIRE(device, "device is NULL");
    *device = (cliq_device){0};
    CQ_REQUIRE(win, "win is NULL");
    const struct cq_region *region = &win->window.region;
    CQ_REQUIRE(region->gpu,
               "win is a host window or registered memory; kernels need one made with CLIQ_DEVICE");
    CQ_REQUIRE(win->comm->has_streams, "the window's communicator has been freed");
    if (win->comm->spread)
        return fail_several_hosts("a kernel's view of a window");
    if (!win->signals.lookout)
        CQ_TRY(make_signals(win));
    *device = (cliq_device){region->rank, region->parts, region->part_bytes, region->multicast,
                            (struct cliq_device_state_ *)cq_region_part(&win->signals.region, region->rank)};
    return CLIQ_OK;
}

cliq_status cliq_win_get_device(cliq_win *win, cliq_device *device) {
    return CQ_RESULT(win_get_device(win, device));
}

size_t cliq_win_size(const cliq_win *win) {
    return win ? cq_own_part(&win->exposure)->bytes : 0;
}

static cliq_status win_get_handle(const cliq_win *win, int rank, cliq_win_handle *handle) {
    CQ_REQUIRE(win, "win is NULL");
    CQ_REQUIRE(handle, "handle is NULL");
    CQ_REQUIRE(!win->exposure.parts.is_registered, "win is the program's own memory, which has no handle");
    CQ_TRY(cq_check_rank(win->comm, "rank", rank));
    const int part = part_of(win, rank);
    CQ_REQUIRE(part >= 0, "rank is %d, which shares no memory with this rank", rank);
    const struct cq_region *region = &win->window.region;
    *handle =
        (cliq_win_handle){.fd = region->fd,
                          .offset = region->source == CQ_FROM_HOST ? (size_t)part * region->part_bytes : 0,
                          .allocation = region->source == CQ_FROM_VMM ? region->allocation[part] : 0};
    return CLIQ_OK;
}

cliq_status cliq_win_get_handle(const cliq_win *win, int rank, cliq_win_handle *handle) {
    return CQ_RESULT(win_get_handle(win, rank, handle));
}

cliq_status cliq_win_free(cliq_win *win) {
    if (!win)
        return CLIQ_OK;
    cliq_comm *comm = win->comm;
    if (!win->exposure.parts.is_registered)
        cq_directory_remove(&comm->windows, &win->window);
    pthread_mutex_lock(&comm->one_sided.lock);
    win->exposure.is_freed = true;
    pthread_mutex_unlock(&comm->one_sided.lock);
    pthread_mutex_lock(&comm->lock);
    win->next_retired = comm->retired;
    comm->retired = win;
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);
    cq_comm_release(comm);
    return CLIQ_OK;
}
