/* What the files on libibverbs share. */
#pragma once

#include <infiniband/verbs.h>

#include "device/symbols.h"
#include "link/rdma.h"

/* The header's macros of these names would call the library directly. */
#undef ibv_query_port
#undef ibv_reg_mr

// clang-format off
#define EACH_VERB(X)                                                                                         \
    X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_open_device) X(ibv_close_device) X(ibv_query_device) \
    X(ibv_query_port) X(_ibv_query_gid_ex) X(ibv_alloc_pd) X(ibv_dealloc_pd) X(ibv_reg_mr)                   \
    X(ibv_reg_dmabuf_mr) X(ibv_dereg_mr) X(ibv_create_comp_channel) X(ibv_destroy_comp_channel)              \
    X(ibv_get_cq_event) X(ibv_ack_cq_events) X(ibv_create_cq) X(ibv_destroy_cq) X(ibv_create_qp)             \
    X(ibv_modify_qp) X(ibv_destroy_qp) X(ibv_wc_status_str)
// clang-format on

extern struct functions {
    EACH_VERB(CQ_FUNCTION_POINTER)
} cq_verbs;

struct cq_port_facts {
    cliq_rdma_port shown;
    struct ibv_device *device;
    struct ibv_port_attr attributes;
};

struct cq_port_list {
    struct ibv_device **devices;
    struct cq_port_facts *ports;
    int count;
};

/* It must be freed in any case. */
cliq_status cq_port_list_read(struct cq_port_list *list, const struct cq_settings *settings);
void cq_port_list_free(struct cq_port_list *list);

struct cq_adapter {
    struct cq_port_facts port;
    struct ibv_device_attr limits;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel;
    uint32_t depth;
    uint8_t service_level, traffic_class;
    char name[80];
};

/* These name the adapter, and give a remedy for a lack of lockable memory. `error` is an errno value. */
cliq_status cq_adapter_fail(const struct cq_adapter *adapter, int error, const char *doing);
cliq_status cq_adapter_register(const struct cq_adapter *adapter, void *address, size_t bytes, int access,
                                struct ibv_mr **region);
