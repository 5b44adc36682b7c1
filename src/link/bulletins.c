#include "link/bulletins.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define CUT_OFF_AFTER (8 * CQ_SECOND)
#define LONGEST_DIAL CQ_SECOND
#define LONGEST_PAUSE (50 * CQ_MILLISECOND)

struct cq_source {
    bool is_gone, is_being_asked;
    uint64_t unreached_since; /* 0 if its host took the last call */
};

/* ---- On the board ----
 *
 * The edition is odd while the words change. All accesses are sequentially consistent, so a reader that finds
 * the same even edition before and after has a whole bulletin. */

static void write_board(struct cq_member *member, const uint64_t *words, size_t bytes) {
    member->edition++;
    for (size_t i = 0; i < bytes / sizeof *words; i++)
        member->bulletin[i] = words[i];
    member->edition++;
}

static bool read_board(const struct cq_member *member, uint64_t *words, size_t bytes) {
    const uint32_t edition = member->edition;
    for (size_t i = 0; edition && i < bytes / sizeof *words; i++)
        words[i] = member->bulletin[i];
    return edition && edition % 2 == 0 && edition == member->edition;
}

static void read_on_host(struct cq_bulletins *all, cq_reader *reader, void *context) {
    for (int rank = 0; rank < all->size; rank++) {
        if (all->sources[rank].is_gone)
            continue;
        const bool is_gone = all->sources[rank].is_gone = cq_is_gone(all->group, rank);
        const bool is_whole = read_board(cq_member(all->group, rank), all->received, all->bytes);
        reader(context, rank, is_gone ? CQ_IS_GONE : CQ_IS_THERE, is_whole ? all->received : NULL);
    }
}

/* ---- Through ports ---- */

static bool hand_card(const struct cq_bulletins *all, int connection, int purpose, int rank) {
    struct cq_call_card card = {{all->id->token, CQ_PROTOCOL_VERSION}, .from = purpose, .to = rank};
    memcpy(card.name, all->id->name, sizeof card.name);
    return cq_net_write(connection, &card, sizeof card, 0);
}

void cq_bulletins_tell_dropped(const struct cq_bulletins *bulletins, int rank, bool with_its_host) {
    int connection = CQ_NO_FD;
    if (bulletins->port && !bulletins->sources[rank].is_gone && !bulletins->sources[rank].unreached_since &&
        cq_net_dial(bulletins->cards[rank].endpoint, &connection) == 0 &&
        poll(&(struct pollfd){connection, POLLOUT, 0}, 1, (int)(LONGEST_PAUSE / CQ_MILLISECOND)) > 0)
        hand_card(bulletins, connection, with_its_host ? CQ_DROPS_HOST : CQ_DROPS_RANK, rank);
    cq_close(&connection);
}

/* `error` is why the rank's port was not reached. */
static void note_miss(struct cq_bulletins *all, int rank, int error, cq_reader *reader, void *context) {
    struct cq_source *source = &all->sources[rank];
    source->is_gone = error == ECONNREFUSED;
    source->unreached_since = source->unreached_since ? source->unreached_since : cq_now();
    if (source->is_gone || all->are_diaries || cq_now() - source->unreached_since >= CUT_OFF_AFTER)
        reader(context, rank, source->is_gone ? CQ_IS_GONE : CQ_IS_CUT_OFF, NULL);
}

/* The port has hung up, so all that it said is there. */
static void hear_answer(struct cq_bulletins *all, const struct cq_inquiry *inquiry, cq_reader *reader,
                        void *context) {
    unsigned char answer;
    if (!cq_net_read(inquiry->connection, &answer, 1, 0) ||
        (answer & CQ_HAS_BULLETIN && !cq_net_read(inquiry->connection, all->received, all->bytes, 0)))
        return;
    const bool is_gone = all->sources[inquiry->rank].is_gone = !(answer & CQ_IS_MEMBER);
    reader(context, inquiry->rank, is_gone ? CQ_IS_GONE : CQ_IS_THERE,
           answer & CQ_HAS_BULLETIN ? all->received : NULL);
}

/* Returns whether it goes on. One to a stopped rank stays open while there is room, since calling again and
 * again would fill that rank's queue. */
static bool pursue(struct cq_bulletins *all, struct cq_inquiry *inquiry, bool is_ready, cq_reader *reader,
                   void *context) {
    const bool is_old = cq_now() - inquiry->begun_at >= LONGEST_DIAL;
    if (inquiry->has_asked && is_ready)
        hear_answer(all, inquiry, reader, context);
    if (inquiry->has_asked)
        return !is_ready && !(is_old && all->inquiries == CQ_MOST_INQUIRIES);
    if (!is_ready && !is_old)
        return true;
    const int error = is_ready ? cq_net_outcome(inquiry->connection) : ETIMEDOUT;
    if (error) {
        note_miss(all, inquiry->rank, error, reader, context);
        return false;
    }
    all->sources[inquiry->rank].unreached_since = 0;
    return inquiry->has_asked =
               hand_card(all, inquiry->connection,
                         all->are_diaries ? CQ_ASKS_FOR_DIARIES : CQ_ASKS_FOR_BULLETIN, inquiry->rank);
}

static void watch_inquiries(const struct cq_bulletins *all, struct pollfd *watched, uint64_t span) {
    const struct timespec length = cq_timespec(span);
    for (int i = 0; i < all->inquiries; i++)
        watched[i] =
            (struct pollfd){all->inquiry[i].connection, all->inquiry[i].has_asked ? POLLRDHUP : POLLOUT};
    ppoll(watched, (nfds_t)all->inquiries, &length, NULL);
}

static void end_inquiry(struct cq_bulletins *all, int index) {
    all->sources[all->inquiry[index].rank].is_being_asked = false;
    cq_close(&all->inquiry[index].connection);
    all->inquiry[index] = all->inquiry[--all->inquiries];
}

/* Rounds come further apart the longer the wait has lasted. */
static cliq_status begin_inquiries(struct cq_bulletins *all, cq_reader *reader, void *context) {
    const uint64_t now = cq_now();
    if (all->unasked == 0 && now >= all->next_round_at) {
        all->unasked = all->size;
        all->next_round_at = all->are_diaries
                                 ? CQ_NEVER
                                 : now + cq_min((now - all->opened_at) / 8 + CQ_MILLISECOND, LONGEST_PAUSE);
    }
    for (; all->unasked > 0 && all->inquiries < CQ_MOST_INQUIRIES; all->unasked--) {
        struct cq_inquiry inquiry = {CQ_NO_FD, all->next_rank, false, now};
        struct cq_source *source = &all->sources[inquiry.rank];
        all->next_rank = (all->next_rank + 1) % all->size;
        if (source->is_gone || source->is_being_asked)
            continue;
        const int error = cq_net_dial(all->cards[inquiry.rank].endpoint, &inquiry.connection);
        if (cq_errno_is_limit(error) || cq_errno_is_memory(error))
            return all->inquiries ? CLIQ_OK : cq_fail_system(error, "make a TCP socket");
        if (error)
            note_miss(all, inquiry.rank, error, reader, context);
        else
            all->inquiry[all->inquiries++] = inquiry;
        source->is_being_asked = !error;
    }
    return CLIQ_OK;
}

static cliq_status read_through_ports(struct cq_bulletins *all, cq_reader *reader, void *context) {
    struct pollfd watched[CQ_MOST_INQUIRIES] = {{0}};
    watch_inquiries(all, watched, 0);
    for (int i = all->inquiries - 1; i >= 0; i--) {
        if (!pursue(all, &all->inquiry[i], watched[i].revents, reader, context))
            end_inquiry(all, i);
    }
    return begin_inquiries(all, reader, context);
}

/* ---- Either ---- */

cliq_status cq_bulletins_post(const struct cq_bulletins *bulletins, const void *own) {
    if (bulletins->port)
        return cq_port_post(bulletins->port, bulletins->id->name, own, bulletins->bytes);
    write_board(cq_member(bulletins->group, bulletins->rank), own, bulletins->bytes);
    cq_bell_ring(&bulletins->group->board->bell);
    return CLIQ_OK;
}

void cq_bulletins_recall(const struct cq_bulletins *bulletins, void *own) {
    if (bulletins->port)
        cq_port_recall(bulletins->port, bulletins->id->name, own);
    else
        read_board(cq_member(bulletins->group, bulletins->rank), own, bulletins->bytes);
}

cliq_status cq_bulletins_open(struct cq_bulletins *bulletins) {
    bulletins->received = malloc(bulletins->bytes);
    bulletins->sources = calloc((size_t)bulletins->size, sizeof *bulletins->sources);
    bulletins->next_rank = bulletins->rank;
    bulletins->opened_at = cq_now();
    return bulletins->received && bulletins->sources ? CLIQ_OK : cq_fail_memory("a bulletin");
}

void cq_bulletins_close(struct cq_bulletins *bulletins) {
    while (bulletins->inquiries)
        end_inquiry(bulletins, 0);
    free(bulletins->received);
    free(bulletins->sources);
}

cliq_status cq_bulletins_read(struct cq_bulletins *bulletins, cq_reader *reader, void *context) {
    if (bulletins->port)
        return read_through_ports(bulletins, reader, context);
    read_on_host(bulletins, reader, context);
    return CLIQ_OK;
}

cliq_status cq_bulletins_wait(struct cq_bulletins *bulletins, uint64_t span, cq_poll_fn *poll,
                              void *context) {
    if (!bulletins->port)
        return cq_wait(&bulletins->group->board->bell, &bulletins->group->patience, span, poll, context);
    /* A waiter that was itself stopped reads afresh before it blames anybody, so no lap counts for much. */
    for (uint64_t waited = 0;;) {
        const uint64_t start = cq_now();
        const cliq_status status = poll(context);
        if (status != CLIQ_PENDING || waited >= span)
            return status;
        watch_inquiries(bulletins, (struct pollfd[CQ_MOST_INQUIRIES]){{0}},
                        bulletins->unasked ? LONGEST_PAUSE
                                           : cq_min(cq_time_left(bulletins->next_round_at), LONGEST_PAUSE));
        waited += cq_min(cq_now() - start, 2 * LONGEST_PAUSE);
    }
}
