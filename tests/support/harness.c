#include "support/harness.h"

#include <dirent.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_CASES = 128, EXIT_SKIPPED = 77, SECONDS_PER_CASE = 240 };

static struct {
    const char *name;
    void (*run)(void);
} cases[MOST_CASES];
static size_t case_count;

void register_case(const char *name, void (*run)(void)) {
    CHECK(case_count < MOST_CASES);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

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

static int run_case(void (*run)(void)) {
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(SECONDS_PER_CASE);
        setenv("CLIQ_TIMEOUT", "60", 1);
        run();
        exit(EXIT_SUCCESS);
    }
    /* Until the child is reaped its id stays taken, so the group that is killed can only be its own. */
    int status = 0;
    waitid(P_PID, (id_t)child, &(siginfo_t){0}, WEXITED | WNOWAIT);
    kill(-child, SIGKILL);
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int main(int argc, char **argv) {
    int passed = 0;
    int failed = 0;
    int skipped = 0;
    for (size_t i = 0; i < case_count; i++) {
        bool is_wanted = argc == 1;
        for (int word = 1; word < argc; word++)
            is_wanted |= strstr(cases[i].name, argv[word]) != NULL;
        if (!is_wanted)
            continue;
        const double start = seconds_now();
        const int status = run_case(cases[i].run);
        if (status == 0)
            passed++, printf("ok      %s (%.2f s)\n", cases[i].name, seconds_now() - start);
        else if (status == EXIT_SKIPPED)
            skipped++, printf("skipped %s\n", cases[i].name);
        else
            failed++, printf("FAILED  %s (status %d)\n", cases[i].name, status);
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    if (failed || passed + skipped == 0)
        return EXIT_FAILURE;
    return passed ? EXIT_SUCCESS : EXIT_SKIPPED;
}
