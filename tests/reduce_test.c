/* Every instruction set that this processor has, against the reference. */
#include <stdio.h>
#include <stdlib.h>

#include "base/handover.h"
#include "reduce/reduce.h"
#include "support/reference.h"

enum { MOST_INS = 9, MOST_OUTS = 3, MOST_BYTES = 3000, SLACK = 128, GUARD = 0xa5 };

static size_t usable_sets(const struct cq_instruction_set **sets) {
    size_t count = 0;
    for (enum cq_simd simd = CQ_SIMD_PORTABLE; simd <= CQ_SIMD_NEON; simd++)
        count += cq_instruction_set_choose(simd, &sets[count]) == CLIQ_OK;
    return count;
}

static void check_random_case(const struct cq_instruction_set *set, cliq_type type, cliq_op op,
                              uint64_t *state) {
    static _Alignas(64) unsigned char inputs[MOST_INS][MOST_BYTES + SLACK];
    static _Alignas(64) unsigned char outputs[MOST_OUTS][MOST_BYTES + 2 * SLACK];
    static unsigned char wanted[MOST_BYTES];
    const size_t size = cliq_type_size(type);
    const size_t count = random_size(state, MOST_BYTES / size);
    const size_t alignment = alignment_of(type);
    const void *in[MOST_INS];
    void *out[MOST_OUTS] = {NULL};
    double scale[MOST_INS];
    struct cq_reduction reduction = {in, out, scale, .ins = 2};
    if (random_below(state, 2))
        reduction.ins = 1 + (int)random_below(state, MOST_INS);
    reduction.outs = 1 + (int)random_below(state, MOST_OUTS);
    reduction.streamed = random_below(state, 2) ? (int)random_below(state, (size_t)reduction.outs + 1) : 0;
    reduction.prefetch = random_below(state, 2);

    memset(outputs, GUARD, sizeof outputs);
    for (int i = 0; i < reduction.outs; i++)
        out[i] = outputs[i] + 64 + random_below(state, 64 / alignment) * alignment;
    const int in_place = (int)random_below(state, 2 * (size_t)reduction.ins);
    for (int i = 0; i < reduction.ins; i++) {
        void *buffer = i == in_place ? out[0] : inputs[i] + random_below(state, 64 / alignment) * alignment;
        random_elements(random_next(state), type, buffer, count);
        in[i] = buffer;
        scale[i] = ((double)random_below(state, 41) - 20) / (is_float(type) ? 7 : 1);
    }
    reference_reduce(type, op, in, scale, reduction.ins, wanted, count);
    cq_reducer(set, type, op)(&reduction, 0, count);

    char what[64];
    snprintf(what, sizeof what, "%s %s of %d", set->name, cq_op_name(op), reduction.ins);
    for (int i = 0; i < reduction.outs; i++) {
        const unsigned char *result = out[i];
        check_elements(what, type, result, wanted, count);
        for (size_t beyond = 0; beyond < 64; beyond++)
            CHECK_THAT(*(result - 1 - beyond) == GUARD && result[count * size + beyond] == GUARD,
                       "%s overran", what);
    }
}

TEST(every_reduction_matches_the_reference) {
    const struct cq_instruction_set *sets[CQ_SIMD_NEON + 1];
    const size_t set_count = usable_sets(sets);
    uint64_t state = 1;
    for (size_t set = 0; set < set_count; set++) {
        printf("checking %s\n", sets[set]->name);
        for (cliq_type type = CLIQ_BYTE; type <= CLIQ_F64_INDEX; type++) {
            for (cliq_op op = CLIQ_SUM; op <= SCALED_SUM; op++) {
                CHECK(makes_sense(type, op) == !!(cq_types[type].ops & CQ_OP_BIT(op)));
                for (int trial = 0; makes_sense(type, op) && trial < 40; trial++)
                    check_random_case(sets[set], type, op, &state);
            }
        }
    }
}

/* Every pair of 8-bit codes; and every 16-bit code, beside random ones. */
TEST(every_code_of_a_narrow_float_matches_the_reference) {
    enum { CODES = 1 << 16 };
    static uint16_t a[CODES], b[CODES], got[CODES], wanted[CODES];
    const struct cq_instruction_set *sets[CQ_SIMD_NEON + 1];
    const size_t set_count = usable_sets(sets);
    for (cliq_type type = CLIQ_F8E4M3; type <= CLIQ_BF16; type++) {
        random_elements(type, type, b, CODES);
        for (size_t i = 0; i < CODES; i++) {
            if (cliq_type_size(type) == 2) {
                a[i] = (uint16_t)i;
            } else {
                ((uint8_t *)a)[i] = (uint8_t)i;
                ((uint8_t *)b)[i] = (uint8_t)(i >> 8);
            }
        }
        const struct cq_reduction reduction = {(const void *[]){a, b}, (void *[]){got}, NULL, 2, 1};
        for (cliq_op op = CLIQ_SUM; op <= CLIQ_AVG; op++) {
            reference_reduce(type, op, reduction.in, NULL, 2, wanted, CODES);
            for (size_t set = 0; set < set_count; set++) {
                memset(got, GUARD, sizeof got);
                cq_reducer(sets[set], type, op)(&reduction, 0, CODES);
                check_elements(sets[set]->name, type, got, wanted, CODES);
            }
        }
    }
}

/* Worked by hand, so that the library and the reference cannot be wrong together. */
TEST(known_results) {
    static const struct {
        cliq_type type;
        cliq_op op;
        uint64_t in[3], wanted;
    } cases[] = {
        {CLIQ_BF16, CLIQ_SUM, {0x4380, 0x3f80, 0x3f80}, 0x4381},       /* 256 + 1 + 1, rounded once */
        {CLIQ_F16, CLIQ_AVG, {0x7bff, 0x7bff, 0x7bff}, 0x7bff},        /* the sum does not overflow */
        {CLIQ_F16, CLIQ_SUM, {0x7bff, 0x4c00, 0}, 0x7c00},             /* 65504 + 16 rounds to infinity */
        {CLIQ_BF16, CLIQ_SUM, {1, 1, 1}, 3},                           /* subnormals are kept */
        {CLIQ_F32, CLIQ_SUM, {0x4b800000, 0x3f800000, 0xcb800000}, 0}, /* (2^24 + 1) - 2^24, in rank order */
        {CLIQ_F32, CLIQ_MIN, {0, 0x80000000, 0}, 0x80000000},          /* -0 is below +0 */
        {CLIQ_F32, CLIQ_MAX, {0x3f800000, 0xff800001, 0}, 0x7fc00000}, /* a NaN wins, and is canonical */
        {CLIQ_F8E4M3, CLIQ_SUM, {0x7e, 0x7e, 0}, 0x7e},                /* 448 + 448 saturates */
        {CLIQ_F8E5M2, CLIQ_SUM, {0xfc, 0, 0}, 0xfb},                   /* so does an infinity */
        {CLIQ_U8, CLIQ_AVG, {200, 200, 200}, 29},                      /* the sum wraps to 88 */
        {CLIQ_I32, CLIQ_AVG, {0xfffffffb, 0, 0}, 0xffffffff},          /* -5 / 3 is -1 */
        {CLIQ_BOOL, CLIQ_LXOR, {2, 4, 8}, 1},
        {CLIQ_I32_INDEX,
         CLIQ_MAXLOC,
         {0x900000005, 0x300000005, 0x100000004},
         0x300000005}, /* the lower index */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t from_library = 0;
        uint64_t from_reference = 0;
        const void *in[] = {&cases[i].in[0], &cases[i].in[1], &cases[i].in[2]};
        cq_reducer(&cq_portable, cases[i].type,
                   cases[i].op)(&(struct cq_reduction){in, (void *[]){&from_library}, NULL, 3, 1}, 0, 1);
        reference_reduce(cases[i].type, cases[i].op, in, NULL, 3, &from_reference, 1);
        CHECK_THAT(from_library == cases[i].wanted && from_reference == cases[i].wanted, "case %zu", i);
    }
}

/* Targets lie a little before or past their sources, modulo a page; and some overlap them. */
TEST(copies_are_exact_at_the_distances_that_stall_memcpy) {
    static char memory[32 * KIB], wanted[32 * KIB];
    const struct cq_instruction_set *sets[CQ_SIMD_NEON + 1];
    uint64_t state = 3;
    for (int trial = 0; trial < 1500; trial++) {
        const size_t bytes = random_size(&state, 6 * KIB);
        const size_t from = 8 * KIB + 64 + random_below(&state, 64);
        const size_t pages = random_below(&state, 5);
        const size_t to = from + pages * 4 * KIB - 8 * KIB + random_below(&state, 48) - 8;
        random_elements(random_next(&state), CLIQ_BYTE, memory + from, bytes);
        memcpy(wanted, memory, sizeof memory);
        memmove(wanted + to, wanted + from, bytes);
        if (pages % 4 == 0 && trial % 2 && usable_sets(sets) > 1)
            cq_copy_downward(memory + to, memory + from, bytes);
        else
            cq_move(memory + to, memory + from, bytes);
        CHECK_THAT(memcmp(memory, wanted, sizeof memory) == 0, "%zu bytes from %zu to %zu", bytes, from, to);
    }
}

TEST(a_writer_follows_the_quicker_way_but_not_one_slow_piece) {
    struct cq_handover handover = {0};
    cq_handover_learn(&handover, false, 100);
    CHECK(!handover.streams);
    cq_handover_learn(&handover, true, 150);
    cq_handover_learn(&handover, false, 1000000);
    CHECK(!handover.streams);
    cq_handover_learn(&handover, false, 500);
    CHECK(handover.streams);
    cq_handover_learn(&handover, false, 100);
    CHECK(!handover.streams);
}

TEST(streaming_copies_are_exact) {
    static unsigned char from[1024], to[1024], wanted[1024];
    const struct cq_instruction_set *sets[CQ_SIMD_NEON + 1];
    const size_t set_count = usable_sets(sets);
    uint64_t state = 2;
    for (size_t trial = 0; trial < 1000 * set_count; trial++) {
        const size_t bytes = random_size(&state, 800);
        const size_t source = random_below(&state, 128);
        const size_t target = random_below(&state, 128);
        random_elements(trial, CLIQ_BYTE, from, sizeof from);
        memcpy(wanted + target, from + source, bytes);
        sets[trial / 1000]->stream(to + target, from + source, bytes);
        CHECK(memcmp(to, wanted, sizeof to) == 0);
    }
}
