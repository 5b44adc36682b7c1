/* A task is freed by its waiter once it `is_done`, or by its own thread if it is not `is_awaited`. Both flags
 * are under handles_lock. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "handles.h"

static pthread_cond_t has_changed = PTHREAD_COND_INITIALIZER;

static ncclComm_t owner_of(const struct task *task) {
    return task->subject ? task->subject : task->made;
}

cliq_status task_create(const struct task *wanted, struct task **task) {
    if (!(*task = malloc(sizeof **task)))
        return FAIL(CLIQ_ERR_MEMORY, "there is no memory for a call");
    **task = *wanted;
    pthread_mutex_lock(&handles_lock);
    if (wanted->subject && !wanted->closes)
        wanted->subject->references++;
    if (wanted->made)
        wanted->made->references++;
    pthread_mutex_unlock(&handles_lock);
    if (wanted->result)
        *wanted->result = wanted->made;
    return CLIQ_OK;
}

/* The references go in the same step that shows the task as finished. Else a destroy that follows could
 * return while this thread has yet to free the communicator. */
static void finish(struct task *task, cliq_status status) {
    ncclComm_t subject = task->subject;
    ncclComm_t made = task->made;
    note(&task->outcome, status);
    free(task->ranks);
    pthread_mutex_lock(&handles_lock);
    owner_of(task)->tasks_finished++;
    if (made) {
        made->comm = task->comm;
        made->failure = task->outcome;
    }
    if (made && status != CLIQ_OK && task->is_awaited && made->phase != CLOSED) { /* the program gets none */
        *task->result = NULL;
        made->phase = CLOSED;
        made->references--;
    }
    const bool frees_made = made && handle_count_down(made, CLIQ_OK);
    const bool frees_subject = subject && handle_count_down(subject, task->is_awaited ? status : CLIQ_OK);
    task->subject = task->made = NULL;
    pthread_mutex_unlock(&handles_lock);
    if (frees_made)
        handle_dispose(made);
    if (frees_subject)
        handle_dispose(subject);

    pthread_mutex_lock(&handles_lock);
    task->is_done = true;
    if (!task->is_awaited)
        free(task);
    pthread_cond_broadcast(&has_changed);
    pthread_mutex_unlock(&handles_lock);
}

static cliq_status run(struct task *task) {
    TRY(recall(&task->outcome));
    TRY(task->run(task));
    if (!task->made)
        return CLIQ_OK;
    note(&task->outcome, neighbours_find(task->made, task->comm));
    if (task->outcome.status != CLIQ_OK) {
        cliq_comm_free(task->comm);
        task->comm = NULL;
    }
    return task->outcome.status;
}

static void *perform(void *argument) {
    struct task *task = argument;
    pthread_mutex_lock(&handles_lock);
    while (owner_of(task)->tasks_finished != task->turn)
        pthread_cond_wait(&has_changed, &handles_lock);
    pthread_mutex_unlock(&handles_lock);
    finish(task, run(task));
    return NULL;
}

/* A task that cannot run still takes its turn. */
static void start(struct task *task, bool is_cancelled) {
    sigset_t all;
    sigset_t callers;
    pthread_t thread;
    if (is_cancelled && !task->closes)
        note(&task->outcome, FAIL(CLIQ_ERR_CANCELLED, "another call of its group failed"));
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    const int error = pthread_create(&thread, NULL, perform, task);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (!error) {
        pthread_setname_np(thread, "cliq-nccl");
        pthread_detach(thread);
        return;
    }
    note(&task->outcome, FAIL(CLIQ_ERR_LIMIT, "cannot start a thread: %s", strerror(error)));
    perform(task);
}

/* Set-up cannot be interrupted, so after an abort it is left to end by itself. */
static bool is_abandoned(const struct task *task) {
    return task->made && task->made->phase == CLOSED;
}

static cliq_status await(struct task *task) {
    pthread_mutex_lock(&handles_lock);
    while (!task->is_done && !is_abandoned(task))
        pthread_cond_wait(&has_changed, &handles_lock);
    const bool is_done = task->is_awaited = task->is_done;
    if (!is_done)
        *task->result = NULL;
    pthread_mutex_unlock(&handles_lock);
    if (!is_done)
        return FAIL(CLIQ_ERR_ABORTED, "another thread aborted the communicator while it was being made");
    const cliq_status status = recall(&task->outcome);
    free(task);
    return status;
}

/* NOLINTBEGIN(clang-analyzer-unix.Malloc): it takes an awaited task to free itself */
cliq_status tasks_run(struct task *first, bool are_cancelled) {
    struct outcome outcome = {CLIQ_OK};
    struct task *awaited = NULL;
    struct task **end = &awaited;
    for (struct task *task; (task = first);) {
        first = task->next;
        task->next = NULL;
        pthread_mutex_lock(&handles_lock);
        task->turn = owner_of(task)->tasks_started++;
        pthread_mutex_unlock(&handles_lock);
        if ((task->is_awaited = task->closes || are_cancelled || owner_of(task)->preferences.is_blocking)) {
            *end = task;
            end = &task->next;
        } else {
            outcome.status = CLIQ_PENDING;
        }
        start(task, are_cancelled);
    }
    for (struct task *task; (task = awaited);) {
        awaited = task->next;
        note(&outcome, await(task));
    }
    return recall(&outcome);
}
/* NOLINTEND(clang-analyzer-unix.Malloc) */

void tasks_wake_waiters(void) {
    pthread_cond_broadcast(&has_changed);
}
