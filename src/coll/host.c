#include "coll/host.h"

#include "base/log.h"
#include "base/machine.h"

/* A cache that would give a rank more spans a whole socket, whose other cores and guests also fill it. */
#define MOST_SHARED_CACHE (16 * CQ_MIB)

/* An Intel core fetches few lines at a time, and from the shared cache hardly quicker than from memory. So
 * copies cost more than a meeting, a burst of prefetches stalls it, and steady ones help. Streaming would
 * shorten the call from still smaller sizes, but by less than the program then needs to read the result. */
static void adapt_to_intel(struct cq_host *host, const size_t *cache) {
    const size_t most_cached = 4 * cq_max(cache[1], CQ_MIB);
    host->zero_copy_from = cache[0] / (host->is_crowded ? 5 : 10);
    host->fetched_at_meeting = 512;
    host->prefetch_from = cache[1] / 4;
    host->stream_from = cq_min(host->stream_from, most_cached);
    host->zero_copy_streams_from = cq_min(host->zero_copy_streams_from, most_cached);
}

static void choose_limits(struct cq_host *host) {
    const struct cq_group *group = host->group;
    const size_t *cache = cq_member(group, 0)->place.cache_bytes;
    const size_t size = (size_t)group->size;
    const uint64_t chunk = group->seat.settings.value[CQ_SET_CHUNK];

    /* Among ranks that take turns, a meeting costs a round of context switches, so they are kept few. */
    host->is_crowded = cq_is_crowded(group, 0);
    const size_t usual = cq_max(cache[1] / 4, size * (host->is_crowded ? 64 : 16) * CQ_KIB);
    const size_t least = size * 2 * CQ_LINE; /* a line for each rank, beside an uneven call's counts */
    host->tray_bytes = chunk != CQ_UNSET ? cq_max(chunk, least) : cq_min(usual, 512 * CQ_KIB);
    host->tray_bytes = cq_round_up(host->tray_bytes, cq_page_bytes());
    /* Between two, as many lines cross in one shot as in two. */
    host->one_shot_most = host->is_crowded ? 2 * cache[0] / size
                          : size == 2      ? cache[0] / 3
                                           : cache[0] / 8 / size;
    host->zero_copy_from = cache[0] / 3;
    host->fetched_at_meeting = 2 * CQ_KIB;
    host->prefetch_from = SIZE_MAX;
    host->stream_from = cq_max(cq_min(cache[2] / size, MOST_SHARED_CACHE), cache[1]);
    /* Most of what it writes would have to be fetched from other cores, so streaming pays sooner. */
    host->zero_copy_streams_from = host->stream_from / 2;
    if (cq_processor_is_intel())
        adapt_to_intel(host, cache);
}

cliq_status cq_host_create(struct cq_host *host, struct cq_mailbox *mailbox, cliq_status own) {
    struct cq_group *group = mailbox->group;
    const struct cq_settings *settings = &group->seat.settings;
    host->group = group;
    if (own == CLIQ_OK)
        own = cq_instruction_set_choose((enum cq_simd)settings->value[CQ_SET_SIMD], &host->set);
    choose_limits(host);
    CQ_TRY(cq_region_create_host(&host->stage, mailbox, 2 * host->tray_bytes, own));
    cq_close(&host->stage.fd);
    CQ_TRY(cq_remote_probe(&host->remote, group));
    host->single_copy_from = host->remote.is_usable ? (host->is_crowded ? 128 : 256) * CQ_KIB : SIZE_MAX;
    cq_log(settings, group->rank,
           "host: %s; packets to %d bytes, one-shot to %zu, then two-shot in chunks of %zu; zero-copy in "
           "windows from %zu; results bypass the cache from %zu; waits %s",
           host->set->name, CQ_PACKET_BYTES, host->one_shot_most, host->tray_bytes, host->zero_copy_from,
           host->stream_from, group->spins ? "spin first" : "do not spin");
    cq_log(settings, group->rank, "host: scatter and all-to-all %s use process_vm_readv for large blocks",
           host->remote.is_usable ? "can" : "cannot");
    return CLIQ_OK;
}

void cq_host_destroy(struct cq_host *host) {
    if (host->group)
        cq_region_destroy(&host->stage);
}

cliq_status cq_host_barrier(struct cq_host *host, const struct cq_call *call) {
    (void)call;
    return cq_meet(host->group);
}
