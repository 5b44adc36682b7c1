/* One-sided operations on host memory. The same cases run over shared memory, TCP and verbs. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "support/ranks.h"

enum memory { MADE, REGISTERED };

struct window {
    cliq_win *win;
    unsigned char *own, *allocated;
};

/* Registered parts differ in size. */
static struct window open_window(const struct rank *self, enum memory memory, size_t bytes) {
    struct window window = {0};
    if (memory == REGISTERED) {
        bytes += 8 * (size_t)self->rank;
        window.allocated = allocate(bytes + 8);
        OK(cliq_win_register(self->comm, window.allocated + 8, bytes, NULL, &window.win));
        CHECK(cliq_win_size(window.win) == bytes);
    } else {
        OK(cliq_win_create(self->comm, bytes, CLIQ_HOST, NULL, &window.win));
    }
    window.own = cliq_win_ptr(window.win, self->rank);
    return window;
}

static void close_window(const struct rank *self, struct window window) {
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    OK(cliq_win_free(window.win));
    free(window.allocated);
}

/* Under any filter, cliq does not try to reach another process through the kernel. */
static void forbid_short_cuts(struct rank *self) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    (void)self;
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}) == 0);
}

static void run_on_all_memory(int size, void (*body)(struct rank *)) {
    RUN(size, body, .data = &(enum memory){MADE});
    RUN(size, body, .data = &(enum memory){REGISTERED});
    if (!getenv("CLIQ_LINKS") && !getenv("TEST_EMULATED"))
        RUN(size, body, .before = forbid_short_cuts, .data = &(enum memory){REGISTERED});
}

#define MEMORY (*(enum memory *)self->data)

/* ---- Random programs ---- */

enum { LANE = 1200 * 1024, MOST_PIECES = 300 };
enum proof { BY_SIGNAL, BY_BATCH, BY_NOTICE, BY_FLUSH, BY_BARRIER, PROOFS };

/* What one rank puts to the next in a round: pieces that lie apart, in the sender's lane of the target's
 * part. */
struct plan {
    size_t count;
    cliq_piece pieces[MOST_PIECES];
};

static void draw_plan(struct plan *plan, uint64_t seed, int sender, const unsigned char *source) {
    plan->count = 1 + random_size(&seed, MOST_PIECES - 1);
    const size_t each = LANE / plan->count;
    for (size_t i = 0; i < plan->count; i++) {
        const size_t bytes = random_size(&seed, each);
        const size_t at = i * each + random_below(&seed, each - bytes + 1);
        plan->pieces[i] = (cliq_piece){source + at, bytes, (size_t)sender * LANE + at};
    }
}

static void fill_lane(unsigned char *lane, uint64_t seed) {
    for (size_t at = 0; at < LANE; at += sizeof seed) {
        const uint64_t word = (seed + at) * UINT64_C(0x9e3779b97f4a7c15);
        memcpy(lane + at, &word, sizeof word);
    }
}

static void put_all(cliq_win *win, const struct plan *plan, int to, enum proof proof, int round) {
    static _Thread_local cliq_request *requests[MOST_PIECES];
    const size_t calls = proof == BY_BATCH ? 1 : plan->count;
    for (size_t i = 0; i < calls; i++) {
        const cliq_piece *piece = &plan->pieces[i];
        const cliq_when when = round % 3 ? CLIQ_NOW : cliq_async(&requests[i]);
        if (proof == BY_BATCH)
            OK(cliq_put_batch(win, plan->pieces, plan->count, to, round, when));
        else if (i + 1 == calls && proof == BY_SIGNAL)
            OK(cliq_put_signal(win, piece->data, piece->bytes, to, piece->offset, round, when));
        else if (i + 1 == calls && proof == BY_NOTICE)
            OK(cliq_put_notice(win, piece->data, piece->bytes, to, piece->offset, ~(uint32_t)round, when));
        else
            OK(cliq_put(win, piece->data, piece->bytes, to, piece->offset, when));
    }
    OK(cliq_wait_all(requests, calls, CLIQ_FOREVER, NULL));
}

static void await_puts(const struct rank *self, cliq_win *win, int to, int from, enum proof proof,
                       int round) {
    int sender;
    uint32_t notice;
    if (proof == BY_NOTICE) {
        OK(cliq_wait_notice(self->comm, CLIQ_FOREVER, &sender, &notice));
        CHECK(sender == from && notice == ~(uint32_t)round);
    } else if (proof == BY_FLUSH) {
        OK(cliq_flush(win, round % 2 ? to : CLIQ_ALL_RANKS, CLIQ_NOW));
        OK(cliq_send(self->comm, NULL, 0, to, 0, CLIQ_NOW));
        OK(cliq_recv(self->comm, NULL, 0, from, 0, NULL, CLIQ_NOW));
    } else {
        OK(proof == BY_BARRIER ? cliq_barrier(self->comm, CLIQ_NOW)
                               : cliq_wait_signal(win, from, round, CLIQ_FOREVER, CLIQ_NOW));
    }
}

static void follow_plans(struct rank *self) {
    const size_t lanes = (size_t)self->size;
    const struct window window = open_window(self, MEMORY, (lanes + 2) * LANE);
    unsigned char *private = allocate(4 * (size_t)LANE);
    unsigned char *sent = private + 2 * (size_t)LANE;
    unsigned char *expected = sent + LANE;
    struct plan *plan = allocate(sizeof *plan);
    for (int round = 0; round < unless_emulated(30, 6); round++) {
        const int distance = (round + round / PROOFS) % self->size;
        const int to = (self->rank + distance) % self->size;
        const int from = (self->rank + self->size - distance) % self->size;
        const enum proof proof = (enum proof)(round % PROOFS);
        unsigned char *source = round % 2 ? private : window.own + lanes * LANE;
        unsigned char *lane = window.own + (size_t)from * LANE;
        memset(lane, 0, LANE);
        fill_lane(source, 100 * (uint64_t)round + (uint64_t)self->rank);
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        draw_plan(plan, 100 * (uint64_t)round + (uint64_t)self->rank, self->rank, source);
        put_all(window.win, plan, to, proof, round);
        fill_lane(source, 0); /* it may be reused at once */
        fill_lane(window.own + lanes * LANE, 7 * (uint64_t)round + (uint64_t)self->rank);
        await_puts(self, window.win, to, from, proof, round);

        fill_lane(sent, 100 * (uint64_t)round + (uint64_t)from);
        draw_plan(plan, 100 * (uint64_t)round + (uint64_t)from, 0, sent);
        memset(expected, 0, LANE);
        for (size_t i = 0; i < plan->count; i++)
            memcpy(expected + plan->pieces[i].offset, plan->pieces[i].data, plan->pieces[i].bytes);
        CHECK_THAT(memcmp(lane, expected, LANE) == 0, "round %d put the wrong bytes", round);

        cliq_request *request = NULL;
        const size_t bytes = round % 4 ? random_size(&(uint64_t){(uint64_t)round}, LANE - 1) : LANE - 1;
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        OK(cliq_get(window.win, source + LANE, bytes, from, lanes * LANE + 1,
                    round % 3 ? CLIQ_NOW : cliq_async(&request)));
        OK(cliq_wait(&request, CLIQ_FOREVER));
        fill_lane(expected, 7 * (uint64_t)round + (uint64_t)from);
        CHECK_THAT(memcmp(source + LANE, expected + 1, bytes) == 0, "round %d got the wrong bytes", round);
        OK(cliq_barrier(self->comm, CLIQ_NOW));
    }
    free(plan);
    free(private);
    close_window(self, window);
}

TEST(random_puts_and_gets_on_all_memory) {
    run_on_all_memory(4, follow_plans);
}

TEST(random_puts_and_gets_between_threads) {
    RUN(3, follow_plans, .threads = true, .data = &(enum memory){REGISTERED});
    RUN(1, follow_plans, .data = &(enum memory){MADE});
}

/* ---- Atomics ---- */

enum { TURNS = 60 };

/* Every ticket is drawn once, and every value that was put in comes out once. */
static void draw_tickets(struct rank *self) {
    const struct window window = open_window(self, MEMORY, 64);
    const int owner = self->size - 1;
    const size_t total = (size_t)self->size * TURNS;
    int32_t *seen = allocate(2 * (total + 1) * sizeof *seen);
    for (uint64_t turn = 1, ticket, value; turn <= TURNS; turn++) {
        cliq_request *requests[2] = {NULL};
        OK(cliq_fetch_add(window.win, owner, 8, 1, &ticket, turn % 2 ? CLIQ_NOW : cliq_async(&requests[0])));
        OK(cliq_fetch_replace(window.win, owner, 16, (uint64_t)self->rank * TURNS + turn, &value,
                              turn % 2 ? CLIQ_NOW : cliq_async(&requests[1])));
        OK(cliq_wait_all(requests, 2, CLIQ_FOREVER, NULL));
        CHECK(ticket < total && value <= total);
        seen[ticket]++;
        seen[total + value]++;
    }
    OK(cliq_fetch_add(window.win, 0, 24, UINT64_MAX, NULL, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    const uint64_t *words = (uint64_t *)window.own;
    if (self->rank == owner)
        seen[total + words[2]]++;
    CHECK(words[0] == 0 && words[3] == (self->rank ? 0 : -(uint64_t)self->size));
    OK(cliq_allreduce(self->comm, seen, seen, 2 * total + 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    for (size_t i = 0; i <= 2 * total; i++)
        CHECK_THAT(seen[i] == 1, "%zu came up %d times", i, seen[i]);
    free(seen);
    close_window(self, window);
}

TEST(counters_are_atomic) {
    run_on_all_memory(4, draw_tickets);
    RUN(2, draw_tickets, .threads = true, .data = &(enum memory){MADE});
}

/* ---- Signals and notices ---- */

static void count_signals(struct rank *self) {
    const struct window first = open_window(self, MADE, 8);
    const struct window second = open_window(self, REGISTERED, 0);
    const int last = CLIQ_WIN_CHANNELS - 1;
    cliq_request *requests[2];
    if (self->rank == 0) {
        for (int i = 0; i < 2; i++)
            OK(cliq_wait_signal(second.win, 1, last, CLIQ_FOREVER, cliq_async(&requests[i])));
        for (int i = 0; i < 3; i++)
            OK(cliq_wait_signal(first.win, 1, last, CLIQ_FOREVER, CLIQ_NOW));
        const double spent = processor_seconds();
        EXPECT(cliq_wait_signal(first.win, 1, last, 0.5, CLIQ_NOW), CLIQ_PENDING);
        CHECK(processor_seconds() - spent < 0.4);
        EXPECT(cliq_wait_signal(first.win, 1, 0, 0, CLIQ_NOW), CLIQ_PENDING);
        EXPECT(cliq_wait_signal(first.win, 0, last, 0, CLIQ_NOW), CLIQ_PENDING);
        EXPECT(cliq_test(&requests[0]), CLIQ_PENDING);
    }
    for (int i = 0; self->rank == 1 && i < 3; i++)
        OK(cliq_put_signal(first.win, NULL, 0, 0, 0, last, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 1)
        OK(cliq_put_batch(second.win, NULL, 0, 0, last, CLIQ_NOW));
    else
        OK(cliq_wait(&requests[0], CLIQ_FOREVER));
    close_window(self, first);
    OK(self->rank ? cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW)
                  : cliq_send(self->comm, NULL, 0, 1, 0, CLIQ_NOW));
    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    if (self->rank == 0)
        CHECK(cliq_wait(&requests[1], 0) > CLIQ_PENDING);
    REFUSED(cliq_put(second.win, NULL, 0, 0, 0, CLIQ_NOW), "communicator has been freed");
    OK(cliq_win_free(second.win));
    free(second.allocated);
}

TEST(signals_are_counted_by_window_and_channel) {
    RUN(2, count_signals);
    RUN(2, count_signals, .threads = true);
}

enum { NOTICES = 2500 };

static void flood_with_notices(struct rank *self) {
    atomic_uint *sent = self->data;
    const struct window window = open_window(self, MADE, 4 * (size_t)NOTICES * (size_t)self->size);
    uint32_t next[4] = {0};
    uint32_t notice;
    int from;
    if (self->rank == 0) {
        sleep_for(0.3);
        CHECK(*sent < 1100); /* a fast sender is held back */
    }
    for (uint32_t i = 0; self->rank && i < NOTICES; i++) {
        OK(cliq_put_notice(window.win, &i, 4, 0, 4 * ((size_t)self->rank * NOTICES + i), i, CLIQ_NOW));
        *sent += self->rank == self->size - 1;
    }
    for (int i = 0; self->rank == 0 && i < NOTICES * (self->size - 1); i++) {
        OK(cliq_wait_notice(self->comm, CLIQ_FOREVER, &from, &notice));
        CHECK(from > 0 && from < self->size && notice == next[from]++);
        CHECK(((uint32_t *)window.own)[(size_t)from * NOTICES + notice] == notice);
    }
    EXPECT(cliq_wait_notice(self->comm, 0.01, NULL, &notice), CLIQ_PENDING);
    close_window(self, window);
}

TEST(notices_keep_their_order_and_are_bounded) {
    RUN(4, flood_with_notices, .data = allocate_shared(sizeof(atomic_uint)));
}

/* ---- The target's part ---- */

static void put_to_a_busy_rank(struct rank *self) {
    atomic_bool *is_done = self->data;
    const struct window windows[] = {open_window(self, MADE, 8), open_window(self, REGISTERED, 8)};
    for (size_t i = 0; self->rank == 0 && i < 2; i++) {
        uint64_t word = 7;
        OK(cliq_put(windows[i].win, &word, 8, 1, 0, CLIQ_NOW));
        OK(cliq_flush(windows[i].win, 1, CLIQ_NOW));
        OK(cliq_fetch_add(windows[i].win, 1, 0, 2, NULL, CLIQ_NOW));
        OK(cliq_get(windows[i].win, &word, 8, 1, 0, CLIQ_NOW));
        CHECK(word == 9);
        *is_done = i == 1;
    }
    for (const double start = seconds_now(); !*is_done; sleep_for(0.001))
        CHECK(seconds_now() - start < 60);
    for (size_t i = 0; i < 2; i++) {
        CHECK(self->rank == 0 || *(uint64_t *)windows[i].own == 9);
        close_window(self, windows[i]);
    }
}

TEST(the_target_need_not_call_the_library) {
    RUN(2, put_to_a_busy_rank, .data = allocate_shared(sizeof(atomic_bool)));
    RUN(2, put_to_a_busy_rank, .before = forbid_short_cuts, .data = allocate_shared(sizeof(atomic_bool)));
}

static void make_mistakes(struct rank *self) {
    const struct window window = open_window(self, REGISTERED, 100);
    cliq_win *win = window.win;
    cliq_request *request;
    const int peer = !self->rank;
    const size_t room = 100 + 8 * (size_t)peer;
    char data[200] = {1, 1};
    REFUSED(cliq_put(win, data, room + 1, peer, 0, CLIQ_NOW), "cliq_put", peer ? "108 bytes" : "100 bytes");
    REFUSED(cliq_get(win, data, 1, peer, room, CLIQ_NOW), "offset");
    REFUSED(cliq_put(win, data, 2, peer, SIZE_MAX, cliq_async(&request)), "offset");
    CHECK(!request);
    REFUSED(cliq_put(win, data, SIZE_MAX, peer, 2, CLIQ_NOW), "bytes");
    REFUSED(cliq_put_batch(win, (cliq_piece[]){{data, 2, 0}, {data, 2, room - 1}}, 2, peer, 0, CLIQ_NOW),
            "offset");
    REFUSED(cliq_put_batch(win, NULL, 1, peer, 0, CLIQ_NOW), "pieces");
    REFUSED(cliq_fetch_add(win, peer, room - 4, 1, NULL, CLIQ_NOW), "offset");
    REFUSED(cliq_fetch_replace(win, peer, 4, 1, NULL, CLIQ_NOW), "aligned");
    REFUSED(cliq_put(win, NULL, 1, peer, 0, CLIQ_NOW), "data is NULL");
    REFUSED(cliq_put(NULL, data, 1, peer, 0, CLIQ_NOW), "win is NULL");
    REFUSED(cliq_get(win, data, 1, 2, 0, CLIQ_NOW), "from is 2");
    REFUSED(cliq_put(win, data, 1, CLIQ_ALL_RANKS, 0, CLIQ_NOW), "to is -1");
    REFUSED(cliq_flush(win, -2, CLIQ_NOW), "rank is -2");
    REFUSED(cliq_put_signal(win, data, 1, peer, 0, CLIQ_WIN_CHANNELS, CLIQ_NOW), "channel");
    REFUSED(cliq_wait_signal(win, peer, -1, 0, CLIQ_NOW), "channel");
    REFUSED(cliq_wait_signal(win, peer, 0, 1, cliq_async(&request)), "CLIQ_FOREVER");
    REFUSED(cliq_wait_notice(self->comm, 0, NULL, NULL), "notice is NULL");
    REFUSED(cliq_win_register(self->comm, NULL, 1, NULL, &win), "memory is NULL");
    REFUSED(cliq_win_get_handle(window.win, self->rank, &(cliq_win_handle){0}), "own memory");
    EXPECT(cliq_put(window.win, data, 1, peer, 0, cliq_on(NULL)), CLIQ_ERR_UNSUPPORTED, "GPU");
    CHECK(!cliq_win_ptr(window.win, peer));
    OK(cliq_put(window.win, data, 0, peer, room, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    EXPECT(cliq_wait_signal(window.win, peer, 0, 0, CLIQ_NOW), CLIQ_PENDING);
    for (size_t i = 0; i < cliq_win_size(window.win); i++)
        CHECK(window.own[i] == 0);
    close_window(self, window);
    EXPECT(self->rank ? cliq_win_register(self->comm, data, 8, NULL, &win)
                      : cliq_win_create(self->comm, 8, CLIQ_HOST, NULL, &win),
           CLIQ_ERR_MISMATCH, "win_create(8 bytes", "win_register");
}

TEST(bad_arguments_are_refused_and_do_nothing) {
    RUN(2, make_mistakes);
}

/* ---- Faults ---- */

static void outlive_a_killed_rank(struct rank *self) {
    const int way = *(int *)self->data;
    const struct window window = open_window(self, way % 2 ? REGISTERED : MADE, MIB);
    static char data[MIB];
    cliq_request *request = NULL;
    cliq_status status = cliq_barrier(self->comm, CLIQ_NOW);
    if (self->rank == 1) {
        sleep_for(0.05);
        raise(SIGKILL);
    }
    for (const double start = seconds_now(); status == CLIQ_OK; CHECK(seconds_now() - start < 30)) {
        status = way == 0   ? cliq_wait_signal(window.win, 1, 0, 25, CLIQ_NOW)
                 : way == 1 ? cliq_wait_notice(self->comm, 25, NULL, &(uint32_t){0})
                 : way == 2 ? cliq_wait_signal(window.win, 1, 0, CLIQ_FOREVER, cliq_async(&request))
                 : way == 3 ? cliq_get(window.win, data, MIB, 1, 0, cliq_async(&request))
                 : way == 4 ? cliq_put(window.win, data, MIB, 1, 0, CLIQ_NOW)
                            : cliq_fetch_add(window.win, 1, 0, 1, NULL, CLIQ_NOW);
        status = status == CLIQ_OK ? cliq_wait(&request, CLIQ_FOREVER) : status;
    }
    EXPECT(status, CLIQ_ERR_PEER, "rank 1");
    OK(cliq_win_free(window.win));
    free(window.allocated);
}

TEST(a_killed_rank_is_named) {
    for (int way = 0; way < 6; way++)
        RUN(2, outlive_a_killed_rank, .victims = 2, .data = &way);
}

static void signal_and_go(struct rank *self) {
    const struct window window = open_window(self, MADE, 8);
    if (self->rank == 1) {
        OK(cliq_wait_signal(window.win, 0, 0, CLIQ_FOREVER, CLIQ_NOW));
        OK(cliq_put_signal(window.win, "farewell", 8, 0, 0, 0, CLIQ_NOW));
    } else {
        OK(cliq_put_signal(window.win, "go ahead", 8, 1, 0, 0, CLIQ_NOW));
        sleep_for(0.2);
        OK(cliq_flush(window.win, CLIQ_ALL_RANKS, CLIQ_NOW));
        OK(cliq_wait_signal(window.win, 1, 0, CLIQ_FOREVER, CLIQ_NOW));
        CHECK(memcmp(window.own, "farewell", 8) == 0);
        EXPECT(cliq_wait_signal(window.win, 1, 0, 0.01, CLIQ_NOW), CLIQ_PENDING);
        EXPECT(*(bool *)self->data ? cliq_wait_signal(window.win, 1, 0, CLIQ_FOREVER, CLIQ_NOW)
                                   : cliq_wait_notice(self->comm, CLIQ_FOREVER, NULL, &(uint32_t){0}),
               CLIQ_ERR_PEER, "rank 1 freed the communicator");
    }
    OK(cliq_win_free(window.win));
}

static void put_to_freed_memory(struct rank *self) {
    const struct window window = open_window(self, REGISTERED, 8);
    if (self->rank == 1)
        OK(cliq_win_free(window.win));
    cliq_status status = cliq_barrier(self->comm, CLIQ_NOW);
    if (self->rank == 0 && (status = cliq_put(window.win, "too late", 8, 1, 0, CLIQ_NOW)) == CLIQ_OK)
        status = cliq_flush(window.win, 1, CLIQ_NOW);
    EXPECT(status == CLIQ_OK && self->rank ? cliq_barrier(self->comm, CLIQ_NOW) : status, CLIQ_ERR_PEER,
           "rank 1", "freed", "window");
    CHECK(*(uint64_t *)window.own == 0);
    OK(cliq_win_free(self->rank ? NULL : window.win));
    free(window.allocated);
}

static void never_take_notices(struct rank *self) {
    cliq_comm *hasty;
    cliq_win *win;
    OK(cliq_comm_dup(self->comm, &(cliq_options){sizeof(cliq_options), 3}, &hasty));
    OK(cliq_win_create(hasty, 8, CLIQ_HOST, NULL, &win));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    cliq_status status = CLIQ_OK;
    for (int i = 0; self->rank == 0 && status == CLIQ_OK; CHECK(i++ < 2000))
        status = cliq_put_notice(win, NULL, 0, 1, 0, 0, CLIQ_NOW);
    if (self->rank == 0)
        EXPECT(status, CLIQ_ERR_TIMEOUT, "rank 1 kept");
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    OK(cliq_win_free(win));
    OK(cliq_comm_free(hasty));
}

TEST(departures_freed_windows_and_stalls) {
    RUN(2, signal_and_go, .data = &(bool){true});
    RUN(2, signal_and_go, .data = &(bool){false});
    RUN(2, put_to_freed_memory);
    RUN(2, put_to_freed_memory, .before = forbid_short_cuts);
    RUN(2, never_take_notices);
}
