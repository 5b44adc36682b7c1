#include "handles.h"

#include <stdlib.h>

#define HANDLE_MAGIC UINT64_C(0x6c63636e71696c63)

/* A watchdog may poll just after another thread's abort. So the latest handles outlive their communicators.
 */
enum { KEPT_HANDLES = 256 };

pthread_mutex_t handles_lock = PTHREAD_MUTEX_INITIALIZER;

cliq_status handle_create(int ordinal, struct preferences preferences, ncclComm_t *handle) {
    if (!(*handle = malloc(sizeof **handle)))
        return FAIL(CLIQ_ERR_MEMORY, "there is no memory for a communicator");
    **handle = (struct ncclComm){HANDLE_MAGIC, ordinal, preferences, .references = 1};
    return CLIQ_OK;
}

static cliq_status fail_in_phase(enum phase phase) {
    static const char *const states[] = {[OPEN] = "is not suspended",
                                         [SUSPENDED] = "is suspended",
                                         [FINALIZED] = "has been finalized",
                                         [REVOKED] = "has been revoked",
                                         [CLOSED] = "has been destroyed or aborted"};
    return FAIL(CLIQ_ERR_ARGUMENT, "comm %s", states[phase]);
}

static cliq_status check_need(const struct ncclComm *handle, enum need need) {
    if (handle->phase == CLOSED || (need == CAN_QUEUE && handle->phase != OPEN))
        return fail_in_phase(handle->phase);
    if (need == EXISTS)
        return CLIQ_OK;
    TRY(recall(&handle->failure));
    REQUIRE(handle->comm && (need == IS_MADE || handle->preferences.is_blocking ||
                             handle->tasks_started == handle->tasks_finished),
            "comm is not ready; end the group that makes it, and wait until ncclCommGetAsyncError gives "
            "ncclSuccess");
    return CLIQ_OK;
}

cliq_status handle_take(ncclComm_t handle, enum need need) {
    REQUIRE(handle, "comm is NULL");
    REQUIRE(handle->magic == HANDLE_MAGIC, "comm (%p) is not a communicator of this library", (void *)handle);
    pthread_mutex_lock(&handles_lock);
    const cliq_status status = check_need(handle, need);
    handle->references += status == CLIQ_OK;
    pthread_mutex_unlock(&handles_lock);
    return status;
}

bool handle_count_down(ncclComm_t handle, cliq_status status) {
    handle->has_told_of_fault |= status > CLIQ_ERR_ARGUMENT && status != CLIQ_ERR_UNSUPPORTED;
    return --handle->references == 0;
}

void handle_dispose(ncclComm_t handle) {
    static ncclComm_t kept[KEPT_HANDLES];
    static unsigned next;
    struct outcome callers = {CLIQ_OK};
    note(&callers, CLIQ_ERR_ARGUMENT); /* freeing may overwrite the thread's message */
    neighbours_forget(handle);
    cliq_comm_free(handle->comm);
    recall(&callers);
    for (ncclWindow_t registration; (registration = handle->registrations); free(registration))
        handle->registrations = registration->next;

    pthread_mutex_lock(&handles_lock);
    free(kept[next]);
    kept[next] = handle;
    next = (next + 1) % KEPT_HANDLES;
    pthread_mutex_unlock(&handles_lock);
}

cliq_status handle_drop(ncclComm_t handle, cliq_status status) {
    pthread_mutex_lock(&handles_lock);
    const bool was_last = handle_count_down(handle, status);
    pthread_mutex_unlock(&handles_lock);
    if (was_last)
        handle_dispose(handle);
    return status;
}

cliq_status handle_change_phase(ncclComm_t handle, unsigned from, enum phase to) {
    pthread_mutex_lock(&handles_lock);
    const enum phase phase = handle->phase;
    if (from >> phase & 1)
        handle->phase = to;
    pthread_mutex_unlock(&handles_lock);
    return from >> phase & 1 ? CLIQ_OK : fail_in_phase(phase);
}

enum phase handle_phase(ncclComm_t handle) {
    pthread_mutex_lock(&handles_lock);
    const enum phase phase = handle->phase;
    pthread_mutex_unlock(&handles_lock);
    return phase;
}
