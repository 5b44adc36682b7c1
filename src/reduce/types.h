/* The element types and operations, and which go together. */
#pragma once

#include "base/common.h"

/* How every scaled sum is known inside the library; its factor travels beside it. */
enum { CQ_SCALED_SUM = CLIQ_MAXLOC + 1, CQ_OP_END };
enum { CQ_TYPE_END = CLIQ_F64_INDEX + 1 };

#define CQ_OP_BIT(op) (1U << (op))
#define CQ_ARITHMETIC_OPS                                                                                    \
    (CQ_OP_BIT(CLIQ_SUM) | CQ_OP_BIT(CLIQ_PROD) | CQ_OP_BIT(CLIQ_MIN) | CQ_OP_BIT(CLIQ_MAX) |                \
     CQ_OP_BIT(CLIQ_AVG) | CQ_OP_BIT(CQ_SCALED_SUM))
#define CQ_LOGICAL_OPS (CQ_OP_BIT(CLIQ_LAND) | CQ_OP_BIT(CLIQ_LOR) | CQ_OP_BIT(CLIQ_LXOR))
#define CQ_BITWISE_OPS (CQ_OP_BIT(CLIQ_BAND) | CQ_OP_BIT(CLIQ_BOR) | CQ_OP_BIT(CLIQ_BXOR))
#define CQ_INTEGER_OPS (CQ_ARITHMETIC_OPS | CQ_LOGICAL_OPS | CQ_BITWISE_OPS)
#define CQ_LOCATING_OPS (CQ_OP_BIT(CLIQ_MINLOC) | CQ_OP_BIT(CLIQ_MAXLOC))

struct cq_type_facts {
    const char *name;
    uint8_t size; /* a power of two */
    uint8_t alignment;
    uint32_t ops; /* a CQ_OP_BIT for each operation that makes sense */
};

/* Defined here, so that a lookup with a constant type folds away. */
static const struct cq_type_facts cq_types[CQ_TYPE_END] = {
    [CLIQ_BYTE] = {"byte", 1, 1, CQ_BITWISE_OPS},
    [CLIQ_BOOL] = {"bool", 1, 1, CQ_LOGICAL_OPS},
    [CLIQ_I8] = {"i8", 1, 1, CQ_INTEGER_OPS},
    [CLIQ_U8] = {"u8", 1, 1, CQ_INTEGER_OPS},
    [CLIQ_I32] = {"i32", 4, 4, CQ_INTEGER_OPS},
    [CLIQ_U32] = {"u32", 4, 4, CQ_INTEGER_OPS},
    [CLIQ_I64] = {"i64", 8, 8, CQ_INTEGER_OPS},
    [CLIQ_U64] = {"u64", 8, 8, CQ_INTEGER_OPS},
    [CLIQ_F8E4M3] = {"f8e4m3", 1, 1, CQ_ARITHMETIC_OPS},
    [CLIQ_F8E5M2] = {"f8e5m2", 1, 1, CQ_ARITHMETIC_OPS},
    [CLIQ_F16] = {"f16", 2, 2, CQ_ARITHMETIC_OPS},
    [CLIQ_BF16] = {"bf16", 2, 2, CQ_ARITHMETIC_OPS},
    [CLIQ_F32] = {"f32", 4, 4, CQ_ARITHMETIC_OPS},
    [CLIQ_F64] = {"f64", 8, 8, CQ_ARITHMETIC_OPS},
    [CLIQ_I32_INDEX] = {"i32_index", 8, 4, CQ_LOCATING_OPS},
    [CLIQ_I64_INDEX] = {"i64_index", 16, 8, CQ_LOCATING_OPS},
    [CLIQ_F32_INDEX] = {"f32_index", 8, 4, CQ_LOCATING_OPS},
    [CLIQ_F64_INDEX] = {"f64_index", 16, 8, CQ_LOCATING_OPS},
};

static inline bool cq_is_type(unsigned type) {
    return type >= CLIQ_BYTE && type < CQ_TYPE_END;
}

static inline bool cq_is_float(cliq_type type) {
    return type >= CLIQ_F8E4M3 && type <= CLIQ_F64;
}

/* These give "?" for a value out of range, since they also describe what peers wrote. */
const char *cq_type_name(unsigned type);
const char *cq_op_name(unsigned op);
