/* Making and connecting a rail's queue pair. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/machine.h"
#include "link/verbs/rail.h"

enum {
    MOST_READS = 16,
    ACK_TIME = 18,     /* 4.096 us * 2^18, about a second */
    RETRIES = 6,       /* on some devices 7 means for ever */
    RETRY_FOREVER = 7, /* while the peer has no receive posted; the caller's deadline covers that */
    BRIEF_PAUSE = 8    /* 0.16 ms before such a retry */
};

static size_t memory_bytes(const struct cq_rail *rail) {
    return rail->ring_bytes + CQ_RECEIVES * rail->slot_bytes;
}

static uint8_t reads_of(int limit) {
    return (uint8_t)cq_min((size_t)limit, MOST_READS);
}

static bool create_pair(struct cq_rail *rail) {
    const struct cq_adapter *adapter = rail->adapter;
    /* No query tells how much data a card takes inline. */
    for (uint32_t inline_most = 256;; inline_most /= 4) {
        struct ibv_qp_init_attr wanted = {.send_cq = rail->completions,
                                          .recv_cq = rail->completions,
                                          .cap = {adapter->depth, CQ_RECEIVES, 1, 1, inline_most},
                                          .qp_type = IBV_QPT_RC};
        rail->inline_most = inline_most;
        if ((rail->pair = cq_verbs.ibv_create_qp(adapter->domain, &wanted)) || errno != EINVAL ||
            !inline_most)
            return rail->pair;
    }
}

static cliq_status set_up(struct cq_rail *rail) {
    const struct cq_adapter *adapter = rail->adapter;
    /* Shared, so that a fork cannot move its pages from under the card. */
    void *memory = mmap(NULL, memory_bytes(rail), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return cq_fail_memory("a queue pair");
    rail->memory = memory;
    CQ_TRY(cq_adapter_register(adapter, memory, memory_bytes(rail), IBV_ACCESS_LOCAL_WRITE, &rail->region));
    CQ_TRY(cq_random_bytes(&rail->first_packet, sizeof rail->first_packet));
    rail->first_packet &= 0xffffff;
    rail->completions = cq_verbs.ibv_create_cq(adapter->context, (int)adapter->depth + CQ_RECEIVES,
                                               &rail->is_armed, adapter->channel, 0);
    if (!rail->completions || !create_pair(rail))
        return cq_adapter_fail(adapter, errno, "make a queue pair");
    struct ibv_qp_attr start = {
        .qp_state = IBV_QPS_INIT,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                           (adapter->limits.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0U),
        .port_num = (uint8_t)adapter->port.shown.port};
    int error = cq_verbs.ibv_modify_qp(rail->pair, &start,
                                       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    for (size_t slot = 0; !error && rail->slot_bytes && slot < CQ_RECEIVES; slot++)
        error = cq_rail_post_receive(rail, slot);
    cq_rail_arm(rail);
    return error ? cq_adapter_fail(adapter, error, "start a queue pair") : CLIQ_OK;
}

cliq_status cq_rail_create(struct cq_adapter *adapter, size_t slot_bytes, struct cq_rail **result,
                           struct cq_rail_address *address) {
    const struct ibv_port_attr *port = &adapter->port.attributes;
    struct cq_rail *rail = calloc(1, sizeof *rail + adapter->depth * sizeof *rail->records);
    if (!rail)
        return cq_fail_memory("a queue pair");
    rail->adapter = adapter;
    rail->slot_bytes = slot_bytes;
    rail->ring_bytes = cq_max(CQ_RECEIVES / 2 * slot_bytes, 64 * CQ_KIB);
    const cliq_status status = set_up(rail);
    if (status != CLIQ_OK) {
        cq_rail_destroy(rail);
        return status;
    }
    *address = (struct cq_rail_address){.number = rail->pair->qp_num,
                                        rail->first_packet,
                                        port->max_msg_sz,
                                        port->lid,
                                        (uint8_t)port->active_mtu,
                                        reads_of(adapter->limits.max_qp_rd_atom)};
    memcpy(address->gid, adapter->port.shown.gid, sizeof address->gid);
    *result = rail;
    return CLIQ_OK;
}

/* Within an InfiniBand subnet, which a GID's first half names, the LID suffices. */
static struct ibv_ah_attr route_to(const struct cq_adapter *adapter, const struct cq_rail_address *peer) {
    const cliq_rdma_port *port = &adapter->port.shown;
    struct ibv_ah_attr route = {
        .grh = {.sgid_index = (uint8_t)port->gid_index, .hop_limit = 255, adapter->traffic_class},
        .dlid = peer->lid,
        .sl = adapter->service_level,
        .is_global = port->is_ethernet || adapter->port.attributes.flags & IBV_QPF_GRH_REQUIRED ||
                     memcmp(port->gid, peer->gid, sizeof port->gid / 2) != 0,
        .port_num = (uint8_t)port->port};
    memcpy(route.grh.dgid.raw, peer->gid, sizeof peer->gid);
    return route;
}

cliq_status cq_rail_connect(struct cq_rail *rail, const struct cq_rail_address *peer) {
    enum { SMALLEST_MTU = 256 }; /* whatever a peer says, splitting a message must end */
    const struct cq_adapter *adapter = rail->adapter;
    const struct ibv_port_attr *port = &adapter->port.attributes;
    rail->longest_message =
        cq_min(cq_min(port->max_msg_sz, cq_max(peer->longest_message, SMALLEST_MTU)), 1 << 30);
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)cq_min(port->active_mtu, peer->mtu),
        .rq_psn = peer->first_packet,
        .sq_psn = rail->first_packet,
        .dest_qp_num = peer->number,
        .ah_attr = route_to(adapter, peer),
        .max_rd_atomic = (uint8_t)cq_min(reads_of(adapter->limits.max_qp_init_rd_atom), peer->reads),
        .max_dest_rd_atomic = reads_of(adapter->limits.max_qp_rd_atom),
        .min_rnr_timer = BRIEF_PAUSE,
        .timeout = ACK_TIME,
        .retry_cnt = RETRIES,
        .rnr_retry = RETRY_FOREVER};
    int error = cq_verbs.ibv_modify_qp(rail->pair, &state,
                                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    state.qp_state = IBV_QPS_RTS;
    if (!error)
        error = cq_verbs.ibv_modify_qp(rail->pair, &state,
                                       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                           IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    return error ? cq_adapter_fail(adapter, error,
                                   cq_phrase("connect from GID %d", adapter->port.shown.gid_index).text)
                 : CLIQ_OK;
}

void cq_rail_destroy(struct cq_rail *rail) {
    if (!rail)
        return;
    if (rail->pair)
        cq_verbs.ibv_destroy_qp(rail->pair);
    if (rail->completions)
        cq_verbs.ibv_destroy_cq(rail->completions);
    if (rail->region)
        cq_verbs.ibv_dereg_mr(rail->region);
    if (rail->memory)
        munmap(rail->memory, memory_bytes(rail));
    free(rail);
}
