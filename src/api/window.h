/* A window, as its own calls and the one-sided ones share it. */
#pragma once

#include "api/comm.h"
#include "memory/signals.h"

struct cliq_win {
    struct cq_window window; /* has no region if the memory is the program's own */
    struct cq_exposure exposure;
    struct cq_signals signals; /* for the program's own kernels; made by cliq_win_get_device */
    cliq_comm *comm;
    cliq_win *next_retired;
};

/* ---- exposure.c ---- */

/* What a window is made of: a region, or else the program's memory. */
struct cq_exposed {
    const struct cq_region *region;
    char *memory;
    size_t bytes;
    uint64_t rdma_ports;
};

/* Steps of a collective call, which return a shared verdict. After an error it must be withdrawn and
 * destroyed. */
cliq_status cq_expose(cliq_comm *comm, struct cq_exposure *exposure, const struct cq_exposed *what);
/* Peers can no longer reach it through this rank's threads, nor registered memory at all. That may be done
 * twice. */
void cq_withdraw(cliq_comm *comm, struct cq_exposure *exposure);
void cq_exposure_destroy(struct cq_exposure *exposure);
