#include "gpu/support.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void check_cuda(const char *file, int line, const char *text, cudaError_t error) {
    if (error != cudaSuccess)
        fail_at(file, line, "%s gave %s", text, cudaGetErrorName(error));
}

static int in_child(void (*run)(void *), void *argument) {
    int status;
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run(argument);
        exit(EXIT_SUCCESS);
    }
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static void look_for_gpu(void *unused) {
    int count = 0;
    _exit(!unused && cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}

void need_gpu(void) {
    static bool was_found;
    if (!was_found && access("/dev/nvidiactl", F_OK) != 0 && in_child(look_for_gpu, NULL) != 0)
        skip_for_gpu("no NVIDIA GPU was found");
    was_found = true;
}

static void select_gpu(struct rank *self) {
    int count;
    CUDA(cudaGetDeviceCount(&count));
    CUDA(cudaSetDevice(self->rank % count));
}

/* Starting CUDA can take longer than a test's short timeout, so the ranks first meet without one. */
static void be_gpu_rank(struct rank *self) {
    const struct gpu_job *job = self->data;
    if (job->timeout > 0) {
        cliq_comm *patient = self->comm;
        OK(cliq_comm_create(&self->id, self->rank, self->size,
                            &(cliq_options){sizeof(cliq_options), job->timeout}, &self->comm));
        OK(cliq_comm_free(patient));
    }
    struct gpu_rank g = {self, self->comm, self->rank, self->size, job->threads, .data = job->data};
    CUDA(cudaStreamCreateWithFlags(&g.stream, cudaStreamNonBlocking));
    OK(cliq_win_create(g.comm, job->window_bytes ? job->window_bytes : 8 * MIB, CLIQ_DEVICE, NULL, &g.win));
    g.memory = cliq_win_ptr(g.win, g.rank);
    job->body(&g);
    OK(cliq_win_free(g.win));
    CUDA(cudaStreamSynchronize(g.stream)); /* the context has survived */
    CUDA(cudaStreamDestroy(g.stream));
}

static void run_ranks(void *argument) {
    struct gpu_job *job = argument;
    RUN(job->size, be_gpu_rank, job->threads, .before = select_gpu, .victims = job->victims, .data = job);
}

void run_gpu_job(struct gpu_job job) {
    need_gpu();
    setenv("CLIQ_TIMEOUT", "20", 1);
    CHECK_THAT(in_child(run_ranks, &job) == 0, "with %d %s", job.size, job.threads ? "threads" : "processes");
}

void upload(const struct gpu_rank *g, void *to, const void *from, size_t bytes) {
    CUDA(cudaStreamSynchronize(
        g->stream)); /* a copy of pageable memory would wait holding the driver's lock */
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, g->stream));
    CUDA(cudaStreamSynchronize(g->stream));
}

void download(const struct gpu_rank *g, void *to, const void *from, size_t bytes) {
    upload(g, to, from, bytes);
}

void fill(const struct gpu_rank *g, void *buffer, int32_t value, size_t count) {
    int32_t *values = allocate(count * sizeof value);
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    upload(g, buffer, values, count * sizeof value);
    free(values);
}

void check_filled(const struct gpu_rank *g, const void *buffer, int32_t value, size_t count) {
    int32_t *values = allocate(count * sizeof value);
    download(g, values, buffer, count * sizeof value);
    for (size_t i = 0; i < count; i++)
        CHECK_THAT(values[i] == value, "rank %d: element %zu of %zu is %d, not %d", g->rank, i, count,
                   values[i], value);
    free(values);
}

cliq_status queue_sum(const struct gpu_rank *g, const void *in, void *out, size_t count) {
    return cliq_allreduce(g->comm, in, out, count, CLIQ_I32, CLIQ_SUM, cliq_on(g->stream));
}

cliq_status finish(const struct gpu_rank *g) {
    CUDA(cudaStreamSynchronize(g->stream));
    return cliq_comm_status(g->comm, NULL);
}

static void nap(void *milliseconds) {
    sleep_for(*(unsigned *)milliseconds / 1e3);
    free(milliseconds);
}

void delay(cudaStream_t stream, unsigned milliseconds) {
    unsigned *copy = allocate(sizeof *copy);
    *copy = milliseconds;
    CUDA(cudaLaunchHostFunc(stream, nap, copy));
}

void begin_capture(const struct gpu_rank *g) {
    CUDA(cudaStreamBeginCapture(g->stream, g->is_thread ? cudaStreamCaptureModeThreadLocal
                                                        : cudaStreamCaptureModeGlobal));
}

cudaGraphExec_t end_capture_together(const struct gpu_rank *g, cliq_comm *comm) {
    const bool meets = comm && g->is_thread;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamEndCapture(g->stream, &graph));
    if (meets)
        OK(cliq_barrier(comm, CLIQ_NOW));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    if (meets) {
        CUDA(cudaGraphUpload(executable, g->stream));
        OK(cliq_barrier(comm, CLIQ_NOW));
    }
    return executable;
}

cudaGraphExec_t end_capture(const struct gpu_rank *g) {
    return end_capture_together(g, NULL);
}

bool shares_a_gpu(const struct gpu_rank *g) {
    int count;
    CUDA(cudaGetDeviceCount(&count));
    return count < g->size;
}

size_t free_device_memory(const struct gpu_rank *g) {
    size_t available;
    size_t total;
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    CUDA(cudaMemGetInfo(&available, &total));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    return available;
}
