/* A rank's side of the desk. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/machine.h"
#include "boot/desk.h"

enum { MOST_TRIES = 32, MOST_MISSES = 5 };

/* How long an address gets to answer before it is tried afresh. */
#define ANSWER_TIME (2 * CQ_SECOND)
/* How far a rank outwaits its deadline, so as to hear from the desk who was missing. */
#define DESK_GRACE CQ_SECOND

static bool is_the_desk(const struct cq_seat *seat, int connection, uint64_t deadline) {
    unsigned char name[sizeof seat->id.name];
    return cq_net_read(connection, name, sizeof name, deadline) &&
           memcmp(name, seat->id.name, sizeof name) == 0;
}

/* Hosts may have an address in common, such as a container bridge's, so this host's own refusal counts only
 * if all addresses are its own. `refusals` has a bit for each. */
static bool is_refused(const struct cq_venue *venue, uint32_t refusals) {
    struct cq_ip own[MOST_TRIES];
    size_t count = 0;
    if (refusals == (UINT32_C(1) << venue->addresses) - 1)
        return true;
    if (!refusals || cq_own_addresses(own, MOST_TRIES, &count) != CLIQ_OK)
        return false;
    for (int address = 0; address < venue->addresses; address++) {
        for (size_t i = 0; i < count; i++)
            refusals &= ~((uint32_t)(memcmp(&own[i], &venue->ip[address], sizeof *own) == 0) << address);
    }
    return refusals;
}

/* Tries every address and port at once, since some may swallow the call. The token goes only to one that has
 * greeted with the job's name. */
static int find_desk(const struct cq_seat *seat, uint64_t deadline, uint32_t *refusals) {
    const struct cq_venue *venue = &seat->venue;
    struct pollfd tries[MOST_TRIES];
    const size_t count = cq_min((size_t)venue->addresses * venue->ports, MOST_TRIES);
    size_t open = 0;
    for (size_t i = 0; i < count; i++) {
        const struct cq_endpoint endpoint = {venue->ip[i % venue->addresses],
                                             (uint16_t)(venue->first_port + i / venue->addresses)};
        tries[i].events = POLLIN;
        const int error = cq_net_dial(endpoint, &tries[i].fd);
        open += !error;
        *refusals |= (uint32_t)(error == ECONNREFUSED) << i;
    }
    int found = CQ_NO_FD;
    deadline = cq_min(deadline, cq_deadline(ANSWER_TIME));
    while (found == CQ_NO_FD && open > 0 && cq_now() < deadline) {
        const struct timespec span = cq_timespec(cq_time_left(deadline));
        const bool has_news = ppoll(tries, count, &span, NULL) > 0;
        for (size_t i = 0; has_news && found == CQ_NO_FD && i < count; i++) {
            if (!tries[i].revents)
                continue;
            *refusals |= (uint32_t)(cq_net_outcome(tries[i].fd) == ECONNREFUSED) << i;
            if (is_the_desk(seat, tries[i].fd, cq_min(deadline, cq_deadline(ANSWER_TIME / 20)))) {
                found = tries[i].fd;
                tries[i].fd = CQ_NO_FD;
            }
            cq_close(&tries[i].fd);
            open--;
        }
    }
    for (size_t i = 0; i < count; i++)
        cq_close(&tries[i].fd);
    return found;
}

/* CLIQ_PENDING to call again. */
static cliq_status talk(int connection, const struct cq_desk_hello *hello, struct cq_card *cards,
                        uint64_t deadline) {
    struct cq_desk_reply reply;
    deadline = deadline == CQ_NEVER ? CQ_NEVER : deadline + DESK_GRACE;
    if (!cq_net_write(connection, hello, sizeof *hello, deadline) ||
        !cq_net_read(connection, &reply, sizeof reply, deadline) || reply.status == CLIQ_PENDING)
        return CLIQ_PENDING;
    if (reply.status != CLIQ_OK || hello->status != CLIQ_OK)
        return CQ_FAIL(cq_known_error(reply.status), "%.*s", (int)sizeof reply.message - 1, reply.message);
    return cq_net_read(connection, cards, (size_t)hello->size * sizeof *cards, deadline) ? CLIQ_OK
                                                                                         : CLIQ_PENDING;
}

static cliq_status fill_card(struct cq_desk_hello *hello) {
    CQ_TRY(cq_random_bytes(&hello->visit, sizeof hello->visit));
    hello->card.host = cq_host_key();
    hello->card.is_chosen = cq_setting_text(CQ_SET_INTERFACE) != NULL;
    return hello->card.is_chosen ? cq_own_addresses(&hello->card.endpoint.ip, 1, &(size_t){0}) : CLIQ_OK;
}

cliq_status cq_desk_visit(const struct cq_seat *seat, cliq_status own, uint16_t port, struct cq_card *cards) {
    struct cq_desk_hello hello = {{seat->id.token, CQ_PROTOCOL_VERSION},
                                  seat->rank,
                                  seat->size,
                                  (int32_t)own,
                                  .card.endpoint.port = port,
                                  .settings = seat->settings};
    if (own != CLIQ_OK)
        snprintf(hello.message, sizeof hello.message, "%s", cq_error());
    const cliq_status filled = fill_card(&hello);
    hello.visit |= 1;
    if (own == CLIQ_OK && (hello.status = (int32_t)(own = filled)) != CLIQ_OK)
        snprintf(hello.message, sizeof hello.message, "%s", cq_error());

    const uint64_t start = cq_now();
    const uint64_t deadline = cq_deadline(seat->timeout);
    bool was_found = false;
    int misses = 0; /* in a row */
    do {
        uint32_t refusals = 0;
        int connection = find_desk(seat, deadline == CQ_NEVER ? CQ_NEVER : deadline + DESK_GRACE, &refusals);
        cliq_status status = CLIQ_PENDING;
        /* A desk with one port was open before its address was given out. */
        const bool is_missed = connection == CQ_NO_FD &&
                               (was_found || (seat->venue.ports == 1 && is_refused(&seat->venue, refusals)));
        misses = is_missed ? misses + 1 : 0;
        if (misses > MOST_MISSES && own == CLIQ_OK)
            return CQ_FAIL(
                CLIQ_ERR_PEER,
                "the process that kept the rendezvous ended before set-up was complete%s; see its output",
                was_found ? "" : " (or the id has served already, or a firewall refuses)");
        if (misses > MOST_MISSES)
            break;
        if (connection != CQ_NO_FD) {
            was_found = true;
            hello.time_left = cq_time_left(deadline);
            /* The address that reached the desk is the one that others can reach. */
            if (hello.card.is_chosen || cq_net_own_ip(connection, &hello.card.endpoint.ip) == CLIQ_OK)
                status = talk(connection, &hello, cards, deadline);
        }
        cq_close(&connection);
        if (status != CLIQ_PENDING)
            return status;
        cq_nap(cq_min((cq_now() - start) / 4 + CQ_MILLISECOND, CQ_SECOND));
    } while (cq_now() < deadline);

    if (own != CLIQ_OK)
        return CQ_FAIL(own, "rank %d: %s", seat->rank, hello.message);
    const struct cq_phrase where =
        cq_endpoint_phrase((struct cq_endpoint){seat->venue.ip[0], seat->venue.first_port});
    return CQ_FAIL(CLIQ_ERR_TIMEOUT,
                   was_found ? "the first host, at %s, did not admit rank %d in time; all ranks need the "
                               "same id or CLIQ_TOKEN"
                             : "the first host, at %s, did not answer rank %d in time; see its output, and "
                               "check routes, firewalls and CLIQ_INTERFACE",
                   where.text, seat->rank);
}
