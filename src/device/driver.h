/* What cliq needs of a GPU's driver, as one table. Operations act on the calling thread's current context. */
#pragma once

#include "base/common.h"

struct cq_gpu_facts {
    unsigned char uuid[16]; /* ordinals differ between processes; this does not */
    char name[64];
    int ordinal;
    int multiprocessors;
    int hardware_queues; /* streams of one context that can make progress independently */
};

enum cq_stream_op_kind {
    CQ_WRITE,
    CQ_AWAIT_ANY_BIT,   /* until the word shares a bit with `value` */
    CQ_AWAIT_TOP_CLEAR, /* until the word's top bit is clear */
};

/* An operation on a 64-bit word that the stream's front end performs, without a kernel. */
struct cq_stream_op {
    enum cq_stream_op_kind kind;
    void *word;
    uint64_t value;
};

enum { CQ_MOST_STREAM_OPS = CQ_MAX_RANKS + 4 };

struct cq_stream_state {
    uint64_t id;      /* never reused, unlike the handle */
    bool is_shared;   /* the default stream that all of a context's threads have in common */
    void *graph;      /* NULL unless the stream is capturing */
    uint64_t capture; /* identifies that capture */
};

struct cq_driver {
    /* Contexts. `*context` is NULL if the thread has none. */
    cliq_status (*current_context)(void **context);
    cliq_status (*retain_primary_context)(int ordinal, void **context);
    void (*release_primary_context)(int ordinal);
    cliq_status (*push_context)(void *context);
    void (*pop_context)(void);
    /* Lets this thread allocate and query while a graph is being captured; returns the mode to restore. */
    int (*relax_capture)(void);
    void (*restore_capture)(int mode);
    cliq_status (*describe)(struct cq_gpu_facts *facts);
    cliq_status (*synchronize_context)(void);

    /* Shareable device memory. */
    cliq_status (*granularity)(int ordinal, size_t *bytes);
    cliq_status (*allocate)(int ordinal, size_t bytes, uint64_t *allocation);
    cliq_status (*export_fd)(uint64_t allocation, int *fd);
    cliq_status (*import_fd)(int fd, uint64_t *allocation);
    void (*release)(uint64_t allocation);
    cliq_status (*reserve)(size_t bytes, size_t alignment, void **address);
    void (*unreserve)(void *address, size_t bytes);
    cliq_status (*map)(int ordinal, void *address, size_t bytes, uint64_t allocation);
    void (*unmap)(void *address, size_t bytes);
    cliq_status (*zero)(void *address, size_t bytes, void *stream);
    bool (*is_device_memory)(const void *address);

    /* Host memory that the GPU can reach. Unpinning waits for all of the context's kernels. */
    cliq_status (*pin)(void *address, size_t bytes, void **device_address);
    void (*unpin)(void *address);

    /* The embedded kernels. Each takes one struct by value. */
    cliq_status (*load_kernels)(void **module);
    cliq_status (*find_kernel)(void *module, const char *name, void **kernel);
    void (*unload_kernels)(void *module);
    cliq_status (*launch)(void *kernel, unsigned blocks, unsigned threads, void *stream, void *argument);

    /* Streams. */
    cliq_status (*create_stream)(void **stream);
    void (*destroy_stream)(void *stream);
    cliq_status (*synchronize_stream)(void *stream);
    /* CLIQ_ERR_ARGUMENT unless the stream belongs to `context`. */
    cliq_status (*inspect_stream)(void *stream, void *context, struct cq_stream_state *state);
    cliq_status (*stream_ops)(void *stream, const struct cq_stream_op *ops, size_t count);

    /* Events. In a capture, an `external` record or wait acts on the real event at each replay. */
    cliq_status (*create_event)(void **event);
    void (*destroy_event)(void *event);
    cliq_status (*record_event)(void *event, void *stream, bool external);
    cliq_status (*await_event)(void *event, void *stream, bool external);
    bool (*is_event_pending)(void *event);
    /* Calls `release` once the graph, its copies and their launches are all gone. */
    cliq_status (*tie_to_graph)(void *graph, void (*release)(void *), void *object);
};

/* Whether the program uses CUDA at all; cheap, and loads nothing. */
bool cq_cuda_is_loaded(void);
cliq_status cq_cuda_load(const struct cq_driver **driver);
