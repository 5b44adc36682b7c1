/* The process's default communicator. */
#include "api/comm.h"

/* The pointers change only under the lock. They are atomic so that freeing some other communicator need not
 * wait for a thread that holds the lock while it waits for its peers. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(cliq_comm *) current;
static _Atomic(cliq_comm *) host_part;
static bool is_ours; /* `current` was made here */

static cliq_status get(bool wants_host_part, cliq_comm **result) {
    CQ_REQUIRE(result, "the address for the communicator is NULL");
    cliq_status status = CLIQ_OK;
    cliq_comm *made;
    pthread_mutex_lock(&lock);
    if (!current && (status = cliq_init(NULL, &made)) == CLIQ_OK) {
        current = made;
        is_ours = true;
    }
    if (current && wants_host_part && !host_part &&
        (status = cliq_comm_split_host(current, NULL, &made)) == CLIQ_OK)
        host_part = made;
    *result = wants_host_part ? host_part : current;
    pthread_mutex_unlock(&lock);
    return status;
}

cliq_status cliq_default(cliq_comm **comm) {
    return CQ_RESULT(get(false, comm));
}

cliq_status cliq_default_host(cliq_comm **host) {
    return CQ_RESULT(get(true, host));
}

/* `spared` is not freed, even if it was made here. */
static void replace(cliq_comm *next, const cliq_comm *spared) {
    pthread_mutex_lock(&lock);
    cliq_comm *made[] = {NULL, NULL};
    if (next != current) {
        made[0] = host_part;
        made[1] = is_ours ? current : NULL;
        is_ours = next && next == host_part;
        current = next;
        host_part = NULL;
    }
    pthread_mutex_unlock(&lock);
    for (size_t i = 0; i < CQ_COUNT_OF(made); i++) {
        if (made[i] != spared)
            cliq_comm_free(made[i]);
    }
}

cliq_status cliq_default_set(cliq_comm *comm) {
    replace(comm, comm);
    return CLIQ_OK;
}

void cq_default_forget(cliq_comm *comm) {
    if (comm == current)
        replace(NULL, comm);
    if (comm == host_part) {
        pthread_mutex_lock(&lock);
        host_part = NULL;
        pthread_mutex_unlock(&lock);
    }
}
