/* Making a communicator from some ranks of another. */
#pragma once

#include "api/comm.h"

struct cq_members {
    cliq_comm *parent;
    int count;
    const int *rank;             /* in the parent, in the new order */
    struct cq_overseer overseer; /* optional */
    bool outlives_faults;        /* of the parent */
};

cliq_status cq_check_child_call(const cliq_comm *comm, const cliq_options *given, cliq_options *options,
                                cliq_comm **result);
/* The members meet like strangers, at a place that only they know. */
cliq_status cq_create_child(const struct cq_members *members, const unsigned char name[16],
                            cliq_options options, cliq_comm **child);
/* Summed, these name a set of ranks, whatever their order. */
uint64_t cq_mark_of(int rank);
