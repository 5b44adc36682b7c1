#include "boot/fault.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const cliq_fault cq_dropped_fault = {
    CLIQ_ERR_ABORTED, -1, 0, "the other ranks have shrunk the communicator, and go on without this rank"};

const cliq_fault *cq_standing_fault(const struct cq_group *group, uint32_t owner) {
    return cq_is_dropped(group) ? &cq_dropped_fault : &cq_member(group, (int)owner - 1)->fault;
}

cliq_status cq_fault_adopt(const cliq_fault *fault) {
    return CQ_FAIL(fault->status, "%.*s", (int)sizeof fault->message - 1, fault->message);
}

cliq_status cq_raise(struct cq_group *group, cliq_status status, int culprit, int code, const char *format,
                     ...) {
    pthread_mutex_lock(&group->fault_lock);
    if (!cq_fault(group)) {
        cliq_fault *record = &cq_member(group, group->rank)->fault;
        *record = (cliq_fault){.status = status, .rank = culprit, .code = code};
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(record->message, sizeof record->message, format, arguments);
        va_end(arguments);
        uint32_t nobody = 0;
        if (atomic_compare_exchange_strong(&group->board->fault_owner, &nobody, (uint32_t)group->rank + 1))
            cq_group_rouse(group);
    }
    pthread_mutex_unlock(&group->fault_lock);
    return cq_fault_check(group);
}

cliq_status cq_raise_named_gone(struct cq_group *group, int name, bool has_left, const char *call) {
    if (has_left)
        return cq_raise(group, CLIQ_ERR_PEER, name, 0,
                        "rank %d freed the communicator while %s still needed it; it must finish that first",
                        name, call);
    return cq_raise(group, CLIQ_ERR_PEER, name, 0,
                    "rank %d died or exited while %s still needed it; see its output and exit status", name,
                    call);
}

cliq_status cq_raise_gone(struct cq_group *group, int culprit, const char *call) {
    if (!cq_fault(group))
        cq_job_notify(CQ_WENT_FIRST, &cq_member(group, culprit)->place.job_rank, 0);
    return cq_raise_named_gone(group, group->name[culprit], atomic_load(&cq_member(group, culprit)->has_left),
                               call);
}

/* `known` are those of the late ranks that are on this host. */
static cliq_status raise_late(struct cq_group *group, int name, const char *who, cq_ranks known,
                              const char *call) {
    char whereabouts[240] = "";
    for (size_t length = 0; known; known &= known - 1) {
        const int rank = cq_lowest_rank(known);
        const struct cq_phrase entry = cq_phrase("; rank %d %s", group->name[rank],
                                                 cq_diary_phrase(&cq_member(group, rank)->diary).text);
        if (length + strlen(entry.text) >= sizeof whereabouts)
            break;
        length = (size_t)(stpcpy(whereabouts + length, entry.text) - whereabouts);
    }
    return cq_raise(group, CLIQ_ERR_TIMEOUT, name, 0,
                    "%s kept %s waiting for %g s%s; if that is expected, raise CLIQ_TIMEOUT", who, call,
                    cq_seconds(group->seat.timeout), whereabouts);
}

cliq_status cq_raise_named_late(struct cq_group *group, int name, const char *who, const char *call) {
    cq_ranks known = 0;
    for (int rank = 0; rank < group->size; rank++)
        known |= group->name[rank] == name ? cq_rank_bit(rank) : 0;
    return raise_late(group, name, who, known, call);
}

cliq_status cq_raise_late(struct cq_group *group, cq_ranks missing, const char *call) {
    return raise_late(group, group->name[cq_lowest_rank(missing)],
                      cq_named_ranks_phrase(missing, group->name).text, missing & cq_all_ranks(group->size),
                      call);
}

cliq_status cq_raise_named_mismatch(struct cq_group *group, const char *where, int name,
                                    struct cq_signature call, int other_name,
                                    struct cq_signature other_call) {
    return cq_raise(group, CLIQ_ERR_MISMATCH, other_name, 0,
                    "ranks disagree at %s: rank %d called %s, but rank %d called %s", where, name,
                    cq_signature_phrase(call).text, other_name, cq_signature_phrase(other_call).text);
}

cliq_status cq_raise_mismatch(struct cq_group *group, const char *where, int rank, struct cq_signature call,
                              int other_rank, struct cq_signature other_call) {
    return cq_raise_named_mismatch(group, where, group->name[rank], call, group->name[other_rank],
                                   other_call);
}
