/* All-reduce with residual and RMSNorm, on the host. */
#include <math.h>
#include <stdlib.h>

#include "support/norm.h"
#include "support/ranks.h"

static void check_same_on_all(cliq_comm *comm, const char *out, size_t bytes) {
    char *first = memcpy(allocate(bytes), out, bytes);
    OK(cliq_broadcast(comm, first, bytes, CLIQ_BYTE, 0, CLIQ_NOW));
    CHECK(memcmp(first, out, bytes) == 0);
    free(first);
}

static void normalize_random_rows(struct rank *self) {
    uint64_t shared = 3;
    for (int trial = 0; trial < 90; trial++) {
        const size_t width = trial < 3 ? 65536 : 1 + random_size(&shared, 9000);
        struct norm_case drawn = draw_norm_case(100 * (uint64_t)trial + 100, random_below(&shared, 4), width,
                                                self->rank, self->size);
        char *spare = allocate(drawn.bytes);
        char *out = trial % 2 ? drawn.in : spare;
        cliq_request *request = NULL;
        OK(cliq_allreduce_rmsnorm(self->comm, drawn.in, out, drawn.residual, drawn.weight, drawn.rows, width,
                                  drawn.type, drawn.epsilon, trial % 4 ? CLIQ_NOW : cliq_async(&request)));
        OK(cliq_wait(&request, CLIQ_FOREVER));
        check_same_on_all(self->comm, out, drawn.bytes);
        check_norm_case(&drawn, out, drawn.residual);
        free(spare);
    }
}

static void choose_instructions(struct rank *self) {
    const char *sets[] = {"portable", "auto", "auto"};
#ifdef __x86_64__
    sets[2] = __builtin_cpu_supports("avx2") ? "avx2" : "auto";
#endif
    setenv("CLIQ_SIMD", sets[self->rank], 1);
}

TEST(within_tolerance_and_the_same_bits_with_every_instruction_set) {
    RUN(1, normalize_random_rows);
    RUN(3, normalize_random_rows, .before = choose_instructions);
}

static void misuse(struct rank *self) {
    float x[12] = {1, 2, NAN, 4};
    float residual[4] = {0};
    const float weight[] = {1, 1, 1, 1};
    cliq_comm *comm = self->comm;
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, 1, 2, CLIQ_F64, 0, CLIQ_NOW), "f64");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, 1, 0, CLIQ_F32, 0, CLIQ_NOW), "width");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, SIZE_MAX, 4, CLIQ_F32, 0, CLIQ_NOW),
            "memory");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, 1, 4, CLIQ_F32, -1, CLIQ_NOW), "epsilon");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, NULL, weight, 1, 4, CLIQ_F32, 0, CLIQ_NOW),
            "residual is NULL");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x + 4, x + 2, weight, 1, 4, CLIQ_F32, 0, CLIQ_NOW),
            "in and residual");
    REFUSED(cliq_allreduce_rmsnorm(comm, x, x, residual, x, 1, 4, CLIQ_F32, 0, CLIQ_NOW), "out and weight");

    OK(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, 2, 2, CLIQ_F32, 0, CLIQ_NOW));
    CHECK(residual[1] == 4 && fabsf(x[1] - 4 / sqrtf(10)) < 1e-6F && isnan(x[2]) && isnan(x[3]));
    const size_t width = self->rank ? 2 : 4;
    EXPECT(cliq_allreduce_rmsnorm(comm, x, x, residual, weight, 4 / width, width, CLIQ_F32, 0, CLIQ_NOW),
           CLIQ_ERR_MISMATCH, "width 2", "width 4");
}

TEST(bad_arguments_and_differing_widths_are_named) {
    RUN(2, misuse);
}
