/* How much a rank can hold, and that it holds no more as time goes on. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "support/ranks.h"

enum { DESCRIPTORS = 1024 };

static void hoard(struct rank *self) {
    static cliq_comm *comms[DESCRIPTORS];
    static cliq_win *windows[DESCRIPTORS];
    const int open_before = count_entries("/proc/self/fd");
    size_t count = 0;
    cliq_status status;
    if (self->rank == 1)
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) == 0);
    while ((status = cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, &windows[count])) == CLIQ_OK)
        CHECK(++count < DESCRIPTORS);
    EXPECT(status, CLIQ_ERR_LIMIT, "rank 1", "ulimit -n");
    CHECK_THAT(count >= 450, "%zu windows", count);
    while (count > 0)
        OK(cliq_win_free(windows[--count]));

    while ((status = cliq_comm_dup(self->comm, NULL, &comms[count])) == CLIQ_OK)
        CHECK(++count < DESCRIPTORS);
    EXPECT(status, CLIQ_ERR_LIMIT, "rank 1", "ulimit -n");
    CHECK_THAT(count >= 240, "%zu communicators", count);
    while (count > 0) {
        OK(cliq_barrier(comms[--count], CLIQ_NOW));
        OK(cliq_comm_free(comms[count]));
    }
    OK(cliq_win_create(self->comm, 1, CLIQ_HOST, NULL, windows));
    OK(cliq_win_free(*windows));
    CHECK(count_entries("/proc/self/fd") == open_before);
}

TEST(windows_and_communicators_end_in_a_clear_refusal_on_all_ranks) {
    RUN(2, hoard);
}

static size_t resident_bytes(void) {
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    CHECK(file && fgets(line, sizeof line, file) && fclose(file) == 0);
    return strtoull(strchr(line, ' '), NULL, 10) * 4 * KIB;
}

enum { TAGS = 24, CALLS_EACH_TIME = 2 * TAGS + 2 };

/* Now and then some are in the background. */
static void call_often(const struct rank *self, long times) {
    for (long time = 0; time < times; time++) {
        int64_t numbers[3] = {time};
        cliq_request *requests[2] = {NULL};
        const bool in_background = time % 64 == 0;
        for (int tag = 0; tag < TAGS; tag++)
            OK(cliq_send(self->comm, numbers, sizeof *numbers, !self->rank, tag, CLIQ_NOW));
        OK(cliq_probe(self->comm, CLIQ_ANY_SOURCE, TAGS - 1, CLIQ_FOREVER, NULL));
        for (int tag = TAGS - 1; tag >= 0; tag--)
            OK(cliq_recv(self->comm, numbers + 1, sizeof *numbers, !self->rank, tag, NULL,
                         in_background && tag == 0 ? cliq_async(&requests[0]) : CLIQ_NOW));
        OK(cliq_allreduce(self->comm, numbers, numbers + 2, 1, CLIQ_I64, CLIQ_SUM,
                          in_background ? cliq_async(&requests[1]) : CLIQ_NOW));
        OK(cliq_wait_all(requests, 2, CLIQ_FOREVER, NULL));
        CHECK(numbers[1] == time && numbers[2] == 2 * time);
    }
}

static void stay_flat(struct rank *self) {
    const long times = *(long *)self->data / CALLS_EACH_TIME;
    call_often(self, 2000);
    const size_t heap = mallinfo2().uordblks;
    const size_t resident = resident_bytes();
    call_often(self, times);
    CHECK_THAT(mallinfo2().uordblks < heap + 64 * KIB && resident_bytes() < resident + 2 * MIB,
               "the heap went from %zu to %zu, and all memory from %zu to %zu", heap, mallinfo2().uordblks,
               resident, resident_bytes());
}

TEST(memory_is_flat_over_ten_million_calls) {
    RUN(2, stay_flat, .data = &(long){10000000});
    setenv("CLIQ_LINKS", "tcp", 1);
    RUN(2, stay_flat, .data = &(long){200000});
}
