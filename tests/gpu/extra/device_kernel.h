/* A kernel that uses cliq_device.h as a program would, in several ways. */
#pragma once

#include "cliq_device.h"

enum device_task {
    PASS_THROUGH_BARRIERS, /* every thread gives the next rank a number in each round */
    PASS_THROUGH_SIGNALS,  /* likewise, but one thread of a block, which runs rounds ahead */
    MEET_UNTIL_STOPPED,
    WAIT_ONCE,
    SIGNAL_ONCE,
};

struct device_outcome {
    unsigned finished_blocks, stopped_blocks, wrong_values;
};

struct device_work {
    cliq_device window;
    enum device_task task;
    int rounds, peer, channel;
    struct device_outcome *outcome;
};

#ifdef __cplusplus
extern "C" {
#endif

/* Returns a cudaError_t. */
int launch_device_work(struct device_work work, unsigned blocks, unsigned threads, void *stream);

#ifdef __cplusplus
}
#endif
