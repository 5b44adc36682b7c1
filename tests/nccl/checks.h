/* Checking the results of NCCL's calls. */
#pragma once

#include "nccl/abi_types.h"
#include "support/harness.h"

#include "nccl/abi_calls.h"

/* Checks a call's result, and that ncclGetLastError contains each of the strings that follow. */
#define GIVES(call, ...) GIVES_WORDS(call, __VA_ARGS__, NULL)
#define GIVES_WORDS(call, result, ...)                                                                       \
    check_nccl(__FILE__, __LINE__, #call, call, result, (const char *const[]){__VA_ARGS__})
#define NCCL(call) GIVES(call, ncclSuccess)
#define INVALID(call, ...) GIVES(call, ncclInvalidArgument, __VA_ARGS__)
void check_nccl(const char *file, int line, const char *text, ncclResult_t got, ncclResult_t wanted,
                const char *const *words);

ncclConfig_t config_with(int blocking);
ncclResult_t async_error(ncclComm_t comm);
/* The first asynchronous result that is not `passing`. */
ncclResult_t await_change(ncclComm_t comm, ncclResult_t passing);
