/* Notices. Those from this host come through a ring for each sender, and the rest from the wire.
 *
 * Invariant: a sender stores a value before it raises `sent`, and overwrites it only after `taken` has passed
 * it. A taker that has read a value owns it only if it is the one to raise `taken`. */
#include "coll/one_sided.h"

struct ring {
    alignas(CQ_APART) _Atomic uint64_t sent;
    alignas(CQ_APART) _Atomic uint64_t taken;
    alignas(CQ_APART) _Atomic uint32_t value[CQ_MOST_NOTICES];
};

static struct ring *ring_of(const struct cq_one_sided *one_sided, int from, int to) {
    return (struct ring *)cq_region_part(&one_sided->notices, to) + from;
}

cliq_status cq_notices_create(struct cq_one_sided *one_sided, struct cq_mailbox *mailbox, cliq_status own) {
    if (one_sided->has_notices)
        return cq_agree(mailbox->group, own);
    CQ_TRY(cq_region_create_host(&one_sided->notices, mailbox,
                                 (size_t)mailbox->group->size * sizeof(struct ring), own));
    cq_close(&one_sided->notices.fd);
    one_sided->has_notices = true;
    return CLIQ_OK;
}

struct errand {
    struct cq_one_sided *one_sided;
    int peer;
    uint32_t value;
    bool is_patient;
};

static cliq_status try_sending(void *context) {
    const struct errand *errand = context;
    struct cq_group *group = errand->one_sided->group;
    struct ring *ring = ring_of(errand->one_sided, group->rank, errand->peer);
    CQ_TRY(cq_check_still_open(errand->one_sided));
    pthread_mutex_lock(&errand->one_sided->sending);
    const uint64_t sent = ring->sent;
    const bool has_room = sent - ring->taken < CQ_MOST_NOTICES;
    if (has_room) {
        atomic_store_explicit(&ring->value[sent % CQ_MOST_NOTICES], errand->value, memory_order_relaxed);
        atomic_store_explicit(&ring->sent, sent + 1, memory_order_release);
    }
    pthread_mutex_unlock(&errand->one_sided->sending);
    if (!has_room)
        return cq_is_gone(group, errand->peer) ? cq_raise_gone(group, errand->peer, "put_notice")
                                               : CLIQ_PENDING;
    cq_bell_ring(&cq_member(group, errand->peer)->bell);
    return CLIQ_OK;
}

cliq_status cq_notice_send(struct cq_one_sided *one_sided, int neighbour, uint32_t notice) {
    struct cq_group *group = one_sided->group;
    const cliq_status status =
        cq_wait(&cq_member(group, group->rank)->bell, &group->patience, group->seat.timeout, try_sending,
                &(struct errand){one_sided, neighbour, notice});
    return status == CLIQ_PENDING ? cq_raise_late(group, cq_rank_bit(neighbour), "put_notice") : status;
}

static bool take_from_ring(struct errand *errand, int from) {
    const struct cq_group *group = errand->one_sided->group;
    struct ring *ring = ring_of(errand->one_sided, from, group->rank);
    for (uint64_t taken = ring->taken; taken != ring->sent;) {
        errand->value = ring->value[taken % CQ_MOST_NOTICES];
        if (atomic_compare_exchange_weak(&ring->taken, &taken, taken + 1)) {
            errand->peer = group->name[from];
            cq_bell_ring(&cq_member(group, from)->bell);
            return true;
        }
    }
    return false;
}

/* The wire is one more source, and each has its turn at being first. */
static bool take(struct errand *errand) {
    struct cq_one_sided *one_sided = errand->one_sided;
    const unsigned rings = (unsigned)one_sided->group->size;
    for (unsigned i = 0, first = one_sided->notice_turn; one_sided->has_notices && i <= rings; i++) {
        const unsigned source = (first + i) % (rings + 1);
        if (source < rings
                ? take_from_ring(errand, (int)source)
                : one_sided->map && cq_wire_take_notice(one_sided->wire, &errand->peer, &errand->value)) {
            atomic_store_explicit(&one_sided->notice_turn, source + 1, memory_order_relaxed);
            return true;
        }
    }
    return false;
}

/* Any rank that has crashed, or else another if all others have ended; or CQ_NOBODY. */
static int find_deserter(const struct cq_group *group, bool is_patient) {
    int gone = 0;
    for (int rank = 0; rank < group->size; rank++) {
        if (cq_has_crashed(group, rank))
            return rank;
        gone += cq_is_gone(group, rank);
    }
    return !is_patient && gone && gone == group->size - 1 ? group->rank == 0 : CQ_NOBODY;
}

static cliq_status try_taking(void *context) {
    struct errand *errand = context;
    struct cq_one_sided *one_sided = errand->one_sided;
    bool has_left = false;
    const int deserter = one_sided->map
                             ? cq_wire_find_deserter(one_sided->wire, errand->is_patient, &has_left)
                             : find_deserter(one_sided->group, errand->is_patient);
    CQ_TRY(cq_check_still_open(one_sided));
    if (take(errand))
        return CLIQ_OK;
    if (deserter < 0)
        return CLIQ_PENDING;
    return one_sided->map ? cq_raise_named_gone(one_sided->group, deserter, has_left, "wait_notice")
                          : cq_raise_gone(one_sided->group, deserter, "wait_notice");
}

cliq_status cq_notice_await(struct cq_one_sided *one_sided, uint64_t span, int *from, uint32_t *notice) {
    struct cq_group *group = one_sided->group;
    struct errand errand = {one_sided, .is_patient = span != CQ_NEVER};
    CQ_TRY(cq_wait(&cq_member(group, group->rank)->bell, &group->patience, span, try_taking, &errand));
    if (from)
        *from = errand.peer;
    *notice = errand.value;
    return CLIQ_OK;
}
