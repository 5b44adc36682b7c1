/* A collective call whose arguments have been checked. */
#pragma once

#include "memory/directory.h"
#include "reduce/types.h"

enum { CQ_IN, CQ_OUT };

struct cq_call {
    struct cq_signature signature;
    const char *in;
    char *out;
    size_t count;
    size_t bytes; /* of `count` elements */
    cliq_type type;
    cliq_op op;
    double scale;
    const struct cq_window *window[2]; /* in which `in` and `out` lie, if that matters and they do */
};
