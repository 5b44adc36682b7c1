/* Capturing streams into graphs, and the rules that hold meanwhile. Breaking one spoils the capture. */
#pragma once

#include "streams.h"

/* An error if the stream can take no work, because of its own capture or, for the default stream, another's.
 */
CUresult check_capture(CUstream stream);
/* The same, and also an error if it is capturing at all. */
CUresult refuse_if_capturing(CUstream stream);
/* An error if the thread's capture mode forbids calls that are unsafe during the captures under way. */
CUresult refuse_during_capture(void);
CUresult spoil_captures_in(CUcontext context);
/* Returns `error`. */
CUresult spoil_capture(struct capture *capture, CUresult error);

void capture_task(CUstream stream, struct task task);
void capture_record(CUstream stream, CUevent event, bool is_external);
/* Either the stream or the event is part of a capture. */
CUresult capture_wait(CUstream stream, CUevent event, bool is_external);
