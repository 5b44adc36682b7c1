#include "boot/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"

union fd_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

struct cq_socket_name cq_socket_name(const unsigned char unique[16], const char *role) {
    uint64_t halves[2];
    memcpy(halves, unique, sizeof halves);
    struct cq_socket_name name;
    snprintf(name.text, sizeof name.text, "cliq-%016llx%016llx-%s", (unsigned long long)halves[0],
             (unsigned long long)halves[1], role);
    return name;
}

enum { MOST_KEPT = 1 << 16 };
static _Atomic uint64_t kept[MOST_KEPT / 64]; /* a bit for each descriptor */

/* The numbers stay taken, so that whatever the child does with them harms nothing else. */
static void drop_kept(void) {
    int blank = CQ_NO_FD;
    for (int word = 0; word < MOST_KEPT / 64; word++) {
        for (uint64_t left = atomic_exchange(&kept[word], 0); left; left &= left - 1) {
            blank = blank == CQ_NO_FD ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : blank;
            dup3(blank, 64 * word + __builtin_ctzll(left), O_CLOEXEC);
        }
    }
    cq_close(&blank);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, drop_kept);
}

void cq_keep_from_children(int fd) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (fd >= 0 && fd < MOST_KEPT)
        kept[fd / 64] |= UINT64_C(1) << fd % 64;
}

void cq_close(int *fd) {
    const size_t word = (size_t)*fd / 64;
    if (word < CQ_COUNT_OF(kept))
        kept[word] &= ~(UINT64_C(1) << *fd % 64);
    if (*fd != CQ_NO_FD)
        close(*fd);
    *fd = CQ_NO_FD;
}

static socklen_t make_address(const struct cq_socket_name *name, struct sockaddr_un *address) {
    const size_t length = strnlen(name->text, sizeof name->text);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name->text, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static cliq_status open_socket(int *fd) {
    *fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return *fd < 0 ? cq_fail_system(errno, "open a Unix socket") : CLIQ_OK;
}

static bool is_same_user(int connection) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

cliq_status cq_socket_listen(const struct cq_socket_name *name, int *listener) {
    struct sockaddr_un address;
    const socklen_t length = make_address(name, &address);
    CQ_TRY(open_socket(listener));
    if (bind(*listener, (struct sockaddr *)&address, length) == 0 && listen(*listener, SOMAXCONN) == 0)
        return CLIQ_OK;
    const int error = errno;
    cq_close(listener);
    return error == EADDRINUSE ? CLIQ_PENDING : cq_fail_system(error, "listen on a Unix socket");
}

cliq_status cq_socket_connect(const struct cq_socket_name *name, int *connection) {
    struct sockaddr_un address;
    const socklen_t length = make_address(name, &address);
    CQ_TRY(open_socket(connection));
    const int error = connect(*connection, (struct sockaddr *)&address, length) == 0 ? 0 : errno;
    if (!error && is_same_user(*connection))
        return CLIQ_OK;
    cq_close(connection);
    if (!error || error == ECONNREFUSED || error == EAGAIN || error == EINTR)
        return CLIQ_PENDING;
    return cq_fail_system(error, "connect to a Unix socket");
}

cliq_status cq_socket_accept(int listener, int *connection) {
    for (;;) {
        *connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (*connection >= 0 && is_same_user(*connection))
            return CLIQ_OK;
        if (*connection >= 0)
            cq_close(connection);
        else if (errno == EAGAIN)
            return CLIQ_PENDING;
        else if (errno != EINTR && errno != ECONNABORTED)
            return cq_fail_system(errno, "accept a connection");
    }
}

static cliq_status transfer_failure(int error, const char *doing) {
    if (error == EAGAIN || error == EINTR)
        return CLIQ_PENDING;
    if (error == EPIPE || error == ECONNRESET || error == ENOTCONN)
        return CLIQ_ERR_PEER;
    return cq_fail_system(error, doing);
}

cliq_status cq_socket_send(int connection, const struct iovec *parts, size_t count, int fd) {
    union fd_control control = {0};
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    if (fd != CQ_NO_FD) {
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    if (sendmsg(connection, &message, MSG_NOSIGNAL) < 0)
        return transfer_failure(errno, "send on a Unix socket");
    return CLIQ_OK;
}

static cliq_status read_message(int connection, const struct iovec *parts, size_t count, int flags,
                                size_t *bytes, int *fd) {
    union fd_control control = {0};
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    if (fd) {
        *fd = CQ_NO_FD;
        message.msg_control = &control;
        message.msg_controllen = CMSG_LEN(sizeof *fd); /* room for exactly one */
    }
    flags |= MSG_TRUNC | MSG_CMSG_CLOEXEC;
    ssize_t length = recvmsg(connection, &message, flags);
    const bool has_ended = length == 0 || (length < 0 && errno == ECONNRESET);
    if (has_ended && fd) /* the first try has used up the room */
        message.msg_controllen = CMSG_LEN(sizeof *fd);
    /* A hang-up can be reported ahead of what the peer had sent: if it closed with our message unread, or if
     * it sent and closed between the kernel's look at the queue and its look at the socket's state. */
    if (has_ended)
        length = recvmsg(connection, &message, flags);
    if (length < 0)
        return transfer_failure(errno, "receive on a Unix socket");
    if (length == 0)
        return CLIQ_ERR_PEER;

    *bytes = (size_t)length;
    if (fd && CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
    else if (fd && (message.msg_flags & MSG_CTRUNC))
        return cq_fail_system(EMFILE, "receive a descriptor");
    return CLIQ_OK;
}

cliq_status cq_socket_peek(int connection, const struct iovec *parts, size_t count, size_t *bytes, int *fd) {
    return read_message(connection, parts, count, MSG_PEEK, bytes, fd);
}

cliq_status cq_socket_receive(int connection, const struct iovec *parts, size_t count, size_t *bytes,
                              int *fd) {
    return read_message(connection, parts, count, 0, bytes, fd);
}
