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
    struct cq_errand *errand = lane->running;
    if (!errand && *gate & CQ_FULL) {
        pthread_mutex_lock(&proxy->lock);
        lane->running = errand = (struct cq_errand *)(uintptr_t)(*gate & ~CQ_FULL); /* NOLINT(*int-to-ptr) */
        pthread_mutex_unlock(&proxy->lock);
        lane->deadline = cq_deadline(proxy->one_sided->group->seat.timeout);
        if (errand)
            begin_errand(proxy, errand);
    }
    if (errand && errand->access.kind == CQ_AWAIT_SIGNAL)
        look_for_signal(proxy, lane);
    if (!errand || !errand->is_done)
        return false;
    proxy->duties -= !errand->is_in_graph;
    lane->running = NULL;
    lane->served++;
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
    return NULL;
}

/* The thread gets a second more than any deadline of its own. */
static uint64_t watch_gates(void *context) {
    struct cq_proxy *proxy = context;
    struct cq_group *group = proxy->one_sided->group;
    const uint64_t now = cq_now();
    for (size_t i = 0, lanes = proxy->lanes; i < lanes; i++) {
        struct cq_lane *lane = proxy->lane[i];
        const uint64_t served = lane->served;
        if (!(proxy->words[i].gate & CQ_FULL) || served != lane->served_seen || !lane->full_since)
            lane->full_since = proxy->words[i].gate & CQ_FULL ? now : 0;
        lane->served_seen = served;
        const uint64_t waited = lane->full_since ? now - lane->full_since : 0;
        if (waited > CQ_SECOND && (cq_fault(group) || waited - CQ_SECOND > group->seat.timeout)) {
            cq_raise(
                group, CLIQ_ERR_TIMEOUT, proxy->one_sided->rank, 0,
                "a one-sided operation on a stream of rank %d did not end in %g s; a copy may be waiting for "
                "cudaFree or the like, or raise CLIQ_TIMEOUT",
                proxy->one_sided->rank, cq_seconds(group->seat.timeout));
            proxy->is_stuck = true;
        }
        if (proxy->is_stuck)
            proxy->words[i].gate = 0;
    }
    return proxy->is_stuck ? CQ_MILLISECOND : 250 * CQ_MILLISECOND;
}

cliq_status cq_proxy_await_signal(struct cq_proxy *proxy, struct cq_access *wait) {
    pthread_mutex_lock(&proxy->lock);
    const cliq_status status = cq_check_still_open(proxy->one_sided);
    if (status == CLIQ_OK) {
        cq_append(&proxy->waits, wait);
        proxy->duties++;
    }
    pthread_mutex_unlock(&proxy->lock);
    cq_bell_ring(&proxy->bell);
    return status;
}

cliq_status cq_proxy_create(struct cq_one_sided *one_sided, struct cq_gpu *gpu, struct cq_proxy **result) {
    struct cq_proxy *proxy = malloc(sizeof *proxy);
    if (!proxy)
        return cq_fail_memory("a thread");
    *proxy = (struct cq_proxy){one_sided,
                               gpu,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .queuer = {cq_proxy_is_idle, proxy},
                               {watch_gates, proxy}};
    const cliq_status status = cq_thread_start("cliq-proxy", serve, proxy, &proxy->thread);
    if (status != CLIQ_OK) {
        free(proxy);
        return status;
    }
    if (gpu) {
        cq_reaper_add_queuer(gpu->reaper, &proxy->queuer);
        cq_keeper_assign(one_sided->group, &proxy->chore);
    }
    *result = proxy;
    return CLIQ_OK;
}

void cq_proxy_end_waits(struct cq_proxy *proxy) {
    if (proxy)
        serve_waits(proxy);
}

void cq_proxy_stop(struct cq_proxy *proxy) {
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
}

void cq_proxy_destroy(struct cq_proxy *proxy) {
    if (!proxy)
        return;
    if (proxy->gpu)
        cq_reaper_remove_queuer(proxy->gpu->reaper, &proxy->queuer);
    cq_proxy_free_lanes(proxy);
    free(proxy);
}
