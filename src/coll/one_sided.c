#include "coll/one_sided.h"

#include <stdlib.h>
#include <string.h>

#include "device/copier.h"

cliq_status cq_check_still_open(const struct cq_one_sided *one_sided) {
    CQ_TRY(cq_fault_check(one_sided->group));
    return cq_is_gone(one_sided->group, one_sided->group->rank)
               ? CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator was freed first")
               : CLIQ_OK;
}

static bool holds(const struct cq_exposure *exposure, const struct cq_piece *piece) {
    const struct cq_part *part = cq_own_part(exposure);
    return piece->bytes <= part->bytes &&
           (uintptr_t)piece->data - (uintptr_t)part->address <= part->bytes - piece->bytes;
}

void cq_find_home(struct cq_one_sided *one_sided, struct cq_exposure *likeliest, struct cq_piece *piece) {
    pthread_mutex_lock(&one_sided->lock);
    struct cq_exposure *exposure = holds(likeliest, piece) ? likeliest : one_sided->exposures;
    while (exposure && (exposure->is_freed || !holds(exposure, piece)))
        exposure = exposure->next;
    if ((piece->home = piece->held = exposure))
        exposure->users++;
    pthread_mutex_unlock(&one_sided->lock);
}

void cq_count_use(const struct cq_access *access, int change) {
    access->exposure->users += change;
    for (size_t i = 0; i < access->count; i++) {
        if (access->pieces[i].held)
            access->pieces[i].held->users += change;
    }
}

/* ---- Device memory that neither the GPU nor a card can move goes through a copy on the host ---- */

static bool needs_copy(const struct cq_access *access, const struct cq_piece *piece, int own_rank) {
    return piece->is_on_device && piece->bytes &&
           (own_rank == CQ_NOBODY ||
            !cq_direct_rails(access->exposure, own_rank, access->transfer.peer, piece));
}

/* `own_rank` is CQ_NOBODY where no card will help. */
static cliq_status make_copies(struct cq_access *access, int own_rank) {
    size_t total = 0;
    for (size_t i = 0; !cq_is_atomic(access) && i < access->count; i++)
        total += needs_copy(access, &access->pieces[i], own_rank) ? access->pieces[i].bytes : 0;
    if (total == 0)
        return CLIQ_OK;
    struct cq_piece *pieces = malloc(access->count * sizeof *pieces + total);
    if (!pieces)
        return cq_fail_memory("a copy of device memory");
    access->originals = access->pieces;
    access->pieces = memcpy(pieces, access->pieces, access->count * sizeof *pieces);
    char *copy = (char *)(pieces + access->count);
    for (size_t i = 0; i < access->count; i++) {
        const struct cq_piece *original = &access->originals[i];
        if (!needs_copy(access, original, own_rank))
            continue;
        pieces[i] = (struct cq_piece){copy, original->bytes, original->offset};
        copy += original->bytes;
        if (access->kind == CQ_PUT)
            CQ_TRY(cq_gpu_download(access->exposure->parts.gpu, pieces[i].data, original->data,
                                   original->bytes));
    }
    return CLIQ_OK;
}

/* Hands over the results. Returns `status`, unless that fails. */
static cliq_status conclude(struct cq_access *access, cliq_status status) {
    const struct cq_piece *first = access->pieces;
    if (status == CLIQ_OK && cq_is_atomic(access) && first->is_on_device)
        status =
            cq_gpu_upload(access->exposure->parts.gpu, first->data, &access->before, sizeof access->before);
    else if (status == CLIQ_OK && cq_is_atomic(access) && first->data)
        memcpy(first->data, &access->before, sizeof access->before);
    if (!access->originals)
        return status;
    for (size_t i = 0; status == CLIQ_OK && access->kind == CQ_GET && i < access->count; i++) {
        if (access->pieces[i].data != access->originals[i].data)
            status = cq_gpu_upload(access->exposure->parts.gpu, access->originals[i].data,
                                   access->pieces[i].data, access->pieces[i].bytes);
    }
    free(access->pieces);
    access->pieces = access->originals;
    access->originals = NULL;
    return status;
}

/* ---- On the wire ---- */

static void end_on_wire(struct cq_transfer *transfer, cliq_status status, const char *explanation) {
    struct cq_access *access = (struct cq_access *)transfer;
    const cliq_status outcome = conclude(access, status);
    access->on_done(access, outcome, outcome == status ? explanation : cq_error());
}

static cliq_status start_on_wire(struct cq_one_sided *one_sided, struct cq_access *access) {
    CQ_TRY(make_copies(access, one_sided->rank));
    return cq_wire_access(one_sided->wire, access);
}

/* ---- On this host. It is all done before the call returns, so that nothing is left to flush. ---- */

static cliq_status move_by_wire(struct cq_one_sided *one_sided, struct cq_access *access) {
    const enum cq_trailer trailer = access->trailer;
    access->trailer = CQ_NO_TRAILER;
    const cliq_status status = start_on_wire(one_sided, access);
    access->trailer = trailer;
    return status != CLIQ_OK || access->kind != CQ_PUT
               ? status
               : cq_wire_access(one_sided->wire,
                                &(struct cq_access){{.peer = access->transfer.peer}, CQ_FLUSH});
}

static cliq_status run_on_host(struct cq_one_sided *one_sided, struct cq_access *access, int neighbour) {
    const struct cq_parts *parts = &access->exposure->parts;
    const struct cq_part *part = &parts->part[neighbour];
    if (cq_has_crashed(one_sided->group, neighbour))
        return cq_raise_gone(one_sided->group, neighbour, "a one-sided operation");
    if (access->kind == CQ_FLUSH) {
        atomic_thread_fence(memory_order_seq_cst);
    } else if (part->way == CQ_NO_WAY) {
        CQ_TRY(move_by_wire(one_sided, access));
    } else if (cq_is_atomic(access)) {
        access->before = access->operand;
        return cq_parts_update(parts, neighbour, access->pieces->offset, access->kind == CQ_FETCH_ADD,
                               &access->before);
    } else if (access->count) {
        if (part->way == CQ_THROUGH_KERNEL)
            CQ_TRY(make_copies(access, CQ_NOBODY));
        CQ_TRY(cq_parts_copy(parts, neighbour, access->pieces, access->count, access->kind == CQ_PUT));
    }
    if (access->trailer == CQ_SIGNAL)
        cq_parts_signal(parts, neighbour, (int)access->label);
    return access->trailer == CQ_NOTICE ? cq_notice_send(one_sided, neighbour, access->label) : CLIQ_OK;
}

cliq_status cq_access_start(struct cq_one_sided *one_sided, struct cq_access *access) {
    const int target = access->transfer.peer;
    const int neighbour = target != CLIQ_ALL_RANKS ? cq_neighbour(one_sided, target)
                          : one_sided->map         ? CQ_NOBODY
                                                   : one_sided->rank;
    CQ_TRY(cq_check_still_open(one_sided));
    const bool is_on_wire =
        neighbour == CQ_NOBODY || (cq_is_atomic(access) && access->exposure->cards_do_atomics);
    const bool goes_on = is_on_wire && access->on_done;
    access->transfer.on_done = goes_on ? end_on_wire : NULL;
    const cliq_status status =
        is_on_wire ? start_on_wire(one_sided, access) : run_on_host(one_sided, access, neighbour);
    if (goes_on && status == CLIQ_OK)
        return CLIQ_OK;
    CQ_TRY(conclude(access, status));
    if (access->on_done)
        access->on_done(access, CLIQ_OK, "");
    return CLIQ_OK;
}

/* ---- Signals ---- */

struct signal_wait {
    const struct cq_one_sided *one_sided;
    const struct cq_parts *parts;
    int from, channel;
    bool is_patient;
};

static cliq_status take_signal(void *context) {
    const struct signal_wait *wait = context;
    struct cq_group *group = wait->one_sided->group;
    const bool is_in_vain = (wait->is_patient ? cq_has_crashed : cq_is_gone)(group, wait->from);
    CQ_TRY(cq_check_still_open(wait->one_sided));
    if (cq_parts_take_signal(wait->parts, wait->from, wait->channel))
        return CLIQ_OK;
    return is_in_vain ? cq_raise_gone(group, wait->from, "wait_signal") : CLIQ_PENDING;
}

cliq_status cq_signal_await(struct cq_one_sided *one_sided, const struct cq_access *wait, uint64_t span,
                            bool is_patient) {
    struct cq_group *group = one_sided->group;
    const int neighbour = cq_neighbour(one_sided, wait->transfer.peer);
    CQ_TRY(cq_check_still_open(one_sided));
    if (neighbour == CQ_NOBODY)
        return cq_wire_await_signal(one_sided->wire, wait, span, is_patient);
    return cq_wait(
        &cq_member(group, group->rank)->bell, &group->patience, span, take_signal,
        &(struct signal_wait){one_sided, &wait->exposure->parts, neighbour, (int)wait->label, is_patient});
}
