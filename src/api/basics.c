/* The public calls that need no communicator, and helpers for all the others. */
#include <string.h>

#include "api/comm.h"

#define QUOTE(value) #value
#define NUMBER(value) QUOTE(value)

const char *cliq_last_error(void) {
    return cq_error();
}

const char *cliq_version(void) {
    return NUMBER(CLIQ_VERSION_MAJOR) "." NUMBER(CLIQ_VERSION_MINOR) "." NUMBER(CLIQ_VERSION_PATCH);
}

const char *cliq_status_name(cliq_status status) {
#define NAME(name) [name] = #name
    static const char *const names[] = {NAME(CLIQ_OK),
                                        NAME(CLIQ_PENDING),
                                        NAME(CLIQ_ERR_ARGUMENT),
                                        NAME(CLIQ_ERR_MEMORY),
                                        NAME(CLIQ_ERR_LIMIT),
                                        NAME(CLIQ_ERR_UNSUPPORTED),
                                        NAME(CLIQ_ERR_SYSTEM),
                                        NAME(CLIQ_ERR_DEVICE),
                                        NAME(CLIQ_ERR_TIMEOUT),
                                        NAME(CLIQ_ERR_PEER),
                                        NAME(CLIQ_ERR_MISMATCH),
                                        NAME(CLIQ_ERR_ABORTED),
                                        NAME(CLIQ_ERR_CANCELLED),
                                        NAME(CLIQ_ERR_TRUNCATED)};
    return (unsigned)status < CQ_COUNT_OF(names) ? names[status] : "not a cliq_status";
}

size_t cliq_type_size(cliq_type type) {
    return cq_is_type(type) ? cq_types[type].size : 0;
}

const char *cliq_type_name(cliq_type type) {
    return cq_is_type(type) ? cq_type_name(type) : NULL;
}

const char *cliq_op_name(cliq_op op) {
    return op >= CLIQ_SUM && op < CQ_SCALED_SUM ? cq_op_name(op) : NULL;
}

void cq_error_name_call(const char *function) {
    cq_error_set("%s: %s", function, cq_error());
}

cliq_status cq_read_options(const void *given, void *known, size_t known_size) {
    enum { LARGEST_EVER = 4096 };
    memset(known, 0, known_size);
    if (!given)
        return CLIQ_OK;
    const size_t size = *(const size_t *)given;
    CQ_REQUIRE(size >= sizeof size && size <= LARGEST_EVER && size % sizeof size == 0,
               "options->size is %zu; set it to sizeof *options", size);
    for (size_t at = known_size; at < size; at++) {
        if (((const char *)given)[at])
            return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "options sets a field that cliq %s does not have",
                           cliq_version());
    }
    memcpy(known, given, cq_min(size, known_size));
    return CLIQ_OK;
}
