/* The argument of the kernels in probe_kernels.cpp, which test the stand-in itself. */
#pragma once

#include <stdint.h>

enum { PROBE_THREADS = 128 };

struct probe {
    uint64_t *words;
    uint64_t *other;
    uint64_t padding[509];
    uint64_t value; /* at the end of the largest argument that there is */
};
