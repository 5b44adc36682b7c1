/* Unix sockets between the processes of one user. They have abstract names, so nothing is left behind; keep
 * message boundaries; and never block: CLIQ_PENDING means "not now". */
#pragma once

#include <sys/uio.h>

#include "base/common.h"

#define CQ_NO_FD (-1)

/* Every user of the host can list these, so a name must hold no secret. */
struct cq_socket_name {
    char text[64];
};

struct cq_socket_name cq_socket_name(const unsigned char unique[16], const char *role);

/* CLIQ_PENDING if the name is taken. */
cliq_status cq_socket_listen(const struct cq_socket_name *name, int *listener);
/* CLIQ_PENDING if nobody of this user listens, or if its queue is full. */
cliq_status cq_socket_connect(const struct cq_socket_name *name, int *connection);
/* Drops other users' connections. */
cliq_status cq_socket_accept(int listener, int *connection);

/* Sends the parts as one message, with `fd` unless that is CQ_NO_FD. CLIQ_ERR_PEER after a hang-up. */
cliq_status cq_socket_send(int connection, const struct iovec *parts, size_t count, int fd);

/* Copies the next message, leaving it queued; `*bytes` is its full length. If `fd` is not NULL it gets the
 * descriptor, or CQ_NO_FD. CLIQ_ERR_PEER after a hang-up. */
cliq_status cq_socket_peek(int connection, const struct iovec *parts, size_t count, size_t *bytes, int *fd);
/* Likewise, but removes the message. */
cliq_status cq_socket_receive(int connection, const struct iovec *parts, size_t count, size_t *bytes,
                              int *fd);

/* Has a forked child drop its copy of a socket, which would hide this process's death from a peer. */
void cq_keep_from_children(int fd);
/* Closes `*fd` unless it is CQ_NO_FD, and sets it to that. */
void cq_close(int *fd);
