/* Modules and kernel launches. Whatever image is loaded, the kernels are those linked into this library. */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "blocks.h"
#include "contexts.h"
#include "engine.h"
#include "identity.h"
#include "settings.h"

#define FATBIN_MAGIC 0xba55ed50U
#define ARGUMENT_BYTES (4 * KIB)

struct CUmod_st {
    enum tag tag;
    CUcontext context;
};

struct CUfunc_st {
    enum tag tag;
    CUmodule module;
    kernel_function *function;
    char name[];
};

/* A block gets its stacks only when it first runs, so that short blocks all use the same, cached ones. */
struct seat {
    unsigned index;
    struct block *block;
};

struct launch {
    CUfunction kernel;
    unsigned blocks, threads;
    unsigned started, resident;
    struct seat *seats; /* of the resident blocks */
    _Alignas(16) char argument[ARGUMENT_BYTES];
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER(IN_CONTEXT);
    if (*(const uint32_t *)image != FATBIN_MAGIC)
        return CUDA_ERROR_INVALID_IMAGE;
    *module = undying(sizeof **module);
    **module = (struct CUmod_st){MODULE, current_context()};
    count(STAND_IN_MODULES, 1);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    ENTER(IN_CONTEXT | UNDOES);
    checked(module, MODULE, "module");
    drain_obstructing(module->context);
    module->tag = DESTROYED;
    count(STAND_IN_MODULES, -1);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    ENTER(IN_CONTEXT);
    void *function = dlsym(RTLD_DEFAULT, name);
    checked(module, MODULE, "module");
    if (!function)
        return CUDA_ERROR_NOT_FOUND;
    *kernel = undying(sizeof **kernel + strlen(name) + 1);
    **kernel = (struct CUfunc_st){KERNEL, module, (kernel_function *)function};
    memcpy((*kernel)->name, name, strlen(name) + 1);
    return CUDA_SUCCESS;
}

/* A block starts only when the device has room for it, and keeps that room until it ends. */
static void seat_blocks(struct launch *launch, CUcontext context) {
    const unsigned room = (unsigned)settings.multiprocessors * THREADS_PER_MULTIPROCESSOR;
    if (!launch->seats)
        launch->seats = zeroed(least(launch->blocks, room / launch->threads) * sizeof(struct seat));
    while (launch->started < launch->blocks && context->resident_threads + launch->threads <= room) {
        launch->seats[launch->resident++] = (struct seat){launch->started++};
        context->resident_threads += launch->threads;
    }
}

static bool run_blocks(struct launch *launch, CUcontext context) {
    const struct grid grid = {launch->kernel->function, launch->argument, launch->blocks, launch->threads};
    bool has_advanced = false;
    for (unsigned left = launch->resident; left > 0; left--) {
        struct seat *chosen = &launch->seats[draw_lot() % left];
        struct seat seat = *chosen;
        *chosen = launch->seats[left - 1];
        seat.block = seat.block ? seat.block : start_block(grid, seat.index);
        assume_reach_of(context);
        const enum progress progress = run_block(seat.block);
        has_advanced |= progress != STUCK;
        launch->seats[left - 1] = progress == FINISHED ? launch->seats[--launch->resident] : seat;
        context->resident_threads -= progress == FINISHED ? launch->threads : 0;
    }
    return has_advanced;
}

static enum progress run_kernel(struct task *task) {
    struct launch *launch = task->details;
    REQUIRE(launch->kernel->module->tag == MODULE, "the kernel's module has been unloaded");
    pthread_mutex_unlock(&driver_lock);
    seat_blocks(launch, task->context);
    const bool has_advanced = run_blocks(launch, task->context);
    pthread_mutex_lock(&driver_lock);
    if (launch->resident || launch->started < launch->blocks)
        return has_advanced ? ADVANCED : STUCK;
    free(launch->seats);
    return FINISHED;
}

/* Nothing says how long the argument is, so this takes as much as it may be and as can be read. */
static void copy_argument(char *to, char *from) {
    const size_t in_first_page = least(PAGE - (uintptr_t)from % PAGE, ARGUMENT_BYTES);
    const struct iovec local = {to, ARGUMENT_BYTES};
    const struct iovec remote[] = {{from, in_first_page},
                                   {from + in_first_page, ARGUMENT_BYTES - in_first_page}};
    MUST(process_vm_readv(getpid(), &local, 1, remote, 2, 0) > 0);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream handle, void **arguments, void **extra) {
    ENTER(IN_CONTEXT);
    CUstream stream = find_stream(handle);
    checked(kernel, KERNEL, "kernel");
    REQUIRE(kernel->module->tag == MODULE, "the kernel's module has been unloaded");
    REQUIRE(kernel->module->context == stream->context && stream->context == current_context(),
            "the kernel, the stream and the thread are not all in one context");
    REQUIRE(blocks && threads && threads <= THREADS_PER_MULTIPROCESSOR, "no grid has %u blocks of %u threads",
            blocks, threads);
    REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra,
            "the stand-in lacks further dimensions, dynamic shared memory and `extra`");
    struct launch *launch = zeroed(sizeof *launch);
    launch->kernel = kernel;
    launch->blocks = blocks;
    launch->threads = threads;
    copy_argument(launch->argument, arguments[0]);
    return submit(stream, (struct task){run_kernel, kernel->name, .details = launch, sizeof *launch});
}
