#include <stdlib.h>

#include "api/comm.h"

struct cliq_win {
    struct cq_window window;
    cliq_comm *comm;
    cliq_win *next_retired;
};

static void destroy(cliq_win *win) {
    cq_region_destroy(&win->window.region);
    cq_graph_ties_release(win->window.ties);
    free(win);
}

void cq_reap_windows(cliq_comm *comm) {
    if (!comm->retired || !cq_device_calls_are_idle(comm))
        return;
    for (cliq_win **link = &comm->retired; *link;) {
        cliq_win *win = *link;
        if (comm->has_streams && cq_graph_ties_hold(win->window.ties)) {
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
    if (space == CLIQ_DEVICE && !((*win)->window.ties = cq_graph_ties_create()))
        return cq_fail_memory("a window");
    return cq_directory_make_room(&comm->windows);
}

static cliq_status create_together(cliq_comm *comm, size_t bytes, cliq_space space, cliq_win **result) {
    pthread_mutex_lock(&comm->lock);
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);

    cliq_win *win;
    struct cq_region region;
    const cliq_status own = prepare(comm, space, &win);
    cq_call_begin(&comm->group,
                  cq_signature(space == CLIQ_HOST ? CQ_HOST_WINDOW : CQ_DEVICE_WINDOW, bytes, 0, 0));
    const cliq_status verdict = space == CLIQ_HOST
                                    ? cq_region_create_host(&region, &comm->mailbox, bytes, own)
                                    : cq_region_create_device(&region, &comm->reach, bytes, CQ_FOR_DATA, own);
    if (verdict != CLIQ_OK || own != CLIQ_OK) {
        if (win)
            destroy(win);
        return verdict;
    }
    win->window.region = region;
    cq_directory_add(&comm->windows, &win->window);
    comm->references++;
    *result = win;
    return CLIQ_OK;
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
    CQ_REQUIRE(options.flags == 0, "options->flags is not 0, but no flags exist");
    if (space == CLIQ_DEVICE && !comm->has_streams)
        return cq_fail_no_streams(comm);
    CQ_TRY(cq_collective_begin(comm));
    return cq_collective_end(comm, create_together(comm, bytes, space, win));
}

cliq_status cliq_win_create(cliq_comm *comm, size_t bytes, cliq_space space, const cliq_win_options *options,
                            cliq_win **win) {
    return CQ_RESULT(win_create(comm, bytes, space, options, win));
}

void *cliq_win_ptr(const cliq_win *win, int rank) {
    return win && rank >= 0 && rank < win->window.region.parts ? cq_region_part(&win->window.region, rank)
                                                               : NULL;
}

size_t cliq_win_size(const cliq_win *win) {
    return win ? win->window.region.part_bytes : 0;
}

static cliq_status win_get_handle(const cliq_win *win, int rank, cliq_win_handle *handle) {
    CQ_REQUIRE(win, "win is NULL");
    CQ_REQUIRE(handle, "handle is NULL");
    CQ_TRY(cq_check_rank(win->comm, "rank", rank));
    const struct cq_region *region = &win->window.region;
    *handle = region->gpu ? (cliq_win_handle){.fd = CQ_NO_FD, .allocation = region->allocation[rank]}
                          : (cliq_win_handle){.fd = region->fd, .offset = (size_t)rank * region->part_bytes};
    return CLIQ_OK;
}

cliq_status cliq_win_get_handle(const cliq_win *win, int rank, cliq_win_handle *handle) {
    return CQ_RESULT(win_get_handle(win, rank, handle));
}

cliq_status cliq_win_free(cliq_win *win) {
    if (!win)
        return CLIQ_OK;
    cliq_comm *comm = win->comm;
    cq_directory_remove(&comm->windows, &win->window);
    pthread_mutex_lock(&comm->lock);
    if (win->window.region.gpu) {
        win->next_retired = comm->retired;
        comm->retired = win;
    } else {
        destroy(win);
    }
    cq_reap_windows(comm);
    pthread_mutex_unlock(&comm->lock);
    cq_comm_release(comm);
    return CLIQ_OK;
}
