/* Tagged messages. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "support/ranks.h"

/* A message's length and bytes follow from who sends it to whom, its tag, and how many such came before. */
struct letter {
    int from, to, tag, number;
};

static size_t write_letter(struct letter letter, size_t most, char *buffer) {
    uint64_t seed =
        (uint64_t)(((letter.from * 64 + letter.to) * 64 + letter.tag)) << 32 | (uint64_t)letter.number;
    const size_t bytes = random_size(&seed, most);
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        const uint64_t word = seed + at * 0x9e3779b97f4a7c15U;
        memcpy(buffer + at, &word, bytes - at < sizeof word ? bytes - at : sizeof word);
    }
    return bytes;
}

static void check_letter(struct letter letter, size_t most, const char *got, const cliq_envelope *envelope) {
    char *wanted = allocate(most);
    CHECK(envelope->source == letter.from && envelope->tag == letter.tag);
    CHECK(envelope->bytes == write_letter(letter, most, wanted) && memcmp(got, wanted, envelope->bytes) == 0);
    free(wanted);
}

enum { TAGS = 3 };

struct traffic {
    int each; /* messages for each pair and tag */
    size_t most;
};

/* Takes one message in one of all the ways that there are. */
static void receive_somehow(cliq_comm *comm, int from, int tag, char *buffer, size_t most,
                            cliq_envelope *envelope, uint64_t *state) {
    cliq_request *request;
    cliq_message *message;
    cliq_envelope probed;
    switch (random_below(state, 5)) {
    case 0: OK(cliq_recv(comm, buffer, most, from, tag, envelope, CLIQ_NOW)); break;
    case 1:
        OK(cliq_recv(comm, buffer, most, from, tag, envelope, cliq_async(&request)));
        OK(cliq_wait_any(&request, 1, CLIQ_FOREVER, &(size_t){0}));
        break;
    case 2:
        OK(cliq_probe(comm, from, tag, CLIQ_FOREVER, &probed));
        OK(cliq_recv(comm, buffer, probed.bytes, probed.source, probed.tag, envelope, CLIQ_NOW));
        CHECK(memcmp(&probed, envelope, sizeof probed) == 0);
        break;
    case 3:
        OK(cliq_claim(comm, from, tag, CLIQ_FOREVER, envelope, &message));
        OK(cliq_recv_claimed(comm, &message, buffer, envelope->bytes, CLIQ_NOW));
        CHECK(!message);
        break;
    default:
        OK(cliq_claim(comm, from, tag, 100, envelope, &message));
        OK(cliq_recv_claimed(comm, &message, buffer, most, cliq_async(&request)));
        OK(cliq_wait(&request, CLIQ_FOREVER));
    }
}

static void exchange_at_random(struct rank *self) {
    const struct traffic *traffic = self->data;
    const size_t total = (size_t)traffic->each * TAGS * (size_t)self->size;
    cliq_request **sends = allocate(total * sizeof(cliq_request *));
    char **contents = allocate(total * sizeof(char *));
    char *buffer = allocate(traffic->most);
    for (size_t i = 0; i < total; i++) {
        const struct letter letter = {self->rank, (int)i % self->size, (int)i / self->size % TAGS,
                                      (int)i / self->size / TAGS};
        const size_t bytes = write_letter(letter, traffic->most, buffer);
        contents[i] = memcpy(allocate(bytes), buffer, bytes);
        OK(cliq_send(self->comm, contents[i], bytes, letter.to, letter.tag, cliq_async(&sends[i])));
    }

    int received[CLIQ_MAX_HOST_RANKS][TAGS] = {{0}};
    uint64_t state = (uint64_t)self->rank;
    for (size_t i = 0; i < total; i++) {
        int from;
        int tag;
        do {
            from = (int)random_below(&state, (size_t)self->size);
            tag = (int)random_below(&state, TAGS);
        } while (received[from][tag] == traffic->each);
        const bool any_source = random_below(&state, 3) == 0;
        const bool any_tag = random_below(&state, 3) == 0;
        cliq_envelope got;
        receive_somehow(self->comm, any_source ? CLIQ_ANY_SOURCE : from, any_tag ? CLIQ_ANY_TAG : tag, buffer,
                        traffic->most, &got, &state);
        CHECK((any_source || got.source == from) && (any_tag || got.tag == tag));
        int *counts = received[got.source];
        for (int other = 0; any_tag && other < TAGS; other++) /* it was that sender's oldest of any tag */
            CHECK(counts[got.tag] * TAGS + got.tag <= counts[other] * TAGS + other);
        check_letter((struct letter){got.source, self->rank, got.tag, counts[got.tag]++}, traffic->most,
                     buffer, &got);
    }
    OK(cliq_wait_all(sends, total, CLIQ_FOREVER, NULL));
    for (size_t i = 0; i < total; i++)
        free(contents[i]);
    free(buffer);
    free(contents);
    free(sends);
}

TEST(random_traffic_arrives_whole_and_in_order) {
    RUN(1, exchange_at_random, .data = &(struct traffic){100, MIB});
    RUN(2, exchange_at_random, .data = &(struct traffic){300, MIB});
    RUN(2, exchange_at_random, .data = &(struct traffic){3000, 100});
    RUN(5, exchange_at_random, .data = &(struct traffic){60, 400 * KIB});
}

TEST(random_traffic_among_many_ranks) {
    RUN(unless_emulated(64, 4), exchange_at_random,
        .data = &(struct traffic){unless_emulated(1, 10), 100 * KIB});
}

TEST(random_traffic_between_threads) {
    RUN(3, exchange_at_random, .threads = true, .data = &(struct traffic){100, 400 * KIB});
    setenv("CLIQ_SPIN", "0", 1);
    RUN(2, exchange_at_random, .threads = true, .data = &(struct traffic){300, 400 * KIB});
}

TEST(random_traffic_on_one_processor) {
    keep_to_one_processor();
    RUN(3, exchange_at_random, .data = &(struct traffic){unless_emulated(60, 10), 3 * MIB});
}

/* ---- Several threads of a rank at once ---- */

enum { LETTERS_EACH = 400, MOST_BYTES = 200 * 1024 };

struct hand {
    struct rank *self;
    int tag;
    atomic_int *claimed;
    pthread_t thread;
};

static void *send_own_tag(void *argument) {
    const struct hand *hand = argument;
    const int peer = 1 - hand->self->rank;
    char *buffer = allocate(MOST_BYTES);
    for (int number = 0; number < LETTERS_EACH; number++) {
        const size_t bytes =
            write_letter((struct letter){hand->self->rank, peer, hand->tag, number}, MOST_BYTES, buffer);
        OK(cliq_send(hand->self->comm, buffer, bytes, peer, hand->tag, CLIQ_NOW));
        OK(cliq_send(hand->self->comm, &(int){hand->tag * LETTERS_EACH + number}, sizeof(int), peer, TAGS,
                     CLIQ_NOW));
    }
    free(buffer);
    return NULL;
}

static void *receive_own_tag(void *argument) {
    const struct hand *hand = argument;
    cliq_comm *comm = hand->self->comm;
    const int peer = 1 - hand->self->rank;
    char *buffer = allocate(MOST_BYTES);
    uint64_t state = (uint64_t)hand->tag;
    for (int number = 0; number < LETTERS_EACH; number++) {
        cliq_envelope envelope;
        receive_somehow(comm, peer, hand->tag, buffer, MOST_BYTES, &envelope, &state);
        check_letter((struct letter){peer, hand->self->rank, hand->tag, number}, MOST_BYTES, buffer,
                     &envelope);

        /* All threads compete for the messages of one more tag. */
        cliq_message *message;
        int serial;
        OK(cliq_claim(comm, CLIQ_ANY_SOURCE, TAGS, CLIQ_FOREVER, NULL, &message));
        OK(cliq_recv_claimed(comm, &message, &serial, sizeof serial, CLIQ_NOW));
        hand->claimed[serial]++;
    }
    free(buffer);
    return NULL;
}

static void use_many_threads(struct rank *self) {
    atomic_int claimed[TAGS * LETTERS_EACH] = {0};
    struct hand hands[2 * TAGS];
    for (int i = 0; i < 2 * TAGS; i++) {
        hands[i] = (struct hand){self, i / 2, claimed};
        CHECK(pthread_create(&hands[i].thread, NULL, i % 2 ? send_own_tag : receive_own_tag, &hands[i]) == 0);
    }
    for (int32_t round = 0; round < 200; round++) {
        int32_t value = round;
        OK(cliq_allreduce(self->comm, &value, &value, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
        CHECK(value == 2 * round);
    }
    for (int i = 0; i < 2 * TAGS; i++)
        pthread_join(hands[i].thread, NULL);
    for (int i = 0; i < TAGS * LETTERS_EACH; i++)
        CHECK(claimed[i] == 1);
}

TEST(threads_send_and_receive_on_one_communicator_at_once) {
    RUN(2, use_many_threads, .threads = true);
    keep_to_one_processor();
    RUN(2, use_many_threads, .threads = true);
}

/* ---- Limits ---- */

static void truncate_messages(struct rank *self) {
    const size_t sizes[] = {10, 50 * KIB, 3 * MIB};
    char *buffer = allocate(3 * MIB);
    for (size_t i = 0; i < 4 * COUNT_OF(sizes); i++) {
        const size_t bytes = sizes[i / 4];
        const size_t capacity = i % 2 ? bytes / 2 : 0;
        memset(buffer, self->rank ? 0 : 7, bytes);
        if (self->rank == 0) {
            OK(cliq_send(self->comm, buffer, bytes, 1, 4, CLIQ_NOW));
            OK(cliq_send(self->comm, &i, sizeof i, 1, 4, CLIQ_NOW));
            continue;
        }
        cliq_envelope envelope;
        size_t next;
        if (i % 4 >= 2)
            OK(cliq_probe(self->comm, 0, 4, CLIQ_FOREVER, NULL)); /* so that it arrives before its receive */
        EXPECT(cliq_recv(self->comm, buffer, capacity, 0, 4, &envelope, CLIQ_NOW), CLIQ_ERR_TRUNCATED,
               "rank 0", "tag 4");
        CHECK(envelope.bytes == bytes && !memchr(buffer, 0, capacity) &&
              !memchr(buffer + capacity, 7, bytes - capacity));
        OK(cliq_recv(self->comm, &next, sizeof next, 0, 4, NULL, CLIQ_NOW));
        CHECK(next == i);
    }
    free(buffer);
}

TEST(a_short_buffer_gets_the_start_and_is_no_fault) {
    RUN(2, truncate_messages);
}

/* The receiver keeps looking for another tag, and so takes in whatever it is sent. */
static void flood(struct rank *self) {
    enum { MESSAGES = 20000, BYTES = 4000 };
    static char buffer[BYTES];
    atomic_int *sent = self->data;
    if (self->rank == 1) {
        EXPECT(cliq_probe(self->comm, 0, 1, 0.5, NULL), CLIQ_PENDING);
        CHECK_THAT(*sent > 100 && (size_t)*sent * BYTES < 4 * MIB, "%d were sent", *sent);
    }
    for (int number = 0; number < MESSAGES; number++) {
        buffer[0] = (char)(self->rank ? ~number : number);
        if (self->rank == 0)
            OK(cliq_send(self->comm, buffer, BYTES, 1, 0, CLIQ_NOW)), ++*sent;
        else
            OK(cliq_recv(self->comm, buffer, BYTES, 0, 0, NULL, CLIQ_NOW));
        CHECK(buffer[0] == (char)number);
    }
}

TEST(a_fast_sender_is_held_back) {
    RUN(2, flood, .data = allocate_shared(sizeof(int)));
}

static void wait_idly(struct rank *self) {
    cliq_request *request;
    if (self->rank == 0) {
        sleep_for(1.3);
        OK(cliq_send(self->comm, NULL, 0, 1, 0, CLIQ_NOW));
        return;
    }
    const double start = seconds_now();
    const double spent = processor_seconds();
    EXPECT(cliq_probe(self->comm, CLIQ_ANY_SOURCE, CLIQ_ANY_TAG, 0, NULL), CLIQ_PENDING);
    EXPECT(cliq_probe(self->comm, 0, 0, 0.2, NULL), CLIQ_PENDING);
    OK(cliq_recv(self->comm, NULL, 0, 0, 0, NULL, cliq_async(&request)));
    EXPECT(cliq_wait(&request, 0.2), CLIQ_PENDING);
    CHECK(seconds_now() - start >= 0.4);
    OK(cliq_wait(&request, CLIQ_FOREVER)); /* outlasts the communicator's timeout */
    CHECK(processor_seconds() - spent < 0.1);
}

TEST(waits_sleep_and_receives_have_no_deadline) {
    RUN(2, wait_idly, .timeout = 0.5);
}

static void send_to_nobody(struct rank *self) {
    static char buffer[MIB];
    EXPECT(self->rank ? cliq_recv(self->comm, NULL, 0, 0, 8, NULL, CLIQ_NOW)
                      : cliq_send(self->comm, buffer, sizeof buffer, 1, 9, CLIQ_NOW),
           CLIQ_ERR_TIMEOUT, "rank 1 kept send(1048576 bytes, tag 9)");
}

TEST(a_send_that_is_never_received_ends_at_the_deadline) {
    RUN(2, send_to_nobody, .timeout = 0.5);
}

/* ---- Peers that go ---- */

static void serve_ranks_that_exit(struct rank *self) {
    static char buffer[MIB];
    if (self->rank > 0) {
        sleep_for(0.1 * self->rank);
        OK(cliq_send(self->comm, buffer, self->rank == 2 ? sizeof buffer : 1, 0, 0, CLIQ_NOW));
        exit(EXIT_SUCCESS); /* without freeing the communicator */
    }
    for (int rank = 1; rank < self->size; rank++)
        OK(cliq_recv(self->comm, buffer, sizeof buffer, CLIQ_ANY_SOURCE, 0, NULL, CLIQ_NOW));
    EXPECT(cliq_probe(self->comm, CLIQ_ANY_SOURCE, 0, 0.2, NULL), CLIQ_PENDING);
    EXPECT(cliq_recv(self->comm, buffer, 1, CLIQ_ANY_SOURCE, 0, NULL, CLIQ_NOW), CLIQ_ERR_PEER);
}

TEST(senders_that_are_done_may_exit) {
    RUN(4, serve_ranks_that_exit);
}

static void *receive_one(void *argument) {
    const struct hand *hand = argument;
    OK(cliq_recv(hand->self->comm, NULL, 0, 1, hand->tag, NULL, CLIQ_NOW));
    return NULL;
}

/* One thread's message may be read by another, while later ones are still in the ring and the sender has
 * left. */
static void send_to_many_threads_and_leave(struct rank *self) {
    struct hand hands[6];
    for (int tag = 0; self->rank == 0 && tag < (int)COUNT_OF(hands); tag++) {
        hands[tag] = (struct hand){self, tag};
        CHECK(pthread_create(&hands[tag].thread, NULL, receive_one, &hands[tag]) == 0);
    }
    sleep_for(0.002);
    for (int tag = 0; tag < (int)COUNT_OF(hands); tag++) {
        if (self->rank == 0)
            pthread_join(hands[tag].thread, NULL);
        else
            OK(cliq_send(self->comm, NULL, 0, 0, tag, CLIQ_NOW));
    }
}

TEST(a_sender_that_has_served_all_threads_may_leave) {
    for (int trial = 0; trial < 200; trial++)
        RUN(2, send_to_many_threads_and_leave, .threads = true);
}

static void die_in_the_middle(struct rank *self) {
    static char buffer[64 * MIB];
    cliq_comm *comm = self->comm;
    cliq_request *request;
    const int way = *(int *)self->data;
    if (self->rank == 1) {
        OK(cliq_send(comm, buffer, 1, 0, 1, CLIQ_NOW));
        OK(way == 0 ? cliq_send(comm, buffer, sizeof buffer, 0, 2, cliq_async(&request))
                    : cliq_recv(comm, buffer, sizeof buffer, 0, 2, NULL, cliq_async(&request)));
        sleep_for(0.002);
        raise(SIGKILL);
    }
    if (self->rank == 2) { /* a bystander, so that "any source" still has a living one */
        EXPECT(cliq_probe(comm, 0, 0, CLIQ_FOREVER, NULL), CLIQ_ERR_PEER, "rank 1 died");
        return;
    }
    OK(cliq_recv(comm, buffer, 1, 1, 1, NULL, CLIQ_NOW));
    cliq_status status;
    do {
        if (way == 0)
            status = cliq_recv(comm, buffer, sizeof buffer, 1, 2, NULL, CLIQ_NOW);
        else if (way == 1)
            status = cliq_send(comm, buffer, sizeof buffer, 1, 2, CLIQ_NOW);
        else if (way == 2)
            status = cliq_probe(comm, CLIQ_ANY_SOURCE, 3, CLIQ_FOREVER, NULL);
        else if ((status = cliq_recv(comm, buffer, 1, CLIQ_ANY_SOURCE, 3, NULL, cliq_async(&request))) ==
                 CLIQ_OK)
            status = cliq_wait_any(&request, 1, CLIQ_FOREVER, &(size_t){0});
    } while (status == CLIQ_OK);
    EXPECT(status, CLIQ_ERR_PEER, "rank 1 died");
}

TEST(a_peer_is_killed) {
    for (int way = 0; way < 4; way++)
        RUN(3, die_in_the_middle, .victims = 2, .data = &way);
}

static void misuse(struct rank *self) {
    cliq_comm *comm = self->comm;
    cliq_message *message = NULL;
    char byte = 0;
    REFUSED(cliq_send(comm, NULL, 1, 0, 0, CLIQ_NOW), "data is NULL");
    REFUSED(cliq_send(comm, &byte, SIZE_MAX, 0, 0, CLIQ_NOW), "bytes");
    REFUSED(cliq_send(comm, &byte, 1, CLIQ_ANY_SOURCE, 0, CLIQ_NOW), "to is -1");
    REFUSED(cliq_send(comm, &byte, 1, 0, CLIQ_ANY_TAG, CLIQ_NOW), "tag is -1");
    REFUSED(cliq_recv(comm, &byte, 1, 1, 0, NULL, CLIQ_NOW), "from is 1");
    REFUSED(cliq_recv(comm, &byte, 1, 0, -2, NULL, CLIQ_NOW), "tag is -2");
    REFUSED(cliq_probe(comm, 0, 0, -5, NULL), "seconds");
    REFUSED(cliq_claim(comm, 0, 0, 0, NULL, NULL), "message");
    REFUSED(cliq_recv_claimed(comm, &message, &byte, 1, CLIQ_NOW), "message");
    EXPECT(cliq_send(comm, &byte, 1, 0, 0, cliq_on(NULL)), CLIQ_ERR_UNSUPPORTED, "stream");

    OK(cliq_send(comm, "x", 1, 0, INT32_MAX, CLIQ_NOW));
    OK(cliq_claim(comm, 0, INT32_MAX, 0, NULL, &message));
    cliq_message *stale = message;
    EXPECT(cliq_probe(comm, 0, CLIQ_ANY_TAG, 0, NULL), CLIQ_PENDING);
    OK(cliq_recv_claimed(comm, &message, &byte, 1, CLIQ_NOW));
    CHECK(byte == 'x');
    REFUSED(cliq_recv_claimed(comm, &stale, &byte, 1, CLIQ_NOW), "has been received");
}

TEST(bad_arguments_are_named_and_are_no_fault) {
    RUN(1, misuse);
}
