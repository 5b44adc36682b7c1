#include "support/harness.h"

#include <dirent.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

void fail_at(const char *file, int line, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
    _exit(EXIT_FAILURE);
}

void skip_for_gpu(const char *reason) {
    fprintf(stderr, "SKIPPED: %s\n", reason);
    _exit(EXIT_SKIPPED);
}

void skip(const char *reason) {
    const char *ci = getenv("CI");
    CHECK_THAT(!ci || strcmp(ci, "true") != 0, "may not skip under CI=true: %s", reason);
    skip_for_gpu(reason);
}

void expect_at(const char *file, int line, const char *text, cliq_status got, cliq_status wanted,
               const char *const *words) {
    if (got != wanted)
        fail_at(file, line, "%s gave %s, not %s (%s)", text, cliq_status_name(got), cliq_status_name(wanted),
                cliq_last_error());
    for (; *words; words++) {
        if (!strstr(cliq_last_error(), *words))
            fail_at(file, line, "\"%s\" is missing from \"%s\"", *words, cliq_last_error());
    }
}

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes ? bytes : 1);
    CHECK(memory);
    return memory;
}

void *allocate_shared(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

double processor_seconds(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
           (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

void sleep_for(double seconds) {
    struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left) != 0) {
    }
}

uint64_t random_next(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    const uint64_t mixed = (*state ^ *state >> 29) * 0x9fb21c651e98df25U;
    return mixed ^ mixed >> 32;
}

size_t random_below(uint64_t *state, size_t bound) {
    return random_next(state) % bound;
}

size_t random_size(uint64_t *state, size_t most) {
    const size_t bits = 64 - (size_t)__builtin_clzll(most | 1);
    return random_below(state, (most >> random_below(state, bits)) + 1);
}

void keep_to_one_processor(void) {
    cpu_set_t one = {0};
    CPU_SET((size_t)sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
}

int count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

size_t mapped_bytes(const char *word) {
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    size_t total = 0;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        char *dash;
        const size_t start = strtoull(line, &dash, 16);
        total += strstr(line, word) ? strtoull(dash + 1, NULL, 16) - start : 0;
    }
    fclose(maps);
    return total;
}

int unless_emulated(int usual, int emulated) {
    return getenv("TEST_EMULATED") ? emulated : usual;
}

bool uses_network(void) {
    return getenv("TEST_HOSTS") || getenv("CLIQ_LINKS");
}
