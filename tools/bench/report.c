/* Statistics, and the table or the JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "bench/bench.h"

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double percentile(double *values, size_t count, size_t percent) {
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count * percent / 100];
}

double median(double *values, size_t count) {
    return percentile(values, count, 50);
}

void series_add_round(struct series *series, cliq_comm *comm, double *times, size_t count) {
    must(cliq_allreduce(comm, times, times, count, CLIQ_F64, CLIQ_MAX, CLIQ_NOW));
    double *grown = realloc(series->times, (series->count + count) * sizeof *times);
    if (!grown)
        quit(EXIT_FAILURE, "out of memory");
    series->times = grown;
    memcpy(series->times + series->count, times, count * sizeof *times);
    series->count += count;
    series->round_median[series->rounds++] = median(times, count);
}

void series_clear(struct series *series) {
    free(series->times);
    *series = (struct series){0};
}

/* Rounds that ran next to each other are compared, since the machine's own speed drifts. */
static double speedup(const struct row *row) {
    double ratios[MOST_ROUNDS];
    for (int round = 0; round < row->cliq->rounds; round++)
        ratios[round] = row->peer->round_median[round] / row->cliq->round_median[round];
    return median(ratios, (size_t)row->cliq->rounds);
}

static struct cq_phrase collective_name(enum bench_collective collective) {
    const char *name = collective_names;
    for (int i = 0; i < (int)collective; i++)
        name += strcspn(name, ",") + 1;
    return cq_phrase("%.*s", (int)strcspn(name, ","), name);
}

static struct cq_phrase size_phrase(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    for (; bytes && bytes % CQ_KIB == 0 && unit + 1 < CQ_COUNT_OF(units); unit++)
        bytes /= CQ_KIB;
    return cq_phrase("%zu %s", bytes, units[unit]);
}

static void print_json_text(const char *key, const char *text) {
    printf("\"%s\": %s", key, text ? "\"" : "null");
    for (const char *at = text; at && *at; at++)
        putchar(*at == '"' || *at == '\\' || (unsigned char)*at < ' ' ? '\'' : *at);
    fputs(text ? "\"" : "", stdout);
}

struct figures {
    double median_us, p99_us, algorithm_gb_per_s, bus_gb_per_s, share_of_copy, peer_median_us, speedup;
};

static struct figures figures_of(const struct bench *bench, const struct row *row) {
    const int ranks = cliq_size(bench->comm);
    struct figures figures = {.median_us = median(row->cliq->times, row->cliq->count),
                              .p99_us = percentile(row->cliq->times, row->cliq->count, 99)};
    figures.algorithm_gb_per_s =
        size_factor(row->collective, ranks) * (double)row->bytes / figures.median_us / 1e3;
    figures.bus_gb_per_s = figures.algorithm_gb_per_s * bus_factor(row->collective, ranks);
    if (row->copy_gb_per_s > 0) /* each rank's input is read once, and its output written once */
        figures.share_of_copy = 2 * ranks * figures.algorithm_gb_per_s / row->copy_gb_per_s;
    if (row->peer) {
        figures.peer_median_us = median(row->peer->times, row->peer->count);
        figures.speedup = speedup(row);
    }
    return figures;
}

static void print_json_row(const struct row *row, const struct figures *figures) {
    static const char *separator = "";
    printf("%s\n    {\"collective\": \"%s\", \"scenario\": \"%s\", \"bytes\": %zu, \"samples\": %zu, "
           "\"median_us\": %.4f, \"p99_us\": %.4f, \"algorithm_gb_per_s\": %.6g, \"bus_gb_per_s\": %.6g",
           separator, collective_name(row->collective).text, row->scenario, row->bytes, row->cliq->count,
           figures->median_us, figures->p99_us, figures->algorithm_gb_per_s, figures->bus_gb_per_s);
    if (row->crossing_ns > 0)
        printf(", \"crossing_ns\": %.1f", row->crossing_ns);
    if (row->copy_gb_per_s > 0)
        printf(", \"copy_gb_per_s\": %.1f, \"share_of_copy\": %.4f", row->copy_gb_per_s,
               figures->share_of_copy);
    if (row->peer)
        printf(", \"peer_median_us\": %.4f, \"speedup\": %.3f", figures->peer_median_us, figures->speedup);
    putchar('}');
    separator = ",";
}

static void print_table_row(const struct row *row, const struct figures *figures) {
    static struct row previous;
    if (row->scenario != previous.scenario || row->collective != previous.collective) {
        printf("\n%s, %s", collective_name(row->collective).text, row->heading);
        if (row->copy_gb_per_s > 0)
            printf(" (a copy moves %.0f GB/s)", row->copy_gb_per_s);
        printf("\n%10s %11s %11s %9s %9s%s%s%s  result\n", "size", "median us", "p99 us", "alg GB/s",
               "bus GB/s", row->crossing_ns > 0 ? "  line ns" : "", row->copy_gb_per_s > 0 ? "  of copy" : "",
               row->peer ? "     peer us  speedup" : "");
    }
    previous = *row;
    printf("%10s %11.3f %11.3f %9.2f %9.2f", size_phrase(row->bytes).text, figures->median_us,
           figures->p99_us, figures->algorithm_gb_per_s, figures->bus_gb_per_s);
    if (row->crossing_ns > 0)
        printf(" %8.0f", row->crossing_ns);
    if (row->copy_gb_per_s > 0)
        printf(" %7.0f%%", 100 * figures->share_of_copy);
    if (row->peer)
        printf(" %11.3f %7.2fx", figures->peer_median_us, figures->speedup);
    puts(row->bytes ? "  verified" : "  -"); /* a wrong result has ended the run before this */
}

void report_begin(const struct bench *bench, double start_up_ms) {
    const char *peer = bench->peer ? bench->peer->name() : NULL;
    const int ranks = cliq_size(bench->comm);
    if (bench->json) {
        printf("{\n  \"version\": \"%s\", \"ranks\": %d, \"type\": \"%s\", \"op\": \"%s\", ", cliq_version(),
               ranks, cliq_type_name(bench->type), cliq_op_name(bench->op));
        print_json_text("peer", peer);
        if (start_up_ms > 0)
            printf(", \"start_up_ms\": %.2f", start_up_ms);
        printf(",\n  \"rows\": [");
        return;
    }
    printf("cliq %s, %d rank%s, %s %s%s%s\n", cliq_version(), ranks, ranks == 1 ? "" : "s",
           cliq_type_name(bench->type), cliq_op_name(bench->op), peer ? ", beside " : "", peer ? peer : "");
    if (start_up_ms > 0)
        printf("start to first all-reduce: %.1f ms\n", start_up_ms);
}

void report_row(const struct bench *bench, const struct row *row) {
    const struct figures figures = figures_of(bench, row);
    if (bench->json)
        print_json_row(row, &figures);
    else
        print_table_row(row, &figures);
    fflush(stdout);
}

void report_end(const struct bench *bench, const char *gpu_name, const char *why_no_gpu) {
    if (bench->json) {
        printf("\n  ],\n  ");
        print_json_text("gpu", gpu_name);
        puts("\n}");
    } else if (gpu_name) {
        printf("\nGPU: %s\n", gpu_name);
    } else if (why_no_gpu) {
        printf("\nNo GPU rows: %s\n", why_no_gpu);
    }
}
