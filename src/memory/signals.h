/* The device memory behind cliq_device.h: for one window, each rank's state followed by its counters. */
#pragma once

#include "cliq_device.h"
#include "memory/region.h"

/* A collective call's only step. Returns a shared verdict. */
cliq_status cq_signals_create(struct cq_region *signals, const struct cq_reach *reach,
                              const struct cq_region *window);
