/* Events. */
#pragma once

#include "streams.h"

struct CUevent_st {
    enum tag tag;
    CUcontext context;
    struct mark *mark;       /* of its latest record; NULL before the first */
    struct capture *capture; /* if its latest record was captured, then as this node */
    size_t node;
};

CUevent find_event(CUevent handle);
void record_event(CUevent event, CUstream stream);
