/* Communicators made from others, and how they relate. */
#include "api/family.h"

#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "boot/keeper.h"
#include "boot/trace.h"

static cliq_status check_member(const void *context, int rank) {
    const struct cq_members *members = context;
    const struct cq_group *parent = &members->parent->group;
    const int local = cq_local_rank(members->parent, members->rank[rank]);
    CQ_TRY(cq_fault_check(parent));
    if (local != CQ_NOBODY && cq_is_gone(parent, local))
        return CQ_FAIL(CLIQ_ERR_PEER, "rank %d of the parent communicator died or left before it joined",
                       members->rank[rank]);
    return CLIQ_OK;
}

/* These can end a host's set-up before the other hosts would hear of it. */
static bool is_shortage(cliq_status status) {
    return status == CLIQ_ERR_MEMORY || status == CLIQ_ERR_LIMIT || status == CLIQ_ERR_SYSTEM;
}

struct vigil {
    const struct cq_members *members;
    uint64_t faulted_since;
};

/* Until a child's hosts are connected, only the parent can carry bad news between them. Its fault may also
 * come from a rank that is done with the child's set-up, so that gets time to end by itself. */
static cliq_status oversee_hosts(void *context) {
    struct vigil *vigil = context;
    cliq_comm *parent = vigil->members->parent;
    const cliq_status status = cq_fault_check(&parent->group);
    for (int rank = 0; rank < vigil->members->count; rank++) {
        const int member = vigil->members->rank[rank];
        const int local = cq_local_rank(parent, member);
        if (local != CQ_NOBODY && cq_has_crashed(&parent->group, local))
            return cq_raise_gone(&parent->group, local, "a new communicator");
        if (status == CLIQ_ERR_PEER && cq_fault(&parent->group)->rank == member)
            return status;
    }
    if (status != CLIQ_OK && !vigil->faulted_since)
        vigil->faulted_since = cq_now();
    return is_shortage(status) || cq_now() - vigil->faulted_since > CQ_SECOND ? status : CLIQ_OK;
}

cliq_status cq_create_child(const struct cq_members *members, const unsigned char name[16],
                            cliq_options options, cliq_comm **child) {
    const cliq_comm *parent = members->parent;
    struct cq_seat seat = parent->group.seat;
    memcpy(seat.id.name, name, sizeof seat.id.name);
    seat.size = members->count;
    seat.overseer = members->overseer;
    seat.check_rank = members->outlives_faults ? NULL : check_member;
    seat.context = members;
    for (int rank = 0; rank < members->count; rank++)
        seat.rank = members->rank[rank] == parent->rank ? rank : seat.rank;
    if (options.timeout != 0)
        seat.timeout = cq_span(options.timeout);
    CQ_TRY(cq_comm_create_child(&seat, &options, (struct cq_descent){parent, members->rank}, child));
    cq_keeper_end_oversight(&(*child)->group);
    return CLIQ_OK;
}

static cliq_status create_part(struct cq_members members, const unsigned char name[16], cliq_options options,
                               cliq_comm **part) {
    cliq_comm *parent = members.parent;
    struct vigil vigil = {&members};
    if (!parent->spread)
        return cq_create_child(&members, name, options, part);
    members.overseer = (struct cq_overseer){oversee_hosts, &vigil};
    const cliq_status status = cq_create_child(&members, name, options, part);
    if (is_shortage(status))
        return cq_raise(&parent->group, status, parent->rank, 0, "rank %d could not make a communicator: %s",
                        parent->rank, cq_error());
    /* A member that went because of the parent's fault is not to blame. */
    return status == CLIQ_ERR_PEER && cq_fault(&parent->group) ? cq_fault_check(&parent->group) : status;
}

cliq_status cq_check_child_call(const cliq_comm *comm, const cliq_options *given, cliq_options *options,
                                cliq_comm **result) {
    CQ_REQUIRE(result, "the address for the new communicator is NULL");
    *result = NULL;
    CQ_REQUIRE(comm, "comm is NULL");
    return cq_read_comm_options(given, options);
}

struct wish {
    int32_t color, key, rank;
    unsigned char name[16]; /* that of a part's first rank is used */
};

static int compare_wishes(const void *first, const void *second) {
    const struct wish *a = first;
    const struct wish *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

/* `all` is NULL if memory ran out. */
static cliq_status gather_wishes(cliq_comm *comm, struct wish own, struct wish *all) {
    CQ_TRY(cq_comm_begin(comm, cq_signature(CQ_SPLIT, 0, 0, 0)));
    CQ_TRY(cq_comm_agree(comm, all ? cq_random_bytes(own.name, sizeof own.name)
                                   : cq_fail_memory("a communicator")));
    return all ? cq_comm_gather(comm, &own, sizeof own, all) : CLIQ_ERR_MEMORY;
}

/* Within a collective. */
static cliq_status divide(cliq_comm *comm, int color, int key, const cliq_options *options,
                          cliq_comm **part) {
    const size_t size = (size_t)comm->size;
    struct wish *wishes = calloc(size, sizeof *wishes + sizeof(int));
    cliq_status status = gather_wishes(comm, (struct wish){color, key, comm->rank}, wishes);
    if (status == CLIQ_OK && wishes && color != CLIQ_NO_COLOR) {
        int *ranks = (int *)(wishes + size);
        struct cq_members members = {comm, 0, ranks};
        for (size_t rank = 0; rank < size; rank++) {
            wishes[rank].rank = (int32_t)rank;
            if (wishes[rank].color == color)
                wishes[members.count++] = wishes[rank];
        }
        qsort(wishes, (size_t)members.count, sizeof *wishes, compare_wishes);
        for (int rank = 0; rank < members.count; rank++)
            ranks[rank] = wishes[rank].rank;
        status = create_part(members, wishes->name, *options, part);
    }
    free(wishes);
    return status;
}

cliq_status cq_comm_duplicate(cliq_comm *comm, const cliq_options *options, cliq_comm **copy) {
    return divide(comm, 0, 0, options, copy);
}

static cliq_status split(cliq_comm *comm, int color, int key, const cliq_options *given, cliq_comm **part) {
    cliq_options options;
    CQ_TRY(cq_check_child_call(comm, given, &options, part));
    CQ_REQUIRE(color >= CLIQ_NO_COLOR, "color is %d; give 0 or more, or CLIQ_NO_COLOR", color);
    CQ_TRY(cq_collective_begin(comm));
    cq_trace_begin(comm->group.trace,
                   (struct cq_traced){CQ_TRACED_COLLECTIVE, cq_signature(CQ_SPLIT, 0, 0, 0),
                                      cq_collective_number(comm->group.diary) + 1});
    return cq_collective_end(comm, cq_trace_end(comm->group.trace, divide(comm, color, key, &options, part)));
}

cliq_status cliq_comm_split(cliq_comm *comm, int color, int key, const cliq_options *options,
                            cliq_comm **part) {
    return CQ_RESULT(split(comm, color, key, options, part));
}

cliq_status cliq_comm_dup(cliq_comm *comm, const cliq_options *options, cliq_comm **copy) {
    return CQ_RESULT(split(comm, 0, 0, options, copy));
}

cliq_status cliq_comm_split_host(cliq_comm *comm, const cliq_options *options, cliq_comm **host) {
    int first = 0;
    while (comm && comm->spread && comm->spread->cards[first].host != comm->spread->cards[comm->rank].host)
        first++;
    return CQ_RESULT(split(comm, first, 0, options, host));
}

/* Each member's list puts the others where they have put themselves, or else it differs from theirs. */
static cliq_status check_order(cliq_comm *child) {
    const int own = child->world_rank[child->rank];
    int *all = malloc((size_t)child->size * sizeof *all);
    cliq_status status = cq_comm_agree(child, all ? CLIQ_OK : cq_fail_memory("a communicator"));
    if (status == CLIQ_OK && all && (status = cq_comm_gather(child, &own, sizeof own, all)) == CLIQ_OK)
        status = cq_comm_agree(
            child, memcmp(all, child->world_rank, (size_t)child->size * sizeof *all) == 0
                       ? CLIQ_OK
                       : CQ_FAIL(CLIQ_ERR_MISMATCH,
                                 "its list of ranks is in another order than the other members'"));
    free(all);
    return status;
}

uint64_t cq_mark_of(int rank) {
    const uint64_t mark = ((uint64_t)rank + 1) * UINT64_C(0x9e3779b97f4a7c15);
    return (mark ^ mark >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
}

static cliq_status check_list(const cliq_comm *comm, const int *ranks, size_t count, uint64_t *name) {
    bool has_caller = false;
    CQ_REQUIRE(ranks, "ranks is NULL");
    for (size_t i = 0; i < count; i++) {
        CQ_TRY(cq_check_rank(comm, "an entry of ranks", ranks[i]));
        for (size_t earlier = 0; earlier < i; earlier++)
            CQ_REQUIRE(ranks[earlier] != ranks[i], "ranks has %d twice", ranks[i]);
        has_caller |= ranks[i] == comm->rank;
        *name += cq_mark_of(ranks[i]);
    }
    CQ_REQUIRE(has_caller, "ranks lacks the caller, %d; only members make this call", comm->rank);
    return CLIQ_OK;
}

static cliq_status make_subset(cliq_comm *comm, const int *ranks, size_t count, int tag,
                               const cliq_options *given, cliq_comm **result) {
    cliq_options options;
    CQ_TRY(cq_check_child_call(comm, given, &options, result));
    uint64_t name[2] = {comm->salt[0], comm->salt[1] ^ (uint32_t)tag};
    CQ_TRY(check_list(comm, ranks, count, &name[0]));
    CQ_TRY(cq_fault_check(&comm->group));

    CQ_TRY(create_part((struct cq_members){comm, (int)count, ranks}, (const unsigned char *)name, options,
                       result));
    const cliq_status verdict = check_order(*result);
    if (verdict != CLIQ_OK) {
        cliq_comm_free(*result);
        *result = NULL;
    }
    return verdict;
}

cliq_status cliq_comm_subset(cliq_comm *comm, const int *ranks, size_t count, int tag,
                             const cliq_options *options, cliq_comm **subset) {
    return CQ_RESULT(make_subset(comm, ranks, count, tag, options, subset));
}

int cliq_world_rank(const cliq_comm *comm, int rank) {
    if (!comm || rank < 0 || rank >= comm->size)
        return -1;
    return comm->world_rank ? comm->world_rank[rank] : rank;
}

static bool has_world_rank(const cliq_comm *comm, int world_rank) {
    int rank = 0;
    while (rank < comm->size && cliq_world_rank(comm, rank) != world_rank)
        rank++;
    return rank < comm->size;
}

static cliq_status compare(const cliq_comm *a, const cliq_comm *b, cliq_likeness *likeness) {
    CQ_REQUIRE(a && b, "%s is NULL", a ? "b" : "a");
    CQ_REQUIRE(likeness, "likeness is NULL");
    *likeness = a == b                                       ? CLIQ_IDENTICAL
                : a->world != b->world || a->size != b->size ? CLIQ_UNEQUAL
                                                             : CLIQ_CONGRUENT;
    for (int rank = 0; *likeness != CLIQ_UNEQUAL && rank < a->size; rank++) {
        if (cliq_world_rank(a, rank) != cliq_world_rank(b, rank))
            *likeness = has_world_rank(b, cliq_world_rank(a, rank)) ? CLIQ_SIMILAR : CLIQ_UNEQUAL;
    }
    return CLIQ_OK;
}

cliq_status cliq_comm_compare(const cliq_comm *a, const cliq_comm *b, cliq_likeness *likeness) {
    return CQ_RESULT(compare(a, b, likeness));
}
