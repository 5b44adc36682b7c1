/* Streams: queues of tasks, which the engine works off. */
#pragma once

#include "core.h"

enum progress { STUCK, ADVANCED, FINISHED };

/* A point in a stream, which others can wait for. */
struct mark {
    unsigned references;
    bool is_reached, is_watched;
};

struct task {
    /* Does some of the work, on the engine's thread. It may let go of the lock for a while. */
    enum progress (*step)(struct task *task);
    const char *name; /* by default that of the call */
    void *subject;
    void *details; /* from malloc, and freed with the task; a replay gets a copy */
    size_t details_bytes;
    const void *awaited; /* for the report of a stall */

    struct task *next;
    CUcontext context;
    uint64_t serial;
    bool takes_room, is_watched, is_direct_copy;
};

struct CUstream_st {
    CUstream next;
    CUcontext context;
    uint64_t id;
    bool is_blocking; /* orders itself with the default stream */
    bool is_closed;   /* the engine frees it once it is empty */
    struct task *first, *last;
    unsigned launches;
    struct capture *capture;
    int lane; /* in the capture */
};

/* Only the engine takes any away. */
extern CUstream all_streams;

CUstream open_stream(CUcontext context, bool is_blocking);
CUstream find_stream(CUstream handle);

/* Waits until the stream takes work, and orders that with the default stream. `task` is NULL for work that
 * needs no room. */
void prepare_stream(CUstream stream, const struct task *task);
void append(CUstream stream, struct task task);
/* Does both, with a task that takes room; or adds it to the stream's capture. */
CUresult submit(CUstream stream, struct task task);
void retire_first_task(CUstream stream);

struct mark *create_mark(void);
struct mark *share_mark(struct mark *mark);
void drop_mark(struct mark *mark);
void append_signal(CUstream stream, struct mark *mark);
void append_wait(CUstream stream, struct mark *mark); /* for nothing, if it is NULL */

void drain_stream(CUstream stream);
/* Waits for all of the context's work, and holds up its other threads meanwhile. */
void drain_obstructing(CUcontext context);
