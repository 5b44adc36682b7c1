/* Calls on streams, which are queued at once or at the end of the thread's open group. */
#pragma once

#include "api/comm.h"

/* Of all threads; lets most calls skip the look at their own thread's state. */
extern _Atomic unsigned cq_open_groups;

cliq_status cq_check_may_block(void);
bool cq_group_holds(const cliq_comm *comm);

/* For calls whose arguments have been checked. */
cliq_status cq_queue_collective(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                                const struct cq_device_buffer *buffers, void *stream);
cliq_status cq_queue_message(cliq_comm *comm, struct cq_stream_message *message);
