/* cliq run -n 2 build/bin/train_gpu TEXT_FILE [STEPS] */
#include "model.h"

enum { THREADS = 128 };

static __device__ float weights[WEIGHTS];
static __device__ float history[WEIGHTS];

static __global__ void learn_kernel(text text, int step, int rank, int ranks, float *sums) {
    const int example = (blockIdx.x * THREADS + threadIdx.x) * ranks + rank;
    if (example < BATCH)
        learn(text, step, example, weights, sums);
}

static __global__ void update_kernel(const float *sums) {
    update(blockIdx.x * THREADS + threadIdx.x, sums, weights, history);
}

static void must(cudaError_t error) {
    if (error != cudaSuccess)
        fail("CUDA", cudaGetErrorString(error));
}

int main(int argc, char **argv) {
    int steps;
    const text on_host = read_arguments(argc, argv, &steps);

    /* A communicator takes the current GPU, so the choice comes first. Ranks may share one. */
    int devices;
    must(cudaGetDeviceCount(&devices));
    must(cudaSetDevice(cliq_launcher_local_rank() % devices));

    cliq_comm *world;
    cliq_win *win;
    cudaStream_t stream;
    text text = on_host;
    must(cliq_init(nullptr, &world));
    must(cliq_win_create(world, SUMS * sizeof(float), CLIQ_DEVICE, nullptr, &win));
    must(cudaStreamCreate(&stream));
    must(cudaMalloc(&text.bytes, text.length));
    must(cudaMemcpy(text.bytes, on_host.bytes, text.length, cudaMemcpyHostToDevice));
    auto *sums = static_cast<float *>(cliq_win_ptr(win, cliq_rank(world)));

    for (int step = 0; step < steps; step++) {
        must(cudaMemsetAsync(sums, 0, SUMS * sizeof(float), stream));
        learn_kernel<<<BATCH / THREADS, THREADS, 0, stream>>>(text, step, cliq_rank(world), cliq_size(world),
                                                              sums);
        must(cliq_allreduce(world, sums, sums, SUMS, CLIQ_F32, CLIQ_SUM, cliq_on(stream)));
        update_kernel<<<WEIGHTS / THREADS, THREADS, 0, stream>>>(sums);
        must(cudaGetLastError());
        if (is_reported(step, steps)) {
            float loss;
            must(cudaMemcpyAsync(&loss, sums + LOSS, sizeof loss, cudaMemcpyDeviceToHost, stream));
            must(cudaStreamSynchronize(stream));
            must(cliq_comm_status(world, nullptr)); /* only now is the loss known to be valid */
            report(world, step, loss);
        }
    }
    cliq_win_free(win);
    cliq_comm_free(world);
    free(on_host.bytes);
    return EXIT_SUCCESS;
}
