#include "base/copy.h"

#if defined(__x86_64__)
#define WITH_WIDE_VECTORS __attribute__((target("avx")))
#else
#define WITH_WIDE_VECTORS
#endif

typedef char piece __attribute__((vector_size(32), aligned(1), may_alias));

/* Going upward, each load would seem to the processor to depend on the store before it. */
WITH_WIDE_VECTORS void cq_copy_downward(char *to, const char *from, size_t bytes) {
    size_t left = bytes - cq_min(((uintptr_t)to + bytes) % CQ_LINE, bytes);
    memcpy(to + left, from + left, bytes - left);
    for (; left >= CQ_LINE; left -= CQ_LINE) {
#pragma GCC unroll 2
        for (size_t back = sizeof(piece); back <= CQ_LINE; back += sizeof(piece))
            *(piece *)(to + left - back) = *(const piece *)(from + left - back);
    }
    memcpy(to, from, left);
}
