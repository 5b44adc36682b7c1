#include "nccl/checks.h"

void check_nccl(const char *file, int line, const char *text, ncclResult_t got, ncclResult_t wanted,
                const char *const *words) {
    const char *message = ncclGetLastError(NULL);
    if (got != wanted)
        fail_at(file, line, "%s gave %d, not %d: %s", text, got, wanted, message);
    for (; *words; words++) {
        if (!strstr(message, *words))
            fail_at(file, line, "%s left \"%s\", which lacks \"%s\"", text, message, *words);
    }
}

ncclConfig_t config_with(int blocking) {
    return (ncclConfig_t){sizeof(ncclConfig_t),  NCCL_API_MAGIC,       23200, blocking, NCCL_CONFIG_UNDEF_INT,
                          NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT};
}

ncclResult_t async_error(ncclComm_t comm) {
    ncclResult_t error;
    NCCL(ncclCommGetAsyncError(comm, &error));
    return error;
}

ncclResult_t await_change(ncclComm_t comm, ncclResult_t passing) {
    const double start = seconds_now();
    for (; async_error(comm) == passing; sleep_for(0.001))
        CHECK(seconds_now() - start < 60);
    return async_error(comm);
}
