/* Making and freeing what a series of calls on streams needs. */
#include "base/machine.h"
#include "base/shared.h"
#include "coll/gpu.h"
#include "device/copier.h"

/* How long a rank that frees its communicator lets its queued calls run before it withdraws from them. */
#define DRAIN_GRACE (50 * CQ_MILLISECOND)

static uint32_t place(size_t *end, size_t bytes) {
    const size_t start = cq_round_up(*end, CQ_APART);
    *end = start + bytes;
    return (uint32_t)start;
}

/* Returns the size of a rank's control memory. */
static size_t lay_out_control(const struct cq_streams *streams, struct cq_control_layout *layout) {
    const size_t size = (size_t)streams->group->size;
    const size_t meeting = streams->plan == CQ_SIDE_BY_SIDE ? size : 0;
    const struct cq_gpu_limits *limits = &streams->limits;
    size_t end = sizeof(struct cq_control);
    layout->mappings = place(&end, size * CQ_SEGMENTS * 2 * sizeof(uint64_t));
    layout->pairs = place(&end, (size - meeting) * size * sizeof(struct cq_pair));
    layout->calls = place(&end, 2 * meeting * limits->blocks * sizeof(struct cq_device_call));
    layout->done = place(&end, meeting * limits->blocks * sizeof(uint64_t));
    layout->packets = place(&end, 2 * meeting * limits->packet_blocks * 2 * CQ_CHUNK_BYTES);
    layout->row_sums = place(&end, meeting ? sizeof(uint64_t) * CQ_ROW_SUMS * limits->packet_blocks : 0);
    return end;
}

static cliq_status make_local_parts(struct cq_streams *streams, int board_fd, size_t board_bytes) {
    struct cq_gpu *gpu = streams->gpu;
    void *host_view = NULL;
    void *device_view = NULL;
    struct cq_visit visit;
    CQ_TRY(cq_shared_commit(board_fd, 0, board_bytes));
    if (!(streams->ties = cq_graph_ties_create()))
        return cq_fail_memory("a communicator");
    CQ_TRY(cq_gpu_enter(gpu, &visit));
    cliq_status status = cq_gpu_pin_shared(gpu, board_fd, board_bytes, &host_view, &device_view);
    if (status == CLIQ_OK)
        status = cq_progress_create(&streams->progress, gpu->driver);
    if (status == CLIQ_OK)
        status = gpu->driver->create_event(&streams->latest_captured_call);
    if (status == CLIQ_OK)
        status = gpu->driver->create_event(&streams->junction);
    if (status == CLIQ_OK && streams->is_for_blocking_calls)
        status = gpu->driver->create_stream(&streams->own_stream);
    cq_gpu_leave(&visit);
    streams->board = host_view;
    streams->launch.board = device_view;
    return status;
}

static cliq_status make_control(struct cq_streams *streams, const struct cq_reach *reach, cliq_status own) {
    struct cq_region *region = &streams->control;
    uint64_t anchors[CQ_MAX_RANKS];
    if (streams->plan == CQ_BY_RELAY)
        return cq_agree(streams->group, own);
    CQ_TRY(cq_region_create_device(region, reach, lay_out_control(streams, &streams->launch.layout),
                                   CQ_FOR_FLAGS, own));
    if (!region->is_whole) {
        streams->plan = CQ_BY_RELAY;
        cq_region_destroy(region);
        return CLIQ_OK;
    }
    struct cq_control *control = (struct cq_control *)cq_region_part(region, streams->group->rank);
    streams->launch.control = control;
    own = cq_gpu_upload(streams->gpu, control->of, region->part, sizeof control->of);
    CQ_TRY(
        cq_reach_gather(reach, own, &(uint64_t){(uintptr_t)streams->launch.board}, sizeof *anchors, anchors));
    streams->anchor = anchors[0];
    return CLIQ_OK;
}

static cliq_status make_parts(struct cq_streams *streams, const struct cq_reach *reach) {
    const size_t board_bytes = cq_round_up(offsetof(struct cq_stream_board, member) +
                                               (size_t)streams->group->size * sizeof(struct cq_stream_member),
                                           cq_page_bytes());
    cliq_status own = CLIQ_OK;
    int board_fd = CQ_NO_FD;
    const cliq_status verdict = cq_share_memory(reach->mailbox, "cliq-streams", board_bytes, &own, &board_fd);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        own = make_local_parts(streams, board_fd, board_bytes);
    cq_close(&board_fd);
    CQ_TRY(verdict);
    CQ_TRY(make_control(streams, reach, own));
    streams->exchange.stages_on_host = streams->plan == CQ_BY_RELAY;
    return cq_exchange_create(&streams->exchange, CLIQ_OK);
}

cliq_status cq_streams_create(struct cq_streams *streams, const struct cq_reach *reach,
                              struct cq_stream_options options) {
    struct cq_group *group = cq_reach_group(reach);
    *streams = (struct cq_streams){
        .group = group,
        .gpu = reach->gpu,
        .is_for_blocking_calls = options.is_for_blocking_calls,
        .ranks = options.ranks_on_all_hosts ? options.ranks_on_all_hosts : group->size,
        .control = CQ_NO_REGION,
        .exchange = {group, reach->mailbox,
                     options.is_for_blocking_calls ? CQ_BLOCKING_CHANNEL : CQ_STREAM_CHANNEL, reach->gpu,
                     &streams->progress},
        .queuer = {cq_streams_allow_release, streams},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .latest_capture = UINT64_MAX,
        .watchdog = {cq_streams_watch, streams}};
    cliq_status verdict = cq_streams_choose_plan(streams, reach, options);
    if (verdict == CLIQ_OK)
        verdict = make_parts(streams, reach);
    if (verdict != CLIQ_OK) {
        cq_streams_destroy(streams);
        return verdict;
    }
    streams->launch.rank = group->rank;
    streams->launch.size = group->size;
    streams->launch.mappings = streams->exchange.own_row;
    streams->launch.timeout = group->seat.timeout;
    streams->launch.is_on_one_gpu = reach->on_gpu == cq_all_ranks(group->size);
    streams->launch.may_take_turns = streams->plan == CQ_BY_DELEGATION && group->size == 2 &&
                                     streams->launch.is_on_one_gpu && !options.is_for_blocking_calls;
    cq_reaper_add_queuer(streams->gpu->reaper, &streams->queuer);
    cq_keeper_assign(group, &streams->watchdog);
    cq_streams_log_plan(streams);
    return CLIQ_OK;
}

bool cq_streams_are_idle(struct cq_streams *streams) {
    struct cq_visit visit;
    if (cq_gpu_enter(streams->gpu, &visit) != CLIQ_OK)
        return true; /* a context that is gone runs nothing */
    const bool is_pending = streams->gpu->driver->is_event_pending(streams->progress.latest);
    cq_gpu_leave(&visit);
    return !is_pending;
}

/* Kernels that run side by side do not mark the event when a graph replays them. */
static bool may_be_replaying(const struct cq_streams *streams) {
    return streams->plan == CQ_SIDE_BY_SIDE && cq_graph_ties_hold(streams->ties);
}

void cq_streams_drain(struct cq_streams *streams) {
    const uint64_t pause = 100 * CQ_MICROSECOND;
    const uint64_t patience = cq_deadline(DRAIN_GRACE);
    while ((!cq_streams_are_idle(streams) || may_be_replaying(streams)) && cq_now() < patience)
        cq_nap(pause);

    /* From here a call that still waits for a peer fails, and the watchdog lets the rest through. */
    cq_group_leave(streams->group);
    while (!cq_streams_are_idle(streams))
        cq_nap(pause);
    struct cq_visit visit;
    if (may_be_replaying(streams) && cq_gpu_enter(streams->gpu, &visit) == CLIQ_OK) {
        streams->gpu->driver->synchronize_context();
        cq_gpu_leave(&visit);
    }
}

void cq_streams_destroy(struct cq_streams *streams) {
    const struct cq_driver *driver = streams->gpu->driver;
    struct cq_visit visit;
    cq_relay_stop(streams);
    cq_reaper_remove_queuer(streams->gpu->reaper, &streams->queuer);
    cq_exchange_destroy(&streams->exchange);
    if (cq_gpu_enter(streams->gpu, &visit) == CLIQ_OK) {
        cq_progress_destroy(&streams->progress);
        if (streams->junction)
            driver->destroy_event(streams->junction);
        if (streams->latest_captured_call)
            driver->destroy_event(streams->latest_captured_call);
        if (streams->own_stream)
            driver->destroy_stream(streams->own_stream);
        cq_gpu_leave(&visit);
    }
    if (streams->board)
        cq_gpu_retire_pinned(streams->gpu, streams->board);
    cq_region_destroy(&streams->control);
    cq_graph_ties_release(streams->ties);
}
