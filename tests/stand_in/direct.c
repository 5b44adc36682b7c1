#include "stand_in/direct.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void check_result(const char *file, int line, const char *text, int got, int wanted) {
    if (got != wanted)
        fail_at(file, line, "%s gave %d, not %d", text, got, wanted);
}

bool is_trial_process(const char *file, int line, const char *words) {
    char said[4096] = "";
    int status;
    const int log = memfd_create("log", MFD_CLOEXEC);
    CHECK(log >= 0);
    fflush(NULL);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        dup2(log, STDERR_FILENO);
        CUDA(cudaSetDevice(0));
        return true;
    }
    CHECK(waitpid(child, &status, 0) == child && pread(log, said, sizeof said - 1, 0) >= 0);
    close(log);
    if (words ? !WIFSIGNALED(status) || WTERMSIG(status) != SIGABRT || !strstr(said, words) : status != 0)
        fail_at(file, line, "the process ended with wait status %#x, and said: %s", (unsigned)status, said);
    return false;
}

CUdeviceptr plain_memory(size_t bytes) {
    CUdeviceptr address;
    CU(cuMemAlloc(&address, bytes));
    return address;
}

uint64_t *pinned_words(size_t count) {
    void *words;
    CU(cuMemHostAlloc(&words, count * sizeof(uint64_t), 0));
    return memset(words, 0, count * sizeof(uint64_t));
}

CUmemAllocationProp memory_on(int device, int handle_types) {
    return (CUmemAllocationProp){CU_MEM_ALLOCATION_TYPE_PINNED,
                                 (CUmemAllocationHandleType)handle_types,
                                 {CU_MEM_LOCATION_TYPE_DEVICE, device}};
}

handle create_memory(int device, size_t bytes, int handle_types) {
    const CUmemAllocationProp properties = memory_on(device, handle_types);
    handle memory;
    CU(cuMemCreate(&memory, bytes, &properties, 0));
    return memory;
}

CUdeviceptr reserve(size_t bytes) {
    CUdeviceptr address;
    CU(cuMemAddressReserve(&address, bytes, MULTICAST_GRANULE, 0, 0));
    return address;
}

CUresult allow(CUdeviceptr address, size_t bytes, int device) {
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuMemSetAccess(address, bytes, &access, 1);
}

CUdeviceptr map_for(int device, handle memory, size_t bytes) {
    const CUdeviceptr address = reserve(bytes);
    CU(cuMemMap(address, bytes, 0, memory, 0));
    CU(allow(address, bytes, device));
    return address;
}

int export_fd(handle memory) {
    int fd;
    CU(cuMemExportToShareableHandle(&fd, memory, BY_FD, 0));
    return fd;
}

handle import_fd(int fd) {
    handle memory;
    CU(cuMemImportFromShareableHandle(&memory, (void *)(intptr_t)fd, BY_FD));
    return memory;
}

handle create_multicast(size_t bytes, int added) {
    handle multicast;
    CU(cuMulticastCreate(&multicast, &(CUmulticastObjectProp){2, bytes, BY_FD}));
    for (int device = 0; device < added; device++)
        CU(cuMulticastAddDevice(multicast, device));
    return multicast;
}

CUstream new_stream(void) {
    CUstream stream;
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

CUresult queue_wait(CUstream stream, const volatile void *word) {
    CUstreamBatchMemOpParams wait = {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64, (CUdeviceptr)word,
                                                   .value64 = UINT64_MAX, CU_STREAM_WAIT_VALUE_AND}};
    return cuStreamBatchMemOp(stream, 1, &wait, 0);
}

void queue_write(CUstream stream, void *word, uint64_t value) {
    CUstreamBatchMemOpParams write = {
        .writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, (CUdeviceptr)word, .value64 = value}};
    CU(cuStreamBatchMemOp(stream, 1, &write, 0));
}

void launch_probe(const char *name, unsigned blocks, CUstream stream, struct probe argument) {
    static const uint32_t start_of_a_fat_binary = 0xba55ed50;
    CUmodule module;
    CUfunction kernel;
    CU(cuModuleLoadData(&module, &start_of_a_fat_binary));
    CU(cuModuleGetFunction(&kernel, module, name));
    CU(cuLaunchKernel(kernel, blocks, 1, 1, PROBE_THREADS, 1, 1, 0, stream, (void *[]){&argument}, NULL));
}

void run_probe(const char *name, unsigned blocks, struct probe argument) {
    launch_probe(name, blocks, NULL, argument);
    CU(cuStreamSynchronize(NULL));
}

uint64_t read_word(CUdeviceptr address) {
    uint64_t value;
    CUDA(cudaMemcpy(&value, pointer(address), sizeof value, cudaMemcpyDefault));
    return value;
}

void write_word(CUdeviceptr address, uint64_t value) {
    CUDA(cudaMemcpy(pointer(address), &value, sizeof value, cudaMemcpyDefault));
}
