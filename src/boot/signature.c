#include "boot/signature.h"

#include <inttypes.h>

#include "reduce/types.h"

_Static_assert(CQ_OP_END <= 1 << CQ_TYPE_SHIFT, "operations must fit their field");
_Static_assert(CQ_TYPE_END <= 1 << (CQ_KIND_SHIFT - CQ_TYPE_SHIFT), "types must fit their field");
_Static_assert(CQ_KIND_END <= 1 << (CQ_ROOT_SHIFT - CQ_KIND_SHIFT), "kinds must fit their field");

static unsigned field(uint64_t what, unsigned from, unsigned to) {
    return (unsigned)(what >> from) & ((1U << (to - from)) - 1);
}

struct cq_phrase cq_signature_phrase(struct cq_signature signature) {
    const uint64_t count = signature.count;
    const char *type = cq_type_name(field(signature.what, CQ_TYPE_SHIFT, CQ_KIND_SHIFT));
    const char *op = cq_op_name(field(signature.what, 0, CQ_TYPE_SHIFT));
    switch (field(signature.what, CQ_KIND_SHIFT, CQ_ROOT_SHIFT)) {
    case CQ_SET_UP: return cq_phrase("set-up");
    case CQ_HOST_WINDOW: return cq_phrase("win_create(%" PRIu64 " bytes, host)", count);
    case CQ_DEVICE_WINDOW: return cq_phrase("win_create(%" PRIu64 " bytes, device)", count);
    case CQ_BARRIER: return cq_phrase("barrier");
    case CQ_ALLREDUCE: return cq_phrase("allreduce(count %" PRIu64 ", %s, %s)", count, type, op);
    default: return cq_phrase("an unknown call");
    }
}
