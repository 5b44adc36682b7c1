#include "boot/mailbox.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "base/machine.h"
#include "boot/meet.h"

/* From one rank to another, before the sender is held back. */
enum { MOST_UNRECEIVED = 256 };

struct envelope {
    struct cq_token token;
    int32_t from;
    uint32_t channel;
};

/* Its contents stay in the socket until they have been handed over whole. */
struct cq_letter {
    struct cq_letter *next;
    struct envelope envelope;
    int connection;
};

struct transfer {
    struct cq_mailbox *mailbox;
    enum cq_letter_channel channel;
    int peer;
    struct iovec header;
    size_t bytes;
    int fd;
};

cliq_status cq_mailbox_open(struct cq_mailbox *mailbox, struct cq_group *group) {
    *mailbox = (struct cq_mailbox){group, CQ_NO_FD, PTHREAD_MUTEX_INITIALIZER, NULL};
    unsigned char unique[16];
    CQ_TRY(cq_random_bytes(unique, sizeof unique));
    struct cq_socket_name *name = &cq_member(group, group->rank)->place.mailbox;
    *name = cq_socket_name(unique, "mailbox");
    const cliq_status status = cq_socket_listen(name, &mailbox->listener);
    return status == CLIQ_PENDING ? CQ_FAIL(CLIQ_ERR_SYSTEM, "socket %s is taken", name->text) : status;
}

static void drop_letter(struct cq_letter **link) {
    struct cq_letter *letter = *link;
    *link = letter->next;
    cq_close(&letter->connection);
    free(letter);
}

void cq_mailbox_close(struct cq_mailbox *mailbox) {
    if (!mailbox->group)
        return;
    while (mailbox->waiting)
        drop_letter(&mailbox->waiting);
    cq_close(&mailbox->listener);
    mailbox->group = NULL;
}

/* ---- Sending ---- */

/* CLIQ_PENDING while the receiver's queue is full, or it is gone. */
static cliq_status post(const struct transfer *transfer) {
    const struct cq_group *group = transfer->mailbox->group;
    struct envelope envelope = {group->seat.id.token, group->rank, transfer->channel};
    const struct iovec parts[] = {{&envelope, sizeof envelope}, transfer->header};
    for (;;) {
        int connection;
        CQ_TRY(cq_socket_connect(&cq_member(group, transfer->peer)->place.mailbox, &connection));
        const cliq_status status = cq_socket_send(connection, parts, CQ_COUNT_OF(parts), transfer->fd);
        cq_close(&connection);
        if (status != CLIQ_ERR_PEER) /* else the receiver found the connection empty, and dropped it */
            return status;
    }
}

static cliq_status post_and_count(const struct transfer *transfer) {
    struct cq_group *group = transfer->mailbox->group;
    struct cq_member *receiver = cq_member(group, transfer->peer);
    _Atomic uint32_t *sent = &receiver->letters_sent[transfer->channel][group->rank];
    _Atomic uint32_t *taken = &receiver->letters_taken[transfer->channel][group->rank];
    pthread_mutex_lock(&transfer->mailbox->lock);
    const cliq_status status = *sent - *taken < MOST_UNRECEIVED ? post(transfer) : CLIQ_PENDING;
    if (status == CLIQ_OK)
        ++*sent;
    pthread_mutex_unlock(&transfer->mailbox->lock);
    if (status == CLIQ_OK)
        cq_bell_ring(&receiver->bell);
    return status;
}

static cliq_status try_send(void *context) {
    const struct transfer *transfer = context;
    struct cq_group *group = transfer->mailbox->group;
    CQ_TRY(cq_fault_check(group));
    if (cq_is_gone(group, transfer->peer))
        return cq_raise_gone(group, transfer->peer, "fd_send");
    return post_and_count(transfer);
}

cliq_status cq_mailbox_post(struct cq_mailbox *mailbox, enum cq_letter_channel channel, int to, void *header,
                            size_t bytes, int fd) {
    return post_and_count(&(struct transfer){mailbox, channel, to, {header, bytes}, .fd = fd});
}

static cliq_status send_letter(struct transfer *transfer) {
    struct cq_group *group = transfer->mailbox->group;
    const cliq_status status = cq_wait(&cq_member(group, group->rank)->bell, &(struct cq_patience){0, 0},
                                       group->seat.timeout, try_send, transfer);
    return status == CLIQ_PENDING ? cq_raise_late(group, cq_rank_bit(transfer->peer), "fd_send") : status;
}

cliq_status cq_mailbox_send(struct cq_mailbox *mailbox, int to, const void *header, size_t bytes, int fd) {
    return send_letter(&(struct transfer){mailbox, CQ_USER_CHANNEL, to, {(void *)header, bytes}, .fd = fd});
}

/* ---- Receiving ---- */

static bool read_envelope(const struct cq_group *group, struct cq_letter *letter) {
    const struct iovec part = {&letter->envelope, sizeof letter->envelope};
    size_t bytes = 0;
    cliq_status status = cq_socket_peek(letter->connection, &part, 1, &bytes, NULL);
    if (status == CLIQ_PENDING) {
        /* Nobody waits for a silent caller. After this, its letter is either here or refused. */
        shutdown(letter->connection, SHUT_RD);
        status = cq_socket_peek(letter->connection, &part, 1, &bytes, NULL);
    }
    return status == CLIQ_OK && bytes >= part.iov_len &&
           cq_tokens_equal(&letter->envelope.token, &group->seat.id.token);
}

/* Puts the next connection at `*link`, unless it is a stranger's. */
static cliq_status accept_letter(struct cq_mailbox *mailbox, struct cq_letter **link) {
    struct cq_letter *letter = calloc(1, sizeof *letter);
    if (!letter)
        return cq_fail_memory("a letter");
    const cliq_status status = cq_socket_accept(mailbox->listener, &letter->connection);
    *link = letter;
    if (status != CLIQ_OK || !read_envelope(mailbox->group, letter))
        drop_letter(link);
    return status == CLIQ_PENDING ? CQ_FAIL(CLIQ_ERR_SYSTEM, "a letter was sent but never arrived") : status;
}

static cliq_status take_letter(struct transfer *transfer) {
    struct cq_letter **link = &transfer->mailbox->waiting;
    for (;; link = &(*link)->next) {
        while (!*link)
            CQ_TRY(accept_letter(transfer->mailbox, link));
        if ((*link)->envelope.from == transfer->peer && (*link)->envelope.channel == transfer->channel)
            break;
    }
    const struct iovec parts[] = {{&(*link)->envelope, sizeof(struct envelope)}, transfer->header};
    CQ_TRY(cq_socket_peek((*link)->connection, parts, CQ_COUNT_OF(parts), &transfer->bytes, &transfer->fd));
    transfer->bytes -= sizeof(struct envelope);
    if (transfer->bytes > transfer->header.iov_len) {
        cq_close(&transfer->fd);
        return CQ_FAIL(CLIQ_ERR_TRUNCATED, "the header from rank %d has %zu bytes, but capacity is %zu",
                       transfer->peer, transfer->bytes, transfer->header.iov_len);
    }
    drop_letter(link);
    return CLIQ_OK;
}

static cliq_status take_and_count(struct transfer *transfer) {
    struct cq_group *group = transfer->mailbox->group;
    struct cq_member *own = cq_member(group, group->rank);
    _Atomic uint32_t *sent = &own->letters_sent[transfer->channel][transfer->peer];
    _Atomic uint32_t *taken = &own->letters_taken[transfer->channel][transfer->peer];
    pthread_mutex_lock(&transfer->mailbox->lock);
    const cliq_status status = *sent != *taken ? take_letter(transfer) : CLIQ_PENDING;
    if (status == CLIQ_OK)
        ++*taken;
    pthread_mutex_unlock(&transfer->mailbox->lock);
    if (status == CLIQ_OK)
        cq_bell_ring(&cq_member(group, transfer->peer)->bell);
    return status;
}

static cliq_status try_receive(void *context) {
    struct transfer *transfer = context;
    struct cq_group *group = transfer->mailbox->group;
    CQ_TRY(cq_fault_check(group));
    const bool is_gone = cq_is_gone(group, transfer->peer);
    const cliq_status status = take_and_count(transfer);
    return status == CLIQ_PENDING && is_gone ? cq_raise_gone(group, transfer->peer, "fd_recv") : status;
}

cliq_status cq_mailbox_take(struct cq_mailbox *mailbox, enum cq_letter_channel channel, int from,
                            void *header, size_t bytes, int *fd) {
    struct transfer transfer = {mailbox, channel, from, {header, bytes}, .fd = CQ_NO_FD};
    const cliq_status status = take_and_count(&transfer);
    *fd = transfer.fd;
    return status;
}

cliq_status cq_mailbox_receive(struct cq_mailbox *mailbox, int from, uint64_t span, void *header,
                               size_t capacity, size_t *bytes, int *fd) {
    struct cq_group *group = mailbox->group;
    struct transfer transfer = {mailbox, CQ_USER_CHANNEL, from, {header, capacity}, .fd = CQ_NO_FD};
    const cliq_status status =
        cq_wait(&cq_member(group, group->rank)->bell, &group->patience, span, try_receive, &transfer);
    *bytes = transfer.bytes;
    *fd = transfer.fd;
    return status;
}

/* ---- The library's own exchanges ---- */

/* A failed exchange may leave letters behind, so each says at which step it was sent. */
static cliq_status receive_of_step(struct cq_mailbox *mailbox, int from, uint64_t step, int *fd) {
    for (;;) {
        uint64_t sent_at = 0;
        struct transfer transfer = {mailbox, CQ_LIBRARY_CHANNEL, from, {&sent_at, sizeof sent_at}, 0,
                                    CQ_NO_FD};
        CQ_TRY(try_receive(&transfer));
        *fd = transfer.fd;
        if (sent_at == step)
            return CLIQ_OK;
        cq_close(fd);
    }
}

cliq_status cq_mailbox_exchange(struct cq_mailbox *mailbox, cliq_status *own, int fd, cq_ranks to, int from,
                                int *received) {
    struct cq_group *group = mailbox->group;
    uint64_t step = group->step;
    /* Nothing is sent unless all ranks are ready, and are in the same call. */
    CQ_TRY(cq_agree(group, *own));
    for (; to && *own == CLIQ_OK; to &= to - 1)
        *own = send_letter(
            &(struct transfer){mailbox, CQ_LIBRARY_CHANNEL, cq_lowest_rank(to), {&step, sizeof step}, 0, fd});
    CQ_TRY(cq_agree(group, *own));
    if (from != CQ_NOBODY)
        *own = receive_of_step(mailbox, from, step, received);
    return CLIQ_OK;
}
