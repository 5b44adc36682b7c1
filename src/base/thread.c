#include "base/thread.h"

#include <signal.h>

#include "base/error.h"

cliq_status cq_thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread) {
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error)
        return cq_fail_system(error, "start a thread (see `ulimit -u` and `ulimit -v`)");
    pthread_setname_np(*thread, name);
    return CLIQ_OK;
}
