/* Choosing how a communicator's GPUs cooperate, from facts that all its ranks share. */
#include <string.h>

#include "base/log.h"
#include "boot/meet.h"
#include "coll/gpu.h"

/* Links between GPUs are filled by few blocks, which leaves room for other communicators' kernels. If two of
 * those each filled one GPU, they would wait for each other. */
enum { COMMUNICATORS_AT_ONCE = 4 };

/* Bounds the memory for packets, which is 16 KiB for each block and rank. */
enum { MOST_PACKET_LANES = 1024 };

static const struct tuning {
    int architecture;      /* and all up to the next row's */
    size_t one_shot_bytes; /* of all ranks together */
    unsigned blocks;       /* between GPUs */
} tunings[] = {
    {0, 256 * CQ_KIB, 32}, /* AMD, and NVIDIA before Ampere */
    {80, 384 * CQ_KIB, 48},  {90, 512 * CQ_KIB, 64},
    {100, 768 * CQ_KIB, 72}, {120, 256 * CQ_KIB, 32}, /* on PCIe only */
};

struct gpu_row {
    unsigned char uuid[16];
    uint64_t context_id;
    void *context;
    size_t cap;
    int architecture, multiprocessors, hardware_queues;
};

static const struct tuning *tuning_of(int architecture) {
    const struct tuning *tuning = &tunings[CQ_COUNT_OF(tunings) - 1];
    while (tuning > tunings && tuning->architecture > architecture)
        tuning--;
    return tuning;
}

static void lower(unsigned *limit, size_t most) {
    *limit = (unsigned)cq_min(*limit, most);
}

/* Applies what one rank's GPU allows. */
static void consider(struct cq_streams *streams, const struct gpu_row *rows, int rank, bool avoids_sharing) {
    struct cq_gpu_limits *limits = &streams->limits;
    const struct gpu_row *row = &rows[rank];
    const struct tuning *tuning = tuning_of(row->architecture);
    const int size = streams->group->size;
    const uint64_t blocks_setting = streams->group->seat.settings.value[CQ_SET_GPU_BLOCKS];
    size_t on_gpu = 1;
    size_t in_context = 1;
    for (int other = 0; other < size; other++) {
        on_gpu += other != rank && memcmp(row->uuid, rows[other].uuid, sizeof row->uuid) == 0;
        in_context += other != rank && row->context_id == rows[other].context_id;
    }
    const size_t resident = (size_t)row->multiprocessors * CQ_RESIDENT_BLOCKS;
    if (on_gpu > (avoids_sharing ? 1 : in_context) || resident < on_gpu)
        streams->plan = CQ_BY_DELEGATION;

    lower(&limits->lone_blocks, cq_min(cq_min(resident, blocks_setting), row->cap ? row->cap : SIZE_MAX));
    lower(&limits->lone_sum_blocks, cq_min(limits->lone_blocks, (size_t)row->multiprocessors));
    lower(&limits->blocks, cq_max(resident / (streams->plan == CQ_SIDE_BY_SIDE ? on_gpu : in_context), 1));
    if (on_gpu < (size_t)size && blocks_setting == CQ_UNSET)
        lower(&limits->blocks, cq_min(tuning->blocks, cq_max(resident / on_gpu / COMMUNICATORS_AT_ONCE, 1)));
    limits->one_shot_most = cq_min(limits->one_shot_most, tuning->one_shot_bytes / cq_max((size_t)size, 2));
    if ((int)in_context > limits->most_in_context)
        limits->most_in_context = (int)in_context;
    if (row->hardware_queues < limits->hardware_queues)
        limits->hardware_queues = row->hardware_queues;
}

static void choose(struct cq_streams *streams, const struct gpu_row *rows, bool avoids_sharing) {
    struct cq_gpu_limits *limits = &streams->limits;
    const int size = streams->group->size;
    *limits = (struct cq_gpu_limits){.hardware_queues = INT32_MAX,
                                     .blocks = CQ_MOST_BLOCKS,
                                     .packet_blocks = CQ_MOST_BLOCKS,
                                     .lone_blocks = UINT32_MAX,
                                     .lone_sum_blocks = UINT32_MAX,
                                     .one_shot_most = SIZE_MAX};
    for (int rank = 0; rank < size; rank++)
        consider(streams, rows, rank, avoids_sharing);
    lower(&limits->blocks, limits->lone_blocks);
    lower(&limits->packet_blocks, cq_min(limits->blocks, MOST_PACKET_LANES / (size_t)size));
    const uint64_t setting = streams->group->seat.settings.value[CQ_SET_GPU_ONE_SHOT];
    limits->one_shot_most = cq_min(setting != CQ_UNSET ? setting : limits->one_shot_most,
                                   (size_t)limits->packet_blocks * CQ_CHUNK_BYTES);
}

/* Ranks of one process pass plain pointers, if each can reach the others' contexts. */
static cliq_status find_neighbours(struct cq_streams *streams, const struct cq_reach *reach,
                                   const struct gpu_row *rows) {
    struct cq_exchange *exchange = &streams->exchange;
    struct cq_visit visit;
    const bool entered = cq_gpu_enter(streams->gpu, &visit) == CLIQ_OK;
    bool reaches_all = entered;
    exchange->in_process = reach->in_process;
    for (int rank = 0; rank < streams->group->size; rank++) {
        if (rows[rank].context_id == streams->gpu->context_id)
            exchange->in_context |= cq_rank_bit(rank);
        else if (reach->in_process & cq_rank_bit(rank))
            reaches_all = reaches_all && streams->gpu->driver->enable_peer(rows[rank].context) == CLIQ_OK;
    }
    if (entered)
        cq_gpu_leave(&visit);
    bool all_reach_all = false;
    CQ_TRY(cq_all_say(streams->group, reaches_all, &all_reach_all));
    exchange->reachable_peers = all_reach_all ? reach->in_process : 0;
    return CLIQ_OK;
}

cliq_status cq_streams_choose_plan(struct cq_streams *streams, const struct cq_reach *reach,
                                   struct cq_stream_options options) {
    const struct cq_gpu *gpu = streams->gpu;
    struct gpu_row rows[CQ_MAX_RANKS];
    struct gpu_row own = {.context_id = gpu->context_id,
                          .context = gpu->context,
                          .cap = options.multiprocessors,
                          .architecture = gpu->facts.architecture,
                          .multiprocessors = gpu->facts.multiprocessors,
                          .hardware_queues = gpu->facts.hardware_queues};
    memcpy(own.uuid, gpu->facts.uuid, sizeof own.uuid);
    CQ_TRY(cq_reach_gather(reach, CLIQ_OK, &own, sizeof own, rows));
    /* Blocking calls run beside those on streams, whose kernels may already fill a GPU that ranks share. */
    choose(streams, rows, options.is_for_blocking_calls);
    if (options.ranks_on_all_hosts)
        streams->plan = CQ_BY_RELAY;
    return find_neighbours(streams, reach, rows);
}

void cq_streams_log_plan(const struct cq_streams *streams) {
    const struct cq_group *group = streams->group;
    struct cq_phrase how =
        cq_phrase("the GPUs do not map each other's memory, so data goes through the host");
    if (streams->plan == CQ_BY_DELEGATION)
        how = cq_phrase("ranks share a GPU, so streams meet without kernels and rank 0 works for all");
    if (streams->plan == CQ_SIDE_BY_SIDE)
        how = cq_phrase("ranks run side by side; one-shot to %zu bytes, then two-shot; at most %u blocks",
                        streams->limits.one_shot_most, streams->limits.blocks);
    cq_log(&group->seat.settings, group->rank, "%s: %s", streams->gpu->facts.name, how.text);
}
