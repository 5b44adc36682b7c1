#include "boot/star.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "boot/job.h"

/* How often a wait asks whether absent ranks have ended. */
#define PROBE_PERIOD (50 * CQ_MILLISECOND)
/* After a failure, how long the hub stays to tell ranks that have yet to arrive. */
#define LINGER (5 * CQ_SECOND)
/* How far a rank outwaits its deadline, so as to hear from the hub who was missing. */
#define HUB_GRACE (500 * CQ_MILLISECOND)

/* Connections that have not yet said who they are. When there are more, the oldest is dropped: a real rank
 * calls again. */
enum { MOST_CALLERS = 2 * CQ_MAX_RANKS };

/* The hub's answer to a rank that is already trying again, while others have yet to hear that the last try
 * failed. */
#define TOO_EARLY CLIQ_ERR_CANCELLED

/* How often in a row this thread has failed to meet at one name. */
static _Thread_local struct {
    unsigned char name[16];
    uint64_t failed_tries;
} history;

/* The only message, in both directions. The fields up to `rank` stay the same in every version. */
struct report {
    struct cq_token token;
    uint32_t version;
    int32_t status;
    char message[CQ_MESSAGE_MAX];
    int32_t rank;
    int32_t size;
    uint64_t time_left;
    uint64_t failed_tries;
    struct cq_settings settings;
};

/* The hub's state during one round. */
struct round {
    struct cq_star *star;
    struct report verdict;
    cq_ranks heard;
    int settled; /* ranks that have been heard, turned away or given up */
    int *fd;     /* what goes with a good verdict */
    int listener;
    int callers;
    int caller[MOST_CALLERS];
};

static int name_of(const struct cq_seat *seat, int rank) {
    return seat->names ? seat->names[rank] : rank;
}

static struct report make_report(const struct cq_star *star, cliq_status status) {
    const struct cq_seat *seat = star->seat;
    struct report report = {
        .token = seat->id.token,
        .version = CQ_PROTOCOL_VERSION,
        .status = (int32_t)status,
        .rank = seat->rank,
        .size = seat->size,
        .time_left = cq_time_left(star->deadline),
        .failed_tries = history.failed_tries,
        .settings = seat->settings,
    };
    if (status != CLIQ_OK)
        snprintf(report.message, sizeof report.message, "rank %d: %s", name_of(seat, seat->rank), cq_error());
    return report;
}

static cliq_status send_report(int link, const struct report *report, int fd) {
    const struct iovec whole = {(void *)report, sizeof *report};
    return cq_socket_send(link, &whole, 1, fd);
}

/* Anything but a report with the job's token counts as a hang-up: CLIQ_ERR_PEER. */
static cliq_status receive_report(const struct cq_star *star, int link, struct report *report, int *fd) {
    const struct iovec whole = {report, sizeof *report};
    size_t bytes = 0;
    memset(report, 0, sizeof *report);
    const cliq_status status = cq_socket_receive(link, &whole, 1, &bytes, fd);
    if (status != CLIQ_OK && bytes == 0) /* else only the descriptor is lost, which the next round can tell */
        return status;
    report->message[sizeof report->message - 1] = '\0';
    if (bytes < offsetof(struct report, size) || !cq_tokens_equal(&report->token, &star->seat->id.token) ||
        (report->version == CQ_PROTOCOL_VERSION && bytes != sizeof *report))
        return CLIQ_ERR_PEER;
    return CLIQ_OK;
}

static cliq_status status_of(const struct report *report) {
    if (report->status == CLIQ_OK)
        return CLIQ_OK;
    return CQ_FAIL(cq_known_error(report->status), "%s", report->message);
}

cliq_status cq_fail_gone_in_set_up(int rank) {
    return CQ_FAIL(CLIQ_ERR_PEER, "rank %d ended or gave up before set-up was complete; see its output",
                   rank);
}

static cliq_status fail_gone(const struct cq_seat *seat, int rank) {
    return cq_fail_gone_in_set_up(name_of(seat, rank));
}

/* For a rank that has not called: an error if it is known that it never will. */
static cliq_status check_absentee(const struct cq_seat *seat, int rank) {
    if (seat->overseer.check)
        CQ_TRY(seat->overseer.check(seat->overseer.context));
    if (seat->check_rank)
        return seat->check_rank(seat->context, rank);
    const struct cq_socket_name tombstone = cq_job_tombstone(&seat->id, rank);
    int probe;
    if (cq_socket_connect(&tombstone, &probe) != CLIQ_OK)
        return CLIQ_OK;
    cq_close(&probe);
    return fail_gone(seat, rank);
}

static cliq_status fail_missing(const struct cq_seat *seat, cq_ranks missing) {
    return CQ_FAIL(CLIQ_ERR_TIMEOUT,
                   "%s did not join in time; all ranks need the same id, host, user and network namespace, "
                   "and CLIQ_TIMEOUT sets the limit",
                   cq_named_ranks_phrase(missing, seat->names).text);
}

static void await_input(struct pollfd *watched, size_t count, uint64_t deadline) {
    const struct timespec span = cq_timespec(cq_min(cq_time_left(deadline), PROBE_PERIOD));
    ppoll(watched, count, &span, NULL);
}

/* ---- The hub ---- */

/* The first failure stands. Ranks that are waiting learn of it at once. */
static void decide(struct round *round, cliq_status status) {
    struct cq_star *star = round->star;
    if (status == CLIQ_OK || round->verdict.status != CLIQ_OK)
        return;
    round->verdict.status = (int32_t)status;
    snprintf(round->verdict.message, sizeof round->verdict.message, "%s", cq_error());
    star->deadline = cq_min(star->deadline, cq_deadline(LINGER));
    cq_close(round->fd); /* if descriptors ran out, this makes room to tell the others */
}

static void tell_of_failure(struct round *round) {
    for (int rank = 1; round->verdict.status != CLIQ_OK && rank < round->star->seat->size; rank++) {
        int *link = &round->star->link[rank];
        if (*link == CQ_NO_FD)
            continue;
        send_report(*link, &round->verdict, CQ_NO_FD);
        cq_close(link);
        round->settled += !(round->heard & cq_rank_bit(rank));
        round->heard |= cq_rank_bit(rank);
    }
}

static cliq_status check_newcomer(const struct round *round, const struct report *hello) {
    const struct cq_seat *seat = round->star->seat;
    if (hello->version != CQ_PROTOCOL_VERSION)
        return CQ_FAIL(CLIQ_ERR_MISMATCH,
                       "rank %d speaks protocol version %u, but rank 0 version %u; give all ranks the same "
                       "release of cliq",
                       hello->rank, hello->version, CQ_PROTOCOL_VERSION);
    if (hello->size != seat->size || hello->rank < 0 || hello->rank >= seat->size ||
        hello->rank >= CQ_MAX_RANKS)
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "size is %d on rank 0 but %d on rank %d", seat->size, hello->size,
                       hello->rank);
    if (round->heard & cq_rank_bit(hello->rank))
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "two callers claim to be rank %d", hello->rank);
    return CLIQ_OK;
}

static bool is_too_early(const struct round *round, const struct report *hello) {
    return round->verdict.status != CLIQ_OK && hello->failed_tries > round->verdict.failed_tries &&
           hello->rank >= 0 && hello->rank < CQ_MAX_RANKS && (round->heard & cq_rank_bit(hello->rank));
}

/* Returns whether the caller is still to be heard. */
static bool hear_caller(struct round *round, int link) {
    struct cq_star *star = round->star;
    struct report hello;
    const cliq_status received = receive_report(star, link, &hello, NULL);
    if (received == CLIQ_PENDING)
        return true;
    if (received != CLIQ_OK || is_too_early(round, &hello)) {
        const struct report later = make_report(star, TOO_EARLY);
        if (received == CLIQ_OK)
            send_report(link, &later, CQ_NO_FD);
        cq_close(&link);
        return false;
    }
    round->settled++;
    const cliq_status fits = check_newcomer(round, &hello);
    decide(round, fits);
    if (fits != CLIQ_OK) {
        send_report(link, &round->verdict, CQ_NO_FD);
        cq_close(&link);
        return false;
    }
    star->link[hello.rank] = link;
    round->heard |= cq_rank_bit(hello.rank);
    if (hello.time_left < CQ_NEVER / 2)
        star->deadline = cq_min(star->deadline, cq_deadline(hello.time_left));
    decide(round, status_of(&hello));
    decide(round, cq_settings_compare(&star->seat->settings, 0, &hello.settings, hello.rank));
    return false;
}

static void hear_callers(struct round *round) {
    int kept = 0;
    for (int i = 0; i < round->callers; i++) {
        if (hear_caller(round, round->caller[i]))
            round->caller[kept++] = round->caller[i];
    }
    round->callers = kept;

    for (int taken = 0; round->listener != CQ_NO_FD && taken < MOST_CALLERS; taken++) {
        int link;
        const cliq_status accepted = cq_socket_accept(round->listener, &link);
        if (accepted != CLIQ_OK) {
            if (accepted != CLIQ_PENDING) {
                decide(round, CQ_FAIL(accepted, "rank %d: %s", name_of(round->star->seat, 0), cq_error()));
                cq_nap(CQ_MILLISECOND); /* the listener stays readable */
            }
            return;
        }
        if (!hear_caller(round, link))
            continue;
        if (round->callers == MOST_CALLERS) {
            cq_close(&round->caller[0]);
            memmove(round->caller, round->caller + 1, sizeof(int) * (size_t)--round->callers);
        }
        round->caller[round->callers++] = link;
    }
}

static void hear_member(struct round *round, int rank) {
    struct report report;
    const cliq_status received = receive_report(round->star, round->star->link[rank], &report, NULL);
    if (received == CLIQ_PENDING)
        return;
    round->settled += !(round->heard & cq_rank_bit(rank));
    round->heard |= cq_rank_bit(rank);
    decide(round, received == CLIQ_OK ? status_of(&report) : fail_gone(round->star->seat, rank));
}

static cq_ranks unheard(const struct round *round) {
    return cq_all_ranks(round->star->seat->size) & ~round->heard;
}

static void check_absentees(struct round *round) {
    for (cq_ranks left = unheard(round); left; left &= left - 1) {
        const int rank = cq_lowest_rank(left);
        const cliq_status status = check_absentee(round->star->seat, rank);
        if (status != CLIQ_OK) {
            round->settled++;
            round->heard |= cq_rank_bit(rank);
            decide(round, status);
        }
    }
}

static void await_news(const struct round *round) {
    struct pollfd watched[1 + MOST_CALLERS + CQ_MAX_RANKS] = {{round->listener, POLLIN, 0}};
    size_t count = 1;
    for (int i = 0; i < round->callers; i++)
        watched[count++] = (struct pollfd){round->caller[i], POLLIN, 0};
    for (int rank = 1; rank < round->star->seat->size; rank++) {
        if (round->star->link[rank] != CQ_NO_FD)
            watched[count++] = (struct pollfd){round->star->link[rank], POLLIN, 0};
    }
    await_input(watched, count, round->star->deadline);
}

static cliq_status lead_round(struct cq_star *star, int listener, cliq_status own, int *fd) {
    const int size = star->seat->size;
    struct round round = {star, make_report(star, own), cq_rank_bit(0), 1, fd, listener};
    uint64_t next_probe = cq_deadline(PROBE_PERIOD);
    if (own != CLIQ_OK)
        star->deadline = cq_min(star->deadline, cq_deadline(LINGER));

    for (;;) {
        const uint64_t now = cq_now();
        hear_callers(&round);
        for (int rank = 1; rank < size; rank++) {
            if (star->link[rank] != CQ_NO_FD)
                hear_member(&round, rank);
        }
        if (now >= next_probe) {
            check_absentees(&round);
            next_probe = now + PROBE_PERIOD;
        }
        if (round.settled < size && now >= star->deadline)
            decide(&round, fail_missing(star->seat, unheard(&round)));
        if (round.settled >= size || now >= star->deadline)
            break;
        tell_of_failure(&round);
        if (round.settled < size)
            await_news(&round);
    }
    /* The name is given up before anybody can go on, so that an id can be used again. */
    cq_close(&round.listener);
    while (round.callers > 0)
        cq_close(&round.caller[--round.callers]);

    for (int rank = 1; round.verdict.status == CLIQ_OK && rank < size; rank++) {
        const cliq_status sent = send_report(star->link[rank], &round.verdict, *fd);
        if (sent != CLIQ_OK && sent != CLIQ_ERR_PEER) /* a death shows in the next step */
            decide(&round, CQ_FAIL(CLIQ_ERR_SYSTEM, "rank %d: %s", name_of(star->seat, 0), cq_error()));
    }
    tell_of_failure(&round);
    return status_of(&round.verdict);
}

/* ---- The other ranks ---- */

/* CLIQ_PENDING if the hub hung up. */
static cliq_status follow_round(struct cq_star *star, const struct report *own, int *fd) {
    const uint64_t deadline = star->deadline == CQ_NEVER ? CQ_NEVER : star->deadline + HUB_GRACE;
    /* If this finds a hang-up, the hub's verdict may still be there to read. */
    const cliq_status sent = send_report(star->link[0], own, CQ_NO_FD);
    if (sent != CLIQ_OK && sent != CLIQ_ERR_PEER)
        return sent;
    for (;;) {
        const uint64_t now = cq_now();
        struct report verdict;
        const cliq_status received = receive_report(star, star->link[0], &verdict, fd);
        if (received == CLIQ_OK)
            return status_of(&verdict);
        if (received != CLIQ_PENDING)
            return received == CLIQ_ERR_PEER ? CLIQ_PENDING : received;
        if (now >= deadline)
            return fail_missing(star->seat, cq_rank_bit(0));
        await_input(&(struct pollfd){star->link[0], POLLIN, 0}, 1, deadline);
    }
}

static cliq_status call_hub(struct cq_star *star, const struct cq_socket_name *hub, cliq_status own,
                            int *fd) {
    struct report hello = make_report(star, own);
    const uint64_t start = cq_now();
    uint64_t next_probe = start + PROBE_PERIOD;
    bool was_dropped = false;
    for (;;) {
        const uint64_t now = cq_now();
        cliq_status status = cq_socket_connect(hub, &star->link[0]);
        if (status == CLIQ_OK) {
            hello.time_left = cq_time_left(star->deadline);
            if ((status = follow_round(star, &hello, fd)) != CLIQ_PENDING && status != TOO_EARLY)
                return status;
            cq_close(&star->link[0]);
            was_dropped = hello.failed_tries == 0; /* else it may have been the last try's hub, closing */
        } else if (status != CLIQ_PENDING) {
            return status;
        } else if (was_dropped || now >= next_probe) {
            if ((status = was_dropped ? fail_gone(star->seat, 0) : check_absentee(star->seat, 0)) != CLIQ_OK)
                return own != CLIQ_OK ? status_of(&hello) : status;
        }
        if (now >= star->deadline)
            return own != CLIQ_OK ? status_of(&hello) : fail_missing(star->seat, cq_rank_bit(0));
        if (now >= next_probe)
            next_probe = now + PROBE_PERIOD;
        cq_nap(cq_min((now - start) / 16 + 20 * CQ_MICROSECOND, 10 * CQ_MILLISECOND));
    }
}

static cliq_status first_round(struct cq_star *star, const struct cq_seat *seat, cliq_status own, int *fd) {
    *star = (struct cq_star){.seat = seat, .deadline = cq_deadline(seat->timeout)};
    for (int rank = 0; rank < CQ_MAX_RANKS; rank++)
        star->link[rank] = CQ_NO_FD;

    const struct cq_socket_name hub = cq_socket_name(seat->id.name, "hub");
    if (seat->rank != 0)
        return call_hub(star, &hub, own, fd);

    int listener = CQ_NO_FD;
    const cliq_status listening = seat->size > 1 ? cq_socket_listen(&hub, &listener) : CLIQ_OK;
    if (listening == CLIQ_PENDING) /* a second rank 0, which the first one will report to all */
        return call_hub(star, &hub, own, NULL);
    CQ_TRY(listening);
    star->is_hub = true;
    return lead_round(star, listener, own, fd);
}

cliq_status cq_star_open(struct cq_star *star, const struct cq_seat *seat, cliq_status own, int *fd) {
    if (memcmp(history.name, seat->id.name, sizeof history.name) != 0)
        history.failed_tries = 0;
    memcpy(history.name, seat->id.name, sizeof history.name);
    const cliq_status verdict = first_round(star, seat, own, fd);
    history.failed_tries = verdict == CLIQ_OK ? 0 : history.failed_tries + 1;
    return verdict;
}

cliq_status cq_star_agree(struct cq_star *star, cliq_status own) {
    star->deadline = cq_deadline(star->seat->timeout);
    if (star->is_hub)
        return lead_round(star, CQ_NO_FD, own, &(int){CQ_NO_FD});
    const struct report report = make_report(star, own);
    const cliq_status status = follow_round(star, &report, NULL);
    return status == CLIQ_PENDING ? fail_gone(star->seat, 0) : status;
}

void cq_star_close(struct cq_star *star) {
    for (int rank = 0; rank < CQ_MAX_RANKS; rank++)
        cq_close(&star->link[rank]);
}
