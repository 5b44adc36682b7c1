/* The device memory behind cliq_device.h: for one window, each rank's state followed by its counters. */
#pragma once

#include "memory/lookout.h"
#include "memory/region.h"

struct cq_signals {
    struct cq_region region;
    struct cq_lookout *lookout; /* NULL until they have been made */
};

#define CQ_NO_SIGNALS ((struct cq_signals){CQ_NO_REGION})

/* A collective call's only step. Returns a shared verdict. */
cliq_status cq_signals_create(struct cq_signals *signals, const struct cq_reach *reach,
                              const struct cq_region *window);
void cq_signals_destroy(struct cq_signals *signals);
