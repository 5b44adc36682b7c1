/* GPU jobs whose ranks use the drop-in. The job's own communicator hands out ids, and keeps the ranks in
 * step. */
#pragma once

#include "gpu/support.h"
#include "nccl/checks.h"

/* These are collective. */
ncclUniqueId id_from(const struct gpu_rank *g, int maker);
ncclComm_t join(const struct gpu_rank *g);
void keep_in_step(const struct gpu_rank *g);
/* Freeing can wait for a whole context, so ranks that are threads do it only when all are idle. */
void leave(const struct gpu_rank *g, ncclComm_t comm);

/* Queues a sum in the window's first word, to which this rank has to have given its value. */
ncclResult_t queue_word_sum(const struct gpu_rank *g, ncclComm_t comm);
/* Waits for the stream, and returns the asynchronous result. */
ncclResult_t settle(const struct gpu_rank *g, ncclComm_t comm);
/* Checks the caller's place, and that the members' ranks in the job are the bits of `members`. */
void check_members(const struct gpu_rank *g, ncclComm_t comm, int rank, int members);
