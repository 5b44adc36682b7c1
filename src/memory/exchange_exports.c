/* The owner's side of the exchange. All of it runs under the exchange's lock. */
#include "boot/fault.h"
#include "memory/exchange.h"

enum {
    STAGING_SLOTS = 32, /* that the program's buffers leave free */
    EVICTION_BATCH = 32,
    DRIVER_BLOCK = 2 << 20, /* within which small allocations share one IPC mapping */
};

#define STAGING_LIFE CQ_SECOND
#define SLOT_REST (10 * CQ_MILLISECOND)
_Static_assert(SLOT_REST * ((1 << CQ_TAG_BITS) / CQ_SEGMENTS) > 2 * CQ_MAPPING_LIFE,
               "tags must not come round");

static size_t slot_of(const struct cq_segment *segment) {
    return segment->tag % CQ_SEGMENTS;
}

static bool is_unused(const struct cq_segment *segment, uint64_t finished) {
    return segment->state == CQ_OFFERED && segment->latest_call <= finished &&
           !(segment->ties && cq_graph_ties_hold(segment->ties));
}

static bool was_freed(const struct cq_exchange *exchange, const struct cq_segment *segment) {
    struct cq_pointer_facts facts;
    exchange->gpu->driver->describe_pointer(segment->base, &facts);
    return facts.buffer_id != exchange->buffer_id[slot_of(segment)];
}

/* ---- Declaring ---- */

static struct cq_segment *find_free_slot(struct cq_exchange *exchange) {
    const uint64_t now = cq_now();
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        struct cq_segment *segment = &exchange->segment[slot];
        if (segment->state == CQ_FREE_SLOT && now >= segment->rests_until)
            return segment;
    }
    if (exchange->slots_reached == CQ_SEGMENTS)
        return NULL;
    struct cq_segment *segment = &exchange->segment[exchange->slots_reached];
    *segment = (struct cq_segment){.tag = (uint32_t)exchange->slots_reached++, .fd = CQ_NO_FD};
    return segment;
}

static void offer(struct cq_exchange *exchange, struct cq_segment *segment, char *base, size_t bytes,
                  enum cq_sharing sharing) {
    *segment = (struct cq_segment){CQ_OFFERED, segment->tag, base, bytes, sharing, .fd = CQ_NO_FD};
    exchange->slots_taken++;
}

/* The driver may refuse to open a handle while the reader still has freed memory mapped from the same place.
 */
static bool overlaps_freed_memory(const struct cq_exchange *exchange, const char *base, size_t bytes) {
    const uintptr_t begin = (uintptr_t)base / DRIVER_BLOCK * DRIVER_BLOCK;
    const uintptr_t end = cq_round_up((uintptr_t)base + bytes, DRIVER_BLOCK);
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        const struct cq_segment *other = &exchange->segment[slot];
        if (other->state != CQ_FREE_SLOT && other->sharing == CQ_BY_IPC_HANDLE && !other->staging.address &&
            (uintptr_t)other->base < end && (uintptr_t)other->base + other->bytes > begin &&
            (other->state == CQ_RECALLED || was_freed(exchange, other)))
            return true;
    }
    return false;
}

/* NULL if the buffer cannot be a segment now. */
static struct cq_segment *find_or_offer(struct cq_exchange *exchange, const struct cq_device_buffer *buffer) {
    const struct cq_pointer_facts *facts = &buffer->facts;
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        if (exchange->buffer_id[slot] == facts->buffer_id)
            return &exchange->segment[slot];
    }
    void *base = facts->base;
    size_t bytes = facts->bytes;
    if (facts->sharing == CQ_BY_FD
            ? exchange->gpu->driver->find_mapping(buffer->address, &base, &bytes) != CLIQ_OK
            : overlaps_freed_memory(exchange, base, bytes))
        return NULL;
    if (exchange->slots_taken >= CQ_SEGMENTS - STAGING_SLOTS || bytes >> CQ_OFFSET_BITS)
        return NULL;
    struct cq_segment *segment = find_free_slot(exchange);
    if (segment) {
        offer(exchange, segment, base, bytes, facts->sharing);
        exchange->buffer_id[slot_of(segment)] = facts->buffer_id;
    }
    return segment;
}

/* The ranks for which the owner's own addresses serve. */
static cq_ranks plain_readers(const struct cq_exchange *exchange, enum cq_sharing sharing) {
    return exchange->in_context | (sharing == CQ_BY_IPC_HANDLE ? exchange->reachable_peers : 0);
}

static cliq_status add_readers(struct cq_exchange *exchange, struct cq_segment *segment, cq_ranks readers) {
    const struct cq_driver *driver = exchange->gpu->driver;
    const cq_ranks added = readers & ~segment->readers;
    if (!added)
        return CLIQ_OK;
    const cq_ranks importers = added & ~plain_readers(exchange, segment->sharing);
    if (segment->sharing == CQ_BY_IPC_HANDLE && importers & exchange->in_process)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "the GPUs of one process lack peer access");
    if (importers && segment->sharing == CQ_BY_IPC_HANDLE)
        CQ_TRY(driver->export_ipc(segment->base, &segment->handle));
    else if (importers && segment->fd == CQ_NO_FD)
        CQ_TRY(driver->export_mapping(segment->base, &segment->fd));
    segment->readers |= added;
    segment->to_write_to |= added;
    cq_exchange_knock(exchange, exchange->group->rank);
    return CLIQ_OK;
}

static cliq_status keep_for_call(const struct cq_exchange *exchange, struct cq_segment *segment,
                                 const struct cq_stream_state *state) {
    segment->idle_since = 0;
    if (!state->graph) {
        segment->latest_call = exchange->progress->queued + 1;
        return CLIQ_OK;
    }
    if (!segment->ties && !(segment->ties = cq_graph_ties_create()))
        return cq_fail_memory("a graph's buffer");
    return cq_graph_ties_add(segment->ties, exchange->gpu, state);
}

/* A single reader that has the segment mapped is given its own address, which spares its kernel a look-up. */
static uint64_t locate(const struct cq_exchange *exchange, const struct cq_segment *segment,
                       const char *address, cq_ranks readers) {
    const uint64_t offset = (uint64_t)(address - segment->base);
    const uint64_t mapping =
        *cq_table_entry(exchange, cq_lowest_rank(readers), exchange->group->rank, segment->tag);
    const uint64_t base = readers & (readers - 1) ? 0 : cq_mapped_at(mapping, segment->tag);
    return base > CQ_NOWHERE ? 2 * (base + offset) : cq_in_segment(segment->tag, offset);
}

cliq_status cq_exchange_declare(struct cq_exchange *exchange, const struct cq_device_buffer *buffer,
                                cq_ranks readers, const struct cq_stream_state *state, uint64_t *location) {
    *location = cq_at_address(buffer->address);
    if (!(readers & ~exchange->in_context))
        return CLIQ_OK;
    const bool may_share =
        buffer->window || exchange->group->seat.settings.value[CQ_SET_GPU_STAGING] == CQ_STAGE_IF_NEEDED;
    if (!may_share || buffer->facts.sharing == CQ_NOT_SHAREABLE || !buffer->facts.buffer_id)
        return CLIQ_PENDING;
    if (!(readers & ~plain_readers(exchange, buffer->facts.sharing)))
        return CLIQ_OK;

    cliq_status status = CLIQ_PENDING;
    pthread_mutex_lock(&exchange->lock);
    struct cq_segment *segment = find_or_offer(exchange, buffer);
    if (segment && add_readers(exchange, segment, readers) == CLIQ_OK) {
        status = keep_for_call(exchange, segment, state);
        *location = locate(exchange, segment, buffer->address, readers);
    }
    pthread_mutex_unlock(&exchange->lock);
    return status;
}

static cliq_status stage(struct cq_exchange *exchange, size_t bytes, cq_ranks readers,
                         const struct cq_stream_state *state, char **address, uint64_t *location) {
    if (!exchange->staging || exchange->staging->bytes < bytes) {
        struct cq_staging staging;
        struct cq_segment *slot = find_free_slot(exchange);
        if (!slot)
            return CQ_FAIL(CLIQ_ERR_LIMIT, "queued calls and graphs hold %d buffers already", CQ_SEGMENTS);
        const cliq_status status =
            cq_staging_create(&staging, exchange->gpu, bytes, exchange->stages_on_host);
        if (status != CLIQ_OK)
            return CQ_FAIL(status, "cannot stage %zu bytes: %s", bytes, cq_error());
        offer(exchange, slot, staging.address, staging.bytes, staging.sharing);
        slot->staging = staging;
        exchange->staging = slot;
    }
    struct cq_segment *segment = exchange->staging;
    *address = segment->base;
    *location = cq_at_address(segment->base);
    if (readers & ~plain_readers(exchange, segment->sharing)) {
        CQ_TRY(add_readers(exchange, segment, readers));
        *location = locate(exchange, segment, segment->base, readers);
    }
    return keep_for_call(exchange, segment, state);
}

cliq_status cq_exchange_stage(struct cq_exchange *exchange, size_t bytes, cq_ranks readers,
                              const struct cq_stream_state *state, char **address, uint64_t *location) {
    pthread_mutex_lock(&exchange->lock);
    const cliq_status status = stage(exchange, bytes, readers, state, address, location);
    pthread_mutex_unlock(&exchange->lock);
    return status;
}

/* ---- The helper's work ---- */

static void recall(struct cq_exchange *exchange, struct cq_segment *segment) {
    segment->state = CQ_RECALLED;
    segment->readers &= ~segment->to_write_to; /* those have never heard of it */
    segment->to_write_to = segment->readers;
    cq_close(&segment->fd);
    exchange->buffer_id[slot_of(segment)] = 0;
    if (exchange->staging == segment)
        exchange->staging = NULL;
}

static bool is_spent(const struct cq_exchange *exchange, struct cq_segment *segment, uint64_t now) {
    if (!segment->idle_since)
        segment->idle_since = now;
    if (segment->staging.address)
        return segment != exchange->staging || now - segment->idle_since >= STAGING_LIFE;
    return was_freed(exchange, segment);
}

static struct cq_segment *find_longest_unused(const struct cq_exchange *exchange, uint64_t finished) {
    struct cq_segment *found = NULL;
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        struct cq_segment *segment = &exchange->segment[slot];
        if (is_unused(segment, finished) && (!found || segment->latest_call < found->latest_call))
            found = segment;
    }
    return found;
}

static void sweep(struct cq_exchange *exchange) {
    const uint64_t finished = cq_progress_update(exchange->progress);
    const uint64_t now = cq_now();
    if (cq_fault(exchange->group)) /* asked after the progress, which a fault may have brought about */
        return;
    size_t offered = 0;
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        struct cq_segment *segment = &exchange->segment[slot];
        if (is_unused(segment, finished) && is_spent(exchange, segment, now))
            recall(exchange, segment);
        offered += segment->state == CQ_OFFERED;
    }
    struct cq_segment *evicted;
    for (; offered > CQ_SEGMENTS - STAGING_SLOTS - EVICTION_BATCH &&
           (evicted = find_longest_unused(exchange, finished));
         offered--)
        recall(exchange, evicted);
}

static void write_letters(const struct cq_exchange *exchange, struct cq_segment *segment) {
    struct cq_group *group = exchange->group;
    for (cq_ranks left = segment->to_write_to; left; left &= left - 1) {
        const int reader = cq_lowest_rank(left);
        const bool is_plain = plain_readers(exchange, segment->sharing) & cq_rank_bit(reader);
        struct cq_letter_of_segment letter = {segment->tag,
                                              segment->state == CQ_RECALLED,
                                              is_plain ? CQ_NOT_SHAREABLE : segment->sharing,
                                              segment->bytes,
                                              segment->base,
                                              segment->handle};
        const cliq_status status =
            cq_is_gone(group, reader) ? CLIQ_OK
                                      : cq_mailbox_post(exchange->mailbox, exchange->channel, reader, &letter,
                                                        sizeof letter, is_plain ? CQ_NO_FD : segment->fd);
        if (status > CLIQ_PENDING)
            cq_raise(group, status, group->rank, 0, "rank %d could not pass a buffer to rank %d: %s",
                     group->rank, reader, cq_error());
        if (status != CLIQ_PENDING)
            segment->to_write_to &= ~cq_rank_bit(reader);
        cq_exchange_knock(exchange, reader);
    }
    if (!segment->to_write_to)
        cq_close(&segment->fd);
}

static void free_slot(struct cq_exchange *exchange, struct cq_segment *segment) {
    cq_close(&segment->fd);
    cq_staging_destroy(&segment->staging, exchange->gpu);
    cq_graph_ties_release(segment->ties);
    *segment = (struct cq_segment){.tag = (segment->tag + CQ_SEGMENTS) % (1U << CQ_TAG_BITS),
                                   .fd = CQ_NO_FD,
                                   .rests_until = cq_deadline(SLOT_REST)};
    exchange->slots_taken--;
}

static bool all_have_dropped(const struct cq_exchange *exchange, const struct cq_segment *segment) {
    for (cq_ranks left = segment->readers; left; left &= left - 1) {
        const int reader = cq_lowest_rank(left);
        if (*cq_table_entry(exchange, reader, exchange->group->rank, segment->tag) !=
                cq_dropped(segment->tag) &&
            !cq_is_gone(exchange->group, reader))
            return false;
    }
    return true;
}

bool cq_exports_tend(struct cq_exchange *exchange, bool sweeps) {
    bool is_unfinished = false;
    pthread_mutex_lock(&exchange->lock);
    if (sweeps && exchange->slots_taken)
        sweep(exchange);
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        struct cq_segment *segment = &exchange->segment[slot];
        write_letters(exchange, segment);
        if (segment->state == CQ_RECALLED && all_have_dropped(exchange, segment))
            free_slot(exchange, segment);
        is_unfinished |= segment->to_write_to != 0;
    }
    pthread_mutex_unlock(&exchange->lock);
    return is_unfinished;
}

void cq_exports_destroy(struct cq_exchange *exchange) {
    for (size_t slot = 0; slot < exchange->slots_reached; slot++) {
        if (exchange->segment[slot].state != CQ_FREE_SLOT)
            free_slot(exchange, &exchange->segment[slot]);
    }
}
