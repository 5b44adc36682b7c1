/* The kinds of memory that programs pass. */
#include <cuda.h>
#include <dlfcn.h>

#include "gpu/support.h"

#define PIECE (2 * MIB)
#define DRIVER(name, ...)                                                                                    \
    do {                                                                                                     \
        __typeof__(name) *function;                                                                          \
        *(void **)&function = driver_function(#name);                                                        \
        CHECK(function(__VA_ARGS__) == CUDA_SUCCESS);                                                        \
    } while (0)

void *driver_function(const char *name) {
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    CHECK_THAT(function, "the driver lacks %s", name);
    return function;
}

static size_t whole_pieces(size_t bytes) {
    return (bytes + PIECE - 1) / PIECE * PIECE;
}

static char *map_pieces(size_t bytes, size_t piece) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUdeviceptr base;
    CUDA(cudaGetDevice(&properties.location.id));
    DRIVER(cuMemAddressReserve, &base, bytes, 0, 0, 0);
    for (size_t at = 0; at < bytes; at += piece) {
        CUmemGenericAllocationHandle handle;
        DRIVER(cuMemCreate, &handle, piece, &properties, 0);
        DRIVER(cuMemMap, base + at, piece, 0, handle, 0);
        DRIVER(cuMemRelease, handle);
        DRIVER(cuMemSetAccess, base + at, piece,
               &(CUmemAccessDesc){properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1);
    }
    return (char *)(uintptr_t)base; /* NOLINT(performance-no-int-to-ptr) */
}

static size_t piece_of(enum memory_kind kind, size_t bytes) {
    return kind == VMM_MEMORY ? whole_pieces(bytes) : PIECE;
}

char *allocate_kind(const struct gpu_rank *g, enum memory_kind kind, size_t bytes) {
    void *memory = NULL;
    switch (kind) {
    case PLAIN_MEMORY: CUDA(cudaMalloc(&memory, bytes)); break;
    case POOL_MEMORY:
        CUDA(cudaMallocAsync(&memory, bytes, g->stream));
        CUDA(cudaStreamSynchronize(g->stream));
        break;
    case PINNED_MEMORY: CUDA(cudaMallocHost(&memory, bytes)); break;
    case MANAGED_MEMORY: CUDA(cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal)); break;
    default: memory = map_pieces(whole_pieces(bytes), piece_of(kind, bytes));
    }
    return memory;
}

void free_kind(const struct gpu_rank *g, enum memory_kind kind, char *memory, size_t bytes) {
    if (kind == POOL_MEMORY) {
        CUDA(cudaFreeAsync(memory, g->stream));
    } else if (kind == PINNED_MEMORY) {
        CUDA(cudaFreeHost(memory));
    } else if (kind == PLAIN_MEMORY || kind == MANAGED_MEMORY) {
        CUDA(cudaFree(memory));
    } else {
        for (size_t at = 0; at < bytes; at += piece_of(kind, bytes))
            DRIVER(cuMemUnmap, (uintptr_t)memory + at, piece_of(kind, bytes));
        DRIVER(cuMemAddressFree, (uintptr_t)memory, whole_pieces(bytes));
    }
}
