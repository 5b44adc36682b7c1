/* The exchange's shared table, and its helper thread. The helper never launches anything, since a launch may
 * have to wait for the very call that is waiting for a mapping. */
#include "memory/exchange.h"

#include <stdlib.h>

#include "base/machine.h"
#include "base/shared.h"
#include "base/thread.h"
#include "boot/meet.h"

#define SWEEP_PERIOD (100 * CQ_MILLISECOND)
#define RETRY_PERIOD (2 * CQ_MILLISECOND)

struct knocking {
    const struct cq_exchange_member *own;
    uint32_t heard;
};

static cliq_status hear_knock(void *context) {
    const struct knocking *knocking = context;
    return knocking->own->knocks != knocking->heard ? CLIQ_OK : CLIQ_PENDING;
}

static void *help(void *argument) {
    struct cq_exchange *exchange = argument;
    struct cq_exchange_member *own = &exchange->member[exchange->group->rank];
    uint64_t next_sweep = 0;
    for (;;) {
        struct knocking knocking = {own, own->knocks};
        if (exchange->is_stopping)
            return NULL;
        const bool sweeps = cq_now() >= next_sweep;
        if (sweeps)
            next_sweep = cq_deadline(SWEEP_PERIOD);
        bool is_unfinished = false;
        struct cq_visit visit;
        if (cq_gpu_enter(exchange->gpu, &visit) == CLIQ_OK) {
            is_unfinished = cq_exports_tend(exchange, sweeps);
            is_unfinished |= cq_imports_tend(exchange);
            cq_gpu_leave(&visit);
        }
        cq_wait(&own->bell, &(struct cq_patience){0, 0},
                is_unfinished ? RETRY_PERIOD : cq_time_left(next_sweep), hear_knock, &knocking);
    }
}

static cliq_status make_local_parts(struct cq_exchange *exchange, int fd, size_t bytes) {
    const size_t size = (size_t)exchange->group->size;
    exchange->segment = calloc(CQ_SEGMENTS, sizeof *exchange->segment);
    exchange->import = calloc(size * CQ_SEGMENTS, sizeof *exchange->import);
    if (!exchange->segment || !exchange->import)
        return cq_fail_memory("the caches of device buffers");

    void *host;
    void *device;
    struct cq_visit visit;
    CQ_TRY(cq_shared_commit(fd, 0, bytes));
    CQ_TRY(cq_gpu_enter(exchange->gpu, &visit));
    const cliq_status status = cq_gpu_pin_shared(exchange->gpu, fd, bytes, &host, &device);
    cq_gpu_leave(&visit);
    CQ_TRY(status);
    exchange->member = host;
    exchange->table = (_Atomic uint64_t *)(exchange->member + size);
    const char *own_row = (const char *)cq_table_entry(exchange, exchange->group->rank, 0, 0);
    exchange->own_row = (const uint64_t *)((char *)device + (own_row - (char *)host));
    CQ_TRY(cq_thread_start("cliq-buffers", help, exchange, &exchange->helper));
    exchange->has_helper = true;
    return CLIQ_OK;
}

cliq_status cq_exchange_create(struct cq_exchange *exchange, cliq_status own) {
    const size_t size = (size_t)exchange->group->size;
    const size_t bytes = cq_round_up(
        size * (sizeof *exchange->member + size * CQ_SEGMENTS * sizeof(uint64_t)), cq_page_bytes());
    pthread_mutex_init(&exchange->lock, NULL);
    int fd = CQ_NO_FD;
    const cliq_status verdict = cq_share_memory(exchange->mailbox, "cliq-mappings", bytes, &own, &fd);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        own = make_local_parts(exchange, fd, bytes);
    cq_close(&fd);
    return verdict == CLIQ_OK ? cq_agree(exchange->group, own) : verdict;
}

void cq_exchange_destroy(struct cq_exchange *exchange) {
    struct cq_visit visit;
    if (exchange->has_helper) {
        exchange->is_stopping = true;
        cq_exchange_knock(exchange, exchange->group->rank);
        pthread_join(exchange->helper, NULL);
        exchange->member[exchange->group->rank].has_withdrawn = !cq_fault(exchange->group);
    }
    if (exchange->has_helper && cq_gpu_enter(exchange->gpu, &visit) == CLIQ_OK) {
        cq_imports_destroy(exchange);
        cq_exports_destroy(exchange);
        cq_gpu_leave(&visit);
    }
    if (exchange->member)
        cq_gpu_retire_pinned(exchange->gpu, exchange->member);
    free(exchange->import);
    free(exchange->segment);
    *exchange = (struct cq_exchange){0};
}
