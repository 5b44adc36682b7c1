/* Making a communicator whose ranks may be on several hosts, and the steps that take all of them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/comm.h"
#include "base/log.h"
#include "memory/handle.h"
#include "memory/sources.h"

static cliq_status make_spread(const struct cq_seat *seat, struct cq_spread **spread) {
    if ((*spread = calloc(1, sizeof **spread)))
        (*spread)->pipes = CQ_NO_REGION;
    if (!*spread || !((*spread)->cards = calloc((size_t)seat->size, sizeof(struct cq_card))))
        return cq_fail_memory("a communicator");
    (*spread)->id = seat->id;
    return CLIQ_OK;
}

void cq_spread_destroy(struct cq_spread *spread) {
    if (!spread)
        return;
    cq_hosts_destroy(&spread->hosts);
    cq_port_release(spread->port);
    cq_region_destroy(&spread->pipes);
    cq_reach_destroy(&spread->reach);
    cq_adapters_close(&spread->adapters);
    free(spread->cards);
    free(spread);
}

cliq_status cq_open_adapters(cliq_comm *comm) {
    const struct cq_settings *settings = &comm->group.seat.settings;
    struct cq_adapters *adapters = &comm->spread->adapters;
    if (!(settings->value[CQ_SET_LINKS] & CQ_LINK_VERBS))
        return CLIQ_OK;
    const cliq_status status = cq_adapters_open(adapters, settings, comm->gpu, comm->rank);
    if (status != CLIQ_OK && !(settings->value[CQ_SET_LINKS] & CQ_LINK_TCP))
        return CQ_FAIL(status, "rank %d: CLIQ_LINKS leaves out tcp, but %s", comm->rank, cq_error());
    if (status == CLIQ_ERR_ARGUMENT)
        return CQ_FAIL(status, "rank %d: %s", comm->rank, cq_error());
    if (status != CLIQ_OK)
        cq_log(settings, comm->rank, "TCP in place of RDMA: %s", cq_error());
    for (int i = 0; i < adapters->count; i++)
        cq_log(settings, comm->rank, "RDMA through %s", cq_adapter_name(adapters->adapter[i]));
    return CLIQ_OK;
}

static bool shares_memory(const struct cq_seat *seat) {
    return seat->settings.value[CQ_SET_LINKS] & CQ_LINK_SHM;
}

/* A neighbour's port closes when it dies or gives up. */
static cliq_status check_neighbour(const void *context, int neighbour) {
    const struct cq_spread *spread = context;
    const int rank = spread->hosts.map.neighbours[neighbour];
    return cq_net_is_refused(spread->cards[rank].endpoint) ? cq_fail_gone_in_set_up(rank) : CLIQ_OK;
}

/* Else the other hosts would only find its port closed, and blame it. A group of its own holds the fault. */
cliq_status cq_spread_pass_on(struct cq_spread *spread, const struct cq_seat *seat, cliq_status verdict) {
    const struct cq_rank_map *map = &spread->hosts.map;
    const struct cq_seat alone = {seat->id, .names = &map->rank, .size = 1, .timeout = seat->timeout,
                                  seat->settings};
    cliq_fault fault = {verdict};
    struct cq_group group;
    struct cq_wire *wire = NULL;
    snprintf(fault.message, sizeof fault.message, "%s", cq_error());
    if (cq_group_join(&group, &alone, CLIQ_OK) != CLIQ_OK)
        return cq_fault_adopt(&fault);
    cq_raise(&group, verdict, -1, 0, "%s", fault.message);
    cq_wire_create(&group, &spread->id, map->rank, map->size,
                   (struct cq_wire_means){spread->cards, spread->port, &spread->adapters}, &wire);
    if (wire) {
        cq_wire_end_set_up(wire);
        cq_wire_close(wire);
    }
    cq_group_close(&group);
    cq_wire_destroy(wire);
    return cq_fault_adopt(&fault);
}

/* Each host's ranks meet by themselves, under a name of their own. Takes over the spread. */
static cliq_status join_host(const struct cq_seat *whole, const cliq_options *options,
                             struct cq_descent descent, cliq_comm **result) {
    struct cq_spread *spread = descent.spread;
    const struct cq_rank_map *map = &spread->hosts.map;
    const cliq_status status =
        cq_hosts_lay_out(&spread->hosts, spread->cards, whole->rank, whole->size, shares_memory(whole));
    if (status != CLIQ_OK || map->hosts == 1) {
        cq_spread_destroy(spread);
        descent.spread = NULL;
        return status == CLIQ_OK ? cq_comm_create(whole, options, descent, CLIQ_OK, result) : status;
    }
    struct cq_seat seat = *whole;
    const uint32_t mark = ~(uint32_t)map->neighbours[0];
    for (size_t i = 0; i < sizeof mark; i++)
        seat.id.name[sizeof seat.id.name - 1 - i] ^= (unsigned char)(mark >> 8 * i);
    seat.rank = map->local_rank[whole->rank];
    seat.size = map->local_size;
    seat.names = map->neighbours;
    seat.check_rank = descent.parent ? NULL : check_neighbour;
    seat.context = spread;
    return cq_comm_create(&seat, options, descent, CLIQ_OK, result);
}

/* Ranks of one host that may not use shared memory still meet there, to tell each other their ports. */
static cliq_status swap_cards_on_host(const struct cq_seat *seat, cliq_status own,
                                      struct cq_endpoint endpoint, struct cq_card *cards) {
    struct cq_group group;
    CQ_TRY(cq_group_join(&group, seat, own));
    cq_call_begin(&group, cq_signature(CQ_SET_UP, 0, 0, 0));
    const cliq_status status =
        cq_gather_small(&group, &(struct cq_card){cq_host_key(), endpoint}, sizeof *cards, cards);
    cq_group_close(&group);
    return status;
}

cliq_status cq_comm_create_world(const struct cq_seat *seat, const cliq_options *options, cliq_status own,
                                 cliq_comm **result) {
    const bool has_desk = seat->venue.addresses;
    if (!has_desk && seat->size > CQ_MAX_RANKS)
        return CQ_FAIL(CLIQ_ERR_LIMIT, "size is %d, but a communicator has at most %d ranks on a host",
                       seat->size, CQ_MAX_RANKS);
    if (!has_desk && (seat->size == 1 || shares_memory(seat)))
        return cq_comm_create(seat, options, (struct cq_descent){0}, own, result);

    struct cq_spread *spread = NULL;
    struct cq_endpoint endpoint = {has_desk ? cq_any_ip : cq_loopback_ip};
    if (own == CLIQ_OK && seat->settings.value[CQ_SET_LINKS] == CQ_LINK_SHM)
        own = CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "these ranks need tcp or verbs, which CLIQ_LINKS leaves out");
    if (own == CLIQ_OK)
        own = make_spread(seat, &spread);
    if (own == CLIQ_OK)
        own = cq_port_open(&seat->id, &endpoint, &spread->port);
    struct cq_card *cards = own == CLIQ_OK ? spread->cards : NULL;
    const cliq_status verdict = has_desk ? cq_desk_visit(seat, own, endpoint.port, cards)
                                         : swap_cards_on_host(seat, own, endpoint, cards);
    if (verdict == CLIQ_OK && own == CLIQ_OK)
        return join_host(seat, options, (struct cq_descent){.spread = spread}, result);
    cq_spread_destroy(spread);
    return verdict == CLIQ_OK ? own : verdict;
}

cliq_status cq_comm_create_child(const struct cq_seat *seat, const cliq_options *options,
                                 struct cq_descent descent, cliq_comm **result) {
    const struct cq_spread *parents = descent.parent->spread;
    if (!parents)
        return cq_comm_create(seat, options, descent, CLIQ_OK, result);
    const cliq_status status = make_spread(seat, &descent.spread);
    if (status != CLIQ_OK) {
        cq_spread_destroy(descent.spread);
        return status;
    }
    for (int rank = 0; rank < seat->size; rank++)
        descent.spread->cards[rank] = parents->cards[descent.members[rank]];
    cq_port_retain(descent.spread->port = parents->port);
    return join_host(seat, options, descent, result);
}

cliq_status cq_comm_begin(cliq_comm *comm, struct cq_signature call) {
    cq_call_begin(&comm->group, call);
    return comm->spread ? cq_hosts_begin(&comm->spread->hosts, call) : CLIQ_OK;
}

cliq_status cq_comm_share_verdict(cliq_comm *comm, cliq_status verdict) {
    return comm->spread ? cq_hosts_agree(&comm->spread->hosts, verdict) : verdict;
}

cliq_status cq_comm_agree(cliq_comm *comm, cliq_status own) {
    return cq_comm_share_verdict(comm, cq_agree(&comm->group, own));
}

cliq_status cq_comm_gather(cliq_comm *comm, const void *own, size_t bytes, void *all) {
    if (!comm->spread)
        return cq_gather_small(&comm->group, own, bytes, all);
    memcpy((char *)all + (size_t)comm->rank * bytes, own, bytes);
    return cq_hosts_gather(&comm->spread->hosts, all, bytes);
}

static cliq_status gather_widely(void *comm, cliq_status status, const void *own, size_t bytes, void *all) {
    CQ_TRY(cq_comm_agree(comm, status));
    return bytes ? cq_comm_gather(comm, own, bytes, all) : CLIQ_OK;
}

cliq_status cq_spread_find_reach(cliq_comm *comm, const struct cq_reach **reach) {
    struct cq_reach *wide = &comm->spread->reach;
    struct cq_visit visit;
    bool by_fabric = false;
    if (comm->size > CQ_MAX_RANKS || !cq_source_may_map(&comm->reach))
        return CLIQ_OK;
    if (!wide->findings) {
        *wide = (struct cq_reach){&comm->mailbox, comm->rank, comm->size, gather_widely, comm, comm->gpu};
        CQ_TRY(cq_reach_survey(wide));
    }
    const cliq_status entered = cq_gpu_enter(comm->gpu, &visit);
    cliq_status verdict = cq_comm_agree(comm, entered);
    if (verdict == CLIQ_OK && wide->has_vmm)
        verdict = cq_handle_choose(wide, &by_fabric);
    if (entered == CLIQ_OK)
        cq_gpu_leave(&visit);
    if (by_fabric)
        *reach = wide;
    comm->spread->has_fabric = by_fabric;
    return verdict;
}
