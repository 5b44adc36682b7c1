#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common.h"

/* As in NCCL, one for the process: a watchdog finds an error, and another thread asks what it was. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char last_error[MESSAGE_BYTES];

void explain(const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    cliq_set_error(CLIQ_ERR_ARGUMENT, message);
}

void note(struct outcome *outcome, cliq_status status) {
    if (outcome->status > CLIQ_PENDING || status == CLIQ_OK)
        return;
    outcome->status = status;
    snprintf(outcome->message, sizeof outcome->message, "%s", cliq_last_error());
}

cliq_status recall(const struct outcome *outcome) {
    return outcome->status > CLIQ_PENDING ? cliq_set_error(outcome->status, outcome->message)
                                          : outcome->status;
}

static ncclResult_t translate(cliq_status status) {
    switch (status) {
    case CLIQ_OK: return ncclSuccess;
    case CLIQ_PENDING: return ncclInProgress;
    case CLIQ_ERR_ARGUMENT: return ncclInvalidArgument;
    case CLIQ_ERR_DEVICE: return ncclUnhandledCudaError;
    case CLIQ_ERR_TIMEOUT: return ncclTimeout;
    case CLIQ_ERR_PEER:
    case CLIQ_ERR_ABORTED: return ncclRemoteError;
    case CLIQ_ERR_MEMORY:
    case CLIQ_ERR_LIMIT:
    case CLIQ_ERR_SYSTEM: return ncclSystemError;
    default: return ncclInvalidUsage;
    }
}

ncclResult_t publish(const char *call, cliq_status status, bool may_print) {
    if (status > CLIQ_PENDING) {
        pthread_mutex_lock(&lock);
        snprintf(last_error, sizeof last_error, "%s: %s", call, cliq_last_error());
        pthread_mutex_unlock(&lock);
        if (may_print && debug_level() >= SHOWS_ERRORS)
            fprintf(stderr, "cliq: NCCL WARN %s: %s\n", call, cliq_last_error());
    }
    return translate(status);
}

cliq_status read_versioned(const char *name, const void *given, void *known, size_t known_size) {
    const struct head {
        size_t size;
        unsigned magic, version;
    } *head = given;
    REQUIRE(head, "%s is NULL", name);
    REQUIRE(head->magic == NCCL_API_MAGIC && head->size >= sizeof *head,
            "%s was not set by NCCL's initializer", name);
    memcpy(known, given, head->size < known_size ? head->size : known_size);
    return CLIQ_OK;
}

const char *ncclGetLastError(ncclComm_t comm) {
    static _Thread_local char copy[MESSAGE_BYTES];
    (void)comm;
    pthread_mutex_lock(&lock);
    memcpy(copy, last_error, sizeof copy);
    pthread_mutex_unlock(&lock);
    return copy;
}
PROFILED(ncclGetLastError);

const char *ncclGetErrorString(ncclResult_t result) {
#define SEE_MORE " (cliq; ncclGetLastError or NCCL_DEBUG=WARN says more)"
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "CUDA failed" SEE_MORE;
    case ncclSystemError: return "a system call failed, or a resource ran out" SEE_MORE;
    case ncclInternalError: return "internal error" SEE_MORE;
    case ncclInvalidArgument: return "invalid argument" SEE_MORE;
    case ncclInvalidUsage: return "invalid usage" SEE_MORE;
    case ncclRemoteError: return "a rank has died, left or aborted" SEE_MORE;
    case ncclInProgress: return "still in progress";
    case ncclTimeout: return "a rank did not arrive in time" SEE_MORE;
    default: return "not a result of NCCL";
    }
}
PROFILED(ncclGetErrorString);
