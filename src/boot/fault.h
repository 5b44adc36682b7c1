/* A communicator's fault: the first that any rank raises stands for all, for good. */
#pragma once

#include "boot/group.h"

static inline bool cq_is_dropped(const struct cq_group *group) {
    return atomic_load(&group->board->dropped) & cq_rank_bit(group->rank);
}

/* What a rank that a shrink has dropped sees in place of the fault. */
extern const cliq_fault cq_dropped_fault;

__attribute__((returns_nonnull, pure)) const cliq_fault *cq_standing_fault(const struct cq_group *group,
                                                                           uint32_t owner);

/* The fault as it was raised, which is what other ranks are told. There must be one. */
static inline const cliq_fault *cq_recorded_fault(const struct cq_group *group) {
    return &cq_member(group, (int)atomic_load(&group->board->fault_owner) - 1)->fault;
}

/* NULL if there is none. */
static inline const cliq_fault *cq_fault(const struct cq_group *group) {
    const uint32_t owner = atomic_load_explicit(&group->board->fault_owner, memory_order_acquire);
    return CQ_UNLIKELY(owner) ? cq_standing_fault(group, owner) : NULL;
}

/* Returns the fault's status, and makes its message the thread's error. */
CQ_COLD cliq_status cq_fault_adopt(const cliq_fault *fault);

CQ_INLINE cliq_status cq_fault_check(const struct cq_group *group) {
    const cliq_fault *fault = cq_fault(group);
    return CQ_UNLIKELY(fault) ? cq_fault_adopt(fault) : CLIQ_OK;
}

/* These raise a fault unless there is one already, and then adopt the one that stands. `culprit` is the rank
 * to look at; `call` is what was held up. */
CQ_COLD CQ_PRINTF(5) cliq_status
    cq_raise(struct cq_group *group, cliq_status status, int culprit, int code, const char *format, ...);
CQ_COLD cliq_status cq_raise_gone(struct cq_group *group, int culprit, const char *call);
CQ_COLD cliq_status cq_raise_dropped(struct cq_group *group);
CQ_COLD cliq_status cq_raise_late(struct cq_group *group, cq_ranks missing, const char *call);
CQ_COLD cliq_status cq_raise_mismatch(struct cq_group *group, const char *where, int rank,
                                      struct cq_signature call, int other_rank,
                                      struct cq_signature other_call);

/* The same, for any rank of a communicator on several hosts. */
CQ_COLD cliq_status cq_raise_named_gone(struct cq_group *group, int name, bool has_left, const char *call);
CQ_COLD cliq_status cq_raise_named_late(struct cq_group *group, int name, const char *who, const char *call);
CQ_COLD cliq_status cq_raise_named_mismatch(struct cq_group *group, const char *where, int name,
                                            struct cq_signature call, int other_name,
                                            struct cq_signature other_call);
