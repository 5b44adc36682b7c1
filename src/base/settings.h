/* The CLIQ_* environment variables: one table, read each time that a communicator is made. */
#pragma once

#include "base/error.h"

enum cq_setting {
    CQ_SET_TIMEOUT,
    CQ_SET_VERBOSE,
    CQ_SET_TRACE,
    CQ_SET_LINKS,
    CQ_SET_INTERFACE,
    CQ_SET_TOKEN,
    CQ_SET_RDMA_PORTS,
    CQ_SET_RDMA_GID,
    CQ_SET_RDMA_LEVEL,
    CQ_SET_RDMA_CLASS,
    CQ_SET_RDMA_DEPTH,
    CQ_SET_GPU_STAGING,
    CQ_SET_MULTICAST,
    /* Tuning: these never change a result, and a later release may ignore them. */
    CQ_SET_SPIN,
    CQ_SET_SIMD,
    CQ_SET_CHUNK,
    CQ_SET_GPU_ONE_SHOT,
    CQ_SET_GPU_BLOCKS,
    /* From `cliq run` to its ranks. */
    CQ_SET_RANK,
    CQ_SET_SIZE,
    CQ_SET_JOB,
    CQ_SETTING_COUNT
};

/* The values of choices, and the bits of CLIQ_LINKS, in the order that the table gives them. */
enum { CQ_STAGE_IF_NEEDED, CQ_STAGE_ALWAYS, CQ_STAGE_ON_HOST };
enum { CQ_MULTICAST_OFF, CQ_MULTICAST_ON, CQ_MULTICAST_REDUCES };
enum cq_simd { CQ_SIMD_AUTO, CQ_SIMD_PORTABLE, CQ_SIMD_AVX2, CQ_SIMD_AVX512, CQ_SIMD_NEON };
enum { CQ_LINK_SHM = 1, CQ_LINK_TCP = 2, CQ_LINK_VERBS = 4 };

enum cq_setting_form { CQ_NUMBER, CQ_BYTES, CQ_SPAN, CQ_SWITCH, CQ_CHOICE, CQ_CHOICES, CQ_TEXT };

struct cq_setting_rule {
    const char *name;
    const char *fallback; /* the default as one would type it; NULL if it is worked out or there is none */
    const char *choices;
    uint64_t least, most; /* both 0: any value */
    enum cq_setting_form form;
    bool must_agree; /* selects an algorithm, so all ranks need the same value */
    const char *help;
};

extern const struct cq_setting_rule cq_setting_rules[CQ_SETTING_COUNT];

#define CQ_UNSET UINT64_MAX

/* Plain data, so that ranks can compare theirs. Spans are in nanoseconds. */
struct cq_settings {
    uint64_t value[CQ_SETTING_COUNT];
};

/* A bad value is an error, but the result is still whole, with the default in its place. The first call in a
 * process warns of unknown CLIQ_ names. */
cliq_status cq_settings_read(struct cq_settings *settings);

/* The text of a CQ_TEXT setting; NULL if unset. */
const char *cq_setting_text(enum cq_setting setting);

/* CLIQ_ERR_MISMATCH if the two ranks differ in a setting on which they must agree. */
cliq_status cq_settings_compare(const struct cq_settings *a, int a_rank, const struct cq_settings *b,
                                int b_rank);
