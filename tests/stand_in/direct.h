/* For suites that call the stand-in driver directly. */
#pragma once

#include <cuda.h>
#include <stdlib.h>

#include "gpu/support.h"
#include "stand_in/probes.h"
#include "stand_in/stand_in.h"

#define GRANULE (2 * MIB)
#define MULTICAST_GRANULE (4 * MIB)
#define BY_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

#define GIVES(call, result) check_result(__FILE__, __LINE__, #call, (int)(call), (int)(result))
#define CU(call) GIVES(call, CUDA_SUCCESS)
void check_result(const char *file, int line, const char *text, int got, int wanted);

/* Runs the statements in a new process, on its device 0. The caller must not have started CUDA. */
#define IN_PROCESS(...) ENDS_WITH(NULL, __VA_ARGS__)
/* Likewise, and checks that the stand-in ends that process with a message that has the words. */
#define ENDS_WITH(words, ...)                                                                                \
    if (is_trial_process(__FILE__, __LINE__, words)) {                                                       \
        __VA_ARGS__;                                                                                         \
        exit(EXIT_SUCCESS);                                                                                  \
    }
bool is_trial_process(const char *file, int line, const char *words);

typedef CUmemGenericAllocationHandle handle;

CUdeviceptr plain_memory(size_t bytes);
uint64_t *pinned_words(size_t count); /* zeroed */
CUmemAllocationProp memory_on(int device, int handle_types);
handle create_memory(int device, size_t bytes, int handle_types);
CUdeviceptr reserve(size_t bytes);
CUresult allow(CUdeviceptr address, size_t bytes, int device);
/* In a reservation of its own, for one device. */
CUdeviceptr map_for(int device, handle memory, size_t bytes);
int export_fd(handle memory);
handle import_fd(int fd);
/* For two devices, of which it adds the first `added`. */
handle create_multicast(size_t bytes, int added);

CUstream new_stream(void);
/* Holds the stream up until the word is not 0. */
CUresult queue_wait(CUstream stream, const volatile void *word);
void queue_write(CUstream stream, void *word, uint64_t value);
void launch_probe(const char *name, unsigned blocks, CUstream stream, struct probe argument);
/* These use the default stream, and wait for it. */
void run_probe(const char *name, unsigned blocks, struct probe argument);
uint64_t read_word(CUdeviceptr address);
void write_word(CUdeviceptr address, uint64_t value);

static inline void *pointer(CUdeviceptr address) {
    return (void *)address;
}
