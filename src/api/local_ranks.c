/* Making all the ranks of a communicator at once. Set-up is collective, so each gets a thread for that long.
 */
#include <stdio.h>
#include <stdlib.h>

#include "api/comm.h"
#include "base/thread.h"

struct founding {
    cliq_id id;
    int size;
    struct cq_gpu *current; /* the caller's, which a new thread would not have */
    pthread_mutex_t start;
    bool all_have_started;
};

struct founder {
    struct founding *founding;
    int rank;
    cliq_options options;
    pthread_t thread;
    cliq_comm *comm;
    cliq_status status;
    char explanation[CQ_MESSAGE_MAX];
};

static cliq_status join(struct founder *founder) {
    const struct founding *founding = founder->founding;
    struct cq_visit visit;
    const bool entered = founding->current && cq_gpu_enter(founding->current, &visit) == CLIQ_OK;
    const cliq_status status =
        cq_comm_create_by_id(&founding->id, founder->rank, founding->size, &founder->options, &founder->comm);
    if (entered)
        cq_gpu_leave(&visit);
    return status;
}

static void *found(void *argument) {
    struct founder *founder = argument;
    pthread_mutex_lock(&founder->founding->start);
    pthread_mutex_unlock(&founder->founding->start);
    if (founder->founding->all_have_started && (founder->status = join(founder)) != CLIQ_OK)
        snprintf(founder->explanation, sizeof founder->explanation, "%s", cq_error());
    return NULL;
}

static cliq_status run_founders(struct founding *founding, struct founder *founders, int size) {
    cliq_status status = CLIQ_OK;
    int started = 0;
    pthread_mutex_lock(&founding->start);
    while (started < size && (status = cq_thread_start("cliq-founder", found, &founders[started],
                                                       &founders[started].thread)) == CLIQ_OK)
        started++;
    founding->all_have_started = started == size;
    pthread_mutex_unlock(&founding->start);
    for (int rank = 0; rank < started; rank++) {
        pthread_join(founders[rank].thread, NULL);
        if (status == CLIQ_OK && founders[rank].status != CLIQ_OK)
            status = CQ_FAIL(founders[rank].status, "%s", founders[rank].explanation);
    }
    return status;
}

static cliq_status create_all(int size, const int *gpus, const cliq_options *given, cliq_comm **comms) {
    cliq_options options;
    struct founding founding = {.size = size, .start = PTHREAD_MUTEX_INITIALIZER};
    CQ_REQUIRE(comms, "comms is NULL");
    CQ_REQUIRE(size >= 1 && size <= CQ_MAX_RANKS, "size is %d; give 1 to %d", size, CQ_MAX_RANKS);
    for (int rank = 0; rank < size; rank++) {
        comms[rank] = NULL;
        CQ_REQUIRE(!gpus || gpus[rank] >= CLIQ_GPU_NONE, "gpus[%d] is %d; give CLIQ_GPU(ordinal)", rank,
                   gpus[rank]);
    }
    CQ_TRY(cq_read_comm_options(given, &options));
    CQ_TRY(cliq_id_create(NULL, &founding.id));
    struct founder *founders = calloc((size_t)size, sizeof *founders);
    if (!founders)
        return cq_fail_memory("a communicator");
    options.size = sizeof options;
    for (int rank = 0; rank < size; rank++) {
        founders[rank] = (struct founder){&founding, rank, options};
        founders[rank].options.gpu = gpus ? gpus[rank] : options.gpu;
        if (founders[rank].options.gpu == CLIQ_GPU_CURRENT && !founding.current)
            cq_gpu_open(CLIQ_GPU_CURRENT, &founding.current);
    }
    const cliq_status status = run_founders(&founding, founders, size);
    for (int rank = 0; rank < size; rank++) {
        if (status == CLIQ_OK)
            comms[rank] = founders[rank].comm;
        else
            cliq_comm_free(founders[rank].comm);
    }
    cq_gpu_release(founding.current);
    free(founders);
    return status;
}

cliq_status cliq_comm_create_all(int size, const int *gpus, const cliq_options *options, cliq_comm **comms) {
    return CQ_RESULT(create_all(size, gpus, options, comms));
}
