/* What each instruction set provides, and the list from which it does. */
#pragma once

#include "reduce/types.h"

/* For each element: combines in[0], in[1], ... in that order, and stores the result to every out. An out may
 * be the same as an in; otherwise buffers do not overlap. */
struct cq_reduction {
    const void *const *in;
    void *const *out;
    const double *scale; /* a factor for each in; read only by a scaled sum */
    int ins;             /* at most CQ_MAX_RANKS */
    int outs;
    int streamed;  /* this many leading outs are too large to be worth caching */
    bool prefetch; /* the processor will not by itself ask early enough for other cores' lines */
};

/* Reduces elements `begin` to `end`. */
typedef void cq_reduce_fn(const struct cq_reduction *reduction, size_t begin, size_t end);
typedef void cq_copy_fn(void *to, const void *from, size_t bytes);

/* One row of RMSNorm: adds `sum` to `residual`, and replaces it with that normalised and weighted. */
typedef void cq_normalize_fn(void *sum, void *residual, const void *weight, size_t width, float epsilon);

struct cq_instruction_set {
    const char *name;
    cq_copy_fn *stream;                           /* without drawing the target into the cache */
    cq_reduce_fn *reduce[CQ_TYPE_END][CQ_OP_END]; /* NULL: use the portable one */
    cq_normalize_fn *normalize[CQ_TYPE_END];
};

extern const struct cq_instruction_set cq_portable, cq_avx2, cq_avx512, cq_neon;

/* Each list calls X(type, op), with the names of a cliq_type and an operation. */
// clang-format off
#define CQ_EACH_ARITHMETIC(X, type)                                                                          \
    X(type, CLIQ_SUM) X(type, CLIQ_PROD) X(type, CLIQ_MIN) X(type, CLIQ_MAX) X(type, CLIQ_AVG)               \
    X(type, CQ_SCALED_SUM)
#define CQ_EACH_LOGICAL(X, type) X(type, CLIQ_LAND) X(type, CLIQ_LOR) X(type, CLIQ_LXOR)
#define CQ_EACH_BITWISE(X, type) X(type, CLIQ_BAND) X(type, CLIQ_BOR) X(type, CLIQ_BXOR)
#define CQ_EACH_INTEGER(X, type) CQ_EACH_ARITHMETIC(X, type) CQ_EACH_LOGICAL(X, type) CQ_EACH_BITWISE(X, type)
#define CQ_EACH_LOCATING(X, type) X(type, CLIQ_MINLOC) X(type, CLIQ_MAXLOC)

#define CQ_EACH_SCALAR_REDUCTION(X)                                                                          \
    CQ_EACH_BITWISE(X, CLIQ_BYTE) CQ_EACH_LOGICAL(X, CLIQ_BOOL)                                              \
    CQ_EACH_INTEGER(X, CLIQ_I8) CQ_EACH_INTEGER(X, CLIQ_I32) CQ_EACH_INTEGER(X, CLIQ_I64)                    \
    CQ_EACH_INTEGER(X, CLIQ_U8) CQ_EACH_INTEGER(X, CLIQ_U32) CQ_EACH_INTEGER(X, CLIQ_U64)                    \
    CQ_EACH_ARITHMETIC(X, CLIQ_F8E4M3) CQ_EACH_ARITHMETIC(X, CLIQ_F8E5M2) CQ_EACH_ARITHMETIC(X, CLIQ_F16)    \
    CQ_EACH_ARITHMETIC(X, CLIQ_BF16) CQ_EACH_ARITHMETIC(X, CLIQ_F32) CQ_EACH_ARITHMETIC(X, CLIQ_F64)

#define CQ_EACH_PAIR_REDUCTION(X)                                                                            \
    CQ_EACH_LOCATING(X, CLIQ_I32_INDEX) CQ_EACH_LOCATING(X, CLIQ_I64_INDEX)                                  \
    CQ_EACH_LOCATING(X, CLIQ_F32_INDEX) CQ_EACH_LOCATING(X, CLIQ_F64_INDEX)
#define CQ_EACH_NORMALIZED(X) X(CLIQ_F16) X(CLIQ_BF16) X(CLIQ_F32)
// clang-format on
