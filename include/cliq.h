/* cliq: shared memory and collectives for CPU and GPU ranks.
 *
 * These rules hold for every function whose own comment does not say otherwise.
 *
 * Callers. A call marked "collective" is made by every rank of the communicator, in the same order, and by
 * one thread of a rank at a time. Any other call needs only its own rank, and may be made by any number of
 * threads at once. None may be made in a signal handler, or on a handle that came through fork().
 *
 * Ownership. A call's data belongs to the library until the call is done. Options, lists, counts and strings
 * may be reused as soon as it returns. The caller owns each handle that it is given, and frees it once, while
 * no other thread uses it; a call that fails gives NULL instead. Strings that are returned are the library's.
 *
 * Errors. A call that can fail returns a cliq_status, and explains it in cliq_last_error(). Any may give
 * CLIQ_ERR_ARGUMENT, and one that needs a resource MEMORY, LIMIT, UNSUPPORTED, SYSTEM or DEVICE. One that
 * needs other ranks may give TIMEOUT, PEER, MISMATCH or ABORTED. An error that spoils the communicator is a
 * fault: see cliq_comm_status. The output of a call that failed is undefined.
 *
 * Later releases. They keep every name, value and layout here, and may add more: take an unknown status for
 * an error. Option structs grow at their end, so zero one, set `size` to its sizeof, and then set the fields
 * that you need; a zero field, like a NULL struct, means the default. Results grow into their `reserved`
 * words, which are zero today. Names that end in an underscore are no part of the interface. */
#ifndef CLIQ_H
#define CLIQ_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLIQ_VERSION_MAJOR 1
#define CLIQ_VERSION_MINOR 0
#define CLIQ_VERSION_PATCH 0

/* The most ranks that a communicator can have on one host. */
#define CLIQ_MAX_HOST_RANKS 64

/* A time limit that never expires. */
#define CLIQ_FOREVER (-1.0)

/* ---- Errors ---- */

typedef enum cliq_status {
    CLIQ_OK = 0,
    CLIQ_PENDING = 1,         /* not done within the time that the caller allowed; ask again */
    CLIQ_ERR_ARGUMENT = 2,    /* a bad argument or setting; the call did nothing */
    CLIQ_ERR_MEMORY = 3,      /* host or device memory ran out */
    CLIQ_ERR_LIMIT = 4,       /* a limit of cliq or of the system was reached */
    CLIQ_ERR_UNSUPPORTED = 5, /* this build or machine cannot do it */
    CLIQ_ERR_SYSTEM = 6,      /* a system call failed */
    CLIQ_ERR_DEVICE = 7,      /* the GPU's driver failed */
    CLIQ_ERR_TIMEOUT = 8,     /* ranks did not arrive by the deadline */
    CLIQ_ERR_PEER = 9,        /* a rank that the call needs has died or left */
    CLIQ_ERR_MISMATCH = 10,   /* ranks made different calls */
    CLIQ_ERR_ABORTED = 11,    /* a rank aborted the communicator */
    CLIQ_ERR_CANCELLED = 12,  /* the request was cancelled */
    CLIQ_ERR_TRUNCATED = 13   /* the message is longer than the buffer */
} cliq_status;

/* What this thread's last failed call ran into, at which rank, and the remedy. Never NULL, and valid until
 * the thread's next call. The text is for people, and may change between releases. */
const char *cliq_last_error(void);
/* For adapters such as cliq_mpi.h: makes `message` this thread's last error, and returns `status`. */
cliq_status cliq_set_error(cliq_status status, const char *message);
/* The enumerator's name, such as "CLIQ_ERR_PEER". */
const char *cliq_status_name(cliq_status status);
/* The version of the loaded library, such as "1.0.0". */
const char *cliq_version(void);

/* ---- Types and operations ---- */

typedef enum cliq_type {
    CLIQ_BYTE = 1, /* uninterpreted: bitwise operations only */
    CLIQ_BOOL = 2, /* one byte, true if not 0: logical operations only */
    CLIQ_I8 = 3,
    CLIQ_U8 = 4,
    CLIQ_I32 = 5,
    CLIQ_U32 = 6,
    CLIQ_I64 = 7,
    CLIQ_U64 = 8,
    CLIQ_F8E4M3 = 9, /* OCP E4M3: no infinities, largest value 448 */
    CLIQ_F8E5M2 = 10,
    CLIQ_F16 = 11,
    CLIQ_BF16 = 12,
    CLIQ_F32 = 13,
    CLIQ_F64 = 14,
    /* struct { T value; int32_t index; }, for CLIQ_MINLOC and CLIQ_MAXLOC */
    CLIQ_I32_INDEX = 15,
    CLIQ_I64_INDEX = 16,
    CLIQ_F32_INDEX = 17,
    CLIQ_F64_INDEX = 18
} cliq_type;

typedef uint32_t cliq_op;
enum {
    CLIQ_SUM = 1,
    CLIQ_PROD = 2,
    CLIQ_MIN = 3,
    CLIQ_MAX = 4,
    CLIQ_AVG = 5,
    CLIQ_LAND = 6, /* logical: the result is 0 or 1 */
    CLIQ_LOR = 7,
    CLIQ_LXOR = 8,
    CLIQ_BAND = 9, /* bitwise */
    CLIQ_BOR = 10,
    CLIQ_BXOR = 11,
    CLIQ_MINLOC = 12,
    CLIQ_MAXLOC = 13
};

/* Bytes in one element; 0 for a value that is not a type. */
size_t cliq_type_size(cliq_type type);
/* Short names such as "bf16" and "sum"; NULL for a value that is not a type or a built-in operation. */
const char *cliq_type_name(cliq_type type);
const char *cliq_op_name(cliq_op op);

/* ---- When a call runs ---- */

enum { CLIQ_WHEN_NOW = 0, CLIQ_WHEN_ASYNC = 1, CLIQ_WHEN_STREAM = 2 };

/* Made by one of the three forms below. */
typedef struct cliq_when {
    uint32_t kind;
    uint32_t flags; /* 0 */
    void *arg;
} cliq_when;

/* The call returns when it is done. */
static inline cliq_when cliq_now_(void) {
    cliq_when when = {CLIQ_WHEN_NOW, 0, NULL};
    return when;
}
#define CLIQ_NOW cliq_now_()

typedef struct cliq_request cliq_request;

/* The call goes on in the background, and its buffers must be left alone until `*request` is done. If the
 * call itself returns an error, `*request` is NULL. Collectives run in the order in which they were called.
 */
static inline cliq_when cliq_async(cliq_request **request) {
    cliq_when when = {CLIQ_WHEN_ASYNC, 0, request};
    return when;
}

/* The call is queued on a cudaStream_t or CUstream, which may be capturing a graph. Its output is valid if
 * cliq_comm_status() gives CLIQ_OK after the stream has been synchronised. */
static inline cliq_when cliq_on(void *stream) {
    cliq_when when = {CLIQ_WHEN_STREAM, 0, stream};
    return when;
}

/* ---- Communicators ---- */

typedef struct cliq_comm cliq_comm;

/* Names a communicator that is yet to be made. Plain bytes: send it to the other ranks by any means. It holds
 * the job's secret token, so show it to nobody else. */
typedef struct cliq_id {
    unsigned char bytes[128];
} cliq_id;

#define CLIQ_GPU_CURRENT 0 /* the GPU of the calling thread's current context, if it has one */
#define CLIQ_GPU_NONE (-1)
#define CLIQ_GPU(ordinal) ((ordinal) + 1) /* the primary context of that device */

/* For cliq_id_create: the ranks may be on other hosts. The caller then listens on a TCP port, and must live,
 * until one communicator has been made from the id. The other calls ignore it. */
#define CLIQ_ACROSS_HOSTS 1U

typedef struct cliq_options {
    size_t size;
    double timeout; /* seconds that a call waits for its peers, or CLIQ_FOREVER; default: CLIQ_TIMEOUT */
    int gpu;        /* one of the three forms above */
    uint32_t flags; /* 0 or CLIQ_ACROSS_HOSTS */
    size_t multiprocessors; /* the most that its kernels may use; all ranks take the lowest */
} cliq_options;

typedef struct cliq_fault {
    cliq_status status; /* CLIQ_OK if there is no fault */
    int rank;           /* the rank that died, stalled, disagreed or aborted; else -1 */
    int code;           /* what cliq_comm_abort() was given; else 0 */
    char message[500];
    uint32_t reserved[16];
} cliq_fault;

/* Collective. Joins the job that started this process; without a launcher, makes a world of one rank. */
cliq_status cliq_init(const cliq_options *options, cliq_comm **world);
/* This process's place among the launcher's ranks on this host, or 0: for choosing a GPU before cliq_init. */
int cliq_launcher_local_rank(void);

/* Makes a new id, which needs no freeing. The caller need not become a rank. */
cliq_status cliq_id_create(const cliq_options *options, cliq_id *id);
/* Collective over the `size` processes or threads that pass the same id. As with every way of making a
 * communicator, an error on one rank is given to all; CLIQ_ERR_MISMATCH if their protocol versions differ. */
cliq_status cliq_comm_create(const cliq_id *id, int rank, int size, const cliq_options *options,
                             cliq_comm **comm);

/* Makes all `size` ranks of a new communicator in this process, for one thread to drive. `gpus` has a value
 * for each, as in cliq_options, or is NULL to give all that of the options. `comms` gets `size` handles. */
cliq_status cliq_comm_create_all(int size, const int *gpus, const cliq_options *options, cliq_comm **comms);

/* Gives every rank, in `all`, the `bytes` that each passes in `own`, in rank order. Returns 0 on success. */
typedef int cliq_allgather_fn(void *context, const void *own, void *all, size_t bytes);
/* Collective over `size` callers that can already all-gather, which is used only during this call. */
cliq_status cliq_comm_adopt(cliq_allgather_fn *allgather, void *context, int rank, int size,
                            const cliq_options *options, cliq_comm **comm);

/* These give -1 for NULL. */
int cliq_rank(const cliq_comm *comm);
int cliq_size(const cliq_comm *comm);

/* Returns the communicator's fault, or CLIQ_OK, without waiting. `fault` may be NULL. After a fault, every
 * call on the communicator returns the same error at once, until it is shrunk or freed. A bad argument, a
 * truncated message, a cancelled receive and CLIQ_PENDING are not faults. */
cliq_status cliq_comm_status(cliq_comm *comm, cliq_fault *fault);

/* As cliq_comm_status, once all the calls that this rank has queued on streams have ended; or CLIQ_PENDING
 * after `seconds`. It need not wait for launches of graphs. */
cliq_status cliq_comm_drain(cliq_comm *comm, double seconds);

/* Also tells the launcher, or without one the parent process, to end the whole job. */
#define CLIQ_ABORT_JOB 1U

/* Ends every wait on the communicator, on every rank, with CLIQ_ERR_ABORTED. `reason` may be NULL. `flags` is
 * 0 or CLIQ_ABORT_JOB. */
cliq_status cliq_comm_abort(cliq_comm *comm, int code, const char *reason, uint32_t flags);

/* Leaves the communicator, waiting for no peer (but destroy its graphs first); calls that have not finished
 * fail. No other thread may be in a call on it. Its windows and requests stay valid until they are freed.
 * NULL is accepted. */
cliq_status cliq_comm_free(cliq_comm *comm);

/* ---- Communicators made from others ----
 *
 * They stand alone: each has its own calls and its own fault, and may outlive its parent. Options that are
 * left at their default take the parent's. */

#define CLIQ_NO_COLOR (-1)

/* Collective. Ranks of one color form a communicator, ordered by key and then by their rank here. A rank that
 * passes CLIQ_NO_COLOR gets NULL. */
cliq_status cliq_comm_split(cliq_comm *comm, int color, int key, const cliq_options *options,
                            cliq_comm **part);
/* Collective. The same ranks in the same order. */
cliq_status cliq_comm_dup(cliq_comm *comm, const cliq_options *options, cliq_comm **copy);
/* Collective. The ranks that run on the caller's host. */
cliq_status cliq_comm_split_host(cliq_comm *comm, const cliq_options *options, cliq_comm **host);
/* Collective over the `count` listed ranks alone, which all pass the same list and tag; the list gives the
 * new order. Calls that may run at the same time with the same members need different tags. */
cliq_status cliq_comm_subset(cliq_comm *comm, const int *ranks, size_t count, int tag,
                             const cliq_options *options, cliq_comm **subset);

/* Collective over the ranks that stay, and works after a fault. All get the same new communicator, in their
 * old order, without the ranks that are known to be dead and the `count` that any of them lists in `drop`.
 * Dropping a rank that is alive needs a majority, and that rank gets CLIQ_ERR_ABORTED. The old one must still
 * be freed. */
cliq_status cliq_comm_shrink(cliq_comm *comm, const int *drop, size_t count, const cliq_options *options,
                             cliq_comm **rest);

/* A communicator that was not made from another is a world. This gives the rank in its world of one of a
 * communicator's ranks, or -1 if there is no such rank. */
int cliq_world_rank(const cliq_comm *comm, int rank);

typedef enum cliq_likeness {
    CLIQ_IDENTICAL = 0, /* the same handle */
    CLIQ_CONGRUENT = 1, /* the same ranks of the same world, in the same order */
    CLIQ_SIMILAR = 2,   /* in another order */
    CLIQ_UNEQUAL = 3
} cliq_likeness;

/* How the ranks of two communicators are related. */
cliq_status cliq_comm_compare(const cliq_comm *a, const cliq_comm *b, cliq_likeness *likeness);

/* The process's default communicator, for code to which none is passed. If none is set, this calls cliq_init.
 * This handle and the next are only lent: they last until the default changes. */
cliq_status cliq_default(cliq_comm **comm);
/* The default's ranks on this host. The first call after the default has changed is collective over it. */
cliq_status cliq_default_host(cliq_comm **host);
/* Replaces the default, or with NULL unsets it, and frees what the two calls above have made. The caller
 * still owns `comm`; freeing it unsets the default. */
cliq_status cliq_default_set(cliq_comm *comm);

/* ---- Collectives ----
 *
 * All are collective, apart from the cliq_op calls.
 *
 * Counts and offsets are in elements. Buffers must not overlap, except in the one way that a call names as
 * "in place". A buffer that only the root uses may be NULL elsewhere.
 *
 * On a stream, buffers are any memory that the communicator's GPU can reach. The other two forms take host
 * and device memory in any mix, once the caller's own work on it has finished. */

/* Gives every rank, in `out`, the element-wise reduction of all ranks' `in`, taken in rank order. In place:
 * in == out. */
cliq_status cliq_allreduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                           cliq_op op, cliq_when when);

/* An all-reduce and the step that follows it in a transformer, on `rows` of `width` F32, F16 or BF16:
 *     residual += the sum of all ranks' in
 *     out = residual / sqrt(mean(residual^2) + epsilon) * weight
 * The mean is that of a row, and `weight` is one row. A rank's buffers are all on the host or all on its GPU.
 * In place: in == out. */
cliq_status cliq_allreduce_rmsnorm(cliq_comm *comm, const void *in, void *out, void *residual,
                                   const void *weight, size_t rows, size_t width, cliq_type type,
                                   float epsilon, cliq_when when);

/* As cliq_allreduce, but gives the result to the root alone. */
cliq_status cliq_reduce(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, cliq_op op,
                        int root, cliq_when when);
/* `in` has a block of `count` for each rank, and each rank gets the reduction of its own block. In place:
 * `out` is that block of `in`. */
cliq_status cliq_reduce_scatter(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                                cliq_op op, cliq_when when);

/* An operation that multiplies this rank's input by `factor` and then sums. Ranks may use different factors;
 * for integer types they must be whole. It serves this communicator only, and may be freed while calls are
 * pending. */
cliq_status cliq_op_create_scaled_sum(cliq_comm *comm, double factor, cliq_op *op);
/* Likewise, for calls of that type on streams. The factor is one element that the GPU reads whenever such a
 * call runs. A 64-bit integer that no double holds is a fault. */
cliq_status cliq_op_create_scaled_sum_at(cliq_comm *comm, const void *factor, cliq_type type, cliq_op *op);
/* Frees a scaled sum of this communicator. Those that are left go with the communicator. */
cliq_status cliq_op_free(cliq_comm *comm, cliq_op op);

/* Copies the root's `data` to every other rank's. */
cliq_status cliq_broadcast(cliq_comm *comm, void *data, size_t count, cliq_type type, int root,
                           cliq_when when);
/* Likewise, from the root's `in` to every rank's `out`, the root's too. Other ranks may call either. For
 * streams only. In place: in == out. */
cliq_status cliq_broadcast_from(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                                int root, cliq_when when);
/* As cliq_broadcast, when only the root knows the length. The root passes `*data` and `*bytes`. The others
 * get `*bytes`, and in `*data` new memory that they release with free(). Not for streams. */
cliq_status cliq_broadcast_alloc(cliq_comm *comm, void **data, size_t *bytes, int root, cliq_when when);

/* `out` gets a block of `count` from each rank, in rank order. In place: `in` is the rank's own block of
 * `out`. */
cliq_status cliq_allgather(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                           cliq_when when);
/* Likewise, but rank r gives counts[r], which go to offsets[r] of `out`. With NULL offsets, blocks are
 * packed. */
cliq_status cliq_allgatherv(cliq_comm *comm, const void *in, void *out, const size_t *counts,
                            const size_t *offsets, cliq_type type, cliq_when when);
/* As cliq_allgather, but to the root alone. */
cliq_status cliq_gather(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, int root,
                        cliq_when when);
/* Each rank gets its block of the root's `in`. In place: the root's `out` is its own block of `in`. */
cliq_status cliq_scatter(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type, int root,
                         cliq_when when);

/* Block r of `in` goes to rank r, and block r of `out` comes from rank r. In place: in == out. */
cliq_status cliq_alltoall(cliq_comm *comm, const void *in, void *out, size_t count, cliq_type type,
                          cliq_when when);
/* Likewise, with a count and an offset for each block, as in cliq_allgatherv. There is no form in place. */
cliq_status cliq_alltoallv(cliq_comm *comm, const void *in, const size_t *in_counts, const size_t *in_offsets,
                           void *out, const size_t *out_counts, const size_t *out_offsets, cliq_type type,
                           cliq_when when);

/* Ends on no rank before it has begun on all. What a rank wrote or put to a window before is then visible to
 * all. */
cliq_status cliq_barrier(cliq_comm *comm, cliq_when when);

/* ---- Messages ----
 *
 * Two messages from one rank to another that match the same receive arrive in the order
 * in which they were sent. Tags are 0 or more. Receives and probes have no deadline of their own.
 *
 * Messages on streams are a series apart, which probes do not see. A receive there takes the next message
 * from one rank, and must have its exact size and its tag, or CLIQ_ANY_TAG. A send there ends only once it
 * has been received. Both have the communicator's deadline. */

#define CLIQ_ANY_SOURCE (-1)
#define CLIQ_ANY_TAG (-1)

typedef struct cliq_envelope {
    int source;
    int tag;
    size_t bytes; /* as sent, even if the message was truncated */
} cliq_envelope;

/* Done when `data` may be reused; the message then arrives even if the sender exits. A long message, or one
 * to a rank that has many still to receive, waits for its receive, up to the communicator's timeout. */
cliq_status cliq_send(cliq_comm *comm, const void *data, size_t bytes, int to, int tag, cliq_when when);
/* Of a longer message it keeps the first `capacity` bytes, and gives CLIQ_ERR_TRUNCATED. `envelope` may be
 * NULL; it is filled by the time that the call is done. */
cliq_status cliq_recv(cliq_comm *comm, void *data, size_t capacity, int from, int tag,
                      cliq_envelope *envelope, cliq_when when);

/* Describes the message that cliq_recv would take now, or returns CLIQ_PENDING after `seconds` (0 to only
 * look, or CLIQ_FOREVER). */
cliq_status cliq_probe(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope);

typedef struct cliq_message cliq_message;

/* As cliq_probe, but also sets the message aside, so that no other thread can take it. */
cliq_status cliq_claim(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope,
                       cliq_message **message);
/* Receives a message that was set aside, and sets `*message` to NULL. */
cliq_status cliq_recv_claimed(cliq_comm *comm, cliq_message **message, void *data, size_t capacity,
                              cliq_when when);

/* ---- Groups ----
 *
 * Between these two, the calling thread's calls on streams are only checked and noted. The outermost end
 * queues them: the collectives first, taking the communicators in turn, and then all the messages, which go
 * on together. So one thread can drive several ranks, and exchanges cannot deadlock. Calls that block are
 * refused meanwhile. */

/* Groups nest, and belong to the thread. */
cliq_status cliq_group_begin(void);
/* Returns the first error met in queueing. */
cliq_status cliq_group_end(void);
/* As cliq_group_end, but the outermost end then queues nothing. */
cliq_status cliq_group_discard(void);

/* ---- Requests ----
 *
 * Every request must be waited for until it is done, or given to cliq_request_callback.
 *
 * One thread at a time waits for a request. `seconds` is 0 or more, or CLIQ_FOREVER; when it runs out the
 * result is CLIQ_PENDING, and the request goes on. NULL requests are skipped. */

/* Once the request is done: frees it, sets it to NULL, and returns the status of its call. */
cliq_status cliq_wait(cliq_request **request, double seconds);
/* cliq_wait for 0 seconds. */
cliq_status cliq_test(cliq_request **request);
/* As cliq_wait, for whichever is done first; `*index` says which, or is `count` if none. */
cliq_status cliq_wait_any(cliq_request **requests, size_t count, double seconds, size_t *index);
/* Frees none until all are done. Then frees all, and returns the first error, if any. `statuses` may be NULL,
 * or gets each one's status. */
cliq_status cliq_wait_all(cliq_request **requests, size_t count, double seconds, cliq_status *statuses);

/* Withdraws a receive, whose wait then gives CLIQ_ERR_CANCELLED. One that has already met its message goes
 * on. */
cliq_status cliq_cancel(cliq_request *request);

/* During it, cliq_last_error() explains `status`. It may call cliq, but not free its own communicator. */
typedef void cliq_callback(void *context, cliq_status status);
/* Hands the request over, and sets it to NULL. Once it is done, a background thread calls `callback`; one
 * communicator's callbacks run one after another, and all have run when cliq_comm_free returns. */
cliq_status cliq_request_callback(cliq_request **request, cliq_callback *callback, void *context);

/* A descriptor that polls as readable once the request is done. It is closed when the request is freed. */
cliq_status cliq_request_fd(cliq_request *request, int *fd);

/* ---- A rank's own GPU, for callers that have no vendor's library ---- */

/* The device of the calling thread's current context, or -1 if it has none. */
cliq_status cliq_gpu_current(int *ordinal);
/* Device memory that other ranks can use in place. `gpu` is as in cliq_options. No bytes give NULL. */
cliq_status cliq_gpu_alloc(int gpu, size_t bytes, void **memory);
/* Frees what cliq_gpu_alloc gave. All work on it must have finished. NULL is accepted. */
cliq_status cliq_gpu_free(void *memory);

/* ---- Windows: memory that every rank can reach ---- */

typedef struct cliq_win cliq_win;

typedef enum cliq_space { CLIQ_HOST = 0, CLIQ_DEVICE = 1 } cliq_space;

/* Flags of a device window, the same on every rank. */
#define CLIQ_WIN_NO_MULTICAST 1U /* a switch has few multicast objects; this window needs none */
#define CLIQ_WIN_NVSHMEM 2U      /* take the memory from NVSHMEM's symmetric heap */

typedef struct cliq_win_options {
    size_t size;
    uint64_t flags;
    uint64_t rdma_ports; /* a bit for each index of cliq_rdma_find; default: all that the rank uses */
} cliq_win_options;

/* The allocation behind one rank's part. The window owns it: duplicate what must outlive the window. */
typedef struct cliq_win_handle {
    int fd;              /* host: a memfd; device: -1 */
    size_t offset;       /* where the part starts in the allocation */
    uint64_t allocation; /* device: a CUmemGenericAllocationHandle; 0 if there is none */
    uint64_t reserved[13];
} cliq_win_handle;

/* Collective, with the same `bytes` and `space` on every rank. Gives each rank a zeroed part of at least
 * `bytes`. If it fails on one rank it fails on all, and the communicator stays usable. */
cliq_status cliq_win_create(cliq_comm *comm, size_t bytes, cliq_space space, const cliq_win_options *options,
                            cliq_win **win);
/* Collective. Makes a window of the program's own host or device memory, which must outlive it. `bytes` may
 * differ between ranks, and may be 0. Peers reach it by one-sided operations alone. */
cliq_status cliq_win_register(cliq_comm *comm, void *memory, size_t bytes, const cliq_win_options *options,
                              cliq_win **win);
/* The start of that rank's part in the caller's address space; NULL if there is no such rank, or if the part
 * cannot be mapped here. */
void *cliq_win_ptr(const cliq_win *win, int rank);
/* An address at which a kernel's multimem instructions act on all parts at once. NULL on every rank, or on
 * none. */
void *cliq_win_multicast(const cliq_win *win);
/* CLIQ_OK if the communicator's device windows can get a multicast pointer. Otherwise CLIQ_ERR_UNSUPPORTED,
 * and cliq_last_error() says why not, or why the latest window that tried got none. */
cliq_status cliq_multicast_support(cliq_comm *comm);
/* The size of this rank's part: what it registered, or the size asked for, rounded up to whole pages. */
size_t cliq_win_size(const cliq_win *win);
/* For a part that cliq_win_create made, of a rank that shares memory with the caller. */
cliq_status cliq_win_get_handle(const cliq_win *win, int rank, cliq_win_handle *handle);
/* Unmaps the window here, waiting for no peer; the others keep their mappings. Its own communicator's stream
 * calls and graphs keep it mapped while they need it; all other work on it must have finished. NULL is
 * accepted. */
cliq_status cliq_win_free(cliq_win *win);

/* ---- One-sided operations ----
 *
 * They act on one rank's part of a window, at an offset in bytes, and that rank need not call the library.
 * `data` is host or device memory. A put is done when `data` may be reused. It is visible at its target after
 * a flush or a barrier, or once a signal or notice that this rank sent there later has been received. */

/* A window has this many independent signals from each rank to each other. */
#define CLIQ_WIN_CHANNELS 1024
#define CLIQ_NO_SIGNAL (-1)
#define CLIQ_ALL_RANKS (-1)

/* Copies `data` to that rank's part. An access out of bounds gives CLIQ_ERR_ARGUMENT, here as below. */
cliq_status cliq_put(cliq_win *win, const void *data, size_t bytes, int to, size_t offset, cliq_when when);
/* Done when `data` holds those bytes of that rank's part. */
cliq_status cliq_get(cliq_win *win, void *data, size_t bytes, int from, size_t offset, cliq_when when);

/* A put, which may have no bytes, and then a signal. Each signal ends one wait on that channel. */
cliq_status cliq_put_signal(cliq_win *win, const void *data, size_t bytes, int to, size_t offset, int channel,
                            cliq_when when);

typedef struct cliq_piece {
    const void *data;
    size_t bytes;
    size_t offset;
} cliq_piece;

/* Many puts to one rank, posted together, and then a signal unless `channel` is CLIQ_NO_SIGNAL. If one is
 * refused, none is made. `pieces` may be reused when the call returns. */
cliq_status cliq_put_batch(cliq_win *win, const cliq_piece *pieces, size_t count, int to, int channel,
                           cliq_when when);

/* Takes the next signal from that rank on that channel, or returns CLIQ_PENDING after `seconds`. In the
 * background and on a stream `seconds` must be CLIQ_FOREVER; a stream has the communicator's deadline. */
cliq_status cliq_wait_signal(cliq_win *win, int from, int channel, double seconds, cliq_when when);

/* A put, and then a notice for the target. One rank's notices to another arrive in order. */
cliq_status cliq_put_notice(cliq_win *win, const void *data, size_t bytes, int to, size_t offset,
                            uint32_t notice, cliq_when when);
/* Takes the next notice that came with a put to any of the communicator's windows, or returns CLIQ_PENDING
 * after `seconds`. `from` may be NULL. */
cliq_status cliq_wait_notice(cliq_comm *comm, double seconds, int *from, uint32_t *notice);

/* These change a 64-bit word at an offset that is a multiple of 8, and are atomic among themselves. `before`
 * gets the word's old value, and may be NULL. */
cliq_status cliq_fetch_add(cliq_win *win, int rank, size_t offset, uint64_t addend, uint64_t *before,
                           cliq_when when);
cliq_status cliq_fetch_replace(cliq_win *win, int rank, size_t offset, uint64_t value, uint64_t *before,
                               cliq_when when);

/* Done when the puts that this rank has done to that rank, or to CLIQ_ALL_RANKS, are visible there. */
cliq_status cliq_flush(cliq_win *win, int rank, cliq_when when);

/* ---- RDMA ports ---- */

typedef struct cliq_rdma_port {
    char device[64]; /* such as "mlx5_0" */
    int port;        /* from 1 */
    int is_active;
    int is_ethernet; /* RoCE, and not InfiniBand */
    int gid_index;   /* the one that cliq would use, or -1 if none serves */
    unsigned char gid[16];
    uint32_t reserved[16];
} cliq_rdma_port;

/* The number of RDMA ports on this host. CLIQ_ERR_UNSUPPORTED, with the reason, if libibverbs is missing. */
cliq_status cliq_rdma_count(int *count);
/* `index` is from 0 to below that number. */
cliq_status cliq_rdma_describe(int index, cliq_rdma_port *port);
/* The index of a port such as "mlx5_0:1", or of a device's first port. */
cliq_status cliq_rdma_find(const char *name, int *index);

/* ---- Passing descriptors, between ranks of one host ---- */

#define CLIQ_FD_HEADER_MAX 4096

/* Sends a header and a duplicate of `fd` (-1 for none) to a rank. Returns without waiting for the receiver,
 * unless that rank has many of the caller's sends still to receive. */
cliq_status cliq_fd_send(cliq_comm *comm, const void *header, size_t bytes, int fd, int to);

/* Receives the next such send from a rank, or returns CLIQ_PENDING after `seconds`. The caller owns `*fd`,
 * which is close-on-exec, or -1. After CLIQ_ERR_TRUNCATED (`*bytes` is then the size needed) or
 * CLIQ_ERR_LIMIT, the send can still be received. `bytes` may be NULL. */
cliq_status cliq_fd_recv(cliq_comm *comm, void *header, size_t capacity, int from, double seconds,
                         size_t *bytes, int *fd);

#ifdef __cplusplus
}
#endif

#endif
