/* All-reduce and barrier on host memory, between real processes and threads. */
#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "support/ranks.h"
#include "support/reference.h"

enum { GUARD = 0x5a, MARGIN = 128 };

struct plan {
    int calls;
    size_t most_bytes;
};

/* Where a rank can put a buffer: its heap, or one of two windows. */
struct places {
    cliq_win *win[2];
    char *base[3];
    size_t half; /* inputs go in the first half of a place, outputs in the second */
};

static void check_guards(const char *buffer, size_t bytes) {
    for (size_t i = 0; i < MARGIN / 2; i++)
        CHECK(*(buffer - 1 - i) == GUARD && buffer[bytes + i] == GUARD);
}

static void check_random_call(const struct rank *self, const struct places *places, size_t most_bytes,
                              uint64_t *shared) {
    cliq_type type;
    cliq_op op;
    random_reduction(shared, ~(1U << SCALED_SUM), &type, &op);
    const size_t count = random_size(shared, most_bytes / cliq_type_size(type));
    const size_t bytes = count * cliq_type_size(type);
    const uint64_t seed = random_next(shared);
    uint64_t own = seed + (uint64_t)self->rank;

    /* Mostly the ranks choose alike, which allows zero-copy; sometimes each chooses for itself. */
    uint64_t alike = random_next(shared);
    uint64_t *chooser = random_below(shared, 4) ? &alike : &own;
    const size_t alignment = alignment_of(type);
    char *in =
        places->base[random_below(chooser, 3)] + MARGIN / 2 + random_below(&own, 64 / alignment) * alignment;
    char *out = places->base[random_below(chooser, 3)] + places->half + MARGIN / 2 +
                random_below(&own, 64 / alignment) * alignment;
    if (random_below(chooser, 3) == 0)
        out = in;

    char *inputs = allocate(bytes * (size_t)(self->size + 1));
    char *wanted = inputs + bytes * (size_t)self->size;
    const void *all[CLIQ_MAX_HOST_RANKS];
    for (int rank = 0; rank < self->size; rank++) {
        random_elements(seed + (uint64_t)rank, type, inputs + bytes * (size_t)rank, count);
        all[rank] = inputs + bytes * (size_t)rank;
    }
    reference_reduce(type, op, all, NULL, self->size, wanted, count);
    memset(out - MARGIN / 2, GUARD, bytes + MARGIN);
    memcpy(in, all[self->rank], bytes);

    if (random_below(&own, 16) == 0)
        sleep_for(0.002); /* long enough for the others to fall asleep */
    OK(cliq_allreduce(self->comm, in, out, count, type, op, CLIQ_NOW));
    check_elements(cliq_op_name(op), type, out, wanted, count);
    check_guards(out, bytes);
    if (in != out)
        check_elements("the input", type, in, all[self->rank], count);
    free(inputs);
}

static void random_calls(struct rank *self) {
    const struct plan *plan = self->data;
    struct places places = {.half = plan->most_bytes + 2 * (size_t)MARGIN};
    for (int i = 0; i < 2; i++) {
        OK(cliq_win_create(self->comm, 2 * places.half, CLIQ_HOST, NULL, &places.win[i]));
        places.base[i] = cliq_win_ptr(places.win[i], self->rank);
    }
    places.base[2] = allocate(2 * places.half);
    uint64_t shared = (uint64_t)self->size;
    for (int call = 0; call < plan->calls; call++)
        check_random_call(self, &places, plan->most_bytes, &shared);
    free(places.base[2]);
    OK(cliq_win_free(places.win[0]));
    OK(cliq_win_free(places.win[1]));
}

TEST(random_calls_between_processes) {
    for (int size = 1; size <= 5; size++)
        RUN(size, random_calls, .data = &(struct plan){size == 2 ? 1000 : 200, 256 * KIB});
}

TEST(random_calls_between_threads) {
    for (int size = 2; size <= 8; size *= 2)
        RUN(size, random_calls, .threads = true, .data = &(struct plan){150, 64 * KIB});
}

TEST(random_calls_in_small_chunks_without_vectors) {
    setenv("CLIQ_CHUNK", "4K", 1);
    setenv("CLIQ_SIMD", "portable", 1);
    for (int size = 2; size <= 3; size++)
        RUN(size, random_calls, .data = &(struct plan){200, 64 * KIB});
}

TEST(sixty_four_ranks) {
    RUN(64, random_calls, .data = &(struct plan){20, 16 * KIB});
    RUN(64, random_calls, .threads = true, .data = &(struct plan){10, 16 * KIB});
}

static void sum_in_place(const struct rank *self, unsigned char *buffer, size_t count) {
    enum { PERIOD = 251 * 256 };
    static unsigned char pattern[PERIOD];
    for (size_t i = 0; i < PERIOD; i++)
        pattern[i] = (unsigned char)(i % 251 + (size_t)self->rank);
    for (size_t at = 0; at < count; at += PERIOD)
        memcpy(buffer + at, pattern, count - at < PERIOD ? count - at : PERIOD);
    OK(cliq_allreduce(self->comm, buffer, buffer, count, CLIQ_U8, CLIQ_SUM, CLIQ_NOW));
    for (size_t i = 0; i < PERIOD; i++)
        pattern[i] =
            (unsigned char)(i % 251 * (size_t)self->size + (size_t)(self->size * (self->size - 1) / 2));
    for (size_t at = 0; at < count; at += PERIOD)
        CHECK_THAT(memcmp(buffer + at, pattern, count - at < PERIOD ? count - at : PERIOD) == 0, "at %zu",
                   at);
}

static void sum_large_buffers(struct rank *self) {
    const size_t count = *(size_t *)self->data;
    unsigned char *heap = allocate(count + 1);
    sum_in_place(self, heap + 1, count);
    free(heap);
    cliq_win *win;
    OK(cliq_win_create(self->comm, count + 64, CLIQ_HOST, NULL, &win));
    sum_in_place(self, (unsigned char *)cliq_win_ptr(win, self->rank) + self->rank, count);
    OK(cliq_win_free(win));
}

TEST(results_larger_than_the_caches) {
    RUN(3, sum_large_buffers, .data = &(size_t){100 * MIB + 7});
}

TEST(more_than_two_to_the_31_elements) {
    RUN(2, sum_large_buffers, .data = &(size_t){((size_t)1 << 31) + 4099});
}

/* No pause between calls of changing sizes: a rank that runs ahead must not spoil what another still reads.
 */
static void hurry(struct rank *self) {
    enum { MOST = 3000 };
    int32_t values[MOST];
    uint64_t shared = 7;
    for (int32_t call = 0; call < 20000; call++) {
        const size_t count = random_size(&shared, MOST);
        for (size_t i = 0; i < count; i++)
            values[i] = call + (int32_t)i + self->rank;
        if (call % 7 == 0)
            OK(cliq_barrier(self->comm, CLIQ_NOW));
        OK(cliq_allreduce(self->comm, values, values, count, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
        for (size_t i = 0; i < count; i++)
            CHECK(values[i] == (call + (int32_t)i) * self->size + self->size * (self->size - 1) / 2);
    }
}

TEST(calls_of_changing_sizes_back_to_back) {
    RUN(2, hurry);
    RUN(3, hurry);
    setenv("CLIQ_SPIN", "0",
           1); /* every wait sleeps, so a lost wake-up would cost this test its time limit */
    RUN(3, hurry);
}

static void reduce_in_an_odd_mode(struct rank *self) {
    enum { COUNT = 100 };
    uint32_t values[COUNT];
    for (int i = 0; i < COUNT; i++) /* subnormals; and 1 + 2^-30, which rounds up only in the caller's mode */
        values[i] = i % 2 ? 1 : (uint32_t[]){0x3f800000, 0x30800000}[self->rank];
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    const unsigned flush_subnormals = 0x8040;
    _mm_setcsr(_mm_getcsr() | flush_subnormals);
#endif
    OK(cliq_allreduce(self->comm, values, values, COUNT, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    for (int i = 0; i < COUNT; i++)
        CHECK(values[i] == (i % 2 ? 2 : 0x3f800000));
#if defined(__x86_64__)
    CHECK((_mm_getcsr() & flush_subnormals) == flush_subnormals && _MM_GET_ROUNDING_MODE() == _MM_ROUND_UP);
#endif
}

static void keep_the_mode_through_many_chunks(struct rank *self) {
    volatile float least = 0x1p-30F;
    float *values = allocate(4 * MIB);
    fesetround(FE_UPWARD);
    OK(cliq_reduce_scatter(self->comm, values, values + MIB / 2, MIB / 4, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    CHECK(1 + least > 1);
    free(values);
}

TEST(the_callers_floating_point_mode_changes_nothing) {
    RUN(2, reduce_in_an_odd_mode);
    RUN(1, keep_the_mode_through_many_chunks);
    RUN(2, keep_the_mode_through_many_chunks);
}

static void count_arrivals(struct rank *self) {
    atomic_int *arrivals = self->data;
    for (int round = 1; round <= 200; round++) {
        if (round % self->size == self->rank)
            sleep_for(0.0005);
        ++*arrivals;
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        CHECK(*arrivals >= round * self->size);
    }
}

TEST(nobody_leaves_a_barrier_before_all_have_come) {
    RUN(2, count_arrivals, .data = allocate_shared(sizeof(int)));
    RUN(7, count_arrivals, .data = allocate_shared(sizeof(int)));
}
