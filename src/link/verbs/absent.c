/* For a build without libibverbs's headers. No adapter opens, so nothing that needs one is ever called. */
#include "link/rdma.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

static cliq_status refuse(void) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                   "cliq was built without verbs; install libibverbs-dev, and build again");
}

// clang-format off
cliq_status cq_rdma_list(const struct cq_settings *settings, cliq_rdma_port **ports, int *count) { return refuse(); }
cliq_status cq_adapters_open(struct cq_adapters *adapters, const struct cq_settings *settings,
                             const struct cq_gpu *gpu, int turn) { *adapters = (struct cq_adapters){0}; return refuse(); }
void cq_adapters_close(struct cq_adapters *adapters) {}
void cq_adapters_take_events(const struct cq_adapters *adapters) {}
const char *cq_adapter_name(const struct cq_adapter *adapter) { return ""; }
cliq_status cq_rdma_register(const struct cq_adapters *adapters, unsigned rails, const struct cq_gpu *gpu, char *address,
                             size_t bytes, struct cq_registration *registration) { return refuse(); }
void cq_rdma_deregister(struct cq_registration *registration) {}
cliq_status cq_rail_create(struct cq_adapter *adapter, size_t slot_bytes, struct cq_rail **result,
                           struct cq_rail_address *address) { return refuse(); }
cliq_status cq_rail_connect(struct cq_rail *rail, const struct cq_rail_address *peer) { return refuse(); }
void cq_rail_destroy(struct cq_rail *rail) {}
size_t cq_rail_stage(struct cq_rail *rail, const struct cq_work *work) { return 0; }
size_t cq_rail_stage_bytes(struct cq_rail *rail, const struct iovec *parts, size_t count) { return 0; }
bool cq_rail_stage_notice(struct cq_rail *rail, uint32_t notice) { return false; }
bool cq_rail_stage_marker(struct cq_rail *rail, void *owner) { return false; }
void cq_rail_fence(struct cq_rail *rail) {}
void cq_rail_post(struct cq_rail *rail) {}
bool cq_rail_settle(struct cq_rail *rail) { return false; }
void cq_rail_disown(struct cq_rail *rail) {}
bool cq_rail_poll(struct cq_rail *rail, const struct cq_rail_listener *listener, void *context) { return false; }
void cq_rail_arm(struct cq_rail *rail) {}
cliq_status cq_rail_status(const struct cq_rail *rail) { return refuse(); }
// clang-format on
/* NOLINTEND(misc-unused-parameters) */
