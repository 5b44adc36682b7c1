/* Carries bad news between a communicator and the program's own kernels, through a page of pinned memory. */
#pragma once

#include "cliq_device.h"
#include "memory/reach.h"

/* Makes the communicator's lookout if it has none yet, and gives the page's address on the GPU. */
cliq_status cq_lookout_join(const struct cq_reach *reach, struct cq_lookout **lookout,
                            struct cliq_device_news_ **news);
void cq_lookout_stop_kernels(const struct cq_lookout *lookout);
/* The page lasts until all who joined have left, and so has the communicator, once its keeper has stopped.
 * NULL is accepted. */
void cq_lookout_leave(struct cq_lookout *lookout);
