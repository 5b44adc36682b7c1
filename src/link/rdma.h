/* RDMA cards, through libibverbs if that is there. None of this is safe for two threads at once, but for
 * registering. */
#pragma once

#include <sys/uio.h>

#include "base/settings.h"
#include "device/gpu.h"

enum { CQ_MOST_RAILS = 8 };
enum cq_fabric { CQ_NO_FABRIC, CQ_INFINIBAND, CQ_ROCE };

/* ---- The host's ports ---- */

/* The caller frees `*ports`. */
cliq_status cq_rdma_list(const struct cq_settings *settings, cliq_rdma_port **ports, int *count);

/* ---- Those that one rank uses, nearest first ---- */

struct cq_adapters {
    int count;
    enum cq_fabric fabric;
    bool has_atomics;            /* the first one has */
    int index[CQ_MOST_RAILS];    /* among the host's ports */
    int event_fd[CQ_MOST_RAILS]; /* readable once an armed rail has news */
    struct cq_adapter *adapter[CQ_MOST_RAILS];
};

/* `gpu` may be NULL. `turn` spreads ranks over ports that are equally good. After an error there are none;
 * CLIQ_ERR_ARGUMENT means that a setting asks for what is not there. */
cliq_status cq_adapters_open(struct cq_adapters *adapters, const struct cq_settings *settings,
                             const struct cq_gpu *gpu, int turn);
/* After their rails and registrations have gone. */
void cq_adapters_close(struct cq_adapters *adapters);
/* Disarms the rails that have had news. */
void cq_adapters_take_events(const struct cq_adapters *adapters);
/* "mlx5_0 port 1" */
const char *cq_adapter_name(const struct cq_adapter *adapter);

struct cq_registration {
    uint8_t rails; /* a bit for each adapter that knows the memory */
    uint32_t local_key[CQ_MOST_RAILS], remote_key[CQ_MOST_RAILS];
    void *region[CQ_MOST_RAILS];
};

/* Registers with the adapters in `rails`. `gpu` is NULL for host memory. Device memory that a card cannot
 * reach is no error: its bit stays clear. It must be deregistered in any case. */
cliq_status cq_rdma_register(const struct cq_adapters *adapters, unsigned rails, const struct cq_gpu *gpu,
                             char *address, size_t bytes, struct cq_registration *registration);
void cq_rdma_deregister(struct cq_registration *registration);

/* ---- A rail: a reliable queue pair to one peer ----
 *
 * Work is staged, and then posted in one batch; it takes effect in order. The completion queue is the rail's
 * own, and has room for all the requests that can be in flight, so it cannot overflow even when all fail. */

struct cq_rail;

struct cq_rail_address {
    unsigned char gid[16];
    uint32_t number, first_packet, longest_message;
    uint16_t lid;
    uint8_t mtu, reads;
};

/* A rail also carries a stream of bytes and notices, in pieces of `slot_bytes`, unless that is 0. */
cliq_status cq_rail_create(struct cq_adapter *adapter, size_t slot_bytes, struct cq_rail **result,
                           struct cq_rail_address *address);
cliq_status cq_rail_connect(struct cq_rail *rail, const struct cq_rail_address *peer);
/* NULL is accepted. */
void cq_rail_destroy(struct cq_rail *rail);

enum cq_work_kind { CQ_RDMA_WRITE, CQ_RDMA_READ, CQ_RDMA_ADD, CQ_RDMA_SWAP_IF };

struct cq_work {
    enum cq_work_kind kind;
    char *data; /* a read's or an atomic's result may go to NULL */
    size_t bytes;
    const uint32_t
        *local_key; /* NULL if `data` is not registered; it then goes through the rail's own memory */
    bool is_on_device;
    uint64_t address;
    uint32_t remote_key;
    uint64_t operand, expected;
    void *owner; /* to be told of its completion, or NULL */
};

/* These stage what there is room for, and return how many bytes that is. */
size_t cq_rail_stage(struct cq_rail *rail, const struct cq_work *work);
size_t cq_rail_stage_bytes(struct cq_rail *rail, const struct iovec *parts, size_t count);
/* Rides on the latest staged write, if there is one. Returns whether there was room. */
bool cq_rail_stage_notice(struct cq_rail *rail, uint32_t notice);
/* Work that does nothing, and completes after all before it. Returns whether there was room. */
bool cq_rail_stage_marker(struct cq_rail *rail, void *owner);
/* What is staged next waits for the reads before it. */
void cq_rail_fence(struct cq_rail *rail);
void cq_rail_post(struct cq_rail *rail);
/* Whether all work has completed. If not, a completion is sure to come when it has. */
bool cq_rail_settle(struct cq_rail *rail);
/* The work in flight will tell no owner, and copy no result. */
void cq_rail_disown(struct cq_rail *rail);

/* They may stage and post more. */
struct cq_rail_listener {
    void (*hear_bytes)(void *context, const char *bytes, size_t count);
    void (*hear_notice)(void *context, uint32_t notice);
    void (*complete)(void *context, void *owner);
};

/* Returns whether there was any news. */
bool cq_rail_poll(struct cq_rail *rail, const struct cq_rail_listener *listener, void *context);
/* Has the adapter's descriptor tell of the next completion. Poll again afterwards. */
void cq_rail_arm(struct cq_rail *rail);
/* CLIQ_OK, or why the rail has stopped for good; CLIQ_ERR_PEER if the peer's card does not answer. */
cliq_status cq_rail_status(const struct cq_rail *rail);
