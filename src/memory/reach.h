/* How the GPUs of a communicator reach each other's memory: facts on which all ranks agree. */
#pragma once

#include "boot/mailbox.h"
#include "device/gpu.h"

struct cq_reach {
    struct cq_mailbox *mailbox;
    struct cq_gpu *gpu;
    size_t granularity;
};

/* A step of set-up, for communicators in which every rank has a GPU. Returns a shared verdict; after an error
 * there is nothing to destroy. */
cliq_status cq_reach_create(struct cq_reach *reach, struct cq_mailbox *mailbox, struct cq_gpu *gpu);
/* After the keeper has stopped. Windows may outlive it. */
void cq_reach_destroy(struct cq_reach *reach);
