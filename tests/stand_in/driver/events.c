#include "events.h"

#include "capture.h"
#include "contexts.h"

CUevent find_event(CUevent handle) {
    return checked(handle, EVENT, "event");
}

void record_event(CUevent event, CUstream stream) {
    drop_mark(event->mark);
    event->mark = create_mark();
    event->capture = NULL;
    append_signal(stream, event->mark);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(IN_CONTEXT);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS), "the stand-in lacks events between processes");
    *event = undying(sizeof **event);
    **event = (struct CUevent_st){EVENT, current_context()};
    count(STAND_IN_EVENTS, 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER(UNDOES);
    drop_mark(find_event(event)->mark);
    event->tag = DESTROYED;
    count(STAND_IN_EVENTS, -1);
    return CUDA_SUCCESS;
}

static CUresult record(CUevent event, CUstream stream, bool is_external) {
    REQUIRE(find_event(event)->context == stream->context,
            "the event and the stream are in different contexts");
    TRY(check_capture(stream));
    if (stream->capture) {
        capture_record(stream, event, is_external);
        return CUDA_SUCCESS;
    }
    REQUIRE(!is_external, "an external record needs a stream that is capturing");
    prepare_stream(stream, NULL);
    record_event(find_event(event), stream);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(PLAIN);
    return record(event, find_stream(stream), false);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    ENTER(PLAIN);
    return record(event, find_stream(stream), flags & CU_EVENT_RECORD_EXTERNAL);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    ENTER(PLAIN);
    CUstream stream = find_stream(handle);
    const bool is_external = flags & CU_EVENT_WAIT_EXTERNAL;
    REQUIRE(!is_external || stream->capture, "an external wait needs a stream that is capturing");
    TRY(check_capture(stream));
    if (find_event(event)->capture || stream->capture)
        return capture_wait(stream, event, is_external);
    prepare_stream(stream, NULL);
    append_wait(stream, find_event(event)->mark);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(UPSETS_CAPTURE);
    if (find_event(event)->capture)
        return spoil_capture(event->capture, CUDA_ERROR_CAPTURED_EVENT);
    return event->mark && !event->mark->is_reached ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER(UPSETS_CAPTURE | FAILS_LATE);
    if (find_event(event)->capture)
        return spoil_capture(event->capture, CUDA_ERROR_CAPTURED_EVENT);
    if (!event->mark)
        return caller.planned_error;
    struct mark *mark = share_mark(event->mark);
    mark->is_watched = true;
    while (!mark->is_reached)
        await_change();
    drop_mark(mark);
    return caller.planned_error;
}
