/* GCC compiles the kernels so that they call these before each plain access. Those to the host's memory pass,
 * since stacks, shared memory and arguments are there too. */
#include "kernel_calls.h"
#include "ranges.h"

__attribute__((always_inline)) static inline void watch(const void *address, size_t bytes) {
    if (is_in_arena(address))
        check_reach(address, bytes);
}

#define WATCH(access, bytes)                                                                                 \
    void __asan_##access##bytes##_noabort(const void *address);                                              \
    void __asan_##access##bytes##_noabort(const void *address) {                                             \
        watch(address, bytes);                                                                               \
    }

#define WATCH_ALL(access)                                                                                    \
    WATCH(access, 1)                                                                                         \
    WATCH(access, 2)                                                                                         \
    WATCH(access, 4)                                                                                         \
    WATCH(access, 8)                                                                                         \
    WATCH(access, 16)                                                                                        \
    void __asan_##access##N_noabort(const void *address, size_t bytes);                                      \
    void __asan_##access##N_noabort(const void *address, size_t bytes) {                                     \
        watch(address, bytes);                                                                               \
    }

WATCH_ALL(load)
WATCH_ALL(store)

void __asan_handle_no_return(void);
void __asan_handle_no_return(void) {}
