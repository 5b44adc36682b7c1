/* Allocating and registering memory. */
#include <stdlib.h>

#include "handles.h"

cliq_status current_ordinal(int *ordinal) {
    TRY(cliq_gpu_current(ordinal));
    *ordinal = *ordinal < 0 ? 0 : *ordinal;
    return CLIQ_OK;
}

static cliq_status allocate(void **memory, size_t bytes) {
    int ordinal;
    TRY(current_ordinal(&ordinal));
    return cliq_gpu_alloc(CLIQ_GPU(ordinal), bytes, memory);
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
    return RESULT(allocate(memory, bytes));
}
PROFILED(ncclMemAlloc);

ncclResult_t ncclMemFree(void *memory) {
    return RESULT(cliq_gpu_free(memory));
}
PROFILED(ncclMemFree);

static cliq_status add(ncclComm_t comm, void *memory, size_t bytes, void **handle) {
    REQUIRE(handle, "the address for the handle is NULL");
    *handle = NULL;
    REQUIRE(memory || bytes == 0, "the buffer is NULL, but its size is %zu", bytes);
    ncclWindow_t registration = malloc(sizeof *registration);
    if (!registration)
        return FAIL(CLIQ_ERR_MEMORY, "there is no memory for a registration");
    pthread_mutex_lock(&handles_lock);
    *registration = (struct ncclWindow_vidmem){comm->registrations, memory};
    *handle = comm->registrations = registration;
    pthread_mutex_unlock(&handles_lock);
    return CLIQ_OK;
}

/* Removes the registration unless `memory` asks for its address. */
static cliq_status find(ncclComm_t comm, const void *handle, void **memory) {
    pthread_mutex_lock(&handles_lock);
    ncclWindow_t *link = &comm->registrations;
    while (*link && *link != handle)
        link = &(*link)->next;
    ncclWindow_t found = *link;
    const bool exists = found;
    if (found && memory) {
        *memory = found->memory;
    } else if (found) {
        *link = found->next;
        free(found);
    }
    pthread_mutex_unlock(&handles_lock);
    REQUIRE(exists, "%p is not registered with this communicator", handle);
    return CLIQ_OK;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *memory, size_t bytes, void **handle) {
    return RESULT(WITH(comm, IS_MADE, add(comm, memory, bytes, handle)));
}
PROFILED(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    return RESULT(WITH(comm, EXISTS, handle ? find(comm, handle, NULL) : CLIQ_OK));
}
PROFILED(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *memory, size_t bytes, ncclWindow_t *window,
                                    int flags) {
    (void)flags;
    return RESULT(WITH(comm, IS_MADE, add(comm, memory, bytes, (void **)window)));
}
PROFILED(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
    return RESULT(WITH(comm, EXISTS, window ? find(comm, window, NULL) : CLIQ_OK));
}
PROFILED(ncclCommWindowDeregister);

static cliq_status get_address(ncclComm_t comm, ncclWindow_t window, void **memory) {
    REQUIRE(memory, "the address for the answer is NULL");
    return find(comm, window, memory);
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **memory) {
    return RESULT(WITH(comm, IS_MADE, get_address(comm, window, memory)));
}
PROFILED(ncclWinGetUserPtr);
