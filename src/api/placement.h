/* Where a blocking or background collective runs: on the GPUs if all ranks' data lies there, else on the
 * host. */
#pragma once

#include "api/comm.h"

/* `buffers` describes the call's CQ_BUFFERS; without a GPU it is all zero. */
cliq_status cq_run_where_it_lies(cliq_comm *comm, const struct cq_call *call, cq_host_collective *on_host,
                                 const struct cq_device_buffer *buffers);
