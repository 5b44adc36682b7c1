/* Copying a caller's data, which may lie anywhere. */
#pragma once

#include <string.h>

#include "base/common.h"

/* On x86-64 it needs AVX. */
void cq_copy_downward(char *to, const char *from, size_t bytes);

/* For middling sizes memcpy and the kernel use `rep movsb`. On AMD's processors that is some twenty times
 * slower if the target lies just past the source, modulo a page, as a large block from malloc does to a page.
 */
CQ_INLINE bool cq_copy_would_stall(const void *to, const void *from) {
#if defined(__x86_64__)
    const size_t lead = ((uintptr_t)to - (uintptr_t)from) % (4 * CQ_KIB);
    return lead > 0 && lead < 32 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx");
#else
    (void)to, (void)from;
    return false;
#endif
}

/* As memcpy. */
CQ_INLINE void cq_copy(void *to, const void *from, size_t bytes) {
    if (CQ_UNLIKELY(bytes >= 2 * CQ_KIB && bytes < 2 * CQ_MIB && cq_copy_would_stall(to, from)))
        cq_copy_downward(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* As memmove. */
CQ_INLINE void cq_move(void *to, const void *from, size_t bytes) {
    if ((uintptr_t)to - (uintptr_t)from < bytes || (uintptr_t)from - (uintptr_t)to < bytes)
        memmove(to, from, bytes);
    else
        cq_copy(to, from, bytes);
}
