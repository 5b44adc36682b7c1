/* The main program of every C suite. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/harness.h"

enum { MOST_CASES = 128, SECONDS_PER_CASE = 240 };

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
