/* Communicators made from others, and how they relate. */
#include <string.h>

#include "api/comm.h"
#include "base/machine.h"

struct members {
    cliq_comm *parent;
    int count;
    int rank[CQ_MAX_RANKS]; /* in the parent, in the new order */
};

static cliq_status check_member(const void *context, int rank) {
    const struct members *members = context;
    const struct cq_group *parent = &members->parent->group;
    CQ_TRY(cq_fault_check(parent));
    if (cq_is_gone(parent, members->rank[rank]))
        return CQ_FAIL(CLIQ_ERR_PEER, "rank %d of the parent communicator died or left before it joined",
                       members->rank[rank]);
    return CLIQ_OK;
}

/* The members meet like strangers, at a place that only they know. */
static cliq_status create_child(const struct members *members, const unsigned char name[16],
                                cliq_options options, cliq_comm **child) {
    const cliq_comm *parent = members->parent;
    struct cq_seat seat = parent->group.seat;
    memcpy(seat.id.name, name, sizeof seat.id.name);
    seat.size = members->count;
    seat.check_rank = check_member;
    seat.context = members;
    for (seat.rank = 0; members->rank[seat.rank] != parent->group.rank;)
        seat.rank++;
    if (options.timeout != 0)
        seat.timeout = cq_span(options.timeout);
    return cq_comm_create(&seat, &options, parent, CLIQ_OK, child);
}

static cliq_status check_call(const cliq_comm *comm, const cliq_options *given, cliq_options *options,
                              cliq_comm **result) {
    CQ_REQUIRE(result, "the address for the new communicator is NULL");
    *result = NULL;
    CQ_REQUIRE(comm, "comm is NULL");
    return cq_read_comm_options(given, options);
}

struct wish {
    int32_t color, key;
    unsigned char name[16]; /* that of a part's first rank is used */
};

static cliq_status gather_wishes(cliq_comm *comm, struct wish own, struct wish *all) {
    cq_call_begin(&comm->group, cq_signature(CQ_SPLIT, 0, 0, 0));
    CQ_TRY(cq_agree(&comm->group, cq_random_bytes(own.name, sizeof own.name)));
    return cq_gather_small(&comm->group, &own, sizeof own, all);
}

cliq_status cq_comm_duplicate(cliq_comm *comm, const cliq_options *options, cliq_comm **copy) {
    struct wish wishes[CQ_MAX_RANKS];
    struct members members = {comm, comm->group.size};
    for (int rank = 0; rank < members.count; rank++)
        members.rank[rank] = rank;
    CQ_TRY(gather_wishes(comm, (struct wish){0}, wishes));
    return create_child(&members, wishes[0].name, *options, copy);
}

static cliq_status split(cliq_comm *comm, int color, int key, const cliq_options *given, cliq_comm **part) {
    cliq_options options;
    struct wish wishes[CQ_MAX_RANKS];
    CQ_TRY(check_call(comm, given, &options, part));
    CQ_REQUIRE(color >= CLIQ_NO_COLOR, "color is %d; give 0 or more, or CLIQ_NO_COLOR", color);
    CQ_TRY(cq_collective_begin(comm));
    CQ_TRY(cq_collective_end(comm, gather_wishes(comm, (struct wish){color, key}, wishes)));
    if (color == CLIQ_NO_COLOR)
        return CLIQ_OK;

    struct members members = {comm};
    for (int rank = 0; rank < comm->group.size; rank++) {
        if (wishes[rank].color != color)
            continue;
        int at = members.count++;
        for (; at > 0 && wishes[members.rank[at - 1]].key > wishes[rank].key; at--)
            members.rank[at] = members.rank[at - 1];
        members.rank[at] = rank;
    }
    return create_child(&members, wishes[members.rank[0]].name, options, part);
}

cliq_status cliq_comm_split(cliq_comm *comm, int color, int key, const cliq_options *options,
                            cliq_comm **part) {
    return CQ_RESULT(split(comm, color, key, options, part));
}

cliq_status cliq_comm_dup(cliq_comm *comm, const cliq_options *options, cliq_comm **copy) {
    return CQ_RESULT(split(comm, 0, 0, options, copy));
}

/* All of a communicator's ranks share one host. */
cliq_status cliq_comm_split_host(cliq_comm *comm, const cliq_options *options, cliq_comm **host) {
    return CQ_RESULT(split(comm, 0, 0, options, host));
}

static cliq_status check_order(const struct members *members, cliq_comm *child) {
    cliq_status own = CLIQ_OK;
    for (int rank = 0; rank < members->count; rank++) {
        if (child->world_rank[rank] != members->parent->world_rank[members->rank[rank]])
            own = CQ_FAIL(CLIQ_ERR_MISMATCH, "its list of ranks is in another order than the other members'");
    }
    return cq_agree(&child->group, own);
}

static cliq_status make_subset(cliq_comm *comm, const int *ranks, size_t count, int tag,
                               const cliq_options *given, cliq_comm **result) {
    cliq_options options;
    struct members members = {comm};
    cq_ranks listed = 0;
    CQ_TRY(check_call(comm, given, &options, result));
    CQ_REQUIRE(ranks, "ranks is NULL");
    for (size_t i = 0; i < count; i++) {
        CQ_TRY(cq_check_rank(comm, "an entry of ranks", ranks[i]));
        CQ_REQUIRE(!(listed & cq_rank_bit(ranks[i])), "ranks has %d twice", ranks[i]);
        listed |= cq_rank_bit(ranks[i]);
        members.rank[members.count++] = ranks[i];
    }
    CQ_REQUIRE(listed & cq_rank_bit(comm->group.rank),
               "ranks lacks the caller, %d; only members make this call", comm->group.rank);
    CQ_TRY(cq_fault_check(&comm->group));

    const uint64_t name[2] = {comm->salt[0] ^ listed, comm->salt[1] ^ (uint32_t)tag};
    CQ_TRY(create_child(&members, (const unsigned char *)name, options, result));
    const cliq_status verdict = check_order(&members, *result);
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
    return comm && rank >= 0 && rank < comm->group.size ? comm->world_rank[rank] : -1;
}

static cq_ranks world_ranks(const cliq_comm *comm) {
    cq_ranks ranks = 0;
    for (int rank = 0; rank < comm->group.size; rank++)
        ranks |= cq_rank_bit(comm->world_rank[rank]);
    return ranks;
}

static cliq_status compare(const cliq_comm *a, const cliq_comm *b, cliq_likeness *likeness) {
    CQ_REQUIRE(a && b, "%s is NULL", a ? "b" : "a");
    CQ_REQUIRE(likeness, "likeness is NULL");
    if (a == b)
        *likeness = CLIQ_IDENTICAL;
    else if (a->world != b->world || world_ranks(a) != world_ranks(b))
        *likeness = CLIQ_UNEQUAL;
    else
        *likeness =
            memcmp(a->world_rank, b->world_rank, sizeof a->world_rank) == 0 ? CLIQ_CONGRUENT : CLIQ_SIMILAR;
    return CLIQ_OK;
}

cliq_status cliq_comm_compare(const cliq_comm *a, const cliq_comm *b, cliq_likeness *likeness) {
    return CQ_RESULT(compare(a, b, likeness));
}
