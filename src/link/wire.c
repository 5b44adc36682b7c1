/* The wire's life, its thread, and waiting on it. */
#include <errno.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

#include "base/thread.h"
#include "boot/exit.h"
#include "link/wire_parts.h"

/* For messages that wait in one rank's heap, from all its peers. */
#define HEAP_BUDGET (16 * CQ_MIB)
#define SWEEP_PERIOD (50 * CQ_MILLISECOND)
/* While other threads keep waiting on the wire, its own looks only this often. */
#define REST CQ_MILLISECOND
#define FAREWELL_TIME (5 * CQ_SECOND)

static void wait_for(struct cq_wire *wire, pthread_cond_t *condition, uint64_t span) {
    const struct timespec until = cq_timespec(cq_deadline(span));
    pthread_cond_clockwait(condition, &wire->lock, CLOCK_MONOTONIC, &until);
}

/* ---- The wire's own thread ---- */

/* Returns the time until the next redial. */
static uint64_t redial(struct cq_wire *wire, uint64_t now) {
    uint64_t next = CQ_NEVER;
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        cq_wire_redial(wire, peer, now);
        next = cq_min(next, cq_wire_redial_time(peer));
    }
    return cq_time_left(next);
}

static bool is_needed(const struct cq_wire *wire) {
    return wire->spinners == 0 && (wire->sleepers || wire->in_background);
}

/* Only this thread takes the adapters' events, so none can pass it by. */
static void await_news(struct cq_wire *wire, uint64_t span) {
    struct pollfd watched[2 + CQ_MOST_RAILS] = {{wire->bell, POLLIN, 0}, {wire->epoll, POLLIN, 0}};
    for (int i = 0; i < wire->adapters->count; i++)
        watched[2 + i] = (struct pollfd){wire->adapters->event_fd[i], POLLIN, 0};
    cq_wire_arm_rails(wire);
    cq_wire_note_sleep(wire, true);
    const struct timespec length = cq_timespec(cq_wire_poll_lines(wire) ? 0 : span);
    pthread_mutex_unlock(&wire->lock);
    if (ppoll(watched, 2 + (nfds_t)wire->adapters->count, &length, NULL) > 0 && watched[0].revents)
        eventfd_read(wire->bell, &(eventfd_t){0});
    cq_wire_note_sleep(wire, false);
    pthread_mutex_lock(&wire->lock);
    cq_adapters_take_events(wire->adapters);
}

static void leave(struct cq_wire *wire, bool was_freed);

static void *tend(void *argument) {
    struct cq_wire *wire = argument;
    uint64_t waits_seen = 0;
    uint64_t next_sweep = 0;
    int absent_seen = 0;
    pthread_mutex_lock(&wire->lock);
    while (!wire->is_closed) {
        const bool keeps_out = wire->spinners || (!is_needed(wire) && wire->waits != waits_seen);
        waits_seen = wire->waits;
        cq_wire_serve(wire);
        const uint64_t now = cq_now();
        if (now >= next_sweep || wire->absent != absent_seen) {
            absent_seen = wire->absent;
            next_sweep = now + SWEEP_PERIOD;
            cq_wire_sweep(wire, now);
        }
        /* The communicator is being freed, and first awaits its streams, which may await an access. */
        if (cq_member(wire->group, wire->group->rank)->has_left) {
            leave(wire, true);
            break;
        }
        const uint64_t span = cq_min(redial(wire, now), cq_time_left(next_sweep));
        cq_wire_heed_fault(wire);
        if ((wire->is_thread_resting = keeps_out))
            wait_for(wire, &wire->thread_needed, REST);
        else
            await_news(wire, span);
        wire->is_thread_resting = false;
    }
    pthread_mutex_unlock(&wire->lock);
    return NULL;
}

static void call_thread(struct cq_wire *wire) {
    if (wire->is_thread_resting && is_needed(wire))
        pthread_cond_signal(&wire->thread_needed);
}

/* The keeper is roused by a fault that any rank of this host raises. */
static uint64_t pass_on_fault(void *context) {
    const struct cq_wire *wire = context;
    if (cq_fault(wire->group))
        eventfd_write(wire->bell, 1);
    return CQ_NEVER;
}

/* ---- Waiting. All under the lock. ---- */

static bool has_ended(const struct cq_transfer *transfer) {
    return !transfer || transfer->status != CLIQ_PENDING;
}

static bool is_over(struct cq_wire *wire, const struct cq_vigil *vigil) {
    if (vigil->check(wire, vigil))
        return true;
    cq_wire_heed_fault(wire);
    return (wire->has_failed || wire->is_closed) && vigil->check(wire, vigil);
}

/* One call serves the likeliest line in the time that it takes to ask which are ready. */
static bool poll_once(struct cq_wire *wire, const struct cq_vigil *vigil, unsigned turn) {
    struct cq_peer *peer = vigil->from >= 0 ? wire->peer[vigil->from] : NULL;
    const bool suffices = peer && peer->state == CQ_OPEN && has_ended(vigil->transfer[0]) && turn % 16 != 15;
    if (!suffices)
        return cq_wire_serve(wire);
    return peer->rails || peer->pipes.in ? cq_wire_poll_line(wire, peer) : cq_wire_read_socket(wire, peer);
}

static bool spin(struct cq_wire *wire, const struct cq_vigil *vigil, uint64_t deadline) {
    const struct cq_patience *patience = &wire->group->patience;
    uint64_t moved_at = cq_now();
    bool has_come = false;
    wire->spinners++;
    for (unsigned turn = deadline > moved_at ? 0 : 15;; turn++) {
        const bool moved = poll_once(wire, vigil, turn);
        const uint64_t now = cq_now();
        moved_at = moved ? now : moved_at;
        if ((has_come = is_over(wire, vigil)) || now >= deadline || now - moved_at > patience->yield_until)
            break;
        pthread_mutex_unlock(&wire->lock);
        if (!moved && now - moved_at >= patience->spin_until)
            sched_yield();
        pthread_mutex_lock(&wire->lock);
    }
    wire->spinners--;
    return has_come;
}

bool cq_wire_keep_vigil(struct cq_wire *wire, const struct cq_vigil *vigil, uint64_t span) {
    const uint64_t deadline = cq_deadline(span);
    wire->waits++;
    bool has_come = is_over(wire, vigil) || spin(wire, vigil, deadline);
    if (!has_come) {
        wire->sleepers++;
        for (; !has_come && cq_now() < deadline; has_come = is_over(wire, vigil)) {
            call_thread(wire);
            wait_for(wire, &wire->changed, cq_min(cq_time_left(deadline), 10 * SWEEP_PERIOD));
        }
        wire->sleepers--;
    }
    call_thread(wire);
    return has_come;
}

/* ---- The program's messages ---- */

cliq_status cq_wire_check_open(struct cq_wire *wire) {
    if (wire->is_closed)
        return CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator is being freed");
    return cq_fault_check(wire->group);
}

static bool check_transfer(struct cq_wire *wire, const struct cq_vigil *vigil) {
    if (wire->absent && !has_ended(vigil->transfer[1]))
        cq_wire_sweep(wire, cq_now());
    return has_ended(vigil->transfer[1]);
}

static bool await_transfer(struct cq_wire *wire, struct cq_transfer *transfer, uint64_t span) {
    const struct cq_peer *peer = transfer->peer >= 0 ? wire->peer[transfer->peer] : NULL;
    const int from = peer && !peer->outgoing.first ? peer->rank : CLIQ_ANY_SOURCE;
    transfer->is_awaited = span == CQ_NEVER;
    const bool is_done =
        cq_wire_keep_vigil(wire, &(struct cq_vigil){check_transfer, {NULL, transfer}, from}, span);
    transfer->is_awaited = false;
    return is_done;
}

static cliq_status start(struct cq_wire *wire, struct cq_transfer *transfer, bool is_send,
                         cliq_message *claimed) {
    const bool is_background = transfer->on_done;
    pthread_mutex_lock(&wire->lock);
    cliq_status status = cq_wire_check_open(wire);
    if (status == CLIQ_OK)
        status = cq_matching_check_claim(&wire->matching[0], claimed);
    if (status == CLIQ_OK) {
        transfer->status = CLIQ_PENDING;
        wire->in_background += is_background;
        is_send ? cq_wire_start_send(wire, transfer, false)
                : cq_wire_start_receive(wire, transfer, false, claimed);
        call_thread(wire);
    }
    if (status == CLIQ_OK && !is_background) {
        await_transfer(wire, transfer, CQ_NEVER);
        status = cq_transfer_outcome(wire->group, wire->is_closed, transfer);
    }
    pthread_mutex_unlock(&wire->lock);
    return status;
}

cliq_status cq_wire_send(struct cq_wire *wire, struct cq_transfer *transfer) {
    return start(wire, transfer, true, NULL);
}

cliq_status cq_wire_receive(struct cq_wire *wire, struct cq_transfer *transfer, cliq_message *claimed) {
    return start(wire, transfer, false, claimed);
}

cliq_status cq_wire_access(struct cq_wire *wire, struct cq_access *access) {
    const bool is_background = access->transfer.on_done;
    pthread_mutex_lock(&wire->lock);
    cliq_status status = cq_wire_check_open(wire);
    if (status == CLIQ_OK) {
        cq_wire_start_access(wire, access);
        call_thread(wire);
    }
    if (status == CLIQ_OK && !is_background) {
        await_transfer(wire, &access->transfer, CQ_NEVER);
        status = cq_transfer_outcome(wire->group, wire->is_closed, &access->transfer);
    }
    pthread_mutex_unlock(&wire->lock);
    return status;
}

bool cq_wire_await(struct cq_wire *wire, struct cq_transfer *transfer, uint64_t span) {
    pthread_mutex_lock(&wire->lock);
    const bool is_done = await_transfer(wire, transfer, span);
    pthread_mutex_unlock(&wire->lock);
    return is_done;
}

void cq_wire_cancel(struct cq_wire *wire, struct cq_transfer *transfer) {
    pthread_mutex_lock(&wire->lock);
    if (cq_take_entry(&wire->matching[0].posted, transfer))
        cq_wire_finish(wire, transfer, CLIQ_ERR_CANCELLED);
    pthread_mutex_unlock(&wire->lock);
}

static bool check_probe(struct cq_wire *wire, const struct cq_vigil *vigil) {
    return cq_wire_check_open(wire) != CLIQ_OK ||
           cq_find_unexpected(&wire->matching[0], vigil->from, vigil->tag, false) ||
           !cq_wire_check_source(wire, vigil->from, vigil->is_patient, "probe");
}

cliq_status cq_wire_probe(struct cq_wire *wire, int from, int tag, uint64_t span, cliq_envelope *envelope,
                          cliq_message **claimed) {
    pthread_mutex_lock(&wire->lock);
    if (from != CLIQ_ANY_SOURCE && !wire->is_closed)
        cq_wire_peer(wire, from);
    cq_wire_keep_vigil(wire, &(struct cq_vigil){check_probe, {NULL}, from, tag, span != CQ_NEVER}, span);
    const cliq_status status = cq_wire_check_open(wire);
    cliq_message *message =
        status == CLIQ_OK ? cq_matching_find(&wire->matching[0], from, tag, claimed) : NULL;
    if (message && envelope)
        *envelope = message->envelope;
    if (message && claimed)
        *claimed = message;
    pthread_mutex_unlock(&wire->lock);
    return status == CLIQ_OK && !message ? CLIQ_PENDING : status;
}

/* ---- The collectives' ---- */

cliq_status cq_wire_begin_call(struct cq_wire *wire, struct cq_signature call) {
    pthread_mutex_lock(&wire->lock);
    wire->calls[++wire->call_number % CQ_CALLS_REMEMBERED] = call;
    for (const struct cq_node *node = wire->matching[1].unexpected.first; node; node = node->next) {
        const cliq_message *early = (const cliq_message *)node;
        cq_wire_compare_call(wire, early->envelope.source, early->envelope.tag, early->call);
    }
    const cliq_status status = cq_wire_check_open(wire);
    pthread_mutex_unlock(&wire->lock);
    return status;
}

static bool check_exchange(struct cq_wire *wire, const struct cq_vigil *vigil) {
    for (int i = 0; wire->absent && i < 2; i++) {
        if (vigil->transfer[i] && !has_ended(vigil->transfer[i]))
            cq_wire_check_source(wire, vigil->transfer[i]->peer, false, cq_wire_call_phrase(wire).text);
    }
    return has_ended(vigil->transfer[0]) && has_ended(vigil->transfer[1]);
}

/* Ranks that disagree may each be waiting for a piece that the other never sends, so those that wait long say
 * what they are in. */
static void await_exchange(struct cq_wire *wire, const struct cq_vigil *vigil) {
    const uint64_t deadline = cq_deadline(wire->group->seat.timeout);
    const struct cq_frame reminder = {CQ_STILL_IN, .tag = cq_call_tag(wire->call_number),
                                      .call = wire->calls[wire->call_number % CQ_CALLS_REMEMBERED]};
    for (uint64_t pause = 20 * CQ_MILLISECOND;
         !cq_wire_keep_vigil(wire, vigil, cq_min(pause, cq_time_left(deadline)));
         pause = cq_min(2 * pause, CQ_SECOND)) {
        const int late = vigil->transfer[!has_ended(vigil->transfer[1])]->peer;
        if (cq_now() >= deadline)
            cq_raise_named_late(wire->group, late, cq_phrase("rank %d", late).text,
                                cq_wire_call_phrase(wire).text);
        else if (wire->peer[late] && !wire->peer[late]->outgoing.first)
            cq_wire_post(wire, wire->peer[late], reminder, NULL, NULL);
    }
}

cliq_status cq_wire_exchange(struct cq_wire *wire, struct cq_transfer *send, struct cq_transfer *receive) {
    const struct cq_vigil vigil = {
        check_exchange, {send, receive}, receive ? receive->peer : CLIQ_ANY_SOURCE};
    pthread_mutex_lock(&wire->lock);
    cliq_status status = cq_wire_check_open(wire);
    for (int i = 1; status == CLIQ_OK && i >= 0; i--) {
        struct cq_transfer *transfer = vigil.transfer[i];
        if (!transfer)
            continue;
        transfer->tag = cq_call_tag(wire->call_number);
        transfer->status = CLIQ_PENDING;
        transfer == send ? cq_wire_start_send(wire, send, true)
                         : cq_wire_start_receive(wire, receive, true, NULL);
    }
    if (status == CLIQ_OK)
        await_exchange(wire, &vigil);
    for (int i = 0; status == CLIQ_OK && i < 2; i++) {
        if (vigil.transfer[i] && vigil.transfer[i]->status != CLIQ_ERR_TRUNCATED)
            status = cq_transfer_outcome(wire->group, wire->is_closed, vigil.transfer[i]);
    }
    pthread_mutex_unlock(&wire->lock);
    return status;
}

/* ---- Coming and going ---- */

/* Closing a socket while the peer is sending resets it, which drops what has yet to reach the peer's host. */
static bool has_delivered_to(const struct cq_peer *peer) {
    int unacknowledged = 0;
    if (peer->pipes.out)
        return !peer->outgoing.first;
    if (peer->rails)
        return cq_wire_settle_rails(peer) &&
               (!peer->outgoing.first || cq_rail_status(peer->rail[0]) != CLIQ_OK);
    return peer->cannot_write || (!peer->outgoing.first && (ioctl(peer->fd, SIOCOUTQ, &unacknowledged) != 0 ||
                                                            unacknowledged <= (int)sizeof(struct cq_frame)));
}

static bool has_delivered(const struct cq_wire *wire) {
    bool has_all = true;
    for (const struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
        /* A peer that has been greeted may take the line to be open, and its closing for a crash. */
        has_all &= peer->state != CQ_GREETING &&
                   (peer->fd == CQ_NO_FD || peer->state != CQ_OPEN || has_delivered_to(peer));
    }
    return has_all;
}

static void leave(struct cq_wire *wire, bool was_freed) {
    if (!wire->is_closed) {
        cq_wire_heed_fault(wire);
        wire->is_closed = true;
        wire->was_freed = was_freed;
        if (!wire->has_failed)
            cq_wire_fail_all(wire, CLIQ_ERR_CANCELLED);
        cq_wire_tell_all(wire, (struct cq_frame){CQ_FAREWELL, .tag = was_freed}, NULL);
        for (const uint64_t deadline = cq_deadline(FAREWELL_TIME);
             !has_delivered(wire) && cq_now() < deadline;) {
            if (!cq_wire_serve(wire))
                cq_nap(100 * CQ_MICROSECOND);
        }
        for (struct cq_peer *peer = wire->peers; peer; peer = peer->next) {
            if (wire->has_failed)
                cq_wire_check_rails(wire, peer, cq_now());
            cq_wire_hang_up(wire, peer);
        }
    }
}

static void lock_and_leave(struct cq_wire *wire, bool was_freed) {
    pthread_mutex_lock(&wire->lock);
    leave(wire, was_freed);
    pthread_cond_signal(&wire->thread_needed);
    pthread_mutex_unlock(&wire->lock);
}

static void sign_off(void *wire) {
    lock_and_leave(wire, false);
}

static cliq_status set_up(struct cq_wire *wire) {
    wire->peer = (struct cq_peer **)calloc((size_t)wire->size, sizeof *wire->peer);
    wire->presence = calloc((size_t)wire->size, sizeof *wire->presence);
    wire->heard = calloc((size_t)wire->size, sizeof *wire->heard);
    if (!wire->peer || !wire->presence || !wire->heard)
        return cq_fail_memory("a communicator");
    if ((wire->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (wire->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return cq_fail_system(errno, "make a descriptor");
    if (wire->rank > 0)
        cq_wire_peer(wire, (wire->rank - 1) / 2);
    CQ_TRY(cq_thread_start("cliq-wire", tend, wire, &wire->thread));
    wire->has_thread = true;
    cq_port_add_user(wire->port, &wire->port_user);
    cq_keeper_assign(wire->group, &wire->chore);
    if (wire->size > wire->group->size)
        wire->group->examiner = &wire->examiner;
    cq_exit_sign_off(wire->group, sign_off, wire);
    return CLIQ_OK;
}

cliq_status cq_wire_create(struct cq_group *group, const struct cq_id *id, int rank, int size,
                           struct cq_wire_means means, struct cq_wire **result) {
    struct cq_wire *wire = malloc(sizeof *wire);
    if (!wire)
        return cq_fail_memory("a communicator");
    const size_t credit =
        cq_min(cq_max(HEAP_BUDGET / (size_t)size, 64 * CQ_KIB), 4 * (size_t)CQ_LONGEST_FRAME);
    *wire = (struct cq_wire){group,
                             *id,
                             rank,
                             size,
                             means.cards,
                             means.port,
                             means.adapters,
                             means.pipes,
                             {.answer = cq_wire_answer, wire},
                             {pass_on_fault, wire},
                             {cq_wire_examine, wire},
                             credit,
                             credit / 4,
                             PTHREAD_MUTEX_INITIALIZER,
                             .first_crashed = -1,
                             .epoll = CQ_NO_FD,
                             .bell = CQ_NO_FD,
                             .changed = PTHREAD_COND_INITIALIZER,
                             .thread_needed = PTHREAD_COND_INITIALIZER};
    memcpy(wire->port_user.name, id->name, sizeof id->name);
    *result = wire;
    return set_up(wire);
}

static bool check_tree(struct cq_wire *wire, const struct cq_vigil *vigil) {
    (void)vigil;
    const int neighbours[] = {(wire->rank - 1) / 2, 2 * wire->rank + 1, 2 * wire->rank + 2};
    for (size_t i = 0; i < CQ_COUNT_OF(neighbours); i++) {
        const struct cq_peer *peer = neighbours[i] < wire->size ? cq_wire_peer(wire, neighbours[i]) : NULL;
        if (peer && peer->state != CQ_OPEN && peer->state != CQ_MISSING && peer->state != CQ_ENDED)
            return false;
    }
    return true;
}

void cq_wire_end_set_up(struct cq_wire *wire) {
    pthread_mutex_lock(&wire->lock);
    const bool has_failed = cq_fault(wire->group);
    wire->is_set_up = !has_failed;
    if (wire->has_thread)
        cq_wire_keep_vigil(wire, &(struct cq_vigil){check_tree, .from = CLIQ_ANY_SOURCE},
                           has_failed ? FAREWELL_TIME : wire->group->seat.timeout);
    wire->is_set_up = true;
    pthread_mutex_unlock(&wire->lock);
}

void cq_wire_close(struct cq_wire *wire) {
    cq_exit_sign_off(wire->group, NULL, NULL);
    cq_port_remove_user(wire->port, &wire->port_user);
    lock_and_leave(wire, true);
    if (!wire->has_thread)
        return;
    eventfd_write(wire->bell, 1);
    pthread_join(wire->thread, NULL);
    wire->has_thread = false;
}

void cq_wire_destroy(struct cq_wire *wire) {
    if (!wire)
        return;
    for (struct cq_peer *peer; (peer = wire->peers); free(peer)) {
        wire->peers = peer->next;
        while (peer->outgoing.first)
            free(cq_take_first(&peer->outgoing));
    }
    while (wire->notices.first)
        free(cq_take_first(&wire->notices));
    cq_close(&wire->epoll);
    cq_close(&wire->bell);
    free((void *)wire->peer);
    free(wire->presence);
    free(wire->heard);
    free(wire);
}
