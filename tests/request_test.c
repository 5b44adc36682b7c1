/* Calls in the background, and the ways to learn that they are done. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "support/ranks.h"

static bool becomes_true(atomic_int *flag) {
    for (const double end = seconds_now() + 30; !*flag && seconds_now() < end;)
        sleep_for(0.001);
    return *flag;
}

/* Rank 0 makes no call until rank 1 has finished, which it can only do if rank 0's calls go on by themselves.
 */
static void compute_meanwhile(struct rank *self) {
    enum { COUNT = 1 << 20 };
    atomic_int *is_finished = self->data;
    int32_t *buffers = allocate(3 * sizeof(int32_t) * COUNT);
    int32_t *sent = buffers + COUNT;
    int32_t *received = sent + COUNT;
    cliq_request *requests[3];
    buffers[COUNT - 1] = sent[COUNT - 1] = 1 + self->rank;
    OK(cliq_allreduce(self->comm, buffers, buffers, COUNT, CLIQ_I32, CLIQ_SUM, cliq_async(&requests[0])));
    OK(cliq_send(self->comm, sent, sizeof(int32_t) * COUNT, 1 - self->rank, 0, cliq_async(&requests[1])));
    OK(cliq_recv(self->comm, received, sizeof(int32_t) * COUNT, 1 - self->rank, 0, NULL,
                 cliq_async(&requests[2])));
    CHECK(self->rank == 1 || becomes_true(is_finished));
    OK(cliq_wait_all(requests, 3, CLIQ_FOREVER, NULL));
    *is_finished = 1;
    CHECK(!requests[0] && !requests[2] && buffers[COUNT - 1] == 3 && received[COUNT - 1] == 2 - self->rank);
    free(buffers);
}

TEST(calls_go_on_while_the_caller_computes) {
    RUN(2, compute_meanwhile, .data = allocate_shared(sizeof(int)));
    RUN(2, compute_meanwhile, .threads = true, .data = allocate_shared(sizeof(int)));
}

static void wait_in_every_way(struct rank *self) {
    cliq_comm *other;
    OK(cliq_comm_dup(self->comm, NULL, &other));
    if (self->rank == 1) {
        OK(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW));
        OK(cliq_barrier(other, CLIQ_NOW));
        OK(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW));
        OK(cliq_send(self->comm, "long", 4, 0, 1, CLIQ_NOW));
        OK(cliq_send(other, "b", 1, 0, 2, CLIQ_NOW));
        OK(cliq_comm_free(other));
        return;
    }
    char bytes[2] = "";
    size_t index;
    cliq_status statuses[4];
    cliq_request *requests[4] = {NULL};
    OK(cliq_wait_any(requests, 4, CLIQ_FOREVER, &index));
    CHECK(index == 4);
    OK(cliq_recv(self->comm, &bytes[0], 1, 1, 1, NULL, cliq_async(&requests[1])));
    OK(cliq_barrier(other, cliq_async(&requests[2])));
    OK(cliq_recv(other, &bytes[1], 1, 1, 2, NULL, cliq_async(&requests[3])));
    EXPECT(cliq_test(&requests[1]), CLIQ_PENDING);
    EXPECT(cliq_test(&requests[2]), CLIQ_PENDING);
    EXPECT(cliq_wait(&requests[2], 0.01), CLIQ_PENDING);
    EXPECT(cliq_wait_any(requests, 4, 0.01, &index), CLIQ_PENDING);

    OK(cliq_send(self->comm, NULL, 0, 1, 0, CLIQ_NOW));
    OK(cliq_wait_any(requests, 4, CLIQ_FOREVER, &index));
    CHECK(index == 2 && !requests[2]);
    EXPECT(cliq_wait_all(requests, 4, 0.01, NULL), CLIQ_PENDING);
    CHECK(requests[1] && requests[3]);

    OK(cliq_send(self->comm, NULL, 0, 1, 0, CLIQ_NOW));
    EXPECT(cliq_wait_all(requests, 4, CLIQ_FOREVER, statuses), CLIQ_ERR_TRUNCATED, "has 4 bytes");
    CHECK(statuses[0] == CLIQ_OK && statuses[1] == CLIQ_ERR_TRUNCATED && statuses[3] == CLIQ_OK);
    CHECK(bytes[0] == 'l' && bytes[1] == 'b' && !requests[1] && !requests[3]);
    OK(cliq_test(&requests[1]));
    OK(cliq_comm_free(other));
}

TEST(test_wait_any_and_wait_all_across_communicators_and_threads) {
    RUN(2, wait_in_every_way, .threads = true);
}

static void *cancel_soon(void *request) {
    sleep_for(0.05);
    OK(cliq_cancel(request));
    return NULL;
}

static void cancel_receives(struct rank *self) {
    cliq_request *request;
    pthread_t thread;
    char byte = 0;
    OK(cliq_recv(self->comm, &byte, 1, 0, 0, NULL, cliq_async(&request)));
    CHECK(pthread_create(&thread, NULL, cancel_soon, request) == 0);
    EXPECT(cliq_wait(&request, CLIQ_FOREVER), CLIQ_ERR_CANCELLED);
    pthread_join(thread, NULL);

    OK(cliq_send(self->comm, "x", 1, 0, 0, cliq_async(&request)));
    REFUSED(cliq_cancel(request), "not a receive");
    OK(cliq_wait(&request, CLIQ_FOREVER));
    OK(cliq_probe(self->comm, 0, 0, CLIQ_FOREVER, NULL)); /* the cancelled receive has not taken it */
    OK(cliq_recv(self->comm, &byte, 1, 0, 0, NULL, cliq_async(&request)));
    OK(cliq_cancel(request)); /* too late */
    OK(cliq_wait(&request, CLIQ_FOREVER));
    CHECK(byte == 'x');
}

TEST(a_receive_can_be_cancelled_from_any_of_the_threads) {
    RUN(1, cancel_receives, .threads = true);
}

static void listen_until_the_end(struct rank *self) {
    cliq_request *request;
    OK(cliq_recv(self->comm, NULL, 0, CLIQ_ANY_SOURCE, 0, NULL, cliq_async(&request)));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 0)
        sleep_for(0.1);
    if (self->rank == 0 && self->data) { /* never cancelled, and never waited for in a call */
        int fd;
        OK(cliq_request_fd(request, &fd));
        CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 30000) == 1);
        EXPECT(cliq_test(&request), CLIQ_ERR_PEER, "rank 1");
        return;
    }
    OK(cliq_cancel(request));
    EXPECT(cliq_wait(&request, CLIQ_FOREVER), CLIQ_ERR_CANCELLED);
}

TEST(a_listener_has_time_to_cancel_after_its_peers_have_left) {
    RUN(2, listen_until_the_end);
    RUN(2, listen_until_the_end, .data = &(int){1});
}

/* An echo server that lives in its callbacks. */
struct echo {
    cliq_comm *comm;
    pthread_t main_thread;
    int value;
    int served;
    atomic_int has_ended;
};

static void echo_and_listen(void *context, cliq_status status);

static void listen_once(struct echo *echo) {
    cliq_request *request;
    OK(cliq_recv(echo->comm, &echo->value, sizeof echo->value, 1, 0, NULL, cliq_async(&request)));
    OK(cliq_request_callback(&request, echo_and_listen, echo));
    CHECK(!request);
}

static void echo_and_listen(void *context, cliq_status status) {
    struct echo *echo = context;
    CHECK(!pthread_equal(pthread_self(), echo->main_thread));
    if (status != CLIQ_OK) {
        EXPECT(status, CLIQ_ERR_ABORTED, "goodbye");
        REFUSED(cliq_comm_free(echo->comm), "callback");
        echo->has_ended = 1;
        return;
    }
    const int value = echo->value;
    echo->served++;
    listen_once(echo);
    OK(cliq_send(echo->comm, &value, sizeof value, 1, 0, CLIQ_NOW));
}

static void use_callbacks(struct rank *self) {
    enum { ROUNDS = 300 };
    if (self->rank == 0) {
        struct echo echo = {self->comm, pthread_self()};
        listen_once(&echo);
        CHECK(becomes_true(&echo.has_ended) && echo.served == ROUNDS);
        return;
    }
    for (int round = 0, value; round < ROUNDS; round++) {
        OK(cliq_send(self->comm, &round, sizeof round, 0, 0, CLIQ_NOW));
        OK(cliq_recv(self->comm, &value, sizeof value, 0, 0, NULL, CLIQ_NOW));
        CHECK(value == round);
    }
    OK(cliq_comm_abort(self->comm, 0, "goodbye", 0));
}

TEST(callbacks_run_on_background_threads) {
    RUN(2, use_callbacks, .threads = true);
}

static void poll_a_descriptor(struct rank *self) {
    cliq_request *request;
    struct pollfd watched = {.events = POLLIN};
    if (self->rank == 1) {
        OK(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW));
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        return;
    }
    OK(cliq_barrier(self->comm, cliq_async(&request)));
    OK(cliq_request_fd(request, &watched.fd));
    CHECK(poll(&watched, 1, 50) == 0);
    cliq_request *done_already;
    OK(cliq_send(self->comm, NULL, 0, 1, 0, cliq_async(&done_already)));
    CHECK(poll(&watched, 1, 30000) == 1);
    OK(cliq_test(&request));
    CHECK(fcntl(watched.fd, F_GETFD) == -1);
    OK(cliq_request_fd(done_already, &watched.fd));
    CHECK(poll(&watched, 1, 0) == 1);
    OK(cliq_test(&done_already));
    CHECK(fcntl(watched.fd, F_GETFD) == -1);
}

TEST(an_event_loop_can_poll_a_request) {
    RUN(2, poll_a_descriptor);
}

static void note_status(void *context, cliq_status status) {
    *(cliq_status *)context = status;
}

static void free_with_calls_pending(struct rank *self) {
    if (self->rank == 1) {
        EXPECT(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW), CLIQ_ERR_PEER, "rank 0 freed");
        return;
    }
    cliq_request *requests[4];
    cliq_status statuses[4];
    cliq_status called_back = CLIQ_PENDING;
    for (int i = 0; i < 2; i++) {
        OK(cliq_barrier(self->comm, cliq_async(&requests[i])));
        OK(cliq_recv(self->comm, NULL, 0, 1, 0, NULL, cliq_async(&requests[2 + i])));
    }
    OK(cliq_request_callback(&requests[3], note_status, &called_back));
    sleep_for(0.05);
    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    CHECK(called_back > CLIQ_PENDING);
    CHECK(cliq_wait_all(requests, 4, 0, statuses) > CLIQ_PENDING);
    CHECK(statuses[0] > CLIQ_PENDING && statuses[1] > CLIQ_PENDING && statuses[2] > CLIQ_PENDING);
}

TEST(freeing_ends_the_requests_of_its_threads_without_waiting) {
    RUN(2, free_with_calls_pending, .threads = true);
}

static void lose_a_peer(struct rank *self) {
    cliq_request *requests[3];
    for (int i = 0; self->rank == 0 && i < 3; i++)
        OK(cliq_barrier(self->comm, cliq_async(&requests[i])));
    OK(self->rank ? cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW)
                  : cliq_send(self->comm, NULL, 0, 1, 0, CLIQ_NOW));
    if (self->rank == 1)
        raise(SIGKILL);
    for (int i = 2; i >= 0; i--)
        EXPECT(cliq_wait(&requests[i], 30), CLIQ_ERR_PEER, "rank 1 died");
    EXPECT(cliq_barrier(self->comm, cliq_async(&requests[0])), CLIQ_ERR_PEER);
    CHECK(!requests[0]);
}

TEST(a_fault_ends_every_request) {
    RUN(2, lose_a_peer, .victims = 2);
}

static void misuse(struct rank *self) {
    enum { LIMIT = 65536 };
    cliq_request **requests = allocate((LIMIT + 1) * sizeof(cliq_request *));
    REFUSED(cliq_wait(NULL, 0), "request");
    REFUSED(cliq_wait(requests, -2), "seconds");
    REFUSED(cliq_wait_any(requests, 1, 0, NULL), "index");
    REFUSED(cliq_wait_all(NULL, 1, 0, NULL), "requests");
    REFUSED(cliq_cancel(NULL), "request");
    REFUSED(cliq_request_callback(requests, note_status, NULL), "request");
    REFUSED(cliq_request_fd(NULL, &(int){0}), "request");
    for (int i = 0; i < LIMIT; i++)
        OK(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, cliq_async(&requests[i])));
    EXPECT(cliq_barrier(self->comm, cliq_async(&requests[LIMIT])), CLIQ_ERR_LIMIT, "65536");
    for (int i = 0; i < LIMIT; i++)
        OK(cliq_send(self->comm, NULL, 0, 0, 0, CLIQ_NOW));
    OK(cliq_wait_all(requests, LIMIT + 1, CLIQ_FOREVER, NULL));
    free(requests);
}

TEST(bad_arguments_and_too_many_requests_are_refused) {
    RUN(1, misuse);
}
