#include "boot/group.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/shared.h"
#include "boot/exit.h"
#include "boot/keeper.h"
#include "boot/trace.h"

static cliq_status create_board(int size, int *fd) {
    CQ_TRY(cq_shared_create(CQ_BOARD_LABEL, cq_board_bytes(size), fd));
    return cq_shared_commit(*fd, 0, cq_board_bytes(size));
}

static cliq_status take_place(struct cq_group *group) {
    void *board;
    if (group->board_fd == CQ_NO_FD)
        return cq_fail_system(EMFILE, "receive a descriptor");
    CQ_TRY(cq_shared_map(group->board_fd, cq_board_bytes(group->size), &board));
    group->board = board;
    group->diary = &cq_member(group, group->rank)->diary;

    struct cq_place *place = &cq_member(group, group->rank)->place;
    if (sched_getaffinity(0, sizeof place->processors, &place->processors) != 0)
        memset(&place->processors, 0xff, sizeof place->processors);
    place->processor_quota = cq_cpu_quota();
    for (int level = 1; level <= (int)CQ_COUNT_OF(place->cache_bytes); level++)
        place->cache_bytes[level - 1] = cq_cache_bytes(level);
    place->job_rank = cq_job_own_rank(&group->seat.settings);
    place->pid = getpid();
    place->name = group->name[group->rank];
    place->is_apart = group->seat.names;
    return cq_keeper_start(group);
}

bool cq_is_crowded(const struct cq_group *group, int rank) {
    const struct cq_place *own = &cq_member(group, rank)->place;
    cpu_set_t shared_among_rivals = own->processors;
    int rivals = 0;
    for (int other = 0; other < group->size; other++) {
        const cpu_set_t *theirs = &cq_member(group, other)->place.processors;
        cpu_set_t both;
        CPU_AND(&both, &own->processors, theirs);
        if (CPU_COUNT(&both) > 0) {
            rivals++;
            CPU_OR(&shared_among_rivals, &shared_among_rivals, theirs);
        }
    }
    return rivals > CPU_COUNT(&shared_among_rivals);
}

/* Spinning only delays a peer that needs this processor, and under a quota even yielding spends its time. */
static void choose_patience(struct cq_group *group) {
    const uint64_t spin = 20 * CQ_MICROSECOND;
    const bool is_rationed = cq_member(group, group->rank)->place.processor_quota < group->size;
    uint64_t awake = group->seat.settings.value[CQ_SET_SPIN];
    if (is_rationed)
        awake = cq_min(awake, spin);
    group->patience = (struct cq_patience){cq_is_crowded(group, group->rank) ? 0 : cq_min(awake, spin), awake,
                                           &group->diary->message_since};
    group->spins = group->patience.spin_until ? 256 : 0;
}

cliq_status cq_group_join(struct cq_group *group, const struct cq_seat *seat, cliq_status own) {
    *group = (struct cq_group){
        .rank = seat->rank, .size = seat->size, .seat = *seat, .fault_lock = PTHREAD_MUTEX_INITIALIZER};
    for (int rank = 0; rank < seat->size; rank++)
        group->name[rank] = seat->names ? seat->names[rank] : rank;
    group->board_fd = CQ_NO_FD;
    if (own == CLIQ_OK)
        own = cq_trace_open(seat, &group->trace);
    if (own == CLIQ_OK && seat->rank == 0)
        own = create_board(seat->size, &group->board_fd);

    struct cq_star star;
    cliq_status verdict = cq_star_open(&star, seat, own, &group->board_fd);
    if (verdict == CLIQ_OK)
        verdict = cq_star_agree(&star, take_place(group));
    cq_star_close(&star);
    if (verdict != CLIQ_OK) {
        cq_group_close(group);
        return verdict;
    }
    group->seat.check_rank = NULL; /* its context ends with this call */
    group->seat.context = NULL;
    group->seat.names = NULL;
    group->seat.overseer = (struct cq_overseer){0};
    if (seat->names && seat->overseer.check) /* the other hosts' ranks may never come */
        cq_keeper_oversee(group, seat->overseer);
    choose_patience(group);
    cq_exit_watch(group);
    return CLIQ_OK;
}

void cq_group_leave(struct cq_group *group) {
    if (!atomic_exchange(&cq_member(group, group->rank)->has_left, 1))
        cq_group_rouse(group);
}

void cq_group_close(struct cq_group *group) {
    if (group->board) {
        cq_group_leave(group);
        cq_exit_unwatch(group);
        cq_keeper_stop(group);
        cq_shared_unmap(group->board, cq_board_bytes(group->size));
    }
    cq_close(&group->board_fd);
    cq_trace_close(group->trace);
    group->board = NULL;
    group->trace = NULL;
}

void cq_group_rouse(const struct cq_group *group) {
    cq_bell_ring(&group->board->bell);
    for (int rank = 0; rank < group->size; rank++) {
        cq_bell_ring(&cq_member(group, rank)->bell);
        cq_futex_wake(&cq_member(group, rank)->life);
    }
}
