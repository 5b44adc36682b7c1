#include "memory/parts.h"

#include <errno.h>
#include <sched.h>
#include <sys/uio.h>

#include "base/copy.h"
#include "boot/meet.h"
#include "device/copier.h"
#include "device/reaper.h"

/* One for each rank, about its own part.
 *
 * Invariant: registered memory is not copied to or from once its owner has withdrawn it. A visitor counts
 * itself and then tests the flag; the owner sets the flag and then waits for the counts. Both are
 * sequentially consistent.
 *
 * A word that some rank cannot change with one instruction is changed by all under `holder`. */
struct control {
    _Atomic uint32_t holder; /* 1 + a rank, or 0 */
    _Atomic uint32_t is_withdrawn;
    _Atomic uint32_t visitors[CQ_MAX_RANKS];
    alignas(CQ_APART) _Atomic uint64_t signals[][CLIQ_WIN_CHANNELS]; /* not yet taken, by sender */
};

static struct control *control_of(const struct cq_parts *parts, int rank) {
    return (struct control *)cq_region_part(&parts->control, rank);
}

cliq_status cq_raise_window_freed(struct cq_group *group, int name) {
    return cq_raise(
        group, CLIQ_ERR_PEER, name, 0,
        "rank %d freed a window while a one-sided operation still needed it; meet at a barrier first", name);
}

/* ---- Set-up ---- */

static cliq_status create_control(struct cq_parts *parts, struct cq_mailbox *mailbox, cliq_status own) {
    const size_t bytes =
        sizeof(struct control) + (size_t)mailbox->group->size * CLIQ_WIN_CHANNELS * sizeof(uint64_t);
    parts->group = mailbox->group;
    CQ_TRY(cq_region_create_host(&parts->control, mailbox, bytes, own));
    cq_close(&parts->control.fd);
    return CLIQ_OK;
}

cliq_status cq_parts_of_region(struct cq_parts *parts, struct cq_mailbox *mailbox,
                               const struct cq_region *region) {
    const struct cq_group *group = mailbox->group;
    for (int rank = 0; rank < group->size; rank++) {
        char *address = region->part[region->parts > group->size ? group->name[rank] : rank];
        parts->part[rank] =
            (struct cq_part){address, region->part_bytes, address ? CQ_BY_POINTER : CQ_NO_WAY, region->gpu};
    }
    parts->is_whole = region->is_whole;
    return create_control(parts, mailbox, CLIQ_OK);
}

struct offer {
    char *address;
    size_t bytes;
    uint64_t context; /* 0 for host memory */
    size_t offset;    /* in the allocation that the handle names; SIZE_MAX without one */
    struct cq_ipc_handle handle;
};

/* Needs the GPU's context. */
static void offer_handle(const struct cq_parts *parts, const struct cq_pointer_facts *facts,
                         struct offer *offer) {
    if (parts->group->size > 1 && facts->sharing == CQ_BY_IPC_HANDLE &&
        parts->group->seat.settings.value[CQ_SET_GPU_STAGING] == CQ_STAGE_IF_NEEDED &&
        parts->gpu->driver->export_ipc(facts->base, &offer->handle) == CLIQ_OK)
        offer->offset = (size_t)(offer->address - facts->base);
}

static struct cq_part take_offer(const struct cq_parts *parts, const struct offer *offer, bool is_own,
                                 bool may_open) {
    struct cq_part part = {offer->address, offer->bytes, .is_on_device = offer->context};
    if (is_own || offer->bytes == 0 || (parts->gpu && offer->context == parts->gpu->context_id)) {
        part.way = CQ_BY_POINTER;
    } else if (!part.is_on_device) {
        part.way = parts->remote->is_usable ? CQ_THROUGH_KERNEL : CQ_NO_WAY;
    } else if (may_open && offer->offset != SIZE_MAX &&
               parts->gpu->driver->open_ipc(&offer->handle, &part.opened) == CLIQ_OK) {
        part.way = CQ_BY_POINTER;
        part.address = (char *)part.opened + offer->offset;
    }
    return part;
}

cliq_status cq_parts_register(struct cq_parts *parts, struct cq_mailbox *mailbox, char *memory,
                              size_t bytes) {
    struct cq_group *group = mailbox->group;
    struct offer offer = {memory, bytes, 0, SIZE_MAX};
    struct offer offers[CQ_MAX_RANKS];
    struct cq_pointer_facts facts = {0};
    struct cq_visit visit;
    parts->is_registered = true;
    CQ_TRY(create_control(parts, mailbox, CLIQ_OK));
    const bool has_entered = parts->gpu && cq_gpu_enter(parts->gpu, &visit) == CLIQ_OK;
    if (parts->gpu && bytes)
        parts->gpu->driver->describe_pointer(memory, &facts);
    offer.context = facts.kind == CQ_DEVICE_MEMORY ? parts->gpu->context_id : 0;
    if (offer.context && has_entered)
        offer_handle(parts, &facts, &offer);
    const cliq_status status =
        cq_reach_gather(&(struct cq_reach){mailbox}, CLIQ_OK, &offer, sizeof offer, offers);
    bool has_all = true;
    for (int rank = 0; status == CLIQ_OK && rank < group->size; rank++) {
        parts->part[rank] = take_offer(parts, &offers[rank], rank == group->rank, has_entered);
        has_all &= parts->part[rank].way != CQ_NO_WAY;
    }
    if (has_entered)
        cq_gpu_leave(&visit);
    return status == CLIQ_OK ? cq_all_say(group, has_all, &parts->is_whole) : status;
}

void cq_parts_withdraw(struct cq_parts *parts) {
    const struct cq_group *group = parts->group;
    if (!parts->is_registered || !parts->control.base)
        return;
    struct control *control = control_of(parts, group->rank);
    const uint64_t deadline = cq_deadline(group->seat.timeout);
    control->is_withdrawn = true;
    for (int rank = 0; rank < group->size; rank++) {
        while (control->visitors[rank] && !cq_is_gone(group, rank) && cq_now() < deadline)
            cq_nap(10 * CQ_MICROSECOND);
    }
}

void cq_parts_destroy(struct cq_parts *parts) {
    for (int rank = 0; rank < CQ_MAX_RANKS; rank++) {
        if (parts->part[rank].opened)
            cq_release_later(parts->gpu, parts->gpu->driver->close_ipc, parts->part[rank].opened);
    }
    cq_region_destroy(&parts->control);
}

/* ---- Copying ---- */

static cliq_status copy_by_gpu(const struct cq_gpu *gpu, const struct cq_part *part,
                               const struct cq_piece *pieces, size_t count, bool writes) {
    struct cq_copies copies;
    CQ_TRY(cq_copies_begin(gpu, &copies));
    for (const struct cq_piece *piece = pieces; piece < pieces + count; piece++) {
        char *there = part->address + piece->offset;
        if (writes)
            cq_copies_add(&copies, there, part->is_on_device, piece->data, piece->is_on_device, piece->bytes);
        else
            cq_copies_add(&copies, piece->data, piece->is_on_device, there, part->is_on_device, piece->bytes);
    }
    return cq_copies_end(&copies);
}

static cliq_status copy_through_kernel(pid_t pid, char *part, const struct cq_piece *pieces, size_t count,
                                       bool writes) {
    enum { MOST = 64 };
    for (size_t next = 0, at = 0;;) {
        for (; next < count && at >= pieces[next].bytes; next++)
            at -= pieces[next].bytes;
        if (next == count)
            return CLIQ_OK;
        struct iovec own[MOST], theirs[MOST];
        const size_t some = cq_min(count - next, MOST);
        for (size_t i = 0, skipped = at; i < some; i++, skipped = 0) {
            const struct cq_piece *piece = &pieces[next + i];
            own[i] = (struct iovec){piece->bytes ? piece->data + skipped : NULL, piece->bytes - skipped};
            theirs[i] = (struct iovec){part + piece->offset + skipped, piece->bytes - skipped};
        }
        const ssize_t moved =
            (writes ? process_vm_writev : process_vm_readv)(pid, own, some, theirs, some, 0);
        if (moved < 0 && errno == ESRCH)
            return CQ_FAIL(CLIQ_ERR_PEER, "a peer's main thread has ended");
        if (moved <= 0)
            return cq_fail_system(errno, "reach a peer's registered memory");
        at += (size_t)moved;
    }
}

static cliq_status copy(const struct cq_parts *parts, int rank, const struct cq_piece *pieces, size_t count,
                        bool writes) {
    const struct cq_part *part = &parts->part[rank];
    bool needs_gpu = part->is_on_device;
    for (size_t i = 0; i < count; i++)
        needs_gpu |= pieces[i].is_on_device;
    if (part->way == CQ_THROUGH_KERNEL)
        return copy_through_kernel(parts->remote->pid[rank], part->address, pieces, count, writes);
    if (needs_gpu)
        return copy_by_gpu(parts->gpu, part, pieces, count, writes);
    for (const struct cq_piece *piece = pieces; piece < pieces + count; piece++) {
        if (piece->bytes)
            cq_move(writes ? part->address + piece->offset : piece->data,
                    writes ? piece->data : part->address + piece->offset, piece->bytes);
    }
    return CLIQ_OK;
}

cliq_status cq_parts_copy(const struct cq_parts *parts, int rank, const struct cq_piece *pieces, size_t count,
                          bool writes) {
    struct cq_group *group = parts->group;
    struct control *control = control_of(parts, rank);
    const bool is_guest = parts->is_registered && rank != group->rank;
    if (is_guest)
        control->visitors[group->rank]++;
    /* The process id of a rank that has gone may be another's by now. */
    const bool is_there = !is_guest || (!control->is_withdrawn && !cq_is_gone(group, rank));
    const cliq_status status = is_there ? copy(parts, rank, pieces, count, writes) : CLIQ_ERR_PEER;
    if (is_guest)
        control->visitors[group->rank]--;
    if (status == CLIQ_OK)
        return CLIQ_OK;
    /* A dying process may lose its memory before its keeper. */
    for (const uint64_t deadline = cq_deadline(5 * CQ_SECOND);
         is_there && status == CLIQ_ERR_PEER && !cq_is_gone(group, rank) && cq_now() < deadline;)
        cq_nap(100 * CQ_MICROSECOND);
    if (is_guest && cq_is_gone(group, rank))
        return cq_raise_gone(group, rank, "a one-sided operation");
    return is_there ? cq_raise(group, status, group->name[group->rank], 0, "rank %d: %s",
                               group->name[group->rank], cq_error())
                    : cq_raise_window_freed(group, group->name[rank]);
}

/* ---- Atomics and signals ---- */

static cliq_status take_lock(struct cq_group *group, _Atomic uint32_t *holder) {
    const uint64_t start = cq_now();
    for (uint32_t seen = 0; !atomic_compare_exchange_strong(holder, &seen, (uint32_t)group->rank + 1);
         seen = 0) {
        const uint64_t waited = cq_now() - start;
        CQ_TRY(cq_fault_check(group));
        if (cq_is_gone(group, (int)seen - 1) && *holder == seen)
            return cq_raise_gone(group, (int)seen - 1, "an atomic operation");
        if (waited >= group->seat.timeout)
            return cq_raise_late(group, cq_rank_bit((int)seen - 1), "an atomic operation");
        waited < CQ_MILLISECOND ? (void)sched_yield() : cq_nap(100 * CQ_MICROSECOND);
    }
    return CLIQ_OK;
}

cliq_status cq_parts_update(const struct cq_parts *parts, int rank, size_t offset, bool adds,
                            uint64_t *word) {
    if (!parts->is_registered && !parts->part[rank].is_on_device) {
        _Atomic uint64_t *target = (_Atomic uint64_t *)(parts->part[rank].address + offset);
        *word = adds ? atomic_fetch_add(target, *word) : atomic_exchange(target, *word);
        return CLIQ_OK;
    }
    _Atomic uint32_t *holder = &control_of(parts, rank)->holder;
    uint64_t before = 0;
    CQ_TRY(take_lock(parts->group, holder));
    cliq_status status =
        cq_parts_copy(parts, rank, &(struct cq_piece){(char *)&before, sizeof before, offset}, 1, false);
    uint64_t after = adds ? before + *word : *word;
    if (status == CLIQ_OK)
        status =
            cq_parts_copy(parts, rank, &(struct cq_piece){(char *)&after, sizeof after, offset}, 1, true);
    *holder = 0;
    *word = before;
    return status;
}

void cq_parts_signal(const struct cq_parts *parts, int to, int channel) {
    control_of(parts, to)->signals[parts->group->rank][channel]++;
    cq_bell_ring(&cq_member(parts->group, to)->bell);
}

bool cq_parts_take_signal(const struct cq_parts *parts, int from, int channel) {
    _Atomic uint64_t *count = &control_of(parts, parts->group->rank)->signals[from][channel];
    uint64_t seen = *count;
    while (seen && !atomic_compare_exchange_weak(count, &seen, seen - 1)) {
    }
    return seen;
}
