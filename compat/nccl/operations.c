/* Types, operations and pre-multiplied sums. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "handles.h"

cliq_status translate_type(ncclDataType_t given, cliq_type *type) {
    static const cliq_type types[ncclNumTypes] = {
        [ncclInt8] = CLIQ_I8,       [ncclUint8] = CLIQ_U8,          [ncclInt32] = CLIQ_I32,
        [ncclUint32] = CLIQ_U32,    [ncclInt64] = CLIQ_I64,         [ncclUint64] = CLIQ_U64,
        [ncclFloat16] = CLIQ_F16,   [ncclFloat32] = CLIQ_F32,       [ncclFloat64] = CLIQ_F64,
        [ncclBfloat16] = CLIQ_BF16, [ncclFloat8e4m3] = CLIQ_F8E4M3, [ncclFloat8e5m2] = CLIQ_F8E5M2,
    };
    REQUIRE((unsigned)given < ncclNumTypes, "datatype is %d, which is not an ncclDataType_t", (int)given);
    *type = types[given];
    return CLIQ_OK;
}

/* A pre-multiplied sum has the handle of cliq's scaled sum. Values that would pass for another of its
 * operations become 0, which it refuses. */
cliq_op translate_op(ncclRedOp_t op) {
    static const cliq_op ops[ncclNumOps] = {[ncclSum] = CLIQ_SUM,
                                            [ncclProd] = CLIQ_PROD,
                                            [ncclMax] = CLIQ_MAX,
                                            [ncclMin] = CLIQ_MIN,
                                            [ncclAvg] = CLIQ_AVG};
    return (unsigned)op < ncclNumOps ? ops[op] : cliq_op_name(op) ? 0 : op;
}

/* A float with a sign bit above these two fields. Without infinities, only all ones are not a number. */
static double decode(unsigned bits, int exponent_bits, int fraction_bits, bool has_infinity) {
    const unsigned one = 1U << fraction_bits;
    const unsigned fraction = bits % one;
    const int top = (1 << exponent_bits) - 1;
    const int exponent = (int)(bits / one) & top;
    double magnitude = ldexp(exponent ? one + fraction : 2 * fraction, exponent - top / 2 - fraction_bits);
    if (exponent == top && (has_infinity || fraction == one - 1))
        magnitude = fraction ? NAN : INFINITY;
    return bits >> (exponent_bits + fraction_bits) ? -magnitude : magnitude;
}

/* Products of integers wrap, so an unsigned factor may be read as signed. */
static cliq_status read_scalar(const void *scalar, cliq_type type, double *factor) {
    union {
        uint8_t u8;
        uint16_t u16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } value = {.i64 = 0};
    memcpy(&value, scalar, cliq_type_size(type));
    switch (type) {
    case CLIQ_I8:
    case CLIQ_U8: *factor = value.u8; break;
    case CLIQ_I32:
    case CLIQ_U32: *factor = value.i32; break;
    case CLIQ_F8E4M3: *factor = decode(value.u8, 4, 3, false); break;
    case CLIQ_F8E5M2: *factor = decode(value.u8, 5, 2, true); break;
    case CLIQ_F16: *factor = decode(value.u16, 5, 10, true); break;
    case CLIQ_BF16: *factor = decode(value.u16, 8, 7, true); break;
    case CLIQ_F32: *factor = value.f32; break;
    case CLIQ_F64: *factor = value.f64; break;
    default:
        *factor = (double)value.i64;
        REQUIRE(*factor < 0x1p63 && (int64_t)*factor == value.i64,
                "the scalar is %" PRId64 ", which no double holds; keep it within 2^53", value.i64);
    }
    return CLIQ_OK;
}

static cliq_status create_sum(ncclRedOp_t *op, const void *scalar, ncclDataType_t given,
                              ncclScalarResidence_t residence, cliq_comm *comm) {
    cliq_type type;
    cliq_op made;
    double factor;
    REQUIRE(op && scalar, "%s is NULL", op ? "scalar" : "op");
    TRY(translate_type(given, &type));
    if (residence == ncclScalarDevice) {
        TRY(cliq_op_create_scaled_sum_at(comm, scalar, type, &made));
    } else {
        REQUIRE(residence == ncclScalarHostImmediate,
                "residence is %d, which is not an ncclScalarResidence_t", (int)residence);
        TRY(read_scalar(scalar, type, &factor));
        TRY(cliq_op_create_scaled_sum(comm, factor, &made));
    }
    *op = (ncclRedOp_t)made;
    return CLIQ_OK;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    return RESULT(WITH(comm, IS_MADE, create_sum(op, scalar, type, residence, comm->comm)));
}
PROFILED(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    return RESULT(WITH(comm, IS_MADE, cliq_op_free(comm->comm, op)));
}
PROFILED(ncclRedOpDestroy);
