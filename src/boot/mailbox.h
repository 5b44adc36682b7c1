/* Letters between ranks: a header and an optional descriptor, kept in order between two ranks.
 *
 * Each letter travels on a connection of its own to the receiver's listening socket. So a rank holds one
 * descriptor however many peers it has, and a letter outlives its sender. A sender counts a letter on the
 * board only after it is queued, so a receiver that sees the count finds the letter without waiting. */
#pragma once

#include "boot/group.h"

struct cq_mailbox {
    struct cq_group *group;
    int listener;
    pthread_mutex_t lock;
    struct cq_letter *waiting; /* accepted but not yet asked for, oldest first */
};

/* The others may send once they have met this rank afterwards. The mailbox must be closed in any case. */
cliq_status cq_mailbox_open(struct cq_mailbox *mailbox, struct cq_group *group);
void cq_mailbox_close(struct cq_mailbox *mailbox);

/* As cliq_fd_send and cliq_fd_recv. */
cliq_status cq_mailbox_send(struct cq_mailbox *mailbox, int to, const void *header, size_t bytes, int fd);
cliq_status cq_mailbox_receive(struct cq_mailbox *mailbox, int from, uint64_t span, void *header,
                               size_t capacity, size_t *bytes, int *fd);

/* For the library's own threads. These give CLIQ_PENDING instead of waiting, and neither heed nor raise a
 * fault.
 */
cliq_status cq_mailbox_post(struct cq_mailbox *mailbox, enum cq_letter_channel channel, int to, void *header,
                            size_t bytes, int fd);
cliq_status cq_mailbox_take(struct cq_mailbox *mailbox, enum cq_letter_channel channel, int from,
                            void *header, size_t bytes, int *fd);

#define CQ_NOBODY (-1)

/* A step of a collective call: sends `fd` to the ranks `to`, and receives one from `from` unless that is
 * CQ_NOBODY. Returns a shared verdict on the sending and on `*own`, each rank's status so far. If that is
 * CLIQ_OK, `*own` then tells how the receiving went, to be agreed on next. */
cliq_status cq_mailbox_exchange(struct cq_mailbox *mailbox, cliq_status *own, int fd, cq_ranks to, int from,
                                int *received);
