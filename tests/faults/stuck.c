/* A rank for inspect_test.py: stuck SCENE. It prints its rank and process id once the scene is about to
 * begin. */
#include <cliq.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void must(cliq_status status) {
    if (status == CLIQ_OK)
        return;
    fprintf(stderr, "%s\n", cliq_last_error());
    exit(9);
}

int main(int argc, char **argv) {
    const char *scene = argc > 1 ? argv[1] : "";
    cliq_comm *world;
    cliq_request *request;
    float numbers[4] = {0};
    must(cliq_init(NULL, &world));
    const int rank = cliq_rank(world);
    const int size = cliq_size(world);
    for (int i = strcmp(scene, "busy") == 0 ? 3000 : 2; i > 0; i--)
        must(cliq_allreduce(world, numbers, numbers, 4, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    printf("%d %d\n", rank, getpid());
    fflush(stdout);

    /* The last rank stops, and the one before it waits for its message. */
    if (strcmp(scene, "chain") == 0 && rank == size - 1)
        raise(SIGSTOP);
    if (strcmp(scene, "circle") == 0 || (strcmp(scene, "chain") == 0 && rank == size - 2))
        must(cliq_recv(world, NULL, 0, (rank + 1) % size, 7, NULL, CLIQ_NOW));
    must(cliq_barrier(world, cliq_async(&request)));
    must(cliq_wait(&request, CLIQ_FOREVER));
    must(cliq_recv(world, numbers, sizeof numbers, CLIQ_ANY_SOURCE, 5, NULL, cliq_async(&request)));
    must(cliq_send(world, numbers + 2, 0, (rank + 1) % size, 5, CLIQ_NOW));
    must(cliq_wait(&request, CLIQ_FOREVER));
    return rank ? (int)cliq_comm_free(world) : 0;
}
