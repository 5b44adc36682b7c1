#include "boot/signature.h"

#include <inttypes.h>

#include "reduce/types.h"

_Static_assert(CQ_OP_END <= 1 << CQ_TYPE_SHIFT, "operations must fit their field");
_Static_assert(CQ_TYPE_END <= 1 << (CQ_KIND_SHIFT - CQ_TYPE_SHIFT), "types must fit their field");
_Static_assert(CQ_KIND_END <= 1 << (CQ_ROOT_SHIFT - CQ_KIND_SHIFT), "kinds must fit their field");

static unsigned field(uint64_t what, unsigned from, unsigned to) {
    return (unsigned)(what >> from) & ((1U << (to - from)) - 1);
}

static struct cq_phrase device_window_phrase(uint64_t count, uint64_t flags) {
    if (flags == CQ_VIEW_OF_WINDOW)
        return cq_phrase("win_get_device(the window at location %" PRIu64 ")", count);
    return cq_phrase("win_create(%" PRIu64 " bytes, device%s%s)", count,
                     flags & CLIQ_WIN_NO_MULTICAST ? ", no multicast" : "",
                     flags & CLIQ_WIN_NVSHMEM ? ", NVSHMEM" : "");
}

struct cq_phrase cq_signature_phrase(struct cq_signature signature) {
    const uint64_t count = signature.count;
    const char *type = cq_type_name(field(signature.what, CQ_TYPE_SHIFT, CQ_KIND_SHIFT));
    const char *op = cq_op_name(field(signature.what, 0, CQ_TYPE_SHIFT));
    const uint64_t root = signature.what >> CQ_ROOT_SHIFT;
    const struct cq_phrase data = cq_phrase("count %" PRIu64 ", %s", count, type);
    switch (cq_kind_of(signature)) {
    case CQ_SET_UP: return cq_phrase("set-up");
    case CQ_SPLIT: return cq_phrase("comm_split");
    case CQ_HOST_WINDOW:
        return root == CQ_OWN_MEMORY ? cq_phrase("win_register")
                                     : cq_phrase("win_create(%" PRIu64 " bytes, host)", count);
    case CQ_DEVICE_WINDOW: return device_window_phrase(count, root);
    case CQ_BARRIER: return cq_phrase("barrier");
    case CQ_ALLREDUCE: return cq_phrase("allreduce(%s, %s)", data.text, op);
    case CQ_REDUCE: return cq_phrase("reduce(%s, %s, root %" PRIu64 ")", data.text, op, root);
    case CQ_REDUCE_SCATTER: return cq_phrase("reduce_scatter(%s, %s)", data.text, op);
    case CQ_BROADCAST: return cq_phrase("broadcast(%s, root %" PRIu64 ")", data.text, root);
    case CQ_BROADCAST_ALLOC: return cq_phrase("broadcast_alloc(root %" PRIu64 ")", root);
    case CQ_ALLGATHER: return cq_phrase("allgather(%s)", data.text);
    case CQ_ALLGATHERV: return cq_phrase("allgatherv(%s)", type);
    case CQ_GATHER: return cq_phrase("gather(%s, root %" PRIu64 ")", data.text, root);
    case CQ_SCATTER: return cq_phrase("scatter(%s, root %" PRIu64 ")", data.text, root);
    case CQ_ALLTOALL: return cq_phrase("alltoall(%s)", data.text);
    case CQ_ALLTOALLV: return cq_phrase("alltoallv(%s)", type);
    case CQ_ALLREDUCE_RMSNORM:
        return root ? cq_phrase("allreduce_rmsnorm(%s, width %" PRIu64 ")", data.text, root)
                    : cq_phrase("allreduce_rmsnorm(%s)", data.text);
    case CQ_MESSAGE: return cq_phrase("a message (%" PRIu64 " bytes, tag %" PRIu64 ")", count, root);
    default: return cq_phrase("an unknown call");
    }
}
