/* A kernel that does its own communication: each rank gives a number to all, and then adds them up.
 *
 *   cliq run -n 2 build/bin/own_kernel */
#include <stdio.h>
#include <stdlib.h>

#include "cliq_device.h"

/* Writes to the same place in every rank's part: with one store, if a switch can copy it. */
static __device__ void store_to_all(cliq_device window, int index, int value) {
#if __CUDA_ARCH__ >= 900
    if (window.multicast) {
        int *address = static_cast<int *>(window.multicast) + index;
        asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" : : "l"(address), "r"(value) : "memory");
        return;
    }
#endif
    for (int rank = 0; rank < window.size; rank++)
        static_cast<int *>(cliq_device_ptr(window, rank))[index] = value;
}

static __global__ void add_up(cliq_device window, int *sum) {
    if (threadIdx.x == 0)
        store_to_all(window, window.rank, window.rank + 1);
    if (!cliq_device_barrier(window, 0))
        return; /* a rank has died, stalled or aborted */
    const int *numbers = static_cast<int *>(cliq_device_ptr(window, window.rank));
    if (static_cast<int>(threadIdx.x) < window.size)
        atomicAdd(sum, numbers[threadIdx.x]);
}

static void must(bool has_worked, const char *error) {
    if (has_worked)
        return;
    fprintf(stderr, "own_kernel: %s\n", error);
    exit(EXIT_FAILURE);
}

static void must(cliq_status status) {
    must(status == CLIQ_OK, cliq_last_error());
}

static void must(cudaError_t error) {
    must(error == cudaSuccess, cudaGetErrorString(error));
}

int main() {
    int devices;
    must(cudaGetDeviceCount(&devices));
    must(cudaSetDevice(cliq_launcher_local_rank() % devices));

    cliq_comm *world;
    cliq_win *win;
    cliq_device window;
    must(cliq_init(nullptr, &world));
    must(cliq_win_create(world, (CLIQ_MAX_HOST_RANKS + 1) * sizeof(int), CLIQ_DEVICE, nullptr, &win));
    must(cliq_win_get_device(win, &window));

    int sum;
    int *sum_on_gpu = static_cast<int *>(cliq_win_ptr(win, window.rank)) + CLIQ_MAX_HOST_RANKS;
    add_up<<<1, CLIQ_MAX_HOST_RANKS>>>(window, sum_on_gpu);
    must(cudaGetLastError());
    must(cudaMemcpy(&sum, sum_on_gpu, sizeof sum, cudaMemcpyDeviceToHost));
    must(cliq_comm_status(world, nullptr)); /* only now is the sum known to be valid */
    printf("rank %d: the sum is %d, %s multicast\n", window.rank, sum, window.multicast ? "with" : "without");

    cliq_win_free(win);
    cliq_comm_free(world);
    return EXIT_SUCCESS;
}
