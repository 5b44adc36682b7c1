/* Counts the stand-in's multimem instructions, each of which calls locate_parts once (--wrap). */
#include <stdatomic.h>

#include "gpu/extra/multimem_suite.h"
#include "stand_in/driver/kernel_calls.h"

__typeof__(locate_parts) __real_locate_parts, __wrap_locate_parts;

static _Atomic uint64_t accesses;

int __wrap_locate_parts(const void *address, char **parts) {
    accesses++;
    return __real_locate_parts(address, parts);
}

__attribute__((visibility("default"))) uint64_t stand_in_multimem_accesses(void) {
    return accesses;
}
