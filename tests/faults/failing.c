#include "faults/failing.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/socket.h>

static atomic_long countdown, allocations, threads;
static atomic_long fatal_call;
static atomic_bool *witness;
static bool is_fatal;

void fail_call(long nth, atomic_bool *has_failed) {
    witness = nth ? has_failed : witness;
    countdown = nth;
}

void die_at_call(long nth, atomic_bool *has_failed) {
    fail_call(0, NULL);
    witness = nth ? has_failed : witness;
    is_fatal = true;
    fatal_call = nth;
}

struct holdings holdings(void) {
    return (struct holdings){allocations, threads};
}

static bool is_due(void) {
    if (countdown <= 0 || atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    *witness = true;
    if (is_fatal)
        raise(SIGKILL);
    errno = ENOMEM;
    return true;
}

/* suites.cmake takes the names from the lines that start with these. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WRAP(name, type, parameters)                                                                         \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters;                                                                           \
    type __wrap_##name parameters
#define WRAP_FAILING(name, type, failure, parameters, arguments)                                             \
    WRAP(name, type, parameters) {                                                                           \
        return is_due() ? failure : __real_##name arguments;                                                 \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

static void *counted(void *memory) {
    allocations += memory != NULL;
    return memory;
}

WRAP(malloc, void *, (size_t bytes)) {
    return is_due() ? NULL : counted(__real_malloc(bytes));
}

WRAP(calloc, void *, (size_t count, size_t bytes)) {
    return is_due() ? NULL : counted(__real_calloc(count, bytes));
}

WRAP(aligned_alloc, void *, (size_t alignment, size_t bytes)) {
    return is_due() ? NULL : counted(__real_aligned_alloc(alignment, bytes));
}

WRAP(realloc, void *, (void *old, size_t bytes)) {
    return is_due() ? NULL : old ? __real_realloc(old, bytes) : counted(__real_realloc(old, bytes));
}

WRAP(free, void, (void *memory)) {
    allocations -= memory != NULL;
    __real_free(memory);
}

WRAP(pthread_create, int,
     (pthread_t * thread, const pthread_attr_t *how, void *(*run)(void *), void *argument)) {
    const int error = is_due() ? EAGAIN : __real_pthread_create(thread, how, run, argument);
    threads += !error;
    return error;
}

WRAP(pthread_join, int, (pthread_t thread, void **result)) {
    threads--;
    return __real_pthread_join(thread, result);
}

WRAP(send, ssize_t, (int socket, const void *data, size_t bytes, int flags)) {
    if (is_due())
        return -1;
    const ssize_t sent = __real_send(socket, data, bytes, flags);
    const long nth = atomic_exchange(&fatal_call, 0);
    if (nth)
        countdown = nth;
    return sent;
}

/* clang-format off */
WRAP_FAILING(mmap, void *, MAP_FAILED, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
WRAP_FAILING(memfd_create, int, -1, (const char *a, unsigned b), (a, b))
WRAP_FAILING(ftruncate, int, -1, (int a, off_t b), (a, b))
WRAP_FAILING(fallocate, int, -1, (int a, int b, off_t c, off_t d), (a, b, c, d))
WRAP_FAILING(fstat, int, -1, (int a, void *b), (a, b))
WRAP_FAILING(getrandom, ssize_t, -1, (void *a, size_t b, unsigned c), (a, b, c))
WRAP_FAILING(socket, int, -1, (int a, int b, int c), (a, b, c))
WRAP_FAILING(bind, int, -1, (int a, const void *b, socklen_t c), (a, b, c))
WRAP_FAILING(listen, int, -1, (int a, int b), (a, b))
WRAP_FAILING(connect, int, -1, (int a, const void *b, socklen_t c), (a, b, c))
WRAP_FAILING(accept4, int, -1, (int a, void *b, socklen_t *c, int d), (a, b, c, d))
WRAP_FAILING(getsockname, int, -1, (int a, void *b, socklen_t *c), (a, b, c))
WRAP_FAILING(sendmsg, ssize_t, -1, (int a, const struct msghdr *b, int c), (a, b, c))
WRAP_FAILING(recvmsg, ssize_t, -1, (int a, struct msghdr *b, int c), (a, b, c))
WRAP_FAILING(recv, ssize_t, -1, (int a, void *b, size_t c, int d), (a, b, c, d))
WRAP_FAILING(epoll_ctl, int, -1, (int a, int b, int c, void *d), (a, b, c, d))
WRAP_FAILING(eventfd, int, -1, (unsigned a, int b), (a, b))
WRAP_FAILING(epoll_create1, int, -1, (int a), (a))
/* clang-format on */
