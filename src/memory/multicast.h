/* The multicast address of a VMM region. Both steps are collective, and return shared verdicts. */
#pragma once

#include "memory/region.h"

/* Before the parts are allocated: rounds their size up to what a multicast object can bind. */
cliq_status cq_multicast_fit(struct cq_region *region, const struct cq_reach *reach, bool by_fabric);
/* After an error nothing is left of the attempt, and the parts still serve. */
cliq_status cq_multicast_attach(struct cq_region *region, const struct cq_reach *reach, bool by_fabric);
/* Involves no other rank. */
void cq_multicast_detach(struct cq_region *region);
