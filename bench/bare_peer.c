/* What the hardware allows: an f32 sum between two ranks, with no check, no deadline and no sleep. */
#include <stdatomic.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

#include "bench/plugins.h"

enum {
    LANES = 8,
    IN_PACKET = 14,
    ONE_SHOT_MOST = 512,
    TRAY = 32 << 10,
    STREAM_FROM = 4 << 20, /* all in elements */
};

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

/* The ranks swap slots and trays at each use, so that each writes to lines that it has just read. */
static struct shared {
    struct {
        _Alignas(128) _Atomic uint64_t step;
        float packet[IN_PACKET];
    } slot[2];
    _Alignas(4096) float tray[2][TRAY];
} *shared;
_Static_assert(sizeof(struct shared) <= BENCH_SHARED_BYTES, "it must fit");

static uint64_t rank, step, turn;

static void settle(int own_rank, void *memory) {
    rank = (uint64_t)own_rank;
    shared = memory;
}

static inline void meet(void) {
    step++;
    atomic_store_explicit(&shared->slot[(rank + step) & 1].step, step, memory_order_release);
    while (atomic_load_explicit(&shared->slot[~(rank + step) & 1].step, memory_order_acquire) != step) {
#ifdef __AVX__
        _mm_pause();
#endif
    }
}

static inline float *own_tray(void) {
    return shared->tray[(rank + ++turn) & 1];
}

static inline float *other_tray(void) {
    return shared->tray[~(rank + turn) & 1];
}

static inline void store(float *to, vector value, bool streams) {
#ifdef __AVX__
    if (streams) {
        _mm256_stream_ps(to, value);
        return;
    }
#endif
    (void)streams;
    *(vector *)to = value;
}

/* The first `streamed` of the outputs bypass the cache. `second` may be NULL. */
static inline void add(const float *a, const float *b, float *first, float *second, size_t count,
                       int streamed) {
    for (size_t i = 0; i < count; i += LANES) {
        const vector sum = *(const vector *)(a + i) + *(const vector *)(b + i);
        store(first + i, sum, streamed > 0);
        if (second)
            store(second + i, sum, streamed > 1);
    }
}

static inline void two_shot(const float *in, float *out, size_t half, bool streams) {
    const size_t own = rank * half;
    const size_t other = half - own;
    memcpy(own_tray(), in + other, half * sizeof *in);
    meet();
    add(in + own, other_tray(), out + own, other_tray(), half, streams);
    meet();
    turn++;
    if (!streams)
        memcpy(out + other, other_tray(), half * sizeof *in);
    for (size_t i = 0; streams && i < half; i += LANES)
        store(out + other + i, *(vector *)(other_tray() + i), true);
}

static void call(const struct bench_call *call) {
    const float *in = call->in;
    float *out = call->out;
    const size_t count = call->count;
    const bool streams = count >= STREAM_FROM;
    if (count <= IN_PACKET) {
        memcpy(shared->slot[~(rank + step) & 1].packet, in, count * sizeof *in);
        meet();
        for (size_t i = 0; i < count; i++)
            out[i] = in[i] + shared->slot[~(rank + step) & 1].packet[i];
    } else if (count <= ONE_SHOT_MOST) {
        memcpy(own_tray(), in, count * sizeof *in);
        meet();
        add(in, other_tray(), out, NULL, count, 0);
    } else if (call->distance) {
        const ptrdiff_t distance = call->distance / (ptrdiff_t)sizeof *in;
        const size_t own = rank * count / 2;
        meet();
        add(in + own, in + own + distance, out + own, out + own + distance, count / 2, 2 * streams);
        atomic_thread_fence(streams ? memory_order_seq_cst : memory_order_relaxed);
        meet();
    } else {
        for (size_t at = 0; at < count; at += 2 * (size_t)TRAY)
            two_shot(in + at, out + at, (count - at) / 2 < TRAY ? (count - at) / 2 : TRAY, streams);
    }
}

static bool supports(const struct bench_call *call) {
    return call->collective == BENCH_ALLREDUCE && call->type == CLIQ_F32 && call->op == CLIQ_SUM &&
           (call->count <= IN_PACKET || call->count % (2 * (size_t)LANES) == 0);
}

static const char *name(void) {
    return "bare";
}

const struct bench_peer bench_peer = {.name = name, .supports = supports, .call = call, .settle = settle};
