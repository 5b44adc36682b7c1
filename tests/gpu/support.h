/* Jobs whose ranks use a real GPU. */
#pragma once

#include <cuda_runtime_api.h>

#include "support/ranks.h"

#define CUDA(call) check_cuda(__FILE__, __LINE__, #call, call)
void check_cuda(const char *file, int line, const char *text, cudaError_t error);

/* The stand-in driver is slow, so loops and buffers have two sizes. */
#ifdef STAND_IN
#define SCALED(on_gpu, on_stand_in) (on_stand_in)
#else
#define SCALED(on_gpu, on_stand_in) (on_gpu)
#endif

/* What every rank of a GPU job has: a stream, and a device window that it sees through `memory`. */
struct gpu_rank {
    struct rank *self;
    cliq_comm *comm;
    int rank, size;
    bool is_thread;
    cudaStream_t stream;
    cliq_win *win; /* freed when the body returns, unless the body has set it to NULL */
    char *memory;
    void *data;
};

struct gpu_job {
    int size;
    void (*body)(struct gpu_rank *);
    bool threads;
    size_t window_bytes; /* by default 8 MiB */
    double timeout;
    uint64_t victims;
    void *data;
};

/* Skips the test if there is no GPU. Leaves the caller free of CUDA, so that it can go on forking. */
void need_gpu(void);
void run_gpu_job(struct gpu_job job);
#define RUN_GPU(...) run_gpu_job((struct gpu_job){__VA_ARGS__})

/* Both wait for the rank's stream. */
void upload(const struct gpu_rank *g, void *to, const void *from, size_t bytes);
void download(const struct gpu_rank *g, void *to, const void *from, size_t bytes);
void fill(const struct gpu_rank *g, void *buffer, int32_t value, size_t count);
void check_filled(const struct gpu_rank *g, const void *buffer, int32_t value, size_t count);

/* Queues an i32 sum. */
cliq_status queue_sum(const struct gpu_rank *g, const void *in, void *out, size_t count);
/* Waits for the stream, and returns the communicator's status. */
cliq_status finish(const struct gpu_rank *g);
/* Holds a stream up for a while. */
void delay(cudaStream_t stream, unsigned milliseconds);

void begin_capture(const struct gpu_rank *g);
cudaGraphExec_t end_capture(const struct gpu_rank *g);
/* Collective. A graph of more than a few nodes may need room, for which the driver waits for the whole
 * context. So threads meet before and after it is made ready. */
cudaGraphExec_t end_capture_together(const struct gpu_rank *g, cliq_comm *comm);

/* Whether two ranks of the job have the same GPU. */
bool shares_a_gpu(const struct gpu_rank *g);
/* Collective. The free memory of the rank's GPU, while all ranks keep still. */
size_t free_device_memory(const struct gpu_rank *g);

/* ---- memory.c ---- */

enum memory_kind {
    PLAIN_MEMORY,
    VMM_MEMORY,
    SEAMED_MEMORY, /* VMM in pieces of 2 MiB, as PyTorch's expandable segments are */
    POOL_MEMORY,
    PINNED_MEMORY,
    MANAGED_MEMORY,
    MEMORY_KINDS
};

/* A function of the driver. */
void *driver_function(const char *name);
char *allocate_kind(const struct gpu_rank *g, enum memory_kind kind, size_t bytes);
/* May wait for the whole context. */
void free_kind(const struct gpu_rank *g, enum memory_kind kind, char *memory, size_t bytes);
