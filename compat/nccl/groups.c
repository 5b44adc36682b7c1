/* cliq notes a group's calls on streams. This adds its tasks, and NCCL's rule that one failed call spoils
 * all. */
#include <stdlib.h>

#include "handles.h"

struct hold {
    struct hold *next;
    ncclComm_t handle;
};

static _Thread_local struct group {
    unsigned depth;
    struct hold *holds;
    struct task *first_task, *last_task;
    struct outcome outcome;
} group;

ncclResult_t conclude(const char *call, cliq_status status) {
    const ncclResult_t result = publish(call, status, true);
    if (status > CLIQ_PENDING && group.depth > 0)
        note(&group.outcome, FAIL(status, "%s: %s", call, cliq_last_error()));
    return result;
}

cliq_status submit(const struct task *wanted) {
    struct task *task;
    const cliq_status status = task_create(wanted, &task);
    if (status != CLIQ_OK) {
        free(wanted->ranks);
        free(wanted->made);
        return wanted->closes ? handle_drop(wanted->subject, status) : status;
    }
    if (group.depth == 0)
        return tasks_run(task, false);
    *(group.first_task ? &group.last_task->next : &group.first_task) = task;
    group.last_task = task;
    return CLIQ_OK;
}

cliq_status group_hold(ncclComm_t handle) {
    struct hold *hold = group.holds;
    while (hold && hold->handle != handle)
        hold = hold->next;
    if (hold || group.depth == 0)
        return CLIQ_OK;
    if (!(hold = malloc(sizeof *hold)))
        return FAIL(CLIQ_ERR_MEMORY, "there is no memory for a group");
    *hold = (struct hold){group.holds, handle};
    group.holds = hold;
    pthread_mutex_lock(&handles_lock);
    handle->references++;
    pthread_mutex_unlock(&handles_lock);
    return CLIQ_OK;
}

bool group_is_open(void) {
    return group.depth > 0;
}

static void advance_all(enum stage from, enum stage to) {
    for (const struct hold *hold = group.holds; hold; hold = hold->next)
        neighbours_advance(hold->handle, from, to);
}

static bool await_all(enum stage stage) {
    const struct hold *hold = group.holds;
    while (hold && neighbours_await(hold->handle, stage))
        hold = hold->next;
    return !hold;
}

static cliq_status queue_calls(void) {
    advance_all(NOTED, ARRIVED);
    const bool have_met = await_all(ARRIVED);
    const cliq_status status = cliq_group_end();
    advance_all(ARRIVED, QUEUED);
    if (have_met)
        await_all(QUEUED);
    return status;
}

static cliq_status discard_calls(void) {
    advance_all(QUEUED, NOTED);
    return cliq_group_discard();
}

void group_begin(void) {
    if (group.depth++ == 0)
        cliq_group_begin();
}

ncclResult_t ncclGroupStart(void) {
    group_begin();
    return ncclSuccess;
}
PROFILED(ncclGroupStart);

cliq_status group_end(cliq_status own) {
    if (group.depth == 0)
        return FAIL(CLIQ_ERR_MISMATCH, "this thread has no open group");
    note(&group.outcome, own);
    if (--group.depth > 0)
        return own;
    const bool is_spoilt = group.outcome.status != CLIQ_OK;
    note(&group.outcome, is_spoilt ? discard_calls() : queue_calls());
    if (group.first_task)
        note(&group.outcome, tasks_run(group.first_task, is_spoilt));
    for (struct hold *hold; (hold = group.holds); free(hold)) {
        group.holds = hold->next;
        handle_drop(hold->handle, group.outcome.status);
    }
    const cliq_status status = recall(&group.outcome);
    group.first_task = NULL;
    group.outcome.status = CLIQ_OK;
    return status;
}

ncclResult_t ncclGroupEnd(void) {
    return RESULT(group_end(CLIQ_OK));
}
PROFILED(ncclGroupEnd);
