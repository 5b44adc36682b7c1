/* The loops over whole buffers, for one vector instruction set. Included last; the including file then
 * defines its table with CQ_VECTOR_SET. */
#pragma once

#include "reduce/lanes.h"
#include "reduce/norm.h"

CQ_INLINE vec load(const void *buffer, size_t offset) {
    vec value;
    memcpy(&value, (const char *)buffer + offset, sizeof value);
    return value;
}

CQ_INLINE void store(void *buffer, size_t offset, vec value, bool streamed) {
    if (streamed)
        stream_store((char *)buffer + offset, value);
    else
        memcpy((char *)buffer + offset, &value, sizeof value);
}

CQ_INLINE bool streams(const struct cq_reduction *r, int out, size_t offset) {
    return out < r->streamed && ((uintptr_t)r->out[out] + offset) % VECTOR_BYTES == 0;
}

#define PREFETCH_DISTANCE ((size_t)1024)

/* Never beyond `end`: that would take lines away from the rank that is writing them. */
CQ_INLINE void prefetch_line(const struct cq_reduction *r, size_t at, size_t end) {
    if (at >= end)
        return;
    for (int out = r->streamed; out < r->outs; out++)
        __builtin_prefetch((char *)r->out[out] + at, 1);
    for (int in = 0; in < r->ins; in++)
        __builtin_prefetch((const char *)r->in[in] + at, 0);
}

static __attribute__((noinline)) void prefetch_start(const struct cq_reduction *r, size_t begin, size_t end) {
    for (size_t at = begin; at < cq_min(begin + PREFETCH_DISTANCE, end); at += CQ_LINE)
        prefetch_line(r, at, end);
}

/* Two ranks are the common case, and the one in which the loop's own overhead shows. */
CQ_INLINE void reduce_two(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t begin, size_t end,
                          bool two_outs, bool prefetch, bool stream_first, bool stream_second) {
    const void *a = r->in[0];
    const void *b = r->in[1];
    void *first = r->out[0];
    void *second = r->out[two_outs];
    const double scale[2] = {op == CQ_SCALED_SUM ? r->scale[0] : 0, op == CQ_SCALED_SUM ? r->scale[1] : 0};
#pragma GCC unroll 2
    for (size_t at = begin; at < end; at += VECTOR_BYTES) {
        const size_t ahead = at + PREFETCH_DISTANCE;
        if (prefetch && at % CQ_LINE < VECTOR_BYTES && ahead < end) {
            __builtin_prefetch((const char *)a + ahead, 0);
            __builtin_prefetch((const char *)b + ahead, 0);
            if (!stream_first)
                __builtin_prefetch((char *)first + ahead, 1);
            if (!stream_second)
                __builtin_prefetch((char *)second + ahead, 1);
        }
        wide total =
            combine(type, op, term(type, op, load(a, at), scale, 0), term(type, op, load(b, at), scale, 1));
        vec result = finish(type, op, total, 2);
        store(first, at, result, stream_first);
        if (two_outs)
            store(second, at, result, stream_second);
    }
}

/* Takes `width` vectors from each buffer in turn. */
CQ_INLINE void reduce_many(cliq_type type, cliq_op op, struct cq_reduction r, size_t begin, size_t end,
                           size_t width) {
    enum { WIDEST = 4 };
    for (size_t at = begin; at < end; at += width * VECTOR_BYTES) {
        wide total[WIDEST];
        vec result[WIDEST];
        for (size_t line = 0; r.prefetch && line < width * VECTOR_BYTES; line += CQ_LINE)
            prefetch_line(&r, at + line + PREFETCH_DISTANCE, end);
#pragma GCC unroll 4
        for (size_t i = 0; i < width; i++)
            total[i] = term(type, op, load(r.in[0], at + i * VECTOR_BYTES), r.scale, 0);
        for (int in = 1; in < r.ins; in++) {
#pragma GCC unroll 4
            for (size_t i = 0; i < width; i++)
                total[i] = combine(type, op, total[i],
                                   term(type, op, load(r.in[in], at + i * VECTOR_BYTES), r.scale, in));
        }
#pragma GCC unroll 4
        for (size_t i = 0; i < width; i++)
            result[i] = finish(type, op, total[i], r.ins);
        for (int out = 0; out < r.outs; out++) {
            void *to = r.out[out];
            const bool streamed = streams(&r, out, at);
#pragma GCC unroll 4
            for (size_t i = 0; i < width; i++)
                store(to, at + i * VECTOR_BYTES, result[i], streamed);
        }
    }
}

/* `begin` and `end` are byte offsets, a whole number of vectors apart. Only the reductions that programs
 * spend their time in get the unrolled loops, which keeps the library small and quick to build. */
CQ_INLINE void reduce_vectors(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t begin,
                              size_t end) {
    const bool is_hot = type >= CLIQ_F16 && (op == CLIQ_SUM || op == CLIQ_AVG);
    if (r->prefetch)
        prefetch_start(r, begin, end);
    if (r->ins == 2 && r->outs <= 2) {
        const bool two_outs = r->outs == 2;
        const bool is_plain = is_hot && !r->streamed && !r->prefetch;
        if (is_plain && two_outs)
            reduce_two(type, op, r, begin, end, true, false, false, false);
        else if (is_plain)
            reduce_two(type, op, r, begin, end, false, false, false, false);
        else if (is_hot && !r->streamed && two_outs)
            reduce_two(type, op, r, begin, end, true, true, false, false);
        else
            reduce_two(type, op, r, begin, end, two_outs, r->prefetch, streams(r, 0, begin),
                       two_outs && streams(r, 1, begin));
        return;
    }
    const size_t width = is_hot ? 4 / (size_t)parts_of(type) : 1;
    const size_t middle = width > 1 ? end - (end - begin) % (width * VECTOR_BYTES) : begin;
    reduce_many(type, op, *r, begin, middle, width);
    reduce_many(type, op, *r, middle, end, 1);
}

/* ---- Ragged ends. They are covered by pieces that overlap, which store the same results twice. ---- */

enum { WORD = sizeof(uint64_t), WORDS = VECTOR_BYTES / WORD };

/* `bytes` is from a word to a vector. */
CQ_INLINE vec load_short(const char *from, size_t bytes) {
    vec_u64 value = {0};
#pragma GCC unroll 8
    for (size_t i = 0; i < WORDS; i++) {
        uint64_t word;
        memcpy(&word, from + cq_min(i * WORD, bytes - WORD), WORD);
        value[i] = word;
    }
    return (vec)value;
}

CQ_INLINE void store_short(char *to, vec value, size_t bytes) {
#pragma GCC unroll 8
    for (size_t i = 0; i < WORDS; i++)
        memcpy(to + cq_min(i * WORD, bytes - WORD), &(uint64_t){((vec_u64)value)[i]}, WORD);
}

CQ_INLINE void reduce_short(cliq_type type, cliq_op op, struct cq_reduction r, size_t at, size_t bytes) {
    wide total = term(type, op, load_short((const char *)r.in[0] + at, bytes), r.scale, 0);
    for (int in = 1; in < r.ins; in++)
        total = combine(type, op, total,
                        term(type, op, load_short((const char *)r.in[in] + at, bytes), r.scale, in));
    const vec result = finish(type, op, total, r.ins);
    for (int out = 0; out < r.outs; out++)
        store_short((char *)r.out[out] + at, result, bytes);
}

CQ_INLINE vec reduce_vector(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t at) {
    wide total = term(type, op, load(r->in[0], at), r->scale, 0);
    for (int in = 1; in < r->ins; in++)
        total = combine(type, op, total, term(type, op, load(r->in[in], at), r->scale, in));
    return finish(type, op, total, r->ins);
}

/* For at least a vector. The last is reduced first, since an output may be an input. */
CQ_INLINE void reduce_long(cliq_type type, cliq_op op, const struct cq_reduction *r, size_t begin,
                           size_t end) {
    const size_t size = cq_types[type].size;
    const size_t last = end * size - VECTOR_BYTES;
    const size_t head = r->streamed ? -((uintptr_t)r->out[0] + begin * size) % CQ_LINE / size : 0;
    const size_t aligned = cq_min(begin + head, end);
    const size_t ragged = (end - aligned) * size % VECTOR_BYTES;
    const vec result = ragged ? reduce_vector(type, op, r, last) : splat(0);
    if (head)
        cq_portable.reduce[type][op](r, begin, aligned);
    reduce_vectors(type, op, r, aligned * size, end * size - ragged);
    if (r->streamed)
        stream_fence();
    for (int out = 0; ragged && out < r->outs; out++)
        store(r->out[out], last, result, false);
}

CQ_INLINE void reduce_range(cq_reduce_fn *long_way, cliq_type type, cliq_op op, const struct cq_reduction *r,
                            size_t begin, size_t end) {
    const size_t bytes = (end - begin) * cq_types[type].size;
    if (bytes >= VECTOR_BYTES)
        long_way(r, begin, end);
    else if (bytes >= WORD)
        reduce_short(type, op, *r, begin * cq_types[type].size, bytes);
    else
        cq_portable.reduce[type][op](r, begin, end);
}

static void stream_copy(void *to, const void *from, size_t bytes) {
    size_t at = cq_min(-(uintptr_t)to % CQ_LINE, bytes);
    memcpy(to, from, at);
#pragma GCC unroll 4
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES)
        store(to, at, load(from, at), true);
    stream_fence();
    memcpy((char *)to + at, (const char *)from + at, bytes - at);
}

/* ---- RMSNorm, a run at a time. The last run of a row is padded with zeros. ---- */

enum { RUN_VECTORS = CQ_NORM_RUN / VECTOR_BYTES };

CQ_INLINE void add_run(cliq_type type, const char *sum, char *residual, wide *squares) {
#pragma GCC unroll 4
    for (size_t i = 0; i < RUN_VECTORS; i++) {
        const size_t at = i * VECTOR_BYTES;
        const vec added = narrow(
            type, combine(type, CLIQ_SUM, widen(type, load(sum, at)), widen(type, load(residual, at))));
        store(residual, at, added, false);
        squares[i] = combine(type, CLIQ_SUM, squares[i],
                             combine(type, CLIQ_PROD, widen(type, added), widen(type, added)));
    }
}

CQ_INLINE void scale_run(cliq_type type, char *out, const char *residual, const char *weight, vec factor) {
#pragma GCC unroll 4
    for (size_t at = 0; at < CQ_NORM_RUN; at += VECTOR_BYTES) {
        const wide scaled =
            combine(type, CLIQ_PROD, widen(type, load(residual, at)), (wide){{factor, factor}});
        store(out, at, narrow(type, combine(type, CLIQ_PROD, scaled, widen(type, load(weight, at)))), false);
    }
}

CQ_INLINE void normalize(cliq_type type, char *sum, char *residual, const char *weight, size_t width,
                         float epsilon) {
    const size_t rest = width * cq_types[type].size % CQ_NORM_RUN;
    const size_t whole = width * cq_types[type].size - rest;
    char last_sum[CQ_NORM_RUN] = {0};
    char last_residual[CQ_NORM_RUN] = {0};
    char last_weight[CQ_NORM_RUN] = {0};
    memcpy(last_sum, sum + whole, rest);
    memcpy(last_residual, residual + whole, rest);
    memcpy(last_weight, weight + whole, rest);

    wide squares[RUN_VECTORS] = {0};
    for (size_t at = 0; at < whole; at += CQ_NORM_RUN)
        add_run(type, sum + at, residual + at, squares);
    add_run(type, last_sum, last_residual, squares);
    float sums[CQ_MOST_NORM_SUMS];
    const size_t count = CQ_NORM_RUN / cq_types[type].size;
    for (size_t i = 0; i < RUN_VECTORS; i++)
        memcpy(sums + i * count / RUN_VECTORS, squares[i].part, count / RUN_VECTORS * sizeof *sums);

    const vec factor = splat(cq_float_bits(cq_norm_factor(sums, count, width, epsilon)));
    for (size_t at = 0; at < whole; at += CQ_NORM_RUN)
        scale_run(type, sum + at, residual + at, weight + at, factor);
    scale_run(type, last_sum, last_residual, last_weight, factor);
    memcpy(sum + whole, last_sum, rest);
    memcpy(residual + whole, last_residual, rest);
}

CQ_EACH_NORMALIZED(CQ_DEFINE_NORMALIZE)

/* In two functions, so that a short reduction is spared the other's prologue. */
#define DEFINE(type, op)                                                                                     \
    static __attribute__((noinline)) void reduce_long_##type##_##op(const struct cq_reduction *reduction,    \
                                                                    size_t begin, size_t end) {              \
        reduce_long(type, op, reduction, begin, end);                                                        \
    }                                                                                                        \
    static void reduce_##type##_##op(const struct cq_reduction *reduction, size_t begin, size_t end) {       \
        reduce_range(reduce_long_##type##_##op, type, op, reduction, begin, end);                            \
    }
#define LIST(type, op) [type][op] = reduce_##type##_##op,

CQ_EACH_SCALAR_REDUCTION(DEFINE)

#define CQ_VECTOR_SET(name)                                                                                  \
    {                                                                                                        \
        name,                                                                                                \
        stream_copy,                                                                                         \
        {CQ_EACH_SCALAR_REDUCTION(LIST)},                                                                    \
        {CQ_EACH_NORMALIZED(CQ_LIST_NORMALIZE)},                                                             \
    }
