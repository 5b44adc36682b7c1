/* Waiting for messages, in callers' threads and in the courier; and noticing when that is in vain. */
#include "link/messages.h"

#include <stdlib.h>

#include "base/shared.h"
#include "base/thread.h"
#include "boot/meet.h"
#include "link/protocol.h"
#include "link/wire.h"
#include "memory/region.h"

/* For one rank's incoming messages: in rings, and waiting in its heap. */
#define RING_BUDGET (2 * CQ_MIB)
#define HEAP_BUDGET (3 * CQ_MIB)

/* ---- Set-up ---- */

static struct cq_ring ring_at(const struct cq_messages *messages, int from, int to, size_t data_bytes) {
    char *start = messages->memory + (size_t)(to * messages->group->size + from) * messages->ring_bytes;
    return (struct cq_ring){.data = start,
                            .data_bytes = data_bytes,
                            .stream = messages->stream,
                            .cells = (struct cq_cell *)(start + data_bytes),
                            .cell_count = data_bytes / 4 / sizeof(struct cq_cell),
                            .read = (struct cq_ring_progress *)(start + data_bytes + data_bytes / 4)};
}

static size_t memory_bytes(const struct cq_messages *messages) {
    return (size_t)messages->group->size * (size_t)messages->group->size * messages->ring_bytes;
}

static cliq_status open_channels(struct cq_messages *messages, size_t data_bytes) {
    const struct cq_group *group = messages->group;
    void *memory;
    CQ_TRY(cq_shared_map(messages->fd, memory_bytes(messages), &memory));
    messages->memory = memory;
    if (!(messages->channels = calloc((size_t)group->size, sizeof *messages->channels)))
        return cq_fail_memory("a communicator");
    for (int rank = 0; rank < group->size; rank++) {
        messages->channels[rank].out = ring_at(messages, group->rank, rank, data_bytes);
        messages->channels[rank].in = ring_at(messages, rank, group->rank, data_bytes);
    }
    return CLIQ_OK;
}

cliq_status cq_messages_create(struct cq_messages *messages, struct cq_mailbox *mailbox,
                               const struct cq_remote *remote, cq_copy_fn *stream, size_t stream_from) {
    struct cq_group *group = mailbox->group;
    const size_t size = (size_t)group->size;
    size_t data_bytes = 256 * CQ_KIB;
    while (data_bytes * size > RING_BUDGET)
        data_bytes /= 2;
    *messages = (struct cq_messages){
        .group = group,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .courier_needed = PTHREAD_COND_INITIALIZER,
        .fd = CQ_NO_FD,
        .ring_bytes = cq_round_up(data_bytes + data_bytes / 4 + sizeof(struct cq_ring_progress), 4 * CQ_KIB),
        .credit = HEAP_BUDGET / size,
        .eager_most = data_bytes / 2,
        .stream = stream,
        .stream_from = stream_from,
        .remote = remote,
        .lends = remote->is_usable && cq_is_crowded(group, group->rank),
    };
    cliq_status own = CLIQ_OK;
    CQ_TRY(cq_share_memory(mailbox, "cliq-messages", memory_bytes(messages), &own, &messages->fd));
    return cq_agree(group, own == CLIQ_OK ? open_channels(messages, data_bytes) : own);
}

static cq_bell *own_bell(const struct cq_messages *messages) {
    return &cq_member(messages->group, messages->group->rank)->bell;
}

void cq_messages_close(struct cq_messages *messages) {
    if (messages->wire)
        cq_wire_close(messages->wire);
    if (!messages->channels)
        return;
    pthread_mutex_lock(&messages->lock);
    messages->is_closed = true;
    cq_protocol_fail_all(messages,
                         cq_fault(messages->group) ? cq_fault(messages->group)->status : CLIQ_ERR_CANCELLED);
    pthread_cond_signal(&messages->courier_needed);
    pthread_mutex_unlock(&messages->lock);
    cq_bell_ring(own_bell(messages));
    if (messages->has_courier)
        pthread_join(messages->courier, NULL);
}

void cq_messages_destroy(struct cq_messages *messages) {
    cq_wire_destroy(messages->wire);
    if (!messages->group || messages->wire)
        return;
    cq_shared_unmap(messages->memory, memory_bytes(messages));
    cq_close(&messages->fd);
    free(messages->channels);
}

/* ---- Waiting in vain. All under the lock. ---- */

struct absence {
    cq_ranks gone;
    cq_ranks crashed;
};

static struct absence take_absence(const struct cq_group *group) {
    struct absence absence = {0, 0};
    for (int rank = 0; rank < group->size; rank++) {
        if (CQ_UNLIKELY(rank != group->rank && cq_is_gone(group, rank))) {
            absence.gone |= cq_rank_bit(rank);
            absence.crashed |= cq_has_crashed(group, rank) ? cq_rank_bit(rank) : 0;
        }
    }
    return absence;
}

/* The rank whose absence dooms a receive, or CQ_NOBODY. One from any source may have needed any rank that
 * crashed, but misses those that ended well only when no other is left. */
static int find_deserter(const struct cq_group *group, struct absence absence, int from, bool is_patient) {
    const cq_ranks others = cq_all_ranks(group->size) & ~cq_rank_bit(group->rank);
    const cq_ranks sources = from == CLIQ_ANY_SOURCE ? others : cq_rank_bit(from);
    if (sources & absence.crashed)
        return cq_lowest_rank(sources & absence.crashed);
    return !is_patient && sources && !(sources & ~absence.gone) ? cq_lowest_rank(sources) : CQ_NOBODY;
}

static void blame_the_absent(struct cq_messages *messages, struct absence absence) {
    struct cq_group *group = messages->group;
    for (cq_ranks left = absence.gone; left; left &= left - 1) {
        const struct cq_channel *channel = &messages->channels[cq_lowest_rank(left)];
        if (channel->to_write.first || channel->offered.first)
            cq_raise_gone(group, cq_lowest_rank(left), "send");
        if (channel->to_accept.first || channel->accepted.first || channel->filling)
            cq_raise_gone(group, cq_lowest_rank(left), "recv");
    }
    const uint64_t now = cq_now();
    const bool is_patient = !messages->deserted_since || now - messages->deserted_since < CQ_DESERTION_GRACE;
    bool is_deserted = false;
    for (const struct cq_node *node = messages->matching.posted.first; node; node = node->next) {
        const struct cq_transfer *receive = (const struct cq_transfer *)node;
        const int deserter = find_deserter(group, absence, receive->peer, is_patient && !receive->is_awaited);
        if (deserter != CQ_NOBODY)
            cq_raise_gone(group, deserter, "recv");
        is_deserted |= find_deserter(group, absence, receive->peer, false) != CQ_NOBODY;
    }
    if (!is_deserted || !messages->deserted_since)
        messages->deserted_since = is_deserted ? now : 0;
}

static void blame_the_slow(struct cq_messages *messages) {
    for (cq_ranks left = messages->connected; left; left &= left - 1) {
        struct cq_channel *channel = &messages->channels[cq_lowest_rank(left)];
        const struct cq_node *oldest =
            channel->offered.first ? channel->offered.first : channel->to_write.first;
        const struct cq_transfer *send = (const struct cq_transfer *)oldest;
        if (!send)
            continue;
        const uint64_t now = cq_now();
        if (!channel->blocked_since)
            channel->blocked_since = now;
        if (now - channel->blocked_since >= messages->group->seat.timeout)
            cq_raise_late(messages->group, left & -left,
                          cq_phrase("send(%zu bytes, tag %d)", send->bytes, send->tag).text);
    }
}

/* Returns whether anything moved. If not, `*absence` holds ranks from which nothing more can come. */
CQ_INLINE bool advance(struct cq_messages *messages, const struct cq_transfer *goal,
                       struct absence *absence) {
    if (CQ_LIKELY(!cq_fault(messages->group))) {
        if (cq_protocol_move(messages, goal))
            return true;
        if (goal && goal->status != CLIQ_PENDING) /* done by another thread, so nothing has been read */
            return false;
        /* What a rank wrote just before it went is looked for once more. */
        *absence = take_absence(messages->group);
        if (absence->gone && cq_protocol_move(messages, goal))
            return true;
        if (absence->gone)
            blame_the_absent(messages, *absence);
        blame_the_slow(messages);
    }
    const cliq_fault *fault = cq_fault(messages->group);
    if (fault)
        cq_protocol_fail_all(messages, fault->status);
    return false;
}

/* ---- Waiting ---- */

struct vigil {
    struct cq_messages *messages;
    struct cq_transfer *goal; /* or NULL for a probe, or for the courier */
    /* Called under the lock; CLIQ_PENDING unless the wait is over. */
    cliq_status (*check)(struct vigil *vigil, struct absence absence);
    cliq_status result;
    bool is_courier;
    bool is_over;
};

CQ_INLINE void call_courier(struct cq_messages *messages) {
    if (messages->in_background && messages->waiters == 0)
        pthread_cond_signal(&messages->courier_needed);
}

CQ_INLINE void end_vigil(struct vigil *vigil) {
    vigil->is_over = true;
    if (vigil->goal)
        vigil->goal->is_awaited = false;
    if (!vigil->is_courier) {
        vigil->messages->waiters--;
        call_courier(vigil->messages);
    }
}

/* CLIQ_OK if the wait is over or something moved, after which the caller starts to wait afresh. */
static cliq_status look(void *context) {
    struct vigil *vigil = context;
    struct cq_messages *messages = vigil->messages;
    struct absence absence = {0, 0};
    pthread_mutex_lock(&messages->lock);
    const bool moved = !messages->is_closed && advance(messages, vigil->goal, &absence);
    if ((vigil->result = vigil->check(vigil, moved ? (struct absence){0, 0} : absence)) != CLIQ_PENDING)
        end_vigil(vigil);
    const bool others_wait = messages->waiters > !(vigil->is_over || vigil->is_courier);
    pthread_mutex_unlock(&messages->lock);
    if (moved && others_wait) /* it may have been for them */
        cq_bell_ring(own_bell(messages));
    return moved || vigil->is_over ? CLIQ_OK : CLIQ_PENDING;
}

/* Spins without the lock or the clock until a cell comes, for a few microseconds at most. */
CQ_INLINE void await_cell(const struct cq_messages *messages) {
    const struct cq_group *group = messages->group;
    const _Atomic cq_ranks *senders = &cq_member(group, group->rank)->senders;
    for (unsigned spin = 0; spin < group->spins; spin++) {
        for (cq_ranks left = atomic_load_explicit(senders, memory_order_acquire); left; left &= left - 1) {
            if (cq_ring_peek(&messages->channels[cq_lowest_rank(left)].in))
                return;
        }
        cq_relax();
    }
}

/* Called under the lock, and returns without it. */
CQ_INLINE cliq_status keep_vigil(struct vigil *vigil, uint64_t span) {
    struct cq_messages *messages = vigil->messages;
    const bool expects_cell = span > 0 && !messages->writing;
    const uint64_t deadline = cq_deadline(span);
    messages->waiters += !vigil->is_courier;
    pthread_mutex_unlock(&messages->lock);

    if (expects_cell)
        await_cell(messages);
    while (cq_wait(own_bell(messages), &messages->group->patience, span, look, vigil) == CLIQ_OK &&
           !vigil->is_over) {
        /* Even a wait of no time reads on while there is something to read, but not without end. */
        if ((span = cq_time_left(deadline)) == 0 && cq_now() - deadline > 200 * CQ_MICROSECOND)
            break;
    }
    if (!vigil->is_over) {
        pthread_mutex_lock(&messages->lock);
        end_vigil(vigil);
        pthread_mutex_unlock(&messages->lock);
    }
    return vigil->result;
}

static cliq_status check_transfer(struct vigil *vigil, struct absence absence) {
    (void)absence;
    return vigil->goal->status;
}

/* Called under the lock, and returns without it. */
CQ_INLINE cliq_status await_transfer(struct cq_messages *messages, struct cq_transfer *transfer,
                                     uint64_t span) {
    const cliq_status status = transfer->status;
    if (status != CLIQ_PENDING) {
        pthread_mutex_unlock(&messages->lock);
        return status;
    }
    transfer->is_awaited = span == CQ_NEVER;
    return keep_vigil(&(struct vigil){messages, transfer, check_transfer}, span);
}

bool cq_transfer_await(struct cq_messages *messages, struct cq_transfer *transfer, uint64_t span) {
    if (messages->wire)
        return cq_wire_await(messages->wire, transfer, span);
    pthread_mutex_lock(&messages->lock);
    return await_transfer(messages, transfer, span) != CLIQ_PENDING;
}

void cq_transfer_cancel(struct cq_messages *messages, struct cq_transfer *transfer) {
    if (messages->wire) {
        cq_wire_cancel(messages->wire, transfer);
        return;
    }
    pthread_mutex_lock(&messages->lock);
    if (transfer->status == CLIQ_PENDING) {
        cq_protocol_cancel(messages, transfer);
        if (!messages->matching.posted.first)
            messages->deserted_since = 0;
        cq_bell_ring(own_bell(messages));
    }
    pthread_mutex_unlock(&messages->lock);
}

/* ---- The courier ---- */

static bool needs_courier(const struct cq_messages *messages) {
    return messages->in_background > 0 && messages->waiters == 0;
}

static cliq_status check_courier(struct vigil *vigil, struct absence absence) {
    (void)absence;
    return needs_courier(vigil->messages) ? CLIQ_PENDING : CLIQ_OK;
}

static void *run_courier(void *argument) {
    struct cq_messages *messages = argument;
    /* It shares a processor with the program's own work, so it never spins. */
    const struct cq_patience patience = {0,
                                         cq_min(messages->group->patience.yield_until, 20 * CQ_MICROSECOND)};
    pthread_mutex_lock(&messages->lock);
    while (!messages->is_closed) {
        if (!needs_courier(messages)) {
            pthread_cond_wait(&messages->courier_needed, &messages->lock);
            continue;
        }
        pthread_mutex_unlock(&messages->lock);
        struct vigil vigil = {messages, NULL, check_courier, .is_courier = true};
        while (!vigil.is_over)
            cq_wait(own_bell(messages), &patience, CQ_NEVER, look, &vigil);
        pthread_mutex_lock(&messages->lock);
    }
    pthread_mutex_unlock(&messages->lock);
    return NULL;
}

/* ---- Starting transfers ---- */

CQ_INLINE cliq_status check_open(const struct cq_messages *messages) {
    if (CQ_UNLIKELY(messages->is_closed))
        return CQ_FAIL(CLIQ_ERR_CANCELLED, "the communicator is being freed");
    return cq_fault_check(messages->group);
}

CQ_INLINE cliq_status admit(struct cq_messages *messages, struct cq_transfer *transfer,
                            const cliq_message *claimed) {
    CQ_TRY(check_open(messages));
    if (claimed)
        CQ_TRY(cq_matching_check_claim(&messages->matching, claimed));
    if (transfer->on_done && !messages->has_courier) {
        CQ_TRY(cq_thread_start("cliq-courier", run_courier, messages, &messages->courier));
        messages->has_courier = true;
    }
    messages->in_background += transfer->on_done != NULL;
    transfer->status = CLIQ_PENDING;
    return CLIQ_OK;
}

CQ_INLINE cliq_status start(struct cq_messages *messages, struct cq_transfer *transfer, bool is_send,
                            cliq_message *claimed) {
    const bool is_background = transfer->on_done;
    pthread_mutex_lock(&messages->lock);
    cliq_status status = admit(messages, transfer, claimed);
    if (status == CLIQ_OK && is_send)
        cq_protocol_send(messages, transfer);
    else if (status == CLIQ_OK)
        cq_protocol_receive(messages, transfer, claimed);

    if (status != CLIQ_OK || is_background) {
        call_courier(messages);
        const bool has_work_left = status == CLIQ_OK && messages->writing;
        pthread_mutex_unlock(&messages->lock);
        if (has_work_left) /* whoever moves messages may be asleep */
            cq_bell_ring(own_bell(messages));
        return status;
    }
    return CQ_LIKELY(await_transfer(messages, transfer, CQ_NEVER) == CLIQ_OK)
               ? CLIQ_OK
               : cq_transfer_outcome(messages->group, messages->is_closed, transfer);
}

cliq_status cq_send(struct cq_messages *messages, struct cq_transfer *transfer) {
    if (messages->wire)
        return cq_wire_send(messages->wire, transfer);
    if (CQ_UNLIKELY(transfer->peer != messages->group->rank && cq_is_gone(messages->group, transfer->peer)))
        return cq_raise_gone(messages->group, transfer->peer, "send");
    return start(messages, transfer, true, NULL);
}

cliq_status cq_receive(struct cq_messages *messages, struct cq_transfer *transfer, cliq_message *claimed) {
    return messages->wire ? cq_wire_receive(messages->wire, transfer, claimed)
                          : start(messages, transfer, false, claimed);
}

/* ---- Probing ---- */

struct probe {
    struct vigil vigil;
    int from, tag;
    bool is_patient;
    cliq_envelope *envelope;
    cliq_message **claimed;
};

static cliq_status check_probe(struct vigil *vigil, struct absence absence) {
    const struct probe *probe = (struct probe *)vigil;
    struct cq_group *group = vigil->messages->group;
    CQ_TRY(check_open(vigil->messages));
    cliq_message *message =
        cq_matching_find(&vigil->messages->matching, probe->from, probe->tag, probe->claimed);
    if (!message) {
        const int deserter = find_deserter(group, absence, probe->from, probe->is_patient);
        return deserter == CQ_NOBODY ? CLIQ_PENDING : cq_raise_gone(group, deserter, "probe");
    }
    if (probe->envelope)
        *probe->envelope = message->envelope;
    if (probe->claimed)
        *probe->claimed = message;
    return CLIQ_OK;
}

cliq_status cq_probe(struct cq_messages *messages, int from, int tag, uint64_t span, cliq_envelope *envelope,
                     cliq_message **claimed) {
    if (messages->wire)
        return cq_wire_probe(messages->wire, from, tag, span, envelope, claimed);
    struct probe probe = {{messages, NULL, check_probe}, from, tag, span != CQ_NEVER, envelope, claimed};
    pthread_mutex_lock(&messages->lock);
    const cliq_status status = check_probe(&probe.vigil, (struct absence){0, 0});
    if (status == CLIQ_PENDING)
        return keep_vigil(&probe.vigil, span);
    pthread_mutex_unlock(&messages->lock);
    return status;
}
