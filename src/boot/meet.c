#include "boot/meet.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct attendance {
    struct cq_group *group;
    cq_ranks missing;
};

static struct cq_phrase call_phrase(const struct cq_group *group) {
    return cq_signature_phrase(group->call);
}

static cliq_status check_signature(struct cq_group *group, int rank) {
    const struct cq_signature theirs = cq_peer_slot(group, rank)->signature;
    if (cq_signatures_equal(theirs, group->call))
        return CLIQ_OK;
    return cq_raise_mismatch(group, cq_phrase("collective %" PRIu64, cq_collective_number(group->diary)).text,
                             group->rank, group->call, rank, theirs);
}

static cliq_status take_attendance(void *context) {
    struct attendance *attendance = context;
    struct cq_group *group = attendance->group;
    /* Read first: a fault raised in a later call implies that all had arrived at this one. */
    const cliq_fault *fault = cq_fault(group);
    for (cq_ranks left = attendance->missing; left; left &= left - 1) {
        const int rank = cq_lowest_rank(left);
        const bool is_gone = cq_is_gone(group, rank);
        if (cq_has_arrived(group, rank)) {
            CQ_TRY(check_signature(group, rank));
            attendance->missing &= ~cq_rank_bit(rank);
        } else if (is_gone) {
            return cq_raise_gone(group, rank, call_phrase(group).text);
        }
    }
    if (!attendance->missing)
        return CLIQ_OK;
    if (cq_is_gone(group, group->rank)) /* another thread is freeing the communicator */
        return cq_raise_gone(group, group->rank, call_phrase(group).text);
    return fault ? cq_fault_adopt(fault) : CLIQ_PENDING;
}

static void abandon(struct cq_group *group) {
    uint64_t first = 0;
    while (!atomic_compare_exchange_weak(&group->board->abandoned_step, &first, group->step) &&
           (first == 0 || first > group->step)) {
    }
}

cliq_status cq_meet_slowly(struct cq_group *group) {
    struct attendance attendance = {group, cq_all_ranks(group->size) & ~cq_rank_bit(group->rank)};
    const uint64_t outer_wait = CQ_PEEK(group->diary->waits_since);
    CQ_NOTE(group->diary->waits_since, outer_wait ? outer_wait : cq_roughly_now());
    CQ_NOTE(group->diary->awaited_step, group->step);
    cliq_status status =
        cq_wait(&group->board->bell, &group->patience, group->seat.timeout, take_attendance, &attendance);
    CQ_NOTE(group->diary->awaited_step, 0);
    CQ_NOTE(group->diary->waits_since, outer_wait);
    if (status == CLIQ_PENDING)
        status = cq_raise_late(group, attendance.missing, call_phrase(group).text);
    if (status == CLIQ_OK)
        cq_bell_ring(&group->board->bell);
    else
        abandon(group);
    return status;
}

/* A rank marks the step before it returns, and the meeting's fence puts this load after our reads. */
static cliq_status check_nobody_left(struct cq_group *group) {
    const uint64_t abandoned = atomic_load(&group->board->abandoned_step);
    return abandoned && abandoned <= group->step ? cq_fault_check(group) : CLIQ_OK;
}

cliq_status cq_meet_last(struct cq_group *group) {
    CQ_TRY(cq_meet(group));
    return check_nobody_left(group);
}

static cliq_status has_stamped_next(void *context) {
    const struct attendance *attendance = context;
    const struct cq_group *group = attendance->group;
    const struct cq_slot *slot = cq_next_slot(group, cq_lowest_rank(attendance->missing));
    return atomic_load_explicit(&slot->step, memory_order_acquire) == group->step + 1 ? CLIQ_OK
                                                                                      : CLIQ_PENDING;
}

bool cq_comes_first(struct cq_group *group, int rank) {
    const struct cq_patience awake = {group->patience.spin_until, group->patience.yield_until};
    return cq_wait(&group->board->bell, &awake, cq_min(awake.yield_until, CQ_MILLISECOND), has_stamped_next,
                   &(struct attendance){group, cq_rank_bit(rank)}) == CLIQ_OK &&
           cq_signatures_equal(cq_next_slot(group, rank)->signature, group->call);
}

cliq_status cq_gather_small(struct cq_group *group, const void *own, size_t bytes, void *all) {
    memcpy(cq_own_slot(group)->packet.bytes, own, bytes);
    CQ_TRY(cq_meet(group));
    for (int rank = 0; rank < group->size; rank++)
        memcpy((char *)all + (size_t)rank * bytes,
               rank == group->rank ? own : cq_peer_slot(group, rank)->packet.bytes, bytes);
    return CLIQ_OK;
}

void cq_say(struct cq_group *group, bool own) {
    cq_own_slot(group)->packet.words[0] = own;
    cq_arrive(group);
}

cliq_status cq_hear_all(struct cq_group *group, bool own, bool *all) {
    CQ_TRY(cq_await_others(group, NULL, 0));
    CQ_TRY(check_nobody_left(group));
    *all = own;
    for (int rank = 0; rank < group->size; rank++)
        *all = *all && (rank == group->rank || cq_peer_slot(group, rank)->packet.words[0]);
    return CLIQ_OK;
}

cliq_status cq_all_say(struct cq_group *group, bool own, bool *all) {
    cq_say(group, own);
    return cq_hear_all(group, own, all);
}

cliq_status cq_agree(struct cq_group *group, cliq_status own) {
    const uint64_t parity = (group->step + 1) & 1;
    if (own != CLIQ_OK)
        snprintf(cq_member(group, group->rank)->failure[parity], CQ_MESSAGE_MAX, "%s", cq_error());
    cliq_status votes[CQ_MAX_RANKS];
    CQ_TRY(cq_gather_small(group, &own, sizeof own, votes));
    for (int rank = 0; rank < group->size; rank++) {
        if (votes[rank] != CLIQ_OK)
            return CQ_FAIL(votes[rank], "rank %d: %.*s", group->name[rank], (int)CQ_MESSAGE_MAX - 1,
                           cq_member(group, rank)->failure[parity]);
    }
    return own;
}
