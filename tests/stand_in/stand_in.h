/* A strict stand-in for NVIDIA's driver, so that the GPU paths run where there is no GPU.
 *
 * It is one library, libcuda.so.1, which holds the driver calls that cliq makes, the runtime calls that the
 * tests make, and cliq's own kernels, compiled for the host. A suite NAME_test.c here or in tests/gpu becomes
 * the program tests/stand_in/NAME_test in the build, compiled with STAND_IN defined. All processes forked
 * from it see the same devices. Its speeds mean nothing, its memory is more strictly ordered than a GPU's,
 * its streams share no hardware queues, and they stop when their process does.
 *
 * Where a correct program may meet an error, the stand-in returns it. What can only be a bug ends the process
 * with a line that starts "stand-in:": a wrong order, granularity or lifetime; a kernel's access that
 * is misaligned, out of bounds or not granted to its device (its plain accesses to pageable memory pass); the
 * host's touching device memory (noticed while its streams are idle). Fresh device memory and a block's
 * shared memory start as garbage.
 *
 * As on an H200: freeing, closing an IPC handle and unpinning wait for all of the context's work, a
 * launch waits for room in its stream, and a copy of pageable memory or within the host waits for its stream.
 * Meanwhile that context's other threads can neither launch, pin nor make a stream. During the last two they
 * can still copy pinned and device memory.
 *
 * Each process reads these variables when it first calls cuInit or the runtime:
 *   STAND_IN_DEVICES          1        up to 16; CUDA_VISIBLE_DEVICES picks among them, by number
 *   STAND_IN_PEER_ACCESS      1        whether devices reach each other's memory
 *   STAND_IN_MULTICAST        0
 *   STAND_IN_MIG              0        a process sees only its first device, which reaches no other
 *   STAND_IN_VMM              1
 *   STAND_IN_FABRIC           refused  absent; refused by cuMemCreate, though advertised; unimportable;
 * working STAND_IN_CLIQUE           1        of the fabric; a handle can be imported only within its own
 *   STAND_IN_MULTIPROCESSORS  8        each holds 1024 threads; further blocks wait for room
 *   STAND_IN_MEMORY           16384    MiB on each device
 *   STAND_IN_QUEUE_DEPTH      1024     launches that a stream holds
 *   STAND_IN_GUARD            1        whether the host's touching device memory faults
 *   STAND_IN_SEED             1        of the order in which blocks and their threads take turns
 *   STAND_IN_PATIENCE         10       seconds without progress, after which it prints what each stream
 * awaits STAND_IN_CHECK_LEAKS      0        whether exit() fails while anything that stand_in_count counts is
 * left STAND_IN_TRACE            0        prints each call */
#pragma once

#include <stdbool.h>

enum stand_in_resource {
    STAND_IN_ALLOCATIONS, /* plain, pooled and managed */
    STAND_IN_HANDLES,     /* references to VMM memory */
    STAND_IN_RESERVATIONS,
    STAND_IN_MAPPINGS,
    STAND_IN_IPC_OPENS,
    STAND_IN_MULTICAST_OBJECTS, /* references to them */
    STAND_IN_MULTICAST_BINDS,
    STAND_IN_PINNED_RANGES,
    STAND_IN_STREAMS,
    STAND_IN_EVENTS,
    STAND_IN_GRAPHS, /* executable ones too */
    STAND_IN_USER_OBJECTS,
    STAND_IN_MODULES,
    STAND_IN_CONTEXT_RETAINS, /* the runtime's own aside */
    STAND_IN_RESOURCES
};

struct stand_in_counts {
    long of[STAND_IN_RESOURCES];
};

/* What this process holds. */
struct stand_in_counts stand_in_count(void);
/* NULL if it holds just what it did `before`; else the difference, as in "+1 mappings, +2 events". */
const char *stand_in_leaks(const struct stand_in_counts *before);

struct stand_in_failure {
    /* A driver function, without its _v2; or NULL for any but those that only undo something. The calls that
     * the runtime makes never fail, and are not counted. */
    const char *function;
    int nth;   /* counted from 1 and from now; 0 for every call */
    int error; /* a CUresult; by default CUDA_ERROR_UNKNOWN */
    bool only_this_thread;
};

/* Plans a failure in this process, in place of any earlier one. The call that fails has no effect, except
 * that one which synchronizes still waits: when a real one reports an error, the work is over. */
void stand_in_fail(struct stand_in_failure failure);
/* Drops the plan. Returns the name of the function that failed, or NULL if none has. */
const char *stand_in_stop_failing(void);
/* How often this process has called a driver function, the runtime's calls aside. */
long stand_in_calls(const char *function);
/* How many of its imports have been of fabric handles, and have succeeded. */
long stand_in_fabric_imports(void);
