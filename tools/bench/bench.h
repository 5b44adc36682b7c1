/* What the parts of `cliq bench` share. */
#pragma once

#include "base/clock.h"
#include "bench/plugins.h"
#include "command.h"

enum { MOST_SIZES = 64, MOST_ROUNDS = 99 };

struct bench {
    /* From the command line. */
    size_t sizes[MOST_SIZES];
    int size_count;       /* 0 for each part's default sizes */
    uint64_t collectives; /* a bit for each */
    cliq_type type;
    cliq_op op;
    int rounds;
    uint64_t lateness; /* of the last rank */
    bool json;

    cliq_comm *comm;
    const struct bench_peer *peer; /* or NULL */
};

/* Ends the process with cliq's message unless `status` is CLIQ_OK. */
void must(cliq_status status);
void *allocate(size_t bytes);
/* As in struct bench_call. */
ptrdiff_t distance_to_other(const cliq_win *win, const cliq_comm *comm);

void bench_host(const struct bench *bench);
void bench_device(const struct bench *bench, const struct bench_gpu *gpu);
/* Collective over ranks that run side by side. */
void bench_rmsnorm(const struct bench *bench, const struct bench_gpu *gpu, void *stream);

/* ---- collectives.c ---- */

extern const char collective_names[]; /* separated by commas, in the order of enum bench_collective */

/* How many blocks a rank's buffers have. Block i of `out` holds what rank i had at `source_block` of
 * its `in`; or, if `is_reduced`, the reduction of that over all ranks. */
struct shape {
    size_t in_blocks, out_blocks;
    size_t source_block;
    bool is_reduced;
};

struct shape shape_of(enum bench_collective collective, int rank, int ranks);
/* What to multiply a block's bytes by for the algorithm's bandwidth, and that by for the busiest link's. */
double size_factor(enum bench_collective collective, int ranks);
double bus_factor(enum bench_collective collective, int ranks);
void call_cliq(cliq_comm *comm, const struct bench_call *call, cliq_when when);

/* ---- pattern.c: inputs whose results are known ---- */

/* In elements. A prime, so that data in the wrong place does not pass for right. */
enum { PERIOD = 1021 };

/* Two periods, so that one can be read whole from any phase. */
struct pattern {
    size_t period_bytes;
    unsigned char bytes[2 * sizeof(double) * PERIOD];
};

bool can_check(cliq_type type, cliq_op op);
void pattern_of_rank(struct pattern *pattern, cliq_type type, cliq_op op, int rank);
void pattern_of_result(struct pattern *pattern, cliq_type type, cliq_op op, int ranks);
/* `phase` is the byte of the pattern with which the buffer starts. */
void pattern_write(const struct pattern *pattern, size_t phase, void *buffer, size_t bytes);
bool pattern_matches(const struct pattern *pattern, size_t phase, const void *buffer, size_t bytes);

/* ---- report.c ---- */

/* One contender's times at one size, in microseconds. */
struct series {
    double *times;
    size_t count;
    double round_median[MOST_ROUNDS];
    int rounds;
};

/* Adds a round. Each time becomes that of the slowest rank, so this is collective. */
void series_add_round(struct series *series, cliq_comm *comm, double *times, size_t count);
void series_clear(struct series *series);
double median(double *values, size_t count);

struct row {
    enum bench_collective collective;
    const char *scenario; /* one word for JSON, which the table's heading explains */
    const char *heading;
    size_t bytes;
    struct series *cliq;
    struct series *peer;  /* or NULL */
    double crossing_ns;   /* or 0 */
    double copy_gb_per_s; /* of the GPU, if all ranks share one; or 0 */
};

/* Only rank 0 calls these. */
void report_begin(const struct bench *bench, double start_up_ms);
void report_row(const struct bench *bench, const struct row *row);
void report_end(const struct bench *bench, const char *gpu_name, const char *why_no_gpu);
