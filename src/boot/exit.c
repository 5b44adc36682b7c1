#include "boot/exit.h"

#include <stdlib.h>

#include "boot/trace.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct cq_group *groups;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

/* A forked child is none of its parent's ranks. */
static void forget_groups(void) {
    groups = NULL;
    drop_lock();
}

static void note_exit(int status, void *unused) {
    (void)unused;
    take_lock();
    for (const struct cq_group *group = groups; group; group = group->next_in_process) {
        cq_trace_flush(group->trace);
        if (status != 0)
            continue;
        atomic_store(&cq_member(group, group->rank)->has_exited_well, 1);
        if (group->sign_off)
            group->sign_off(group->sign_off_context);
    }
    drop_lock();
}

static void install(void) {
    if (pthread_atfork(take_lock, drop_lock, forget_groups) == 0)
        on_exit(note_exit, NULL);
}

void cq_exit_watch(struct cq_group *group) {
    static pthread_once_t installed = PTHREAD_ONCE_INIT;
    pthread_once(&installed, install);
    take_lock();
    group->next_in_process = groups;
    groups = group;
    drop_lock();
}

void cq_exit_unwatch(struct cq_group *group) {
    take_lock();
    struct cq_group **link = &groups;
    while (*link && *link != group)
        link = &(*link)->next_in_process;
    if (*link)
        *link = group->next_in_process;
    drop_lock();
}

void cq_exit_sign_off(struct cq_group *group, void (*sign_off)(void *), void *context) {
    take_lock();
    group->sign_off = sign_off;
    group->sign_off_context = context;
    drop_lock();
}
