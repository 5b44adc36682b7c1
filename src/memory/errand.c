#include "memory/errand.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "boot/fault.h"

struct errand {
    struct cq_gpu *gpu;
    void (*run)(void *);
    bool has_run;
    alignas(max_align_t) char data[];
};

static void *go(void *argument) {
    struct errand *errand = argument;
    struct cq_visit visit;
    if (cq_gpu_enter(errand->gpu, &visit) == CLIQ_OK) {
        errand->run(errand->data);
        errand->has_run = true;
        cq_gpu_leave(&visit);
    }
    return NULL;
}

static cliq_status await_thread(struct cq_group *group, const char *what, pthread_t thread) {
    const uint64_t deadline = cq_deadline(group->seat.timeout);
    while (pthread_tryjoin_np(thread, NULL) != 0) {
        CQ_TRY(cq_fault_check(group));
        for (int rank = 0; rank < group->size; rank++) {
            if (cq_is_gone(group, rank))
                return cq_raise_gone(group, rank, what);
        }
        if (cq_now() >= deadline)
            return cq_raise(group, CLIQ_ERR_TIMEOUT, group->rank, 0,
                            "rank %d was still in %s after %g s; if that is expected, raise CLIQ_TIMEOUT",
                            group->rank, what, cq_seconds(group->seat.timeout));
        cq_nap(200 * CQ_MICROSECOND);
    }
    return CLIQ_OK;
}

cliq_status cq_errand_run(const struct cq_reach *reach, const char *what, void (*run)(void *), void *data,
                          size_t bytes, bool *is_stranded) {
    struct cq_group *group = cq_reach_group(reach);
    struct errand *errand = malloc(sizeof *errand + bytes);
    pthread_t thread;
    if (errand) {
        *errand = (struct errand){reach->gpu, run};
        memcpy(errand->data, data, bytes);
    }
    cliq_status status =
        errand ? cq_thread_start("cliq-errand", go, errand, &thread) : cq_fail_memory("a thread");
    if (status == CLIQ_OK && (status = await_thread(group, what, thread)) != CLIQ_OK) {
        /* The thread keeps the errand and the GPU: closing that would wait for any kernel that it has
         * started. */
        cq_gpu_retain(reach->gpu);
        pthread_detach(thread);
        *is_stranded = true;
        return status;
    }
    if (status == CLIQ_OK && !errand->has_run)
        status = CQ_FAIL(CLIQ_ERR_DEVICE, "the GPU's context is gone");
    if (status == CLIQ_OK)
        memcpy(data, errand->data, bytes);
    free(errand);
    /* The peers are already inside the call, where only a fault reaches them. */
    return status == CLIQ_OK ? CLIQ_OK
                             : cq_raise(group, status, group->rank, 0, "rank %d could not call %s: %s",
                                        group->rank, what, cq_error());
}
