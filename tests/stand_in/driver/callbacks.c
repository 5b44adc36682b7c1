#include "callbacks.h"

#include "engine.h"
#include "streams.h"

static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static struct callback *first, *last;

static void *run_callbacks(void *unused) {
    caller.is_in_callback = true;
    pthread_mutex_lock(&driver_lock);
    for (;;) {
        while (!first)
            pthread_cond_wait(&queued, &driver_lock);
        struct callback *callback = first;
        first = callback->next;
        pthread_mutex_unlock(&driver_lock);
        callback->function(callback->argument);
        pthread_mutex_lock(&driver_lock);
        callback->state = RETURNED;
        wake_engine();
    }
    return unused;
}

void queue_callback(struct callback *callback) {
    callback->state = QUEUED;
    *(first ? &last->next : &first) = callback;
    last = callback;
    pthread_cond_signal(&queued);
}

void start_callbacks(void) {
    start_thread(run_callbacks, "stand-in host");
}

static enum progress call_host(struct task *task) {
    struct callback *callback = task->details;
    if (callback->state == NOT_QUEUED)
        queue_callback(callback);
    return callback->state == RETURNED ? FINISHED : STUCK;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    ENTER(PLAIN);
    struct callback *callback = zeroed(sizeof *callback);
    *callback = (struct callback){function, argument};
    return submit(find_stream(stream), (struct task){call_host, .details = callback, sizeof *callback});
}
