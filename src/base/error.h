/* The calling thread's last error message. */
#pragma once

#include "base/common.h"

#define CQ_MESSAGE_MAX sizeof(((cliq_fault *)0)->message)

const char *cq_error(void);
CQ_COLD CQ_PRINTF(1) void cq_error_set(const char *format, ...);

/* Sets the message, whose arguments may include cq_error(), and evaluates to `status`. */
#define CQ_FAIL(status, ...) (cq_error_set(__VA_ARGS__), (cliq_status)(status))

/* Describes a failed system call, with a remedy where `error` (an errno value) stands for a limit. */
CQ_COLD void cq_error_set_system(int error, const char *doing);
bool cq_errno_is_limit(int error);
bool cq_errno_is_memory(int error);

static inline cliq_status cq_fail_system(int error, const char *doing) {
    cq_error_set_system(error, doing);
    if (cq_errno_is_memory(error))
        return CLIQ_ERR_MEMORY;
    return cq_errno_is_limit(error) ? CLIQ_ERR_LIMIT : CLIQ_ERR_SYSTEM;
}

/* For a status that another process sent. */
static inline cliq_status cq_known_error(int64_t status) {
    return status >= CLIQ_ERR_ARGUMENT && status <= CLIQ_ERR_TRUNCATED ? (cliq_status)status
                                                                       : CLIQ_ERR_SYSTEM;
}

static inline cliq_status cq_fail_memory(const char *what) {
    return CQ_FAIL(CLIQ_ERR_MEMORY, "out of memory for %s", what);
}

/* A phrase for a message. Returned by value, so that it can be built inside an argument list. */
struct cq_phrase {
    char text[200];
};

CQ_PRINTF(1) struct cq_phrase cq_phrase(const char *format, ...);
/* "rank 1, rank 3 and rank 4"; long lists end in "and 9 more". */
struct cq_phrase cq_ranks_phrase(cq_ranks ranks);
/* The same, with each rank called by its entry in `names` unless that is NULL. */
struct cq_phrase cq_named_ranks_phrase(cq_ranks ranks, const int *names);
