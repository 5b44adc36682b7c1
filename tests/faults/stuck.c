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

static void use_windows(cliq_comm *world) {
    const int other = 1 - cliq_rank(world);
    uint64_t word = 0;
    cliq_win *win, *own;
    cliq_request *request;
    must(cliq_win_create(world, 64, CLIQ_HOST, NULL, &win));
    must(cliq_win_register(world, &word, sizeof word, NULL, &own));
    must(cliq_put(win, &word, 1, other, 0, cliq_async(&request)));
    must(cliq_wait(&request, CLIQ_FOREVER));
    must(cliq_put_signal(win, &word, 1, other, 1, 0, CLIQ_NOW));
    must(cliq_wait_signal(win, other, 0, CLIQ_FOREVER, CLIQ_NOW));
    must(cliq_put_notice(win, &word, 1, other, 2, 0, CLIQ_NOW));
    must(cliq_wait_notice(world, CLIQ_FOREVER, NULL, &(uint32_t){0}));
    must(cliq_get(win, &word, 1, other, 3, CLIQ_NOW));
    must(cliq_fetch_add(win, other, 8, 1, NULL, CLIQ_NOW));
    must(cliq_fetch_replace(win, other, 8, 1, NULL, CLIQ_NOW));
    must(cliq_flush(win, CLIQ_ALL_RANKS, CLIQ_NOW));
    must(cliq_barrier(world, CLIQ_NOW));
    must(cliq_win_free(win));
    must(cliq_win_free(own));
}

static void wait_variously(cliq_comm *world) {
    cliq_win *win;
    cliq_request *request = NULL;
    must(cliq_win_create(world, 64, CLIQ_HOST, NULL, &win));
    if (cliq_rank(world) == 0)
        must(cliq_recv(world, NULL, 0, 1, 7, NULL, cliq_async(&request)));
    must(cliq_wait(&request, CLIQ_FOREVER));
    must(cliq_rank(world) == 1 ? cliq_wait_signal(win, 2, 3, CLIQ_FOREVER, CLIQ_NOW)
                               : cliq_wait_notice(world, CLIQ_FOREVER, NULL, &(uint32_t){0}));
}

int main(int argc, char **argv) {
    const char *scene = argc > 1 ? argv[1] : "";
    cliq_comm *world;
    cliq_request *request;
    float numbers[4] = {0};
    must(cliq_init(NULL, &world));
    const int rank = cliq_rank(world);
    const int size = cliq_size(world);
    if (strcmp(scene, "windows") == 0)
        use_windows(world);
    for (int i = strcmp(scene, "busy") == 0 ? 3000 : 2; i > 0; i--)
        must(cliq_allreduce(world, numbers, numbers, 4, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    printf("%d %d\n", rank, getpid());
    fflush(stdout);

    if (strcmp(scene, "various") == 0)
        wait_variously(world);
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
