/* A rank that uses MPI too, in C or C++: mpi_actor mpi-first|cliq-first|adopt. Prints "ok" if all is well. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cliq_mpi.h"

#define CHECK(condition) check(condition, #condition)

static void check(int holds, const char *condition) {
    if (holds)
        return;
    fprintf(stderr, "not true: %s (%s)\n", condition, cliq_last_error());
    exit(EXIT_FAILURE);
}

/* Both libraries must see the same ranks. Frees `comm`. */
static void compare(cliq_comm *comm, MPI_Comm mpi) {
    int rank;
    int size;
    int in_world;
    int by_mpi;
    int by_cliq;
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &size);
    MPI_Comm_rank(MPI_COMM_WORLD, &in_world);
    CHECK(cliq_rank(comm) == rank && cliq_size(comm) == size);
    const int bit = 1 << in_world;
    MPI_Allreduce(&bit, &by_mpi, 1, MPI_INT, MPI_SUM, mpi);
    CHECK(cliq_allreduce(comm, &bit, &by_cliq, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW) == CLIQ_OK);
    CHECK(by_cliq == by_mpi);
    cliq_comm_free(comm);
}

static void check_refusal(MPI_Comm mpi, const char *words) {
    cliq_comm *comm;
    CHECK(cliq_comm_from_mpi(mpi, NULL, &comm) == CLIQ_ERR_ARGUMENT);
    CHECK(!comm && strstr(cliq_last_error(), words));
}

static void adopt_all_kinds(void) {
    int rank;
    int size;
    MPI_Comm half;
    MPI_Comm between_halves;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    MPI_Comm kinds[] = {MPI_COMM_WORLD, half, MPI_COMM_SELF};
    for (int i = 0; i < 3; i++) {
        cliq_comm *comm;
        CHECK(cliq_comm_from_mpi(kinds[i], NULL, &comm) == CLIQ_OK);
        compare(comm, kinds[i]);
    }
    const int other_leader = rank % 2 == (size - 1) % 2 ? size - 2 : size - 1;
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, other_leader, 0, &between_halves);
    check_refusal(between_halves, "intercommunicator");
    check_refusal(MPI_COMM_NULL, "MPI_COMM_NULL");
    MPI_Comm_free(&between_halves);
    MPI_Comm_free(&half);
}

int main(int argc, char **argv) {
    cliq_comm *world = NULL;
    const char *order = argc == 2 ? argv[1] : "";
    check_refusal(MPI_COMM_WORLD, "MPI_Init");
    if (strcmp(order, "cliq-first") == 0)
        CHECK(cliq_init(NULL, &world) == CLIQ_OK);
    MPI_Init(NULL, NULL);
    if (strcmp(order, "mpi-first") == 0)
        CHECK(cliq_init(NULL, &world) == CLIQ_OK);
    if (world)
        compare(world, MPI_COMM_WORLD);
    else
        adopt_all_kinds();
    MPI_Finalize();
    if (world) {
        CHECK(cliq_init(NULL, &world) == CLIQ_OK && cliq_barrier(world, CLIQ_NOW) == CLIQ_OK);
        cliq_comm_free(world);
    }
    fputs("ok\n", stdout);
    return 0;
}
