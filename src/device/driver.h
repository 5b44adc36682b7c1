/* What cliq needs of a GPU's driver, as one table. Operations act on the calling thread's current context. */
#pragma once

#include "base/common.h"

struct cq_gpu_facts {
    unsigned char uuid[16]; /* ordinals differ between processes; this does not */
    char name[64];
    char bus[16]; /* its place on PCI, as in sysfs */
    int ordinal;
    int multiprocessors;
    int hardware_queues; /* streams of one context that can make progress independently */
    int architecture;    /* 90 for sm_90; 0 for an AMD GPU */
    bool has_vmm;        /* else `allocate` and its kin fail, and memory is shared by IPC handle */
    bool has_multicast;  /* these two are only what the driver advertises; using them may still fail */
    bool has_fabric;
};

/* The granularity without VMM. A smaller allocation would share its pages, and its IPC handle, with others.
 */
#define CQ_PLAIN_GRANULARITY (2 * CQ_MIB)

enum cq_memory_kind { CQ_UNKNOWN_MEMORY, CQ_PINNED_MEMORY, CQ_MANAGED_MEMORY, CQ_DEVICE_MEMORY };
enum cq_sharing { CQ_NOT_SHAREABLE, CQ_BY_IPC_HANDLE, CQ_BY_FD };

struct cq_pointer_facts {
    enum cq_memory_kind kind;
    enum cq_sharing sharing;
    int ordinal;
    uint64_t buffer_id; /* never reused, unlike the address */
    char *base;         /* the allocation; under VMM, the whole reservation, which may hold several */
    size_t bytes;
    char *device_address; /* differs from the address only for some pinned memory */
};

struct cq_ipc_handle {
    unsigned char bytes[64];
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
    uint64_t id;             /* never reused, unlike the handle */
    bool is_shared;          /* the default stream that all of a context's threads have in common */
    void *graph;             /* NULL unless the stream is capturing */
    uint64_t capture;        /* identifies that capture */
    const void *latest_node; /* one that the next will follow; NULL if there is none, or it is unknown */
};

/* Names an allocation or a multicast object to any process of an NVLink domain, on whatever host. */
struct cq_fabric_handle {
    unsigned char bytes[64];
};

/* What NVSwitches add. Each operation needs `has_fabric` or `has_multicast`. A multicast object is exported,
 * mapped and released as an allocation is. */
struct cq_switch_driver {
    cliq_status (*allocate_for_fabric)(int ordinal, size_t bytes, uint64_t *allocation);
    cliq_status (*export_fabric)(uint64_t allocation, struct cq_fabric_handle *handle);
    cliq_status (*import_fabric)(const struct cq_fabric_handle *handle, uint64_t *allocation);

    cliq_status (*multicast_granularity)(int gpus, size_t bytes, bool by_fabric, size_t *granularity);
    cliq_status (*create_multicast)(int gpus, size_t bytes, bool by_fabric, uint64_t *object);
    cliq_status (*join_multicast)(uint64_t object, int ordinal);
    /* Binding and mapping block until all GPUs have joined. */
    cliq_status (*bind_multicast)(uint64_t object, uint64_t allocation, size_t bytes);
    void (*unbind_multicast)(uint64_t object, int ordinal, size_t bytes);
};

struct cq_driver {
    const struct cq_switch_driver *nvswitch;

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

    /* The program's own memory. Opening a handle works whatever the context's other threads are waiting for.
     * Closing one waits for all of the context's work, and holds up other threads' launches meanwhile. */
    void (*describe_pointer)(const void *address, struct cq_pointer_facts *facts); /* needs no context */
    cliq_status (*find_mapping)(const void *address, void **base, size_t *bytes);
    cliq_status (*export_mapping)(void *base, int *fd);
    cliq_status (*export_ipc)(void *base, struct cq_ipc_handle *handle);
    /* For a network card. The memory starts at `*offset` in the dma-buf. */
    cliq_status (*export_dmabuf)(char *address, size_t bytes, int *fd, uint64_t *offset);
    cliq_status (*open_ipc)(const struct cq_ipc_handle *handle, void **address);
    void (*close_ipc)(void *address);
    cliq_status (*enable_peer)(void *context); /* lets plain pointers of another context serve in this one */
    cliq_status (*copy)(void *to, const void *from, size_t bytes, void *stream);

    /* Memory that is shared by IPC handle. Freeing waits as closing does. */
    cliq_status (*allocate_plain)(size_t bytes, bool is_for_flags, void **address);
    void (*free_plain)(void *address);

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

/* The driver that the program has already loaded; NULL if there is none, unless it `must_load` one. */
cliq_status cq_driver_find(bool must_load, const struct cq_driver **driver);

/* `is_loaded` tells whether the program uses that platform at all; it is cheap, and loads nothing. */
bool cq_cuda_is_loaded(void);
cliq_status cq_cuda_load(const struct cq_driver **driver);
bool cq_hip_is_loaded(void);
cliq_status cq_hip_load(const struct cq_driver **driver);
