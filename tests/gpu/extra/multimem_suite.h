/* What multimem_suite.c needs of the machine that it runs on. */
#pragma once

#include <stdint.h>

/* The test's windows have parts of this size, and leave the last word alone. */
#define MULTIMEM_PART_BYTES (UINT64_C(2) << 20)

/* On a GPU without multicast, a faked multicast address is that of the first part, with the number of parts
 * in its top byte. So any access but the faked instructions' faults. They count themselves in that part's
 * last word. */
#define FAKE_PARTS_SHIFT 56
#define FAKE_COUNTER_AT (MULTIMEM_PART_BYTES - sizeof(uint64_t))

#ifdef __cplusplus
extern "C"
#endif
    /* On the stand-in: how many multimem instructions this process's kernels have run. */
    uint64_t stand_in_multimem_accesses(void);
