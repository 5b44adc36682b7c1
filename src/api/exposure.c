/* Opening a window to one-sided operations, and closing it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/window.h"
#include "base/log.h"

/* ---- On one host, a part that some rank cannot reach is served by its owner, over loopback ---- */

static void close_loop(cliq_comm *comm) {
    struct cq_loop *loop = comm->loop;
    if (loop && loop->wire)
        cq_wire_close(loop->wire);
    if (loop) {
        cq_port_release(loop->port);
        loop->port = NULL;
    }
}

static cliq_status start_loop(cliq_comm *comm, struct cq_loop *loop) {
    static const struct cq_adapters none;
    struct cq_group *group = &comm->group;
    struct cq_card card = {.endpoint = {cq_loopback_ip}};
    CQ_TRY(cq_agree(group, cq_port_open(&group->seat.id, &card.endpoint, &loop->port)));
    CQ_TRY(cq_gather_small(group, &card, sizeof card, loop->cards));
    const cliq_status status =
        cq_agree(group, cq_wire_create(group, &group->seat.id, comm->rank, comm->size,
                                       (struct cq_wire_means){loop->cards, loop->port, &none}, &loop->wire));
    if (status != CLIQ_OK) /* the keeper holds on to a wire, so there is no second try */
        return cq_raise(group, status, comm->rank, 0, "%s", cq_error());
    cq_wire_end_set_up(loop->wire);
    comm->one_sided.wire = loop->wire;
    cq_log(&group->seat.settings, comm->rank, "some one-sided operations go over loopback TCP");
    return CLIQ_OK;
}

static cliq_status open_loop(cliq_comm *comm) {
    if (!comm->loop)
        comm->loop = calloc(1, sizeof *comm->loop);
    CQ_TRY(cq_agree(&comm->group, comm->loop ? CLIQ_OK : cq_fail_memory("a window")));
    const cliq_status verdict = comm->loop ? start_loop(comm, comm->loop) : CLIQ_ERR_MEMORY;
    if (verdict != CLIQ_OK && !cq_fault(&comm->group))
        close_loop(comm);
    return verdict;
}

/* ---- Across hosts ---- */

static cliq_status register_part(const cliq_comm *comm, struct cq_exposure *exposure, uint64_t ports) {
    const struct cq_adapters *adapters = &comm->spread->adapters;
    const struct cq_part *part = cq_own_part(exposure);
    unsigned rails = 0;
    if (!(exposure->far = calloc((size_t)comm->size, sizeof *exposure->far)))
        return cq_fail_memory("a window");
    for (int i = 0; i < adapters->count; i++)
        rails |= (unsigned)(!ports || ports >> adapters->index[i] & 1) << i;
    CQ_REQUIRE(rails || !adapters->count,
               "options->rdma_ports is %#" PRIx64
               ", but this rank uses none of those; name them in CLIQ_RDMA_PORTS",
               ports);
    if (rails)
        CQ_TRY(cq_rdma_register(adapters, rails, part->is_on_device ? comm->gpu : NULL, part->address,
                                part->bytes, &exposure->registration));
    if (exposure->registration.rails != rails && part->bytes)
        cq_log(&comm->group.seat.settings, comm->rank,
               "a card took the GPU's memory neither as a dma-buf nor as peer memory, so it goes through the "
               "host");
    struct cq_far_part *own = &exposure->far[comm->rank];
    *own = (struct cq_far_part){
        (uintptr_t)part->address,  part->bytes,        .rails = exposure->registration.rails,
        (uint8_t)adapters->fabric, part->is_on_device, adapters->has_atomics};
    memcpy(own->key, exposure->registration.remote_key, sizeof own->key);
    return CLIQ_OK;
}

static cliq_status tell_other_hosts(cliq_comm *comm, struct cq_exposure *exposure, uint64_t ports) {
    CQ_TRY(cq_comm_agree(comm, register_part(comm, exposure, ports)));
    CQ_TRY(cq_hosts_gather(&comm->spread->hosts, exposure->far, sizeof *exposure->far));
    exposure->cards_do_atomics = true;
    for (const struct cq_far_part *far = exposure->far; far && far < exposure->far + comm->size; far++)
        exposure->cards_do_atomics &= far->fabric == exposure->far->fabric && far->has_atomics &&
                                      (far->rails & 1 || !far->bytes) && !far->is_on_device;
    return CLIQ_OK;
}

/* ---- The steps ---- */

static cliq_status expose_on_host(cliq_comm *comm, struct cq_parts *parts, const struct cq_exposed *what) {
    parts->gpu = comm->gpu;
    parts->remote = &comm->host.remote;
    CQ_TRY(cq_notices_create(&comm->one_sided, &comm->mailbox, CLIQ_OK));
    CQ_TRY(what->region ? cq_parts_of_region(parts, &comm->mailbox, what->region)
                        : cq_parts_register(parts, &comm->mailbox, what->memory, what->bytes));
    return parts->is_whole || comm->one_sided.wire || comm->size == 1 ? CLIQ_OK : open_loop(comm);
}

cliq_status cq_expose(cliq_comm *comm, struct cq_exposure *exposure, const struct cq_exposed *what) {
    struct cq_one_sided *one_sided = &comm->one_sided;
    exposure->id = one_sided->windows_begun++;
    CQ_TRY(cq_comm_share_verdict(comm, expose_on_host(comm, &exposure->parts, what)));
    if (one_sided->wire)
        cq_wire_expose(one_sided->wire, exposure);
    /* Either step ends on no rank before all have come this far. */
    if (comm->spread)
        CQ_TRY(tell_other_hosts(comm, exposure, what->rdma_ports));
    else if (one_sided->wire)
        CQ_TRY(cq_meet(&comm->group));
    pthread_mutex_lock(&one_sided->lock);
    exposure->next = one_sided->exposures;
    one_sided->exposures = exposure;
    pthread_mutex_unlock(&one_sided->lock);
    return CLIQ_OK;
}

void cq_withdraw(cliq_comm *comm, struct cq_exposure *exposure) {
    struct cq_one_sided *one_sided = &comm->one_sided;
    pthread_mutex_lock(&one_sided->lock);
    struct cq_exposure **link = &one_sided->exposures;
    while (*link && *link != exposure)
        link = &(*link)->next;
    if (*link)
        *link = exposure->next;
    pthread_mutex_unlock(&one_sided->lock);
    if (comm->is_closed)
        return;
    if (one_sided->wire)
        cq_wire_withdraw(one_sided->wire, exposure);
    cq_parts_withdraw(&exposure->parts);
}

void cq_exposure_destroy(struct cq_exposure *exposure) {
    cq_rdma_deregister(&exposure->registration);
    cq_parts_destroy(&exposure->parts);
    free(exposure->far);
}

void cq_one_sided_stop(cliq_comm *comm) {
    close_loop(comm);
    cq_proxy_end_waits(comm->proxy);
}

void cq_one_sided_destroy(cliq_comm *comm) {
    cq_proxy_destroy(atomic_exchange(&comm->proxy, NULL));
    while (comm->one_sided.exposures)
        cq_withdraw(comm, comm->one_sided.exposures);
    comm->is_closed = true;
    cq_region_destroy(&comm->one_sided.notices);
    if (comm->loop)
        cq_wire_destroy(comm->loop->wire);
    free(comm->loop);
}
