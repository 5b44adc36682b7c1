/* Long messages between ranks that take turns on a processor, which are read from the sender's own buffer. */
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "api/comm.h"
#include "support/ranks.h"

/* The ranks are threads, which every system lets read each other, and which share these. */
static atomic_size_t bytes_read;
static bool (*_Atomic may_read)(void);

/* Takes the place of the C library's. */
ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt, const struct iovec *rvec,
                         unsigned long riovcnt, unsigned long flags) {
    if (may_read && !may_read()) {
        errno = EPERM;
        return -1;
    }
    bytes_read += lvec->iov_len;
    return syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

static void (*rank_body)(struct rank *);

static void lend_whatever_the_cache(struct rank *self) {
    self->comm->messages.stream_from = SIZE_MAX;
    rank_body(self);
}

static void run_in_turns(void (*body)(struct rank *), double timeout, void *data) {
    if (prctl(PR_GET_SECCOMP))
        skip("cliq reads no other rank's memory under a seccomp filter");
    keep_to_one_processor();
    may_read = NULL;
    rank_body = body;
    RUN(2, lend_whatever_the_cache, .threads = true, .timeout = timeout, .data = data);
}

static char *draw_bytes(size_t bytes) {
    uint64_t state = bytes;
    uint64_t *words = allocate(bytes + sizeof *words);
    for (size_t i = 0; i <= bytes / sizeof *words; i++)
        words[i] = random_next(&state);
    return (char *)words;
}

/* From rank 0 to rank 1. Returns how much of it went through the kernel. */
static size_t pass(struct rank *self, size_t bytes, size_t capacity, bool (*condition)(void)) {
    char *sent = draw_bytes(bytes);
    char *got = allocate(capacity + 1);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 0) {
        OK(cliq_send(self->comm, sent, bytes, 1, 0, CLIQ_NOW));
        memset(sent, 0, bytes);
    } else {
        bytes_read = 0;
        may_read = condition;
        EXPECT(cliq_recv(self->comm, got, capacity, 0, 0, NULL, CLIQ_NOW),
               capacity < bytes ? CLIQ_ERR_TRUNCATED : CLIQ_OK);
        CHECK(memcmp(got, sent, capacity < bytes ? capacity : bytes) == 0 && got[capacity] == 0);
    }
    free(sent);
    free(got);
    return bytes_read;
}

static void pass_each_size(struct rank *self) {
    const size_t sizes[] = {128 * KIB + 1, MIB, MIB + 1, 5 * MIB - 3};
    for (size_t i = 0; i < 4 * COUNT_OF(sizes); i++) {
        const size_t bytes = sizes[i / 4];
        const size_t capacity = bytes * (i % 4) / 2;
        const size_t read = pass(self, bytes, capacity, NULL);
        CHECK(read == (capacity < bytes ? capacity : bytes));
    }
}

TEST(a_long_message_takes_one_copy) {
    run_in_turns(pass_each_size, 0, NULL);
}

static bool is_at_the_start(void) {
    return bytes_read < 2 * MIB;
}

static void lose_the_right_to_read(struct rank *self) {
    const size_t read = pass(self, 5 * MIB, 5 * MIB, is_at_the_start);
    CHECK(read == 2 * MIB);
}

TEST(a_refused_read_goes_on_through_the_ring) {
    run_in_turns(lose_the_right_to_read, 0, NULL);
}

static bool dawdles(void) {
    sleep_for(bytes_read % MIB ? 0 : 0.1);
    return true;
}

static void read_for_longer_than_the_timeout(struct rank *self) {
    const size_t read = pass(self, 15 * MIB, 15 * MIB, dawdles);
    CHECK(read == 15 * MIB);
}

TEST(a_sender_does_not_time_out_while_its_message_is_read) {
    run_in_turns(read_for_longer_than_the_timeout, 1, NULL);
}

/* ---- A sender that takes its buffer back during the last read ---- */

static atomic_bool is_reading, is_spoiled;

static void await(const atomic_bool *flag) {
    for (const double start = seconds_now(); !*flag; sleep_for(0.001))
        CHECK(seconds_now() - start < 60);
}

static bool waits_for_the_spoiling(void) {
    is_reading = true;
    await(&is_spoiled);
    return true;
}

static void give_up(struct rank *self) {
    const bool aborts = *(bool *)self->data;
    char *buffer = draw_bytes(MIB);
    cliq_request *request;
    if (self->rank == 1) {
        may_read = waits_for_the_spoiling;
        EXPECT(cliq_recv(self->comm, buffer, MIB, 0, 0, NULL, CLIQ_NOW),
               aborts ? CLIQ_ERR_ABORTED : CLIQ_ERR_PEER, "rank 0");
        is_reading = false;
    } else {
        OK(cliq_send(self->comm, buffer, MIB, 1, 0, cliq_async(&request)));
        await(&is_reading);
        OK(aborts ? cliq_comm_abort(self->comm, 1, NULL, 0) : cliq_comm_free(self->comm));
        self->comm = aborts ? self->comm : NULL;
        EXPECT(cliq_wait(&request, CLIQ_FOREVER), aborts ? CLIQ_ERR_ABORTED : CLIQ_ERR_CANCELLED);
        memset(buffer, 0, MIB);
        is_spoiled = true;
        for (const double start = seconds_now(); is_reading; sleep_for(0.001))
            CHECK(seconds_now() - start < 60);
    }
    free(buffer);
}

TEST(what_was_read_after_the_sender_gave_up_is_an_error) {
    run_in_turns(give_up, 0, &(bool){true});
    is_spoiled = false;
    run_in_turns(give_up, 0, &(bool){false});
}
