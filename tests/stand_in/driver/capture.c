#include "capture.h"

#include "contexts.h"
#include "events.h"
#include "graphs.h"

/* Never freed, since events go on pointing to it. */
struct capture {
    uint64_t id;
    CUgraph graph; /* NULL once it has ended */
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool is_spoilt;
    unsigned follows[MOST_LANES][MOST_LANES]; /* how much of each lane's work comes before each lane's end */
};

static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/* ---- The rules ---- */

CUresult spoil_capture(struct capture *capture, CUresult error) {
    if (capture->graph && !capture->is_spoilt)
        say("this spoils a graph's capture, with error %d", error);
    capture->is_spoilt = true;
    return error;
}

CUresult check_capture(CUstream stream) {
    if (stream->capture)
        return stream->capture->is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    for (CUstream other = all_streams; stream == stream->context->default_stream && other;
         other = other->next) {
        if (other->capture && other->is_blocking && other->context == stream->context)
            return spoil_capture(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    return CUDA_SUCCESS;
}

CUresult refuse_if_capturing(CUstream stream) {
    return stream->capture ? spoil_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
                           : check_capture(stream);
}

static bool forbids_unsafe_calls(const struct capture *capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    return pthread_equal(capture->thread, pthread_self()) ||
           (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult refuse_during_capture(void) {
    CUresult result = CUDA_SUCCESS;
    for (CUstream stream = all_streams; stream; stream = stream->next) {
        if (stream->capture && forbids_unsafe_calls(stream->capture))
            result = refuse_if_capturing(stream);
    }
    return result;
}

CUresult spoil_captures_in(CUcontext context) {
    CUresult result = CUDA_SUCCESS;
    for (CUstream stream = all_streams; stream; stream = stream->next) {
        if (stream->capture && stream->context == context)
            result = refuse_if_capturing(stream);
    }
    return result;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(UNDOES);
    const CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* ---- Recording ---- */

static void join(CUstream stream, struct capture *capture) {
    CUgraph graph = capture->graph;
    REQUIRE(graph->lanes < MOST_LANES, "the stand-in lacks captures of more than %d streams", MOST_LANES);
    stream->capture = capture;
    stream->lane = graph->lanes++;
    graph->context_of_lane[stream->lane] = stream->context;
}

static void add_work(CUstream stream, struct node node) {
    node.lane = stream->lane;
    stream->capture->follows[node.lane][node.lane]++;
    add_node(stream->capture->graph, node);
}

void capture_task(CUstream stream, struct task task) {
    task.name = task.name ? task.name : caller.activity;
    add_work(stream, (struct node){TASK_NODE, .task = task});
}

void capture_record(CUstream stream, CUevent event, bool is_external) {
    if (is_external) {
        add_work(stream, (struct node){EXTERNAL_RECORD_NODE, .event = event});
        return;
    }
    struct node signal = {SIGNAL_NODE, stream->lane};
    for (int lane = 0; lane < MOST_LANES; lane++)
        signal.follows[lane] = stream->capture->follows[stream->lane][lane];
    event->capture = stream->capture;
    event->node = add_node(stream->capture->graph, signal);
}

CUresult capture_wait(CUstream stream, CUevent event, bool is_external) {
    struct capture *capture = event->capture;
    if (is_external) {
        add_work(stream, (struct node){EXTERNAL_WAIT_NODE, .event = event});
        return CUDA_SUCCESS;
    }
    if (!capture)
        return event->mark ? spoil_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
                           : CUDA_SUCCESS;
    REQUIRE(capture->graph, "the event was last recorded in a capture that has ended");
    if (stream->capture && stream->capture != capture)
        return spoil_capture(capture, spoil_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    if (stream == stream->context->default_stream)
        return spoil_capture(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        join(stream, capture);
    const unsigned *theirs = capture->graph->nodes[event->node].follows;
    unsigned *own = capture->follows[stream->lane];
    for (int lane = 0; lane < MOST_LANES; lane++)
        own[lane] = theirs[lane] > own[lane] ? theirs[lane] : own[lane];
    add_node(capture->graph, (struct node){WAIT_NODE, stream->lane, .signal = event->node});
    return CUDA_SUCCESS;
}

/* ---- Beginning and ending ---- */

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    static uint64_t latest_id;
    ENTER(PLAIN);
    CUstream stream = find_stream(handle);
    if (stream->capture || stream == stream->context->default_stream)
        return stream->capture ? CUDA_ERROR_ILLEGAL_STATE : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    struct capture *capture = undying(sizeof *capture);
    *capture = (struct capture){++latest_id, create_graph(), mode, pthread_self()};
    capture->graph->is_being_captured = true;
    join(stream, capture);
    return CUDA_SUCCESS;
}

static CUresult verdict_on(const struct capture *capture) {
    if (capture->is_spoilt)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    for (int lane = 1; lane < MOST_LANES; lane++) {
        if (capture->follows[0][lane] != capture->follows[lane][lane])
            return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER(UNDOES);
    CUstream origin = find_stream(handle);
    struct capture *capture = origin->capture;
    REQUIRE(capture && origin->lane == 0, "no capture began on this stream");
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || pthread_equal(capture->thread, pthread_self()),
            "the capture began on another thread");
    for (CUstream stream = all_streams; stream; stream = stream->next) {
        if (stream->capture == capture)
            stream->capture = NULL;
    }
    const CUresult verdict = verdict_on(capture);
    capture->graph->is_being_captured = false;
    *graph = verdict == CUDA_SUCCESS ? capture->graph : NULL;
    if (!*graph)
        destroy_graph(capture->graph);
    capture->graph = NULL;
    return verdict;
}

static CUstreamCaptureStatus status_of(const struct capture *capture) {
    if (!capture)
        return CU_STREAM_CAPTURE_STATUS_NONE;
    return capture->is_spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    ENTER(PLAIN);
    *status = status_of(find_stream(handle)->capture);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **dependencies,
#if CUDA_VERSION >= 13000
                                __attribute__((unused)) const CUgraphEdgeData **edges,
#endif
                                size_t *dependency_count) {
    ENTER(PLAIN);
    static _Thread_local CUgraphNode latest; /* only a name */
    CUstream stream = find_stream(handle);
    const struct capture *capture = stream->capture;
    if (capture && dependencies && dependency_count) {
        uintptr_t work = 0;
        for (int lane = 0; lane < MOST_LANES; lane++)
            work += capture->follows[stream->lane][lane];
        latest = (CUgraphNode)work;
        *dependencies = &latest;
        *dependency_count = work > 0;
    }
    *status = status_of(capture);
    if (capture && id)
        *id = capture->id;
    if (capture && graph)
        *graph = capture->graph;
    return CUDA_SUCCESS;
}
