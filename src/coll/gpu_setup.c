/* Choosing how a communicator's GPUs cooperate, and making and freeing what they need for it. */
#include <string.h>

#include "base/log.h"
#include "base/machine.h"
#include "base/shared.h"
#include "boot/meet.h"
#include "coll/gpu.h"

/* How long a rank that frees its communicator lets its queued calls run before it withdraws from them. */
#define DRAIN_GRACE (50 * CQ_MILLISECOND)

enum { COMMUNICATORS_AT_ONCE = 4 };

struct gpu_row {
    unsigned char uuid[16];
    uint64_t context_id;
    uint32_t granularity;
    uint16_t multiprocessors;
    uint16_t hardware_queues;
};
_Static_assert(sizeof(struct gpu_row) <= CQ_PACKET_BYTES, "a row travels in one packet");

static void choose_plan(struct cq_streams *streams, const struct gpu_row *rows) {
    const int size = streams->group->size;
    streams->most_blocks = CQ_MOST_BLOCKS;
    streams->hardware_queues = rows[0].hardware_queues;
    for (int rank = 0; rank < size; rank++) {
        int on_gpu = 0;
        int in_context = 0;
        for (int other = 0; other < size; other++) {
            on_gpu += memcmp(rows[rank].uuid, rows[other].uuid, sizeof rows->uuid) == 0;
            in_context += rows[rank].context_id == rows[other].context_id;
        }
        /* Links between GPUs are filled by few blocks, which leaves room for other communicators' kernels. If
         * two of those each filled one GPU, they would wait for each other. */
        const size_t shares = on_gpu < size ? COMMUNICATORS_AT_ONCE : 1;
        const size_t resident =
            (size_t)rows[rank].multiprocessors * CQ_RESIDENT_BLOCKS / cq_max((size_t)on_gpu * shares, 1);
        streams->is_delegated |= on_gpu > in_context || resident == 0;
        streams->most_blocks = (unsigned)cq_min(streams->most_blocks, resident);
        streams->granularity = cq_max(streams->granularity, rows[rank].granularity);
        if (in_context > streams->most_in_context)
            streams->most_in_context = in_context;
        if (rows[rank].hardware_queues < streams->hardware_queues)
            streams->hardware_queues = rows[rank].hardware_queues;
    }
    const uint64_t setting = streams->group->seat.settings.value[CQ_SET_GPU_ONE_SHOT];
    streams->one_shot_most = setting != CQ_UNSET ? setting : 512 * CQ_KIB / cq_max((size_t)size, 2);
}

/* Returns the size of a rank's control memory. */
static size_t lay_out_control(const struct cq_streams *streams, struct cq_control_layout *layout) {
    const size_t size = (size_t)streams->group->size;
    const size_t meeting_ranks = streams->is_delegated ? 0 : size;
    layout->calls = cq_round_up(sizeof(struct cq_control), CQ_APART);
    layout->done = layout->calls + 2 * meeting_ranks * streams->most_blocks * sizeof(struct cq_device_call);
    layout->packets =
        cq_round_up(layout->done + meeting_ranks * streams->most_blocks * sizeof(uint64_t), CQ_APART);
    layout->units = cq_round_up(cq_divide_up(streams->one_shot_most, CQ_UNIT_BYTES), CQ_BLOCK_THREADS);
    return layout->packets + 2 * meeting_ranks * layout->units * 2 * CQ_UNIT_BYTES;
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
        status = gpu->driver->create_event(&streams->latest_call);
    if (status == CLIQ_OK)
        status = gpu->driver->create_event(&streams->latest_captured_call);
    cq_gpu_leave(&visit);
    streams->board = host_view;
    streams->launch.board = device_view;
    return status;
}

static cliq_status make_parts(struct cq_streams *streams, const struct cq_reach *reach) {
    struct cq_mailbox *mailbox = reach->mailbox;
    const size_t board_bytes = cq_round_up(offsetof(struct cq_stream_board, member) +
                                               (size_t)streams->group->size * sizeof(struct cq_stream_member),
                                           cq_page_bytes());
    cliq_status own = CLIQ_OK;
    int board_fd = CQ_NO_FD;
    const cliq_status verdict = cq_share_memory(mailbox, "cliq-streams", board_bytes, &own, &board_fd);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        own = make_local_parts(streams, board_fd, board_bytes);
    cq_close(&board_fd);
    CQ_TRY(verdict);
    return cq_region_create_device(&streams->control, reach,
                                   lay_out_control(streams, &streams->launch.layout), CQ_FOR_FLAGS, own);
}

cliq_status cq_streams_create(struct cq_streams *streams, const struct cq_reach *reach) {
    struct cq_group *group = reach->mailbox->group;
    struct cq_gpu *gpu = reach->gpu;
    *streams = (struct cq_streams){.group = group,
                                   .gpu = gpu,
                                   .control = CQ_NO_REGION,
                                   .latest_capture = UINT64_MAX,
                                   .watchdog = {cq_streams_watch, streams}};
    struct gpu_row rows[CQ_MAX_RANKS];
    struct gpu_row own = {.context_id = gpu->context_id,
                          .granularity = (uint32_t)gpu->granularity,
                          .multiprocessors = (uint16_t)gpu->facts.multiprocessors,
                          .hardware_queues = (uint16_t)gpu->facts.hardware_queues};
    memcpy(own.uuid, gpu->facts.uuid, sizeof own.uuid);
    CQ_TRY(cq_gather_small(group, &own, sizeof own, rows));
    choose_plan(streams, rows);

    const cliq_status verdict = make_parts(streams, reach);
    if (verdict != CLIQ_OK) {
        cq_streams_destroy(streams);
        return verdict;
    }
    streams->launch.rank = group->rank;
    streams->launch.size = group->size;
    streams->launch.control = streams->control.base;
    streams->launch.control_stride = streams->control.part_bytes;
    streams->launch.timeout = group->seat.timeout;
    cq_keeper_assign(group, &streams->watchdog);

    if (streams->is_delegated)
        cq_log(&group->seat.settings, group->rank,
               "%s: processes share a GPU, so streams meet without kernels and rank 0 reduces for all",
               gpu->facts.name);
    else
        cq_log(&group->seat.settings, group->rank,
               "%s: ranks run side by side; one-shot to %zu bytes, then two-shot; at most %u blocks",
               gpu->facts.name, streams->one_shot_most, streams->most_blocks);
    return CLIQ_OK;
}

bool cq_streams_are_idle(const struct cq_streams *streams) {
    struct cq_visit visit;
    if (cq_gpu_enter(streams->gpu, &visit) != CLIQ_OK)
        return true; /* a context that is gone runs nothing */
    const bool is_pending = streams->gpu->driver->is_event_pending(streams->latest_call);
    cq_gpu_leave(&visit);
    return !is_pending;
}

/* Only delegated calls mark the event when a graph replays them. */
static bool may_be_replaying(const struct cq_streams *streams) {
    return !streams->is_delegated && cq_graph_ties_hold(streams->ties);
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
    if (cq_gpu_enter(streams->gpu, &visit) == CLIQ_OK) {
        if (streams->latest_call)
            driver->destroy_event(streams->latest_call);
        if (streams->latest_captured_call)
            driver->destroy_event(streams->latest_captured_call);
        if (streams->own_stream)
            driver->destroy_stream(streams->own_stream);
        cq_gpu_leave(&visit);
    }
    cq_region_destroy(&streams->control);
    cq_graph_ties_release(streams->ties);
}
