/* A rank for the launcher's tests: actor RANK DEED. That rank does the deed, while the others wait for it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cliq.h"

static void exit_on_error(cliq_status status) {
    if (status == CLIQ_OK)
        return;
    printf("%s\n", cliq_last_error());
    fflush(stdout);
    _exit(9);
}

int main(int argc, char **argv) {
    const char *rank = getenv("CLIQ_RANK");
    const char *deed = argc == 3 && rank && strcmp(rank, argv[1]) == 0 ? argv[2] : "";
    if (strcmp(deed, "never-join") == 0)
        return 4;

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
    exit_on_error(cliq_barrier(world, CLIQ_NOW));
    cliq_comm_free(world);
    return 0;
}
