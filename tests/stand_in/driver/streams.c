#include "streams.h"

#include <stdlib.h>

#include "capture.h"
#include "contexts.h"
#include "engine.h"
#include "settings.h"

CUstream all_streams;
static uint64_t latest_serial;

CUstream open_stream(CUcontext context, bool is_blocking) {
    static uint64_t latest_id;
    CUstream stream = zeroed(sizeof *stream);
    *stream = (struct CUstream_st){all_streams, context, ++latest_id, is_blocking};
    return all_streams = stream;
}

CUstream find_stream(CUstream handle) {
    static _Thread_local CUstream per_thread[MOST_DEVICES];
    if (!handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        CUcontext context = current_context();
        CUstream *stream =
            handle == CU_STREAM_PER_THREAD ? &per_thread[context->ordinal] : &context->default_stream;
        return *stream ? *stream : (*stream = open_stream(context, true));
    }
    CUstream stream = all_streams;
    while (stream && stream != handle)
        stream = stream->next;
    REQUIRE(stream && !stream->is_closed, "%p is no stream, or no longer", (void *)handle);
    return stream;
}

/* ---- Queueing ---- */

void append(CUstream stream, struct task task) {
    task.name = task.name ? task.name : caller.activity;
    task.context = stream->context;
    task.serial = ++latest_serial;
    struct task *copy = zeroed(sizeof task);
    *copy = task;
    stream->launches += task.takes_room;
    if (!stream->first)
        wake_engine();
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
}

void retire_first_task(CUstream stream) {
    struct task *task = stream->first;
    if (task->is_watched || (task->takes_room && stream->launches == settings.queue_depth))
        announce_change();
    stream->launches -= task->takes_room;
    stream->first = task->next;
    free(task->details);
    free(task);
}

static bool must_follow(CUstream stream, CUstream other) {
    CUstream default_stream = stream->context->default_stream;
    return other != stream && other->context == stream->context && stream->is_blocking &&
           other->is_blocking && (stream == default_stream || other == default_stream);
}

void prepare_stream(CUstream stream, const struct task *task) {
    while (stream->context->obstruction &&
           !(task && task->is_direct_copy && stream->context->lets_copies_pass))
        await_change();
    if (task && stream->launches >= settings.queue_depth) {
        obstruct(stream->context, true);
        while (stream->launches >= settings.queue_depth)
            await_change();
        clear_obstruction(stream->context);
    }
    for (CUstream other = all_streams; other; other = other->next) {
        if (!other->first || !must_follow(stream, other))
            continue;
        struct mark *mark = create_mark();
        append_signal(other, mark);
        append_wait(stream, mark);
        drop_mark(mark);
    }
}

CUresult submit(CUstream stream, struct task task) {
    const CUresult result = check_capture(stream);
    if (result != CUDA_SUCCESS) {
        free(task.details);
    } else if (stream->capture) {
        capture_task(stream, task);
    } else {
        task.takes_room = true;
        prepare_stream(stream, &task);
        append(stream, task);
    }
    return result;
}

/* ---- Marks ---- */

struct mark *create_mark(void) {
    return share_mark(zeroed(sizeof(struct mark)));
}

struct mark *share_mark(struct mark *mark) {
    mark->references++;
    return mark;
}

void drop_mark(struct mark *mark) {
    if (mark && --mark->references == 0)
        free(mark);
}

static enum progress reach_mark(struct task *task) {
    struct mark *mark = task->subject;
    mark->is_reached = true;
    task->is_watched |= mark->is_watched;
    drop_mark(mark);
    return FINISHED;
}

static enum progress await_mark(struct task *task) {
    struct mark *mark = task->subject;
    if (!mark->is_reached)
        return STUCK;
    drop_mark(mark);
    return FINISHED;
}

void append_signal(CUstream stream, struct mark *mark) {
    if (stream->first)
        append(stream, (struct task){reach_mark, "an event's record", share_mark(mark)});
    else
        mark->is_reached = true;
}

void append_wait(CUstream stream, struct mark *mark) {
    if (mark && !mark->is_reached)
        append(stream, (struct task){await_mark, "a wait for another stream", share_mark(mark)});
}

/* ---- Waiting ---- */

/* For what is queued by now, in one stream or, if that is NULL, in all of the context's. */
static void drain(CUcontext context, CUstream only) {
    const uint64_t serial = latest_serial;
    for (CUstream stream = all_streams; stream; stream = stream->next) {
        if (stream->first && stream->context == context && (!only || stream == only))
            stream->last->is_watched = true;
    }
    for (CUstream stream = all_streams; stream;) {
        if (stream->first && stream->first->serial <= serial && stream->context == context &&
            (!only || stream == only)) {
            await_change();
            stream = all_streams;
        } else {
            stream = stream->next;
        }
    }
}

void drain_stream(CUstream stream) {
    drain(stream->context, stream);
}

void drain_obstructing(CUcontext context) {
    obstruct(context, false);
    drain(context, NULL);
    clear_obstruction(context);
}

CUresult cuCtxSynchronize(void) {
    ENTER(IN_CONTEXT | FAILS_LATE);
    TRY(spoil_captures_in(current_context()));
    drain(current_context(), NULL);
    return caller.planned_error;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER(UPSETS_CAPTURE | FAILS_LATE);
    CUstream stream = find_stream(handle);
    TRY(refuse_if_capturing(stream));
    if (stream == stream->context->default_stream)
        prepare_stream(stream, NULL);
    drain_stream(stream);
    return caller.planned_error;
}

CUresult cuStreamQuery(CUstream handle) {
    ENTER(UPSETS_CAPTURE);
    CUstream stream = find_stream(handle);
    TRY(refuse_if_capturing(stream));
    return stream->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

/* ---- The streams themselves ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(IN_CONTEXT);
    await_turn(current_context());
    *stream = open_stream(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    count(STAND_IN_STREAMS, 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
    ENTER(UNDOES);
    CUstream stream = find_stream(handle);
    REQUIRE(stream == handle, "a default stream cannot be destroyed");
    REQUIRE(!stream->capture, "the stream is capturing");
    stream->is_closed = true;
    count(STAND_IN_STREAMS, -1);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    ENTER(PLAIN);
    *context = find_stream(handle)->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    ENTER(PLAIN);
    CUstream stream = find_stream(handle);
    TRY(stream->capture ? refuse_if_capturing(stream) : CUDA_SUCCESS);
    *id = stream->id;
    return CUDA_SUCCESS;
}
