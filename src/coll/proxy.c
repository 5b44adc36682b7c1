#include "coll/proxy.h"

#include <sched.h>
#include <stdlib.h>

#include "base/thread.h"

static void end_errand(struct cq_access *access, cliq_status status, const char *explanation) {
    const struct cq_one_sided *one_sided = access->context;
    if (status != CLIQ_OK && status != CLIQ_ERR_CANCELLED)
        cq_raise(one_sided->group, status, one_sided->rank, 0, "rank %d: %s", one_sided->rank, explanation);
    ((struct cq_errand *)access)->is_done = true;
}

/* A graph runs its errands again and again. */
static void begin_errand(const struct cq_proxy *proxy, struct cq_errand *errand) {
    const struct cq_access old = errand->access;
    errand->is_done = false;
    errand->access = (struct cq_access){{.peer = old.transfer.peer},
                                        old.kind,
                                        old.exposure,
                                        errand->pieces,
                                        old.count,
                                        old.trailer,
                                        old.label,
                                        old.operand,
                                        end_errand,
                                        proxy->one_sided};
    const cliq_status status =
        old.kind == CQ_AWAIT_SIGNAL ? CLIQ_OK : cq_access_start(proxy->one_sided, &errand->access);
    if (status != CLIQ_OK)
        end_errand(&errand->access, status, cq_error());
}

static void look_for_signal(const struct cq_proxy *proxy, const struct cq_lane *lane) {
    struct cq_access *wait = &lane->running->access;
    const bool is_late = cq_time_left(lane->deadline) == 0;
    cliq_status status = cq_signal_await(proxy->one_sided, wait, 0, false);
    if (status == CLIQ_PENDING && is_late)
        status = cq_raise_named_late(proxy->one_sided->group, wait->transfer.peer,
                                     cq_phrase("rank %d", wait->transfer.peer).text,
                                     cq_phrase("wait_signal(channel %u) on a stream", wait->label).text);
    if (status != CLIQ_PENDING)
        end_errand(wait, status, cq_error());
}

/* These two return whether anything has ended. */
static bool serve_lane(struct cq_proxy *proxy, struct cq_lane *lane, _Atomic uint64_t *gate) {
    const uint64_t value = *gate;
    if (!(value & CQ_FULL))
        return false;
    if (!lane->running) {
        lane->running = (struct cq_errand *)(uintptr_t)(value & ~CQ_FULL); /* NOLINT(*int-to-ptr) */
        lane->deadline = cq_deadline(proxy->one_sided->group->seat.timeout);
        /* Its queuer wrote it under the lock. */
        pthread_mutex_lock(&proxy->lock);
        pthread_mutex_unlock(&proxy->lock);
        begin_errand(proxy, lane->running);
    }
    if (lane->running->access.kind == CQ_AWAIT_SIGNAL)
        look_for_signal(proxy, lane);
    if (!lane->running->is_done)
        return false;
    proxy->duties -= !lane->running->is_in_graph;
    lane->running = NULL;
    *gate = 0;
    return true;
}

static bool serve_waits(struct cq_proxy *proxy) {
    bool has_ended_any = false;
    pthread_mutex_lock(&proxy->lock);
    struct cq_list waits = proxy->waits;
    proxy->waits = (struct cq_list){0};
    for (struct cq_access *wait; (wait = cq_take_first(&waits));) {
        /* A signal that comes meanwhile must not go to a later wait for the same. */
        bool must_queue = false;
        for (const struct cq_node *node = proxy->waits.first; node && !must_queue; node = node->next) {
            const struct cq_access *earlier = (const struct cq_access *)node;
            must_queue = earlier->exposure == wait->exposure && earlier->label == wait->label &&
                         earlier->transfer.peer == wait->transfer.peer;
        }
        const cliq_status status =
            must_queue ? CLIQ_PENDING : cq_signal_await(proxy->one_sided, wait, 0, false);
        if (status == CLIQ_PENDING) {
            cq_append(&proxy->waits, wait);
        } else {
            proxy->duties--;
            wait->on_done(wait, status, cq_error());
            has_ended_any = true;
        }
    }
    pthread_mutex_unlock(&proxy->lock);
    return has_ended_any;
}

static cliq_status has_duties(void *context) {
    const struct cq_proxy *proxy = context;
    return proxy->duties || proxy->is_stopping ? CLIQ_OK : CLIQ_PENDING;
}

static void *serve(void *argument) {
    struct cq_proxy *proxy = argument;
    for (uint64_t idle_since = cq_now(); !proxy->is_stopping;) {
        bool moved = serve_waits(proxy);
        for (size_t i = 0, lanes = proxy->lanes; i < lanes; i++)
            moved |= serve_lane(proxy, proxy->lane[i], &proxy->words[i].gate);
        if (moved || has_duties(proxy) != CLIQ_OK) {
            cq_wait(&proxy->bell, &(struct cq_patience){0, 0}, CQ_NEVER, has_duties, proxy);
            idle_since = cq_now();
        } else if (cq_now() - idle_since < proxy->one_sided->group->patience.yield_until) {
            sched_yield();
        } else { /* late by at most an eighth of the wait so far */
            cq_nap(cq_min((cq_now() - idle_since) / 8, CQ_MILLISECOND));
            cq_proxy_tidy(proxy);
        }
    }
    serve_waits(proxy);
    return NULL;
}

void cq_proxy_await_signal(struct cq_proxy *proxy, struct cq_access *wait) {
    pthread_mutex_lock(&proxy->lock);
    cq_append(&proxy->waits, wait);
    proxy->duties++;
    pthread_mutex_unlock(&proxy->lock);
    cq_bell_ring(&proxy->bell);
}

cliq_status cq_proxy_create(struct cq_one_sided *one_sided, struct cq_gpu *gpu, struct cq_proxy **result) {
    struct cq_proxy *proxy = malloc(sizeof *proxy);
    if (!proxy)
        return cq_fail_memory("a thread");
    *proxy = (struct cq_proxy){one_sided, gpu, .lock = PTHREAD_MUTEX_INITIALIZER,
                               .queuer = {cq_proxy_is_idle, proxy}};
    const cliq_status status = cq_thread_start("cliq-proxy", serve, proxy, &proxy->thread);
    if (status != CLIQ_OK) {
        free(proxy);
        return status;
    }
    if (gpu)
        cq_reaper_add_queuer(gpu->reaper, &proxy->queuer);
    *result = proxy;
    return CLIQ_OK;
}

void cq_proxy_destroy(struct cq_proxy *proxy) {
    struct cq_visit visit;
    if (!proxy)
        return;
    if (proxy->lanes && cq_gpu_enter(proxy->gpu, &visit) == CLIQ_OK) {
        while (!cq_proxy_is_idle(proxy))
            cq_nap(100 * CQ_MICROSECOND);
        cq_proxy_tidy(proxy);
        if (proxy->duties) /* a graph may be running */
            proxy->gpu->driver->synchronize_context();
        cq_gpu_leave(&visit);
    }
    proxy->is_stopping = true;
    cq_bell_ring(&proxy->bell);
    pthread_join(proxy->thread, NULL);
    if (proxy->gpu)
        cq_reaper_remove_queuer(proxy->gpu->reaper, &proxy->queuer);
    cq_proxy_free_lanes(proxy);
    free(proxy);
}
