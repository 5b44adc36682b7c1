/* Windows in host memory. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/ranks.h"

static void read_each_other(struct rank *self) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t sizes[] = {0, 1, page, 3 * page + 1};
    const size_t pages[] = {1, 1, 1, 4};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        cliq_win *win;
        OK(cliq_win_create(self->comm, sizes[i], CLIQ_HOST, NULL, &win));
        const size_t bytes = cliq_win_size(win);
        CHECK(bytes == pages[i] * page);
        CHECK(!cliq_win_ptr(win, -1) && !cliq_win_ptr(win, self->size));

        char *next = cliq_win_ptr(win, (self->rank + 1) % self->size);
        for (size_t at = 0; at < bytes; at++)
            CHECK(next[at] == 0);
        memset(next, 1 + self->rank, bytes);
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        for (int rank = 0; rank < self->size; rank++) {
            const char *part = cliq_win_ptr(win, (rank + 1) % self->size);
            CHECK(part[0] == 1 + rank && part[bytes - 1] == 1 + rank);
        }
        OK(cliq_win_free(win));
    }
}

TEST(parts_are_zeroed_rounded_and_shared) {
    RUN(1, read_each_other);
    RUN(3, read_each_other);
    RUN(4, read_each_other, .threads = true);
}

static void map_the_handle(struct rank *self) {
    cliq_win *win;
    cliq_win_handle handle;
    OK(cliq_win_create(self->comm, 10, CLIQ_HOST, NULL, &win));
    *(int *)cliq_win_ptr(win, self->rank) = 100 + self->rank;
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    for (int rank = 0; rank < self->size; rank++) {
        OK(cliq_win_get_handle(win, rank, &handle));
        int *again = mmap(NULL, cliq_win_size(win), PROT_READ, MAP_SHARED, handle.fd, (off_t)handle.offset);
        CHECK(again != MAP_FAILED && *again == 100 + rank);
        CHECK(ftruncate(handle.fd, 0) != 0); /* nobody can pull the memory from under the others */
    }
    EXPECT(cliq_win_get_handle(win, self->size, &handle), CLIQ_ERR_ARGUMENT, "rank");
    OK(cliq_win_free(win));
}

TEST(handles_name_the_memory) {
    RUN(3, map_the_handle);
}

static void outlive_the_owner(struct rank *self) {
    cliq_win *win;
    OK(cliq_win_create(self->comm, 10, CLIQ_HOST, NULL, &win));
    *(int *)cliq_win_ptr(win, self->rank) = 7;
    if (self->rank == 0)
        _exit(0);
    EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER);
    OK(cliq_comm_free(self->comm));
    self->comm = NULL;
    CHECK(*(int *)cliq_win_ptr(win, 0) == 7);
    OK(cliq_win_free(win));
}

TEST(a_window_outlives_its_communicator_and_its_peers) {
    RUN(2, outlive_the_owner);
}

static void fail_and_go_on(struct rank *self) {
    cliq_win *win;
    EXPECT(cliq_win_create(self->comm, SIZE_MAX, CLIQ_HOST, NULL, &win), CLIQ_ERR_MEMORY);
    EXPECT(cliq_win_create(self->comm, (size_t)1 << 45, CLIQ_HOST, NULL, &win), CLIQ_ERR_MEMORY, "are free");
    CHECK(!win);
    EXPECT(cliq_win_create(self->comm, 1, CLIQ_DEVICE, NULL, &win), CLIQ_ERR_UNSUPPORTED, "GPU");

    const struct {
        int resource, rank;
        cliq_status status;
    } pinches[] = {{RLIMIT_FSIZE, 0, CLIQ_ERR_LIMIT},
                   {RLIMIT_NOFILE, 0, CLIQ_ERR_LIMIT},
                   {RLIMIT_NOFILE, 2, CLIQ_ERR_LIMIT},
                   {RLIMIT_AS, 1, CLIQ_ERR_MEMORY}};
    for (size_t i = 0; i < COUNT_OF(pinches); i++) {
        struct rlimit limit;
        getrlimit((unsigned)pinches[i].resource, &limit);
        if (self->rank == pinches[i].rank)
            setrlimit((unsigned)pinches[i].resource, &(struct rlimit){3, limit.rlim_max});
        const cliq_status status = cliq_win_create(self->comm, MIB, CLIQ_HOST, NULL, &win);
        setrlimit((unsigned)pinches[i].resource, &limit);
        EXPECT(status, pinches[i].status, rank_text(pinches[i].rank));
        read_each_other(self);
    }
}

TEST(a_failure_on_one_rank_reaches_all_and_is_no_fault) {
    RUN(3, fail_and_go_on);
}

static void ask_for_different_sizes(struct rank *self) {
    cliq_win *win;
    EXPECT(cliq_win_create(self->comm, 100 + (size_t)self->rank, CLIQ_HOST, NULL, &win), CLIQ_ERR_MISMATCH,
           "100 bytes", "101 bytes");
}

static void create_against_a_barrier(struct rank *self) {
    cliq_win *win;
    EXPECT(self->rank ? cliq_barrier(self->comm, CLIQ_NOW)
                      : cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &win),
           CLIQ_ERR_MISMATCH, "called barrier", "called win_create");
}

TEST(creation_is_checked_like_any_collective) {
    RUN(2, ask_for_different_sizes);
    RUN(2, create_against_a_barrier);
}

/* Each rank frees a different half of the windows, and so meets buffers that it can no longer reach. */
static void use_windows_that_the_peer_has_freed(struct rank *self) {
    enum { WINDOWS = 40, COUNT = 8192 };
    cliq_win *wins[WINDOWS];
    for (int i = 0; i < WINDOWS; i++)
        OK(cliq_win_create(self->comm, COUNT * sizeof(int32_t), CLIQ_HOST, NULL, &wins[i]));
    for (int i = 0; i < WINDOWS; i += 2) {
        OK(cliq_win_free(wins[i + 1 - self->rank]));
        int32_t *values = cliq_win_ptr(wins[i + self->rank], self->rank);
        for (int at = 0; at < COUNT; at++)
            values[at] = at + i;
        OK(cliq_allreduce(self->comm, values, values, COUNT, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
        for (int at = 0; at < COUNT; at++)
            CHECK(values[at] == 2 * (at + i));
        EXPECT(cliq_allreduce(self->comm, values + 1, values + 1, COUNT * KIB, CLIQ_I32, CLIQ_SUM, CLIQ_NOW),
               CLIQ_ERR_ARGUMENT, "its part of the window ends");
        OK(cliq_win_free(wins[i + self->rank]));
    }
}

TEST(ranks_may_use_and_free_different_windows) {
    RUN(2, use_windows_that_the_peer_has_freed);
}
