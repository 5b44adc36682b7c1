#include "api/request.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum { MOST_REQUESTS = 1 << 16 };

/* One for the process, since a thread may wait for requests of several communicators at once. */
static cq_bell some_request_is_done;
static const struct cq_patience patience = {0, 50 * CQ_MICROSECOND};

cliq_status cq_request_create(cliq_comm *comm, enum cq_request_kind kind, size_t bytes,
                              cliq_request **request) {
    if (atomic_load(&comm->requests) >= MOST_REQUESTS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "the communicator has %d requests already; wait for some",
                       MOST_REQUESTS);
    if (!(*request = malloc(bytes)))
        return cq_fail_memory("a request");
    **request = (cliq_request){.kind = kind, .comm = comm, .lock = PTHREAD_MUTEX_INITIALIZER, .fd = CQ_NO_FD};
    comm->requests++;
    comm->references++;
    return CLIQ_OK;
}

void cq_request_destroy(cliq_request *request) {
    cliq_comm *comm = request->comm;
    pthread_mutex_lock(&request->lock);
    pthread_mutex_unlock(&request->lock);
    cq_close(&request->fd);
    free(request);
    comm->requests--;
    cq_comm_release(comm);
}

static cliq_status outcome(const cliq_request *request) {
    return request->status == CLIQ_OK ? CLIQ_OK : CQ_FAIL(request->status, "%s", request->explanation);
}

static void run_callback(struct cq_task *task) {
    cliq_request *request = (cliq_request *)task;
    request->callback(request->context, outcome(request));
    cq_request_destroy(request);
}

static void post_callback(cliq_request *request) {
    request->task.run = run_callback;
    cq_worker_post(&request->comm->callbacks, &request->task);
}

void cq_request_complete(cliq_request *request, cliq_status status, const char *explanation) {
    pthread_mutex_lock(&request->lock);
    request->status = status;
    if (status != CLIQ_OK)
        snprintf(request->explanation, sizeof request->explanation, "%s", explanation);
    atomic_store(&request->is_done, true);
    if (request->fd != CQ_NO_FD)
        eventfd_write(request->fd, 1);
    const bool has_callback = request->callback;
    pthread_mutex_unlock(&request->lock);
    if (has_callback)
        post_callback(request);
    else
        cq_bell_ring(&some_request_is_done);
}

/* ---- Waiting ---- */

struct request_set {
    cliq_request *const *requests;
    size_t count;
    size_t done; /* an index */
};

static cliq_status find_done(void *context) {
    struct request_set *set = context;
    for (set->done = 0; set->done < set->count; set->done++) {
        if (set->requests[set->done] && atomic_load(&set->requests[set->done]->is_done))
            return CLIQ_OK;
    }
    return CLIQ_PENDING;
}

/* A thread that waits anyway does the work itself, which is quicker than to wake another. A collective cannot
 * be put down half done, so that is left to the background if time is limited. */
static cliq_status await(cliq_request *request, uint64_t span) {
    if (atomic_load(&request->is_done))
        return CLIQ_OK;
    if (request->kind == CQ_SEND_REQUEST || request->kind == CQ_RECEIVE_REQUEST) {
        if (span)
            cq_note_wait(request->comm, request->message);
        cq_transfer_await(&request->comm->messages, &request->transfer, span);
        if (span)
            cq_note_wait(request->comm, 0);
        return atomic_load(&request->is_done) ? CLIQ_OK : CLIQ_PENDING;
    }
    if (span == CQ_NEVER && request->kind == CQ_COLLECTIVE_REQUEST)
        cq_worker_help(&request->comm->collectives, &request->is_done);
    if (span == 0)
        sched_yield(); /* a loop of tests may share its processor with the background thread */
    return cq_wait(&some_request_is_done, &patience, span, find_done, &(struct request_set){&request, 1});
}

static cliq_status conclude(cliq_request **request) {
    const cliq_status status = outcome(*request);
    cq_request_destroy(*request);
    *request = NULL;
    return status;
}

static cliq_status wait_one(cliq_request **request, double seconds) {
    CQ_REQUIRE(request, "request is NULL; give the address of a request");
    CQ_TRY(cq_check_seconds(seconds));
    if (!*request)
        return CLIQ_OK;
    CQ_TRY(await(*request, cq_span(seconds)));
    return conclude(request);
}

cliq_status cliq_wait(cliq_request **request, double seconds) {
    return CQ_RESULT(wait_one(request, seconds));
}

cliq_status cliq_test(cliq_request **request) {
    return CQ_RESULT(wait_one(request, 0));
}

static cliq_status wait_any(cliq_request **requests, size_t count, double seconds, size_t *index) {
    CQ_REQUIRE(index, "index is NULL");
    *index = count;
    CQ_REQUIRE(requests || count == 0, "requests is NULL, but count is %zu", count);
    CQ_TRY(cq_check_seconds(seconds));
    size_t first = 0;
    while (first < count && !requests[first])
        first++;
    if (first == count)
        return CLIQ_OK;

    struct request_set set = {requests, count};
    if (find_done(&set) != CLIQ_OK) {
        await(requests[first], 0);
        CQ_TRY(cq_wait(&some_request_is_done, &patience, cq_span(seconds), find_done, &set));
    }
    *index = set.done;
    return conclude(&requests[set.done]);
}

cliq_status cliq_wait_any(cliq_request **requests, size_t count, double seconds, size_t *index) {
    return CQ_RESULT(wait_any(requests, count, seconds, index));
}

static cliq_status wait_all(cliq_request **requests, size_t count, double seconds, cliq_status *statuses) {
    CQ_REQUIRE(requests || count == 0, "requests is NULL, but count is %zu", count);
    CQ_TRY(cq_check_seconds(seconds));
    const uint64_t deadline = cq_deadline(cq_span(seconds));
    for (size_t i = 0; i < count; i++) {
        if (requests[i])
            CQ_TRY(await(requests[i], cq_time_left(deadline)));
    }
    cliq_status first_error = CLIQ_OK;
    for (size_t i = count; i-- > 0;) { /* backwards, so that the first error's message is the one left */
        const cliq_status status = requests[i] ? conclude(&requests[i]) : CLIQ_OK;
        if (status != CLIQ_OK)
            first_error = status;
        if (statuses)
            statuses[i] = status;
    }
    return first_error;
}

cliq_status cliq_wait_all(cliq_request **requests, size_t count, double seconds, cliq_status *statuses) {
    return CQ_RESULT(wait_all(requests, count, seconds, statuses));
}

/* ---- The other ways to end ---- */

static cliq_status cancel(cliq_request *request) {
    CQ_REQUIRE(request, "request is NULL");
    CQ_REQUIRE(request->kind == CQ_RECEIVE_REQUEST,
               "request is not a receive; peers depend on other calls, which only cliq_comm_abort ends");
    cq_transfer_cancel(&request->comm->messages, &request->transfer);
    return CLIQ_OK;
}

cliq_status cliq_cancel(cliq_request *request) {
    return CQ_RESULT(cancel(request));
}

static cliq_status when_done(cliq_request **handle, cliq_callback *callback, void *context) {
    CQ_REQUIRE(handle && *handle, "request is NULL");
    CQ_REQUIRE(callback, "callback is NULL");
    cliq_request *request = *handle;
    CQ_TRY(cq_worker_start(&request->comm->callbacks, "cliq-callbacks"));
    *handle = NULL;
    pthread_mutex_lock(&request->lock);
    request->callback = callback;
    request->context = context;
    const bool is_done = atomic_load(&request->is_done);
    pthread_mutex_unlock(&request->lock);
    if (is_done)
        post_callback(request);
    return CLIQ_OK;
}

cliq_status cliq_request_callback(cliq_request **request, cliq_callback *callback, void *context) {
    return CQ_RESULT(when_done(request, callback, context));
}

static cliq_status request_fd(cliq_request *request, int *fd) {
    CQ_REQUIRE(request, "request is NULL");
    CQ_REQUIRE(fd, "fd is NULL");
    pthread_mutex_lock(&request->lock);
    if (request->fd == CQ_NO_FD)
        request->fd = eventfd(atomic_load(&request->is_done), EFD_CLOEXEC | EFD_NONBLOCK);
    const int error = errno;
    *fd = request->fd;
    pthread_mutex_unlock(&request->lock);
    return *fd == CQ_NO_FD ? cq_fail_system(error, "make a descriptor") : CLIQ_OK;
}

cliq_status cliq_request_fd(cliq_request *request, int *fd) {
    return CQ_RESULT(request_fd(request, fd));
}
