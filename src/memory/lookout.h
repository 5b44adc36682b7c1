/* Carries bad news between a communicator and the program's own kernels, through a page of pinned memory. */
#pragma once

#include "cliq_device.h"
#include "memory/reach.h"

/* Makes the communicator's lookout if it has none yet, and gives the page's address on the GPU. Called in the
 * GPU's context. */
cliq_status cq_lookout_find(const struct cq_reach *reach, struct cliq_device_news_ **news);
void cq_lookout_stop_kernels(const struct cq_lookout *lookout);
/* After the keeper has stopped. Ends the wait of any kernel. NULL is accepted. */
void cq_lookout_destroy(struct cq_lookout *lookout);
