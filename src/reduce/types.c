#include "reduce/types.h"

const char *cq_type_name(unsigned type) {
    return cq_is_type(type) ? cq_types[type].name : "?";
}

const char *cq_op_name(unsigned op) {
    static const char *const names[CQ_OP_END] = {
        [CLIQ_SUM] = "sum",       [CLIQ_PROD] = "prod",
        [CLIQ_MIN] = "min",       [CLIQ_MAX] = "max",
        [CLIQ_AVG] = "avg",       [CLIQ_LAND] = "land",
        [CLIQ_LOR] = "lor",       [CLIQ_LXOR] = "lxor",
        [CLIQ_BAND] = "band",     [CLIQ_BOR] = "bor",
        [CLIQ_BXOR] = "bxor",     [CLIQ_MINLOC] = "minloc",
        [CLIQ_MAXLOC] = "maxloc", [CQ_SCALED_SUM] = "scaled sum",
    };
    return op >= CLIQ_SUM && op < CQ_OP_END ? names[op] : "?";
}
