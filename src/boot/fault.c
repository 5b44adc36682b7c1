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

cliq_status cq_raise_dropped(struct cq_group *group) {
    const int name = group->name[group->rank];
    return cq_raise(group, CLIQ_ERR_ABORTED, name, 0, "a shrink of the communicator has dropped rank %d",
                    name);
}

static cliq_status raise_late(struct cq_group *group, struct cq_laggards *late, const char *who,
                              const char *call) {
    const struct cq_examiner *examiner = group->examiner;
    char whereabouts[240] = "";
    int names[CQ_MAX_RANKS];
    if (examiner && !cq_fault(group)) {
        late->of_collective = strcmp(call, cq_signature_phrase(group->call).text) == 0;
        examiner->examine(examiner->context, late);
    }
    for (int i = 0; i < late->count; i++) {
        const struct cq_phrase phrase = cq_diary_phrase(&late->page[i]);
        const struct cq_phrase entry = cq_phrase("; rank %d %s", names[i] = late->page[i].rank, phrase.text);
        if (phrase.text[0] && strlen(whereabouts) + strlen(entry.text) < sizeof whereabouts)
            stpcpy(whereabouts + strlen(whereabouts), entry.text);
    }
    return cq_raise(group, CLIQ_ERR_TIMEOUT, late->page[0].rank, 0,
                    "%s kept %s waiting for %g s%s; if that is expected, raise CLIQ_TIMEOUT",
                    late->of_collective ? cq_named_ranks_phrase(cq_all_ranks(late->count), names).text : who,
                    call, cq_seconds(group->seat.timeout), whereabouts);
}

cliq_status cq_raise_named_late(struct cq_group *group, int name, const char *who, const char *call) {
    struct cq_laggards late = {.count = 1, {{name}}};
    for (int rank = 0; rank < group->size; rank++) {
        if (group->name[rank] == name)
            late.page[0] = cq_diary_copy(&cq_member(group, rank)->diary, name);
    }
    return raise_late(group, &late, who, call);
}

cliq_status cq_raise_late(struct cq_group *group, cq_ranks missing, const char *call) {
    struct cq_laggards late = {0};
    for (cq_ranks left = missing & cq_all_ranks(group->size); left; left &= left - 1) {
        const int rank = cq_lowest_rank(left);
        late.page[late.count++] = cq_diary_copy(&cq_member(group, rank)->diary, group->name[rank]);
    }
    return raise_late(group, &late, cq_named_ranks_phrase(missing, group->name).text, call);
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
