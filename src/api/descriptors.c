/* Passing file descriptors between ranks. */
#include <fcntl.h>

#include "api/comm.h"

static cliq_status fd_send(cliq_comm *comm, const void *header, size_t bytes, int fd, int to) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(header || bytes == 0, "header is NULL, but bytes is %zu", bytes);
    CQ_REQUIRE(bytes <= CLIQ_FD_HEADER_MAX, "bytes is %zu, but a header holds at most %d", bytes,
               CLIQ_FD_HEADER_MAX);
    CQ_REQUIRE(fd == CQ_NO_FD || fcntl(fd, F_GETFD) >= 0, "fd %d is not open; pass -1 to send none", fd);
    CQ_TRY(cq_check_local_rank(comm, "to", &to));
    return cq_mailbox_send(&comm->mailbox, to, header, bytes, fd);
}

cliq_status cliq_fd_send(cliq_comm *comm, const void *header, size_t bytes, int fd, int to) {
    return CQ_RESULT(fd_send(comm, header, bytes, fd, to));
}

static cliq_status fd_recv(cliq_comm *comm, void *header, size_t capacity, int from, double seconds,
                           size_t *bytes, int *fd) {
    CQ_REQUIRE(fd, "fd is NULL");
    *fd = CQ_NO_FD;
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_REQUIRE(header || capacity == 0, "header is NULL, but capacity is %zu", capacity);
    CQ_TRY(cq_check_seconds(seconds));
    CQ_TRY(cq_check_local_rank(comm, "from", &from));
    return cq_mailbox_receive(&comm->mailbox, from, cq_span(seconds), header,
                              cq_min(capacity, CLIQ_FD_HEADER_MAX), bytes ? bytes : &(size_t){0}, fd);
}

cliq_status cliq_fd_recv(cliq_comm *comm, void *header, size_t capacity, int from, double seconds,
                         size_t *bytes, int *fd) {
    return CQ_RESULT(fd_recv(comm, header, capacity, from, seconds, bytes, fd));
}
