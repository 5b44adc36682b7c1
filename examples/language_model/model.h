/* A small byte-level language model, and what its host and GPU trainers share.
 *
 * Each of the last CONTEXT bytes votes on the next through a table of its own. A step draws the same batch
 * however many ranks there are; each learns from a part of it, and one all-reduce adds up their gradients. */
#pragma once

#include <cliq.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __CUDACC__
#define ANYWHERE static inline __device__
#define ADD_TO(target, value) atomicAdd(&(target), value)
#else
#define ANYWHERE static inline
#define ADD_TO(target, value) ((target) += (value))
#endif

enum { BYTES = 256, CONTEXT = 4, BATCH = 1024, WEIGHTS = CONTEXT * BYTES * BYTES };
enum { LOSS = WEIGHTS, SUMS }; /* the loss travels behind the gradient */

struct text {
    unsigned char *bytes;
    size_t length;
};

/* Adds one example's gradient and loss to `sums`. */
ANYWHERE void learn(struct text text, int step, int example, const float *weights, float *sums) {
    const uint64_t draw = ((uint64_t)step * BATCH + (uint64_t)example + 1) * UINT64_C(0x9e3779b97f4a7c15);
    const unsigned char *window = text.bytes + (draw >> 16) % (text.length - CONTEXT);
    float odds[BYTES];
    float total = 0;
    for (int next = 0; next < BYTES; next++) {
        float votes = 0;
        for (int i = 0; i < CONTEXT; i++)
            votes += weights[(i * BYTES + window[i]) * BYTES + next];
        odds[next] = expf(votes);
        total += odds[next];
    }
    ADD_TO(sums[LOSS], -log2f(odds[window[CONTEXT]] / total) / (float)BATCH);
    for (int next = 0; next < BYTES; next++) {
        const float error = (odds[next] / total - (float)(next == window[CONTEXT])) / (float)BATCH;
        for (int i = 0; i < CONTEXT; i++)
            ADD_TO(sums[(i * BYTES + window[i]) * BYTES + next], error);
    }
}

/* One step of Adagrad on one weight. */
ANYWHERE void update(int i, const float *sums, float *weights, float *history) {
    history[i] += sums[i] * sums[i];
    weights[i] -= 0.4F * sums[i] / sqrtf(history[i] + 1e-9F);
}

static inline void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static inline void must(cliq_status status) {
    if (status != CLIQ_OK)
        fail(cliq_status_name(status), cliq_last_error());
}

/* Every rank reads the file for itself, so it cannot be a pipe. */
static inline struct text read_arguments(int argc, char **argv, int *steps) {
    char *end = NULL;
    const long asked = argc == 3 ? strtol(argv[2], &end, 10) : 200;
    if (argc < 2 || argc > 3 || (end && *end) || asked < 1 || asked > 1000000000)
        fail("usage", "cliq run -n RANKS PROGRAM TEXT_FILE [STEPS]");
    *steps = (int)asked;

    FILE *file = fopen(argv[1], "rb");
    if (!file || (fgetc(file) == EOF && ferror(file)) || fseek(file, 0, SEEK_END) != 0)
        fail(argv[1], strerror(errno));
    const long length = ftell(file);
    if (length <= CONTEXT)
        fail(argv[1], "too short to learn from");
    struct text text = {(unsigned char *)malloc((size_t)length), (size_t)length};
    if (!text.bytes || fseek(file, 0, SEEK_SET) != 0 ||
        fread(text.bytes, 1, text.length, file) != text.length)
        fail(argv[1], "cannot read it whole");
    fclose(file);
    return text;
}

static inline int is_reported(int step, int steps) {
    return step % 20 == 0 || step == steps - 1;
}

static inline void report(const cliq_comm *world, int step, float loss) {
    if (cliq_rank(world) == 0)
        printf("step %d: loss %.4f bits per byte\n", step, (double)loss);
}
