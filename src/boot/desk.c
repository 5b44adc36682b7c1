/* The desk's own side. */
#include "boot/desk.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/thread.h"

/* After the verdict, how long ranks get to fetch it, counted from the latest that did. */
#define LINGER (5 * CQ_SECOND)
/* How often it looks whether those who wait are still there. */
#define LOOK_PERIOD (50 * CQ_MILLISECOND)

struct visitor {
    uint64_t visit; /* 0 until it has come */
    int connection;
    bool is_served;
};

/* The making of one communicator. */
struct round {
    int size; /* 0 before it has begun */
    int arrived, served, waiting;
    struct visitor *visitor;
    struct cq_card *cards;
    struct cq_settings settings;
    int first_rank;
    struct cq_ip reached_at; /* by a rank of another host */
    bool was_reached;
    uint64_t deadline, next_look;
    struct cq_desk_reply verdict;
};

struct desk {
    struct cq_door door;
    bool stays;
    uint64_t host;
    struct round round;
};

static void decide(struct round *round, cliq_status status) {
    if (round->verdict.status != CLIQ_PENDING)
        return;
    round->verdict.status = (int32_t)status;
    snprintf(round->verdict.message, sizeof round->verdict.message, "%s",
             status == CLIQ_OK ? "" : cq_error());
    round->deadline = cq_deadline(LINGER);
}

static void reply(int connection, const struct cq_desk_reply *verdict, const struct cq_card *cards,
                  int size) {
    const uint64_t deadline = cq_deadline(LINGER);
    if (cq_net_write(connection, verdict, sizeof *verdict, deadline) && verdict->status == CLIQ_OK)
        cq_net_write(connection, cards, (size_t)size * sizeof *cards, deadline);
    cq_close(&connection);
}

static cliq_status begin_round(struct round *round, const struct cq_desk_hello *hello) {
    if (hello->size < 1 || hello->size > CQ_MOST_RANKS_ON_HOSTS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "size is %d, but the most is %d", hello->size, CQ_MOST_RANKS_ON_HOSTS);
    struct visitor *visitors = calloc((size_t)hello->size, sizeof *visitors);
    struct cq_card *cards = calloc((size_t)hello->size, sizeof *cards);
    if (!visitors || !cards) {
        free(visitors);
        free(cards);
        return cq_fail_memory("the ranks' addresses");
    }
    for (int rank = 0; rank < hello->size; rank++)
        visitors[rank].connection = CQ_NO_FD;
    *round = (struct round){hello->size,
                            .visitor = visitors,
                            .cards = cards,
                            .settings = hello->settings,
                            .first_rank = hello->rank,
                            .deadline = CQ_NEVER,
                            .verdict.status = CLIQ_PENDING};
    return CLIQ_OK;
}

static cliq_status judge(const struct round *round, const struct cq_desk_hello *hello) {
    if (hello->status != CLIQ_OK)
        return CQ_FAIL(cq_known_error(hello->status), "rank %d: %.*s", hello->rank,
                       (int)sizeof hello->message - 1, hello->message);
    if (hello->size != round->size || hello->rank < 0 || hello->rank >= round->size)
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "rank %d gave size %d, but rank %d gave size %d", round->first_rank,
                       round->size, hello->rank, hello->size);
    if (round->visitor[hello->rank].visit && round->visitor[hello->rank].visit != hello->visit)
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "two callers claim to be rank %d", hello->rank);
    return cq_settings_compare(&round->settings, round->first_rank, &hello->settings, hello->rank);
}

/* Ranks of the desk's host may have come by an address that no other host can reach. */
static void complete(struct desk *desk) {
    struct round *round = &desk->round;
    for (int rank = 0; round->was_reached && rank < round->size; rank++) {
        if (round->cards[rank].host == desk->host && !round->cards[rank].is_chosen)
            round->cards[rank].endpoint.ip = round->reached_at;
    }
    decide(round, CLIQ_OK);
}

static void take_card(struct desk *desk, int connection, const struct cq_desk_hello *hello) {
    struct round *round = &desk->round;
    round->visitor[hello->rank].visit = hello->visit;
    round->cards[hello->rank] = hello->card;
    if (hello->card.host != desk->host) {
        const cliq_status status = cq_net_own_ip(connection, &round->reached_at);
        if (status != CLIQ_OK)
            decide(round, status);
        round->was_reached = true;
    }
    if (round->verdict.status == CLIQ_PENDING && hello->time_left < CQ_NEVER / 2)
        round->deadline = cq_min(round->deadline, cq_deadline(hello->time_left));
    if (++round->arrived == round->size)
        complete(desk);
}

/* A rank of another version counts as one that brings an error, so that all ranks hear of it. */
static struct cq_desk_hello read_hello(const void *bytes) {
    struct cq_desk_hello hello;
    memcpy(&hello, bytes, sizeof hello);
    if (hello.password.version == CQ_PROTOCOL_VERSION)
        return hello;
    struct cq_desk_hello foreign = {hello.password, hello.rank, hello.size, CLIQ_ERR_MISMATCH, .visit = 1};
    snprintf(foreign.message, sizeof foreign.message,
             "it speaks protocol version %u, but the rendezvous version %u; give all ranks the same release "
             "of cliq",
             hello.password.version, CQ_PROTOCOL_VERSION);
    return foreign;
}

static void admit(void *context, int connection, const void *bytes) {
    static const struct cq_desk_reply call_again = {CLIQ_PENDING};
    struct desk *desk = context;
    struct round *round = &desk->round;
    const struct cq_desk_hello hello = read_hello(bytes);
    struct cq_desk_reply refusal = {(int32_t)(round->size ? CLIQ_OK : begin_round(round, &hello))};
    if (refusal.status != CLIQ_OK) {
        snprintf(refusal.message, sizeof refusal.message, "%s", cq_error());
        reply(connection, &refusal, NULL, 0);
        return;
    }
    const cliq_status status = judge(round, &hello);
    const bool is_listed = hello.rank >= 0 && hello.rank < round->size;
    struct visitor *visitor = is_listed ? &round->visitor[hello.rank] : NULL;
    const bool is_another = visitor && visitor->visit && visitor->visit != hello.visit;
    if ((is_another && visitor->is_served) || (round->verdict.status == CLIQ_OK && status != CLIQ_OK)) {
        reply(connection, &call_again, NULL, 0); /* it belongs to the next round */
        return;
    }
    if (status != CLIQ_OK)
        decide(round, status);
    if (!visitor || is_another) {
        reply(connection, &round->verdict, NULL, 0);
        return;
    }
    if (!visitor->visit)
        take_card(desk, connection, &hello);
    round->waiting -= visitor->connection != CQ_NO_FD;
    cq_close(&visitor->connection);
    if (round->waiting >= CQ_WAITING_ROOM && round->verdict.status == CLIQ_PENDING) {
        reply(connection, &call_again, NULL, 0);
        return;
    }
    visitor->connection = connection;
    round->waiting++;
}

static cliq_status fail_missing(const struct round *round) {
    int first = 0;
    while (first < round->size - 1 && round->visitor[first].visit)
        first++;
    const int others = round->size - round->arrived - 1;
    return CQ_FAIL(
        CLIQ_ERR_TIMEOUT,
        "rank %d%s did not join in time; all ranks need the same id or CLIQ_TOKEN, and a route to the "
        "first host; CLIQ_TIMEOUT sets the limit",
        first, others ? cq_phrase(" and %d more", others).text : "");
}

static void look_for_hang_ups(struct round *round) {
    round->next_look = cq_deadline(LOOK_PERIOD);
    for (int rank = 0; rank < round->size; rank++) {
        const int connection = round->visitor[rank].connection;
        if (connection != CQ_NO_FD && poll(&(struct pollfd){connection, POLLRDHUP, 0}, 1, 0) > 0)
            decide(round, cq_fail_gone_in_set_up(rank));
    }
}

/* Returns whether the round is over. */
static bool tend(struct round *round) {
    if (round->verdict.status == CLIQ_PENDING && cq_now() >= round->deadline)
        decide(round, fail_missing(round));
    if (round->verdict.status == CLIQ_PENDING && cq_now() >= round->next_look)
        look_for_hang_ups(round);
    if (round->verdict.status == CLIQ_PENDING)
        return false;
    for (int rank = 0; round->waiting && rank < round->size; rank++) {
        struct visitor *visitor = &round->visitor[rank];
        if (visitor->connection == CQ_NO_FD)
            continue;
        reply(visitor->connection, &round->verdict, round->cards, round->size);
        round->served += !visitor->is_served;
        round->waiting--;
        round->deadline = cq_deadline(LINGER);
        *visitor = (struct visitor){visitor->visit, CQ_NO_FD, true};
    }
    return round->served == round->size || cq_now() >= round->deadline;
}

static void *keep_desk(void *argument) {
    struct desk *desk = argument;
    struct round *round = &desk->round;
    for (bool goes_on = true; goes_on;) {
        cq_door_attend(&desk->door, CQ_NO_FD,
                       round->size ? cq_min(cq_time_left(round->deadline), LOOK_PERIOD) : CQ_NEVER);
        if (round->size && tend(round)) {
            goes_on = desk->stays || round->verdict.status != CLIQ_OK;
            free(round->visitor);
            free(round->cards);
            *round = (struct round){0};
        }
    }
    cq_door_close(&desk->door);
    free(desk);
    return NULL;
}

static cliq_status listen_at(struct cq_venue *venue, int *listener) {
    if (venue->addresses == 0) {
        size_t count;
        CQ_TRY(cq_own_addresses(venue->ip, CQ_VENUE_ADDRESSES, &count));
        venue->addresses = (uint8_t)count;
        venue->first_port = 0;
        venue->ports = 1;
    }
    for (int i = 0; i < venue->ports; i++) {
        struct cq_endpoint endpoint = {cq_any_ip, (uint16_t)(venue->first_port + i)};
        const cliq_status status = cq_net_listen(&endpoint, listener);
        if (status == CLIQ_OK && venue->first_port == 0)
            venue->first_port = endpoint.port;
        if (status != CLIQ_PENDING)
            return status;
    }
    return CQ_FAIL(CLIQ_ERR_LIMIT, "%d TCP ports from %u on are all taken", venue->ports, venue->first_port);
}

cliq_status cq_desk_open(const struct cq_id *id, bool stays, struct cq_venue *venue) {
    struct desk *desk = calloc(1, sizeof *desk);
    if (!desk)
        return cq_fail_memory("a rendezvous");
    desk->door = (struct cq_door){CQ_NO_FD, *id, true, sizeof(struct cq_desk_hello), admit, desk};
    desk->door.lasting_bytes = offsetof(struct cq_desk_hello, status);
    desk->stays = stays;
    desk->host = cq_host_key();
    pthread_t thread;
    cliq_status status = listen_at(venue, &desk->door.listener);
    if (status == CLIQ_OK && (status = cq_thread_start("cliq-desk", keep_desk, desk, &thread)) == CLIQ_OK) {
        pthread_detach(thread);
        return CLIQ_OK;
    }
    cq_door_close(&desk->door);
    free(desk);
    return status;
}
