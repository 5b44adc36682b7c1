/* Lets cliq_device.h take the stand-in for an AMD GPU, since that branch has no assembly. */
#pragma once

#include "stand_in/driver/platform_host.cuh"

#define __HIP__
#define __HIP_DEVICE_COMPILE__

struct Dimensions {
    unsigned x, y, z;
};

#undef threadIdx
#undef blockDim
#define threadIdx (Dimensions{running.thread.x, 0, 0})
#define blockDim (Dimensions{running.threads.x, 1, 1})

/* Every wait reads the clock, so this is where other threads get their turn. */
static inline uint64_t wall_clock64() {
    relax();
    return nanoseconds() / 10;
}
