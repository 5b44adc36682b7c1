#include "verbs/spy.h"

#include <errno.h>

#include "support/harness.h"

struct spy spy;
static struct functions real;
static int (*real_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    if (spy.refuses_posts) {
        *refused = first;
        return EINVAL;
    }
    spy.posts++;
    for (const struct ibv_send_wr *request = first; request; request = request->next) {
        spy.requests++;
        spy.signalled += (request->send_flags & IBV_SEND_SIGNALED) != 0;
        spy.inlined += (request->send_flags & IBV_SEND_INLINE) != 0;
        spy.immediates += request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        spy.atomics += request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
        spy.reads += request->opcode == IBV_WR_RDMA_READ;
        if (request->opcode == IBV_WR_RDMA_WRITE && request->num_sge) {
            spy.written[strcmp(pair->context->device->name, "rxe1") == 0] += request->sg_list->length;
            spy.latest_source = request->sg_list->addr;
        }
    }
    return real_post(pair, first, refused);
}

static struct ibv_context *open_device(struct ibv_device *device) {
    struct ibv_context *context = spy.is_absent ? NULL : real.ibv_open_device(device);
    if (context) {
        real_post = context->ops.post_send;
        context->ops.post_send = post;
    }
    return context;
}

static int query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *result) {
    struct ibv_port_attr *port = (struct ibv_port_attr *)result;
    const int error = real.ibv_query_port(context, number, result);
    if (spy.is_infiniband && strcmp(context->device->name, "rxe1") == 0) {
        port->link_layer = IBV_LINK_LAYER_INFINIBAND;
        port->lid = 17;
        port->flags = spy.needs_global_route ? IBV_QPF_GRH_REQUIRED : 0;
    }
    return error;
}

static int modify_pair(struct ibv_qp *pair, struct ibv_qp_attr *state, int mask) {
    if (state->qp_state == IBV_QPS_RTR)
        spy.connection = *state;
    return spy.is_infiniband && state->qp_state != IBV_QPS_INIT ? 0 : real.ibv_modify_qp(pair, state, mask);
}

static struct ibv_mr *register_plainly(struct ibv_pd *domain, void *address, size_t bytes, int access) {
    spy.plain_registrations++;
    errno = EFAULT;
    return spy.refuses_memory ? NULL : real.ibv_reg_mr(domain, address, bytes, access);
}

static struct ibv_mr *register_dmabuf(struct ibv_pd *domain, uint64_t offset, size_t bytes, uint64_t address,
                                      int fd, int access) {
    spy.dmabufs++;
    spy.dmabuf_offset = offset;
    return spy.takes_dmabuf
               ? real.ibv_reg_mr(domain, (void *)(uintptr_t)address, bytes, access) /* NOLINT(*int-to-ptr) */
               : real.ibv_reg_dmabuf_mr(domain, offset, bytes, address, fd, access);
}

void start_spying(void) {
    int count;
    OK(cliq_rdma_count(&count));
    CHECK(count == 2);
    real = cq_verbs;
    cq_verbs.ibv_open_device = open_device;
    cq_verbs.ibv_query_port = query_port;
    cq_verbs.ibv_modify_qp = modify_pair;
    cq_verbs.ibv_reg_mr = register_plainly;
    cq_verbs.ibv_reg_dmabuf_mr = register_dmabuf;
}
