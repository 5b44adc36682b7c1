/* Every collective on host memory. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "support/program.h"
#include "support/ranks.h"

static void follow_program(struct rank *self) {
    run_program(self->comm, *(struct program *)self->data);
}

TEST(random_programs_on_one_to_nine_processes) {
    for (int size = 1; size <= 9; size++)
        RUN(size, follow_program,
            .data = &(struct program){(uint64_t)size, size == 2 ? 1500 : 250, 400 * KIB / (size_t)size});
}

TEST(random_programs_between_threads) {
    for (int size = 2; size <= 5; size++)
        RUN(size, follow_program, .threads = true,
            .data = &(struct program){10 + (uint64_t)size, 200, 40 * KIB});
}

TEST(random_programs_in_small_chunks) {
    setenv("CLIQ_CHUNK", "4K", 1);
    for (int size = 2; size <= 4; size++)
        RUN(size, follow_program, .data = &(struct program){20 + (uint64_t)size, 400, 40 * KIB});
    RUN(64, follow_program, .data = &(struct program){30, 40, 300});
}

/* ---- Large blocks, which ranks read from each other's memory where the system allows it ---- */

static void forbid_reading(uint32_t action) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules}) == 0);
}

static void kill_rank_1_for_reading(struct rank *self) {
    if (self->rank == 1)
        forbid_reading(SECCOMP_RET_KILL_PROCESS);
}

static void move_large_blocks(struct rank *self) {
    enum { COUNT = 300001 };
    const size_t size = (size_t)self->size;
    const size_t counts[] = {COUNT, COUNT, COUNT};
    int32_t *in = allocate(2 * size * COUNT * sizeof *in);
    if (self->data && self->rank == 1) /* only after set-up has found that it works */
        forbid_reading(SECCOMP_RET_ERRNO | EPERM);
    for (int32_t way = 0; way < 4; way++) {
        int32_t *out = way == 0 && self->rank == 1 ? in : in + size * COUNT;
        for (size_t i = 0; i < size * COUNT; i++)
            in[i] = (int32_t)i * 16 + self->rank * 4 + way;
        if (way < 2)
            OK(cliq_alltoall(self->comm, in, out, COUNT, CLIQ_I32, CLIQ_NOW));
        else if (way == 2)
            OK(cliq_alltoallv(self->comm, in, counts, NULL, out, counts, NULL, CLIQ_I32, CLIQ_NOW));
        else
            OK(cliq_scatter(self->comm, in, out, COUNT, CLIQ_I32, 0, CLIQ_NOW));
        for (int32_t i = 0; i < (way == 3 ? 1 : self->size) * COUNT; i++)
            CHECK(out[i] == (self->rank * COUNT + i % COUNT) * 16 + i / COUNT * 4 + way);
    }
    free(in);
}

TEST(large_blocks_arrive_whether_or_not_ranks_may_read_each_other) {
    RUN(2, move_large_blocks);
    RUN(3, move_large_blocks);
    RUN(3, move_large_blocks, .before = kill_rank_1_for_reading);
    RUN(3, move_large_blocks, .data = &(int){1});
}

enum { LARGE_COUNT = 70001 };

/* Receivers that find the root there read at once; the others wait for a while, and then meet it first. */
static void scatter_with_one_late(struct rank *self) {
    /* With malloc's addresses, rank 1's output lies 12 bytes past its source, modulo a page. */
    int32_t *in = allocate(2 * MIB);
    int32_t *out = in + MIB / 4 + LARGE_COUNT + 3;
    for (int32_t way = 0; way < self->size * self->size; way++) {
        const int root = way % self->size;
        if (self->rank == way / self->size)
            sleep_for(0.01);
        for (int32_t i = 0; i < self->size * LARGE_COUNT; i++)
            in[i] = self->rank == root ? i * 16 + way : -1;
        OK(cliq_scatter(self->comm, in, out, LARGE_COUNT, CLIQ_I32, root, CLIQ_NOW));
        for (int32_t i = 0; i < LARGE_COUNT; i++)
            CHECK(out[i] == (self->rank * LARGE_COUNT + i) * 16 + way);
    }
    EXPECT(cliq_scatter(self->comm, in, out, LARGE_COUNT, CLIQ_I32, self->rank == 0, CLIQ_NOW),
           CLIQ_ERR_MISMATCH, "root 0", "root 1");
    free(in);
}

TEST(a_large_scatter_ends_whoever_is_late_and_when_each_waits_for_the_other) {
    RUN(2, scatter_with_one_late);
    RUN(3, scatter_with_one_late);
}

/* Only rank 1 can tell, before the counts are known, that the blocks will be read where they lie. */
static void exchange_one_large_block(struct rank *self) {
    enum { SMALL = 5 };
    size_t sent[] = {SMALL, SMALL, self->rank == 1 ? LARGE_COUNT : SMALL};
    size_t received[] = {SMALL, self->rank == 2 ? LARGE_COUNT : SMALL, SMALL};
    int32_t *in = allocate(4 * sizeof *in * LARGE_COUNT);
    int32_t *out = in + 2 * (size_t)LARGE_COUNT;
    if (self->data && self->rank == 2)
        forbid_reading(SECCOMP_RET_ERRNO | EPERM);
    for (int32_t i = 0; i < 2 * LARGE_COUNT; i++)
        in[i] = i * 4 + self->rank;
    OK(cliq_alltoallv(self->comm, in, sent, NULL, out, received, NULL, CLIQ_I32, CLIQ_NOW));
    for (int32_t from = 0; from < 3; out += received[from++]) {
        for (int32_t i = 0; i < (int32_t)received[from]; i++)
            CHECK(out[i] == (self->rank * SMALL + i) * 4 + from);
    }
    free(in);
}

TEST(small_blocks_arrive_beside_a_large_one) {
    RUN(3, exchange_one_large_block);
    RUN(3, exchange_one_large_block, .data = &(int){1});
}

/* ---- Counts past 2^31. Untouched input pages cost no memory, so only marks at each end and in between are
 * set. ---- */

#define HUGE_COUNT (((size_t)1 << 31) + 4097)
static const size_t marks[] = {0, ((size_t)1 << 31) - 1, (size_t)1 << 31, HUGE_COUNT - 1};

static void set_marks(unsigned char *block, int value) {
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        block[marks[i]] = (unsigned char)(value + (int)i);
}

static void check_marks(unsigned char *block, int value, int step) {
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        CHECK_THAT(block[marks[i]] == value + step * (int)i, "mark %zu is %d", i, block[marks[i]]);
        block[marks[i]] = 0;
    }
}

static void move_huge_blocks(struct rank *self) {
    cliq_comm *comm = self->comm;
    const int rank = self->rank;
    unsigned char *in = allocate(2 * HUGE_COUNT);
    unsigned char *out = allocate(HUGE_COUNT + 1);
    set_marks(in, 10 + 20 * rank);
    set_marks(in + HUGE_COUNT, 20 + 20 * rank);

    OK(cliq_reduce_scatter(comm, in, out, HUGE_COUNT, CLIQ_U8, CLIQ_SUM, CLIQ_NOW));
    check_marks(out, 40 + 20 * rank, 2);
    OK(cliq_scatter(comm, in, out, HUGE_COUNT, CLIQ_U8, 1, CLIQ_NOW));
    check_marks(out, 30 + 10 * rank, 1);
    OK(cliq_reduce(comm, in, out, HUGE_COUNT, CLIQ_U8, CLIQ_MAX, 0, CLIQ_NOW));
    if (rank == 0)
        check_marks(out, 30, 1);
    OK(cliq_broadcast(comm, rank ? out : in, HUGE_COUNT, CLIQ_U8, 0, CLIQ_NOW));
    if (rank == 1)
        check_marks(out, 10, 1);
    OK(cliq_allgatherv(comm, in, out, (size_t[]){HUGE_COUNT, 1}, NULL, CLIQ_U8, CLIQ_NOW));
    check_marks(out, 10, 1);
    CHECK(out[HUGE_COUNT] == 30);
    const size_t counts[] = {rank ? HUGE_COUNT : 0, rank ? 0 : HUGE_COUNT};
    OK(cliq_alltoallv(comm, in, counts, (size_t[]){0, HUGE_COUNT}, out, counts, NULL, CLIQ_U8, CLIQ_NOW));
    check_marks(out, rank ? 20 : 30, 1);

    cliq_envelope envelope = {.bytes = HUGE_COUNT};
    OK(rank ? cliq_recv(comm, out, HUGE_COUNT, 0, 0, &envelope, CLIQ_NOW)
            : cliq_send(comm, in, HUGE_COUNT, 1, 0, CLIQ_NOW));
    CHECK(envelope.bytes == HUGE_COUNT);
    if (rank == 1)
        check_marks(out, 10, 1);
    free(in);
    free(out);
}

TEST(counts_past_two_to_the_31_are_exact) {
    RUN(2, move_huge_blocks);
}

/* ---- Calls that disagree ---- */

static void disagree(struct rank *self) {
    static int32_t in[300000], out[300000];
    cliq_comm *comm = self->comm;
    const bool is_odd = self->rank == 2;
    const size_t usual[] = {5, 90000, 7};
    const size_t odd[] = {5, 90000, 6};
    const size_t to_me[] = {usual[self->rank], usual[self->rank], usual[self->rank]};
    memset(in, 1, sizeof in);
    switch (*(int *)self->data) {
    case 0:
        EXPECT(cliq_broadcast(comm, out, 9, CLIQ_I32, is_odd, CLIQ_NOW), CLIQ_ERR_MISMATCH, "root 0",
               "root 1");
        break;
    case 1:
        EXPECT(is_odd ? cliq_alltoall(comm, in, out, 9, CLIQ_I32, CLIQ_NOW)
                      : cliq_allgather(comm, in, out, 9, CLIQ_I32, CLIQ_NOW),
               CLIQ_ERR_MISMATCH, "alltoall(", "allgather(");
        break;
    case 2:
        EXPECT(cliq_allgatherv(comm, in, out, self->rank == 1 ? odd : usual, NULL, CLIQ_I32, CLIQ_NOW),
               CLIQ_ERR_MISMATCH, "rank 2 sends count 7 to rank 1, which expects count 6");
        break;
    case 3:
        EXPECT(cliq_alltoallv(comm, in, self->rank == 1 ? odd : usual, NULL, out, to_me, NULL, CLIQ_I32,
                              CLIQ_NOW),
               CLIQ_ERR_MISMATCH, "rank 1 sends count 6 to rank 2, which expects count 7");
        break;
    default:
        EXPECT(cliq_reduce(comm, in, out, is_odd ? 0 : 50000, CLIQ_I32, CLIQ_SUM, 0, CLIQ_NOW),
               CLIQ_ERR_MISMATCH, "count 0", "count 50000");
    }
    CHECK(!memchr(out, 1, sizeof out));
}

TEST(roots_kinds_and_uneven_counts_that_disagree_fail_on_all_ranks) {
    for (int way = 0; way < 5; way++)
        RUN(3, disagree, .data = &way);
}

static void misuse(struct rank *self) {
    cliq_comm *comm = self->comm;
    int32_t a[16] = {0};
    const size_t twos[] = {2, 2};
    cliq_op op;
    REFUSED(cliq_broadcast(comm, a, 1, CLIQ_I32, 2, CLIQ_NOW), "root is 2");
    REFUSED(cliq_broadcast(comm, NULL, 1, CLIQ_I32, 0, CLIQ_NOW), "data is NULL");
    REFUSED(cliq_broadcast_alloc(comm, NULL, &(size_t){0}, 0, CLIQ_NOW), "data");
    REFUSED(cliq_reduce(comm, a, NULL, 1, CLIQ_I32, CLIQ_SUM, self->rank, CLIQ_NOW), "out is NULL");
    REFUSED(cliq_reduce(comm, a, a, 1, CLIQ_I32, CLIQ_SUM, -1, CLIQ_NOW), "root is -1");
    REFUSED(cliq_allgather(comm, &a[1 - self->rank], a, 1, CLIQ_I32, CLIQ_NOW), "overlap");
    REFUSED(cliq_reduce_scatter(comm, a, &a[1 - self->rank], 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW), "overlap");
    REFUSED(cliq_alltoall(comm, a, a + 1, 1, CLIQ_I32, CLIQ_NOW), "overlap");
    REFUSED(cliq_allgatherv(comm, a, a + 8, NULL, NULL, CLIQ_I32, CLIQ_NOW), "counts");
    REFUSED(cliq_allgatherv(comm, a, a + 8, twos, (size_t[]){1, 0}, CLIQ_I32, CLIQ_NOW), "blocks 0 and 1");
    REFUSED(cliq_allgatherv(comm, a, a + 8, twos, (size_t[]){0, SIZE_MAX}, CLIQ_I32, CLIQ_NOW), "offsets");
    REFUSED(cliq_alltoallv(comm, a, twos, NULL, a, twos, NULL, CLIQ_I32, CLIQ_NOW), "overlaps");
    REFUSED(cliq_barrier(comm, cliq_async(NULL)), "cliq_async(NULL)");
    EXPECT(cliq_alltoall(comm, a, a, 1, CLIQ_I32, cliq_on(NULL)), CLIQ_ERR_UNSUPPORTED, "stream");

    OK(cliq_op_create_scaled_sum(comm, 0.5, &op));
    REFUSED(cliq_allreduce(comm, a, a, 1, CLIQ_I32, op, CLIQ_NOW), "0.5", "whole");
    REFUSED(cliq_allreduce(comm, a, a, 1, CLIQ_BYTE, (OK(cliq_op_free(comm, op)), op), CLIQ_NOW), "op is");
    REFUSED(cliq_op_free(comm, op), "op is");
    REFUSED(cliq_op_free(comm, CLIQ_SUM), "op is 1");
    cliq_status status;
    while ((status = cliq_op_create_scaled_sum(comm, 2, &op)) == CLIQ_OK) {
    }
    EXPECT(status, CLIQ_ERR_LIMIT, "1024");
    OK(cliq_barrier(comm, CLIQ_NOW));
}

TEST(bad_arguments_are_named_and_are_no_fault) {
    RUN(2, misuse);
}
