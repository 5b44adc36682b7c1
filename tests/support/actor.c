/* A rank for the launcher's tests: actor [RANK DEED]. That rank does the deed, while the others wait for it.
 * Without a deed, each rank says what it has joined. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cliq.h"

/* Longer than the suites wait for a command. */
enum { LONG_SECONDS = 300 };

static void exit_on_error(cliq_status status) {
    if (status == CLIQ_OK)
        return;
    printf("%s\n", cliq_last_error());
    fflush(stdout);
    _exit(9);
}

/* Only the launcher can end ranks that do this. */
static void abort_and_linger(cliq_comm *world, bool is_aborter) {
    if (is_aborter)
        exit_on_error(cliq_comm_abort(world, 42, "out of patience", CLIQ_ABORT_JOB));
    else if (cliq_barrier(world, CLIQ_NOW) == CLIQ_ERR_ABORTED)
        printf("%s\n", cliq_last_error());
    sleep(LONG_SECONDS);
}

/* Joins a second time while the first communicator lives, and reports on that. */
static void join_again(const cliq_comm *world) {
    cliq_comm *again;
    int sum = cliq_rank(world) + 1;
    exit_on_error(cliq_init(NULL, &again));
    exit_on_error(cliq_allreduce(again, &sum, &sum, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    printf("rank %d of %d, local rank %d, sum %d\n", cliq_rank(again), cliq_size(again),
           cliq_launcher_local_rank(), sum);
    cliq_comm_free(again);
}

int main(int argc, char **argv) {
    const bool is_chosen = argc == 3 && strtol(argv[1], NULL, 10) == cliq_launcher_local_rank();
    const char *deed = is_chosen ? argv[2] : "";
    const bool lingers = argc == 3 && strcmp(argv[2], "abort") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (strcmp(deed, "never-join") == 0)
        return 4;
    if (strcmp(deed, "stall") == 0)
        sleep(LONG_SECONDS);

    cliq_comm *world;
    exit_on_error(cliq_init(NULL, &world));
    if (strcmp(deed, "exit-slowly") == 0) {
        /* Its peers learn of its end, and exit, long before the kernel has freed this. */
        const size_t bytes = (size_t)1 << 30;
        volatile char *ballast = malloc(bytes);
        for (size_t at = 0; ballast && at < bytes; at += 4096)
            ballast[at] = 1;
        _exit(5);
    }
    if (lingers)
        abort_and_linger(world, is_chosen);
    if (strcmp(deed, "abort-with-256") == 0)
        return (int)cliq_comm_abort(world, 256, NULL, CLIQ_ABORT_JOB);
    if (argc == 1)
        join_again(world);
    exit_on_error(cliq_barrier(world, CLIQ_NOW));
    cliq_comm_free(world);
    return 0;
}
