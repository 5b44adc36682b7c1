/* The argument of the kernel that performs stream operations under HIP. Compiles as C and as HIP C++. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CQ_HIP_BATCH_STEPS = 128 };

/* Stores `value`, or waits until whether the word shares a bit with `value` equals `until_any`. */
struct cq_hip_step {
    uint64_t *word;
    uint64_t value;
    bool is_wait, until_any;
};

struct cq_hip_batch {
    uint64_t count;
    struct cq_hip_step step[CQ_HIP_BATCH_STEPS];
};
