/* An allocation or a multicast object on its way to other ranks, as an fd or as a fabric handle. */
#pragma once

#include "memory/reach.h"

struct cq_handle {
    bool is_fabric;
    int fd;
    struct cq_fabric_handle fabric;
};

#define CQ_EMPTY_HANDLE(by_fabric) ((struct cq_handle){by_fabric, CQ_NO_FD})

/* A step of a collective call. The first time, it tries whether peers can really import fabric handles. */
cliq_status cq_handle_choose(const struct cq_reach *reach, bool *by_fabric);

cliq_status cq_handle_export(const struct cq_reach *reach, uint64_t allocation, struct cq_handle *handle);
/* As cq_mailbox_exchange. */
cliq_status cq_handle_pass(const struct cq_reach *reach, cliq_status *own, const struct cq_handle *sent,
                           cq_ranks to, int from, struct cq_handle *received);
cliq_status cq_handle_import(const struct cq_reach *reach, const struct cq_handle *handle,
                             uint64_t *allocation);
/* An open fd would keep the memory alive. */
void cq_handle_close(struct cq_handle *handle);
