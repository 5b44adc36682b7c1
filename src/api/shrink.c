/* Shrinking a communicator. It has no leader, so no rank's death is special. tests/faults/models/shrink.pml
 * is a model.
 *
 * A rank's view is the set that it leaves out: those that it lists, that it finds gone, or that a member of
 * its view leaves out. Within a call it only grows. A rank whose members all post the same view builds a
 * candidate with them, under a name that follows from the view, and commits to it after a meeting on it. If
 * either step fails, it waits for the view to grow. It keeps its candidate until it has built another, and
 * commits to it as soon as a member has.
 *
 * Invariant: members that stay alive commit to the same candidate. One commits first only when all have built
 * it, and then no other can be built with it. Two views with no living rank in common cannot both be built,
 * since leaving out a rank that may be alive takes more than half of all. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/family.h"
#include "boot/trace.h"
#include "link/bulletins.h"

/* Time for a listed rank to be found dead after all, or for the cause of a failed step to be found. */
#define GRACE CQ_SECOND

struct bulletin {
    uint32_t call, ended_call; /* the latest that it has begun, and ended */
    uint64_t committed;        /* the key of the last candidate that it committed to */
    uint32_t is_stuck;         /* it has failed to build or to meet with this view */
    int32_t status;            /* of the ended call */
    char message[CQ_MESSAGE_MAX];
    uint64_t sets[]; /* its view, and those that its commitments have left out */
};
_Static_assert(sizeof(struct bulletin) + 2 * sizeof(cq_ranks) <= CQ_BULLETIN_WORDS * sizeof(uint64_t),
               "a bulletin must fit the board");

enum accord { DIFFERS, SHARES_VIEW, IS_STUCK };

struct shrink {
    cliq_comm *comm;
    cliq_options options;
    struct cq_bulletins bulletins;
    size_t words; /* of a set */
    struct bulletin *own;
    uint64_t *view, *gone, *candidate_view;
    uint8_t *accord; /* by rank */
    int *members;
    int member_count;
    bool has_grown;
    uint64_t begun_at, outnumbered_since;
    cliq_comm *candidate;
    cliq_status outcome; /* CLIQ_PENDING until the call's is known */
    cliq_fault setback;  /* why this rank is stuck, or why the call fails */
};

/* ---- Sets of ranks ---- */

static bool has(const uint64_t *set, int rank) {
    return set[rank / 64] >> rank % 64 & 1;
}

static void add(uint64_t *set, int rank) {
    set[rank / 64] |= UINT64_C(1) << rank % 64;
}

static uint64_t key_of(const struct shrink *shrink, const uint64_t *view) {
    uint64_t key = cq_mark_of(shrink->comm->size + (int)(shrink->own->call & INT32_MAX / 2));
    for (int rank = 0; rank < shrink->comm->size; rank++)
        key += has(view, rank) ? cq_mark_of(rank) : 0;
    return key;
}

/* ---- Reading the others ---- */

static struct cq_bulletins bulletins_of(cliq_comm *comm) {
    const size_t words = cq_divide_up((size_t)comm->size, 64);
    const struct cq_spread *spread = comm->spread;
    return (struct cq_bulletins){&comm->group,
                                 comm->rank,
                                 comm->size,
                                 sizeof(struct bulletin) + 2 * words * sizeof(uint64_t),
                                 spread ? spread->port : NULL,
                                 spread ? &spread->id : NULL,
                                 spread ? spread->cards : NULL};
}

static void leave_out(struct shrink *shrink, size_t word, uint64_t ranks) {
    if (!(ranks & ~shrink->view[word]))
        return;
    shrink->view[word] |= ranks;
    shrink->own->is_stuck = false;
    shrink->has_grown = true;
    memset(shrink->accord, DIFFERS, (size_t)shrink->comm->size);
}

static void note_setback(struct shrink *shrink, cliq_status status, const char *message) {
    shrink->setback.status = status;
    snprintf(shrink->setback.message, CQ_MESSAGE_MAX, "%.*s", (int)CQ_MESSAGE_MAX - 1, message);
}

static void heed_member(struct shrink *shrink, int rank, const struct bulletin *theirs) {
    if (theirs->ended_call >= shrink->own->call) {
        shrink->own->call = theirs->ended_call;
        shrink->outcome = theirs->status ? cq_known_error(theirs->status) : CLIQ_ERR_ABORTED;
        note_setback(shrink, shrink->outcome, theirs->status ? theirs->message : cq_dropped_fault.message);
    } else if (theirs->call == shrink->own->call) {
        for (size_t word = 0; word < shrink->words; word++)
            leave_out(shrink, word, theirs->sets[word]);
        if (memcmp(theirs->sets, shrink->view, shrink->words * sizeof *shrink->view) == 0)
            shrink->accord[rank] = theirs->is_stuck ? IS_STUCK : SHARES_VIEW;
    }
}

static void read_bulletin(void *context, int rank, enum cq_standing standing, const void *bulletin) {
    struct shrink *shrink = context;
    struct cq_group *group = &shrink->comm->group;
    const struct bulletin *theirs = bulletin;
    if (shrink->outcome != CLIQ_PENDING)
        return;
    if (theirs && has(theirs->sets + shrink->words, shrink->comm->rank)) {
        group->board->dropped |= cq_rank_bit(group->rank);
    } else if (theirs && !has(shrink->view, rank)) {
        if (shrink->candidate && theirs->committed == key_of(shrink, shrink->candidate_view))
            shrink->outcome = CLIQ_OK;
        else if (standing == CQ_IS_THERE || (theirs->ended_call == shrink->own->call && theirs->status))
            heed_member(shrink, rank, theirs);
    }
    if (standing == CQ_IS_GONE)
        add(shrink->gone, rank);
    if (standing != CQ_IS_THERE)
        leave_out(shrink, (size_t)rank / 64, UINT64_C(1) << rank % 64);
}

/* CLIQ_PENDING unless the call's outcome is known. */
static cliq_status survey(struct shrink *shrink) {
    const cliq_status status = cq_bulletins_read(&shrink->bulletins, read_bulletin, shrink);
    if (cq_is_dropped(&shrink->comm->group))
        note_setback(shrink, shrink->outcome = CLIQ_ERR_ABORTED, cq_dropped_fault.message);
    else if (status != CLIQ_OK && shrink->outcome == CLIQ_PENDING)
        note_setback(shrink, shrink->outcome = status,
                     cq_phrase("rank %d: %s", shrink->comm->rank, cq_error()).text);
    return shrink->outcome;
}

/* ---- Coming to one view ---- */

static struct cq_phrase members_phrase(const struct shrink *shrink, enum accord least) {
    int names[CQ_MAX_RANKS];
    int count = 0;
    for (int rank = 0; rank < shrink->comm->size && count < CQ_MAX_RANKS; rank++) {
        if (!has(shrink->view, rank) && shrink->accord[rank] < least)
            names[count++] = rank;
    }
    return count ? cq_named_ranks_phrase(cq_all_ranks(count), names) : cq_phrase("the ranks that stay");
}

static cliq_status refuse_minority(struct shrink *shrink) {
    shrink->outnumbered_since = shrink->outnumbered_since ? shrink->outnumbered_since : cq_now();
    if (cq_now() - shrink->outnumbered_since < GRACE)
        return CLIQ_PENDING;
    return CQ_FAIL(CLIQ_ERR_PEER,
                   "only %d of %d ranks would stay, but dropping a rank that may be alive needs a majority; "
                   "end the silent ranks first",
                   shrink->member_count, shrink->comm->size);
}

/* CLIQ_OK when it is time to build, or when the outcome is known. */
static cliq_status seek_accord(void *context) {
    struct shrink *shrink = context;
    if (survey(shrink) != CLIQ_PENDING)
        return CLIQ_OK;
    if (shrink->has_grown)
        CQ_TRY(cq_bulletins_post(&shrink->bulletins, shrink->own));
    shrink->has_grown = false;

    bool drops_living = false;
    uint8_t least = IS_STUCK;
    shrink->member_count = 0;
    for (int rank = 0; rank < shrink->comm->size; rank++) {
        if (has(shrink->view, rank)) {
            drops_living |= !has(shrink->gone, rank);
            continue;
        }
        shrink->members[shrink->member_count++] = rank;
        least = shrink->accord[rank] < least ? shrink->accord[rank] : least;
    }
    if (drops_living && 2 * shrink->member_count <= shrink->comm->size)
        return refuse_minority(shrink);
    if (has(shrink->view, shrink->comm->rank))
        return CLIQ_PENDING;
    /* A member may be waiting, without a deadline, for a rank that is left out. */
    if (least == DIFFERS && shrink->member_count < shrink->comm->size && cq_now() - shrink->begun_at > GRACE)
        cq_raise(&shrink->comm->group, CLIQ_ERR_ABORTED, shrink->comm->rank, 0,
                 "rank %d is shrinking the communicator, and waits for the others to do so",
                 shrink->comm->rank);
    if (shrink->own->is_stuck)
        return least == IS_STUCK ? cq_fault_adopt(&shrink->setback) : CLIQ_PENDING;
    return least == DIFFERS ? CLIQ_PENDING : CLIQ_OK;
}

/* ---- Building ---- */

static cliq_status check_build(void *context) {
    struct shrink *shrink = context;
    const bool goes_on = survey(shrink) == CLIQ_PENDING && !shrink->has_grown &&
                         !memchr(shrink->accord, IS_STUCK, (size_t)shrink->comm->size);
    return goes_on ? CLIQ_OK
                   : CQ_FAIL(CLIQ_ERR_PEER, "a rank gave up on the new communicator; see its error");
}

/* A member may have committed to it unseen. That one must not shrink it in turn and go on alone. */
static void discard_candidate(struct shrink *shrink) {
    if (!shrink->candidate)
        return;
    struct cq_bulletins theirs = bulletins_of(shrink->candidate);
    struct bulletin *notice = calloc(1, theirs.bytes);
    if (notice) {
        memset(notice->sets, 0xff, theirs.bytes - sizeof *notice);
        cq_bulletins_post(&theirs, notice);
    }
    free(notice);
    cliq_comm_free(shrink->candidate);
    shrink->candidate = NULL;
}

static cliq_status build(struct shrink *shrink) {
    cliq_comm *comm = shrink->comm;
    cliq_comm *fresh;
    const uint64_t name[2] = {comm->salt[0] + key_of(shrink, shrink->view), ~comm->salt[1]};
    CQ_TRY(cq_create_child(
        &(struct cq_members){comm, shrink->member_count, shrink->members, {check_build, shrink}, true},
        (const unsigned char *)name, shrink->options, &fresh));
    discard_candidate(shrink);
    shrink->candidate = fresh;
    /* The view may have grown meanwhile. */
    memset(shrink->candidate_view, 0, shrink->words * sizeof(uint64_t));
    for (int rank = 0, member = 0; rank < comm->size; rank++) {
        if (member < shrink->member_count && shrink->members[member] == rank)
            member++;
        else
            add(shrink->candidate_view, rank);
    }
    return cq_comm_agree(fresh, CLIQ_OK);
}

static cliq_status find_candidate(struct shrink *shrink) {
    const uint64_t timeout =
        shrink->options.timeout != 0 ? cq_span(shrink->options.timeout) : shrink->comm->group.seat.timeout;
    const uint64_t deadline = cq_deadline(timeout);
    for (uint64_t span = timeout;; span = cq_max(cq_time_left(deadline), cq_min(timeout, GRACE))) {
        shrink->has_grown = true; /* so as to post */
        cliq_status status = cq_bulletins_wait(&shrink->bulletins, span, seek_accord, shrink);
        if (status == CLIQ_PENDING && shrink->outnumbered_since)
            status = cq_bulletins_wait(&shrink->bulletins, 2 * GRACE, seek_accord, shrink);
        if (status == CLIQ_PENDING)
            return CQ_FAIL(CLIQ_ERR_TIMEOUT,
                           "%s kept comm_shrink waiting for %g s; call it again, and drop them",
                           members_phrase(shrink, shrink->own->is_stuck ? IS_STUCK : SHARES_VIEW).text,
                           cq_seconds(timeout));
        CQ_TRY(status);
        if (shrink->outcome != CLIQ_PENDING)
            return shrink->outcome == CLIQ_OK ? CLIQ_OK : cq_fault_adopt(&shrink->setback);

        if ((status = build(shrink)) != CLIQ_ERR_PEER && status != CLIQ_ERR_TIMEOUT &&
            status != CLIQ_ERR_ABORTED)
            return status;
        if (shrink->outcome == CLIQ_PENDING)
            note_setback(shrink, status, cq_error());
        shrink->own->is_stuck = !shrink->has_grown;
    }
}

/* ---- The call ---- */

static bool keeps_host_of(const struct shrink *shrink, int dropped) {
    const int *host_of = shrink->comm->spread->hosts.map.host_of;
    for (int rank = 0; rank < shrink->comm->size; rank++) {
        if (host_of[rank] == host_of[dropped] && !has(shrink->candidate_view, rank))
            return true;
    }
    return false;
}

static void commit(struct shrink *shrink) {
    cliq_comm *comm = shrink->comm;
    shrink->own->committed = key_of(shrink, shrink->candidate_view);
    memcpy(shrink->own->sets + shrink->words, shrink->candidate_view, shrink->words * sizeof(uint64_t));
    for (int rank = 0; rank < comm->size; rank++) {
        if (!has(shrink->candidate_view, rank))
            continue;
        if (cq_local_rank(comm, rank) != CQ_NOBODY)
            comm->group.board->dropped |= cq_rank_bit(cq_local_rank(comm, rank));
        else if (shrink->candidate->rank < 2)
            cq_bulletins_tell_dropped(&shrink->bulletins, rank, !keeps_host_of(shrink, rank));
    }
    if (shrink->candidate->size < comm->size)
        cq_raise(&comm->group, CLIQ_ERR_ABORTED, comm->rank, 0,
                 "rank %d and others have shrunk the communicator, and use the new one", comm->rank);
}

static cliq_status run(struct shrink *shrink, const int *drop, size_t count, cliq_comm **rest) {
    struct cq_group *group = &shrink->comm->group;
    struct bulletin *own = shrink->own;
    for (int rank = 0; rank < group->size; rank++) {
        if (cq_has_crashed(group, rank)) /* calls the others out of their waits */
            cq_raise_gone(group, rank, "the job");
    }
    cq_bulletins_recall(&shrink->bulletins, own);
    own->call++;
    own->is_stuck = false;
    memcpy(shrink->view, own->sets + shrink->words, shrink->words * sizeof(uint64_t));
    for (size_t i = 0; i < count; i++)
        add(shrink->view, drop[i]);

    const cliq_status status = find_candidate(shrink);
    own->ended_call = own->call;
    own->status = (int32_t)status;
    snprintf(own->message, sizeof own->message, "%s", status == CLIQ_OK ? "" : cq_error());
    if (status == CLIQ_OK) {
        commit(shrink);
        *rest = shrink->candidate;
    } else {
        discard_candidate(shrink);
    }
    if (cq_is_dropped(group))
        cq_raise_dropped(group);
    else
        cq_bulletins_post(&shrink->bulletins, own);
    return status == CLIQ_OK ? CLIQ_OK : CQ_FAIL(status, "%s", own->message);
}

static cliq_status shrink_comm(cliq_comm *comm, const int *drop, size_t count, const cliq_options *given,
                               cliq_comm **rest) {
    struct shrink shrink = {comm, .begun_at = cq_now(), .outcome = CLIQ_PENDING};
    CQ_TRY(cq_check_child_call(comm, given, &shrink.options, rest));
    CQ_REQUIRE(drop || count == 0, "drop is NULL, but count is not 0");
    for (size_t i = 0; i < count; i++)
        CQ_TRY(cq_check_rank(comm, "an entry of drop", drop[i]));
    CQ_REQUIRE(!atomic_exchange(&comm->group.is_shrinking, true),
               "another thread is shrinking this communicator");

    const size_t size = (size_t)comm->size;
    shrink.bulletins = bulletins_of(comm);
    shrink.words = cq_divide_up(size, 64);
    shrink.own =
        calloc(1, shrink.bulletins.bytes + 2 * shrink.words * sizeof(uint64_t) + size * (sizeof(int) + 1));
    cliq_status status = shrink.own ? cq_bulletins_open(&shrink.bulletins) : cq_fail_memory("a communicator");
    if (status == CLIQ_OK) {
        shrink.view = shrink.own->sets;
        shrink.gone = shrink.view + 2 * shrink.words;
        shrink.candidate_view = shrink.gone + shrink.words;
        shrink.members = (int *)(shrink.candidate_view + shrink.words);
        shrink.accord = (uint8_t *)(shrink.members + size);
        cq_trace_begin(comm->group.trace, (struct cq_traced){CQ_TRACED_SHRINK});
        CQ_NOTE(comm->group.diary->shrinks_since, cq_roughly_now());
        status = cq_trace_end(comm->group.trace, run(&shrink, drop, count, rest));
        CQ_NOTE(comm->group.diary->shrinks_since, 0);
    }
    cq_bulletins_close(&shrink.bulletins);
    free(shrink.own);
    atomic_store(&comm->group.is_shrinking, false);
    return status;
}

cliq_status cliq_comm_shrink(cliq_comm *comm, const int *drop, size_t count, const cliq_options *options,
                             cliq_comm **rest) {
    return CQ_RESULT(shrink_comm(comm, drop, count, options, rest));
}
