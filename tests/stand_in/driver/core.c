#include "core.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "blocks.h"
#include "capture.h"
#include "contexts.h"
#include "settings.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
_Thread_local struct caller caller;

void await_change(void) {
    pthread_cond_wait(&changed, &driver_lock);
}

void announce_change(void) {
    pthread_cond_broadcast(&changed);
}

CUresult enter_call(const char *function, unsigned traits) {
    caller.activity = function;
    REQUIRE(!caller.is_in_callback, "a host function or a user object's destructor may not call CUDA");
    pthread_mutex_lock(&driver_lock);
    if (settings.traces)
        say("called");
    caller.planned_error = caller.is_in_runtime ? CUDA_SUCCESS : consult_plan(function, traits & UNDOES);
    if (!(traits & FAILS_LATE))
        TRY(caller.planned_error);
    if (!(traits & BEFORE_INIT) && !is_initialized())
        return CUDA_ERROR_NOT_INITIALIZED;
    if (traits & IN_CONTEXT)
        current_context();
    return traits & UPSETS_CAPTURE ? refuse_during_capture() : CUDA_SUCCESS;
}

void leave_call(const CUresult *entered) {
    (void)entered;
    caller.activity = NULL;
    pthread_mutex_unlock(&driver_lock);
}

/* One write, so that the lines of different ranks do not mix. */
static void say_list(const char *format, va_list arguments) {
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    dprintf(STDERR_FILENO, "stand-in: process %d, thread %d: %s: %s%s\n", getpid(), gettid(),
            caller.activity ? caller.activity : "the program", running_thread(), text);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    Dl_info code;
    if (caller.instruction && dladdr(caller.instruction, &code))
        say("to find the line: addr2line -Cfie %s %#tx", code.dli_fname,
            caller.instruction - (char *)code.dli_fbase);
    abort();
}

void *checked(const void *handle, enum tag tag, const char *noun) {
    REQUIRE((uintptr_t)handle >= PAGE && *(const enum tag *)handle == tag, "%p is no %s, or no longer",
            handle, noun);
    return (void *)handle;
}

void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes ? bytes : 1);
    MUST(memory);
    return memory;
}

void *undying(size_t bytes) {
    static void **latest;
    void **link = zeroed(sizeof *link + bytes);
    *link = latest;
    latest = link;
    return link + 1;
}

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

void start_thread(void *(*run)(void *), const char *name) {
    sigset_t blocked;
    sigset_t before;
    pthread_t thread;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    MUST(pthread_create(&thread, NULL, run, NULL) == 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, name);
    pthread_detach(thread);
}
