/* Passing file descriptors between ranks. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/ranks.h"

static void send_number(const struct rank *self, int number, int to) {
    const int fd = memfd_create("number", MFD_CLOEXEC);
    CHECK(write(fd, &number, sizeof number) == sizeof number);
    OK(cliq_fd_send(self->comm, &number, sizeof number, fd, to));
    close(fd);
}

static void receive_number(const struct rank *self, int number, int from) {
    int header[2];
    int content;
    int fd;
    size_t bytes;
    OK(cliq_fd_recv(self->comm, header, sizeof header, from, CLIQ_FOREVER, &bytes, &fd));
    CHECK(bytes == sizeof number && header[0] == number);
    CHECK(pread(fd, &content, sizeof content, 0) == sizeof content && content == number);
    CHECK(fcntl(fd, F_GETFD) == FD_CLOEXEC);
    close(fd);
}

static void all_to_all(struct rank *self) {
    cliq_win *win;
    for (int turn = 0; turn < 5; turn++) {
        for (int to = 0; to < self->size; to++)
            send_number(self, 1000 * self->rank + 10 * to + turn, to);
    }
    OK(cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &win)); /* passes descriptors of its own meanwhile */
    OK(cliq_win_free(win));
    for (int from = self->size - 1; from >= 0; from--) {
        for (int turn = 0; turn < 5; turn++)
            receive_number(self, 1000 * from + 10 * self->rank + turn, from);
    }
}

TEST(letters_arrive_by_rank_and_in_order) {
    RUN(4, all_to_all);
    RUN(3, all_to_all, .threads = true);
}

static void receive_badly_then_well(struct rank *self) {
    static char header[CLIQ_FD_HEADER_MAX];
    size_t bytes;
    int fd;
    EXPECT(cliq_fd_recv(self->comm, NULL, 0, 0, 0, NULL, &fd), CLIQ_PENDING);
    EXPECT(cliq_fd_recv(self->comm, NULL, 0, 0, 0.01, NULL, &fd), CLIQ_PENDING);

    OK(cliq_fd_send(self->comm, NULL, 0, -1, 0));
    OK(cliq_fd_recv(self->comm, NULL, 0, 0, 0, &bytes, &fd));
    CHECK(bytes == 0 && fd == -1);

    header[sizeof header - 1] = 9;
    OK(cliq_fd_send(self->comm, header, sizeof header, STDERR_FILENO, 0));
    header[sizeof header - 1] = 0;
    EXPECT(cliq_fd_recv(self->comm, header, 10, 0, 0, &bytes, &fd), CLIQ_ERR_TRUNCATED, "4096");
    CHECK(bytes == sizeof header && fd == -1);

    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max});
    EXPECT(cliq_fd_recv(self->comm, header, sizeof header, 0, 0, &bytes, &fd), CLIQ_ERR_LIMIT, "ulimit -n");
    setrlimit(RLIMIT_NOFILE, &limit);

    OK(cliq_fd_recv(self->comm, header, sizeof header, 0, 0, &bytes, &fd));
    CHECK(header[sizeof header - 1] == 9 && fd > STDERR_FILENO);
}

TEST(a_failed_receive_loses_nothing) {
    RUN(1, receive_badly_then_well);
}

static void flood(struct rank *self) {
    atomic_int *sent = self->data;
    if (self->rank == 1) {
        sleep_for(0.3);
        CHECK(*sent <= 256);
    }
    for (int number = 0; number < 1000; number++) {
        if (self->rank == 0)
            send_number(self, number, 1), ++*sent;
        else
            receive_number(self, number, 0);
    }
}

TEST(a_fast_sender_is_held_back) {
    RUN(2, flood, .data = allocate_shared(sizeof(int)));
}

static void send_and_die(struct rank *self) {
    int fd;
    if (self->rank == 0) {
        send_number(self, 5, 1);
        raise(SIGKILL);
    }
    sleep_for(0.1);
    receive_number(self, 5, 0);
    EXPECT(cliq_fd_recv(self->comm, NULL, 0, 0, CLIQ_FOREVER, NULL, &fd), CLIQ_ERR_PEER, "rank 0");
}

TEST(a_letter_outlives_its_sender) {
    RUN(2, send_and_die, .victims = 1);
}
