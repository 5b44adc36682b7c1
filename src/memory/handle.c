#include "memory/handle.h"

#include <string.h>

#include "base/log.h"
#include "device/nvml.h"

cliq_status cq_handle_export(const struct cq_reach *reach, uint64_t allocation, struct cq_handle *handle) {
    const struct cq_driver *driver = reach->gpu->driver;
    return handle->is_fabric ? driver->nvswitch->export_fabric(allocation, &handle->fabric)
                             : driver->export_fd(allocation, &handle->fd);
}

cliq_status cq_handle_pass(const struct cq_reach *reach, cliq_status *own, const struct cq_handle *sent,
                           cq_ranks to, int from, struct cq_handle *received) {
    *received = CQ_EMPTY_HANDLE(sent->is_fabric);
    if (!sent->is_fabric)
        return cq_mailbox_exchange(reach->mailbox, own, sent->fd, to, from, &received->fd);
    struct cq_fabric_handle all[CQ_MAX_RANKS];
    CQ_TRY(cq_reach_gather(reach, *own, &sent->fabric, sizeof *all, all));
    if (from != CQ_NOBODY)
        received->fabric = all[from];
    return CLIQ_OK;
}

cliq_status cq_handle_import(const struct cq_reach *reach, const struct cq_handle *handle,
                             uint64_t *allocation) {
    const struct cq_driver *driver = reach->gpu->driver;
    return handle->is_fabric ? driver->nvswitch->import_fabric(&handle->fabric, allocation)
                             : driver->import_fd(handle->fd, allocation);
}

void cq_handle_close(struct cq_handle *handle) {
    cq_close(&handle->fd);
}

/* ---- Trying the fabric ---- */

static cliq_status compare_domains(const struct cq_reach *reach) {
    struct cq_fabric_domain own = {0};
    struct cq_fabric_domain all[CQ_MAX_RANKS];
    CQ_TRY(cq_reach_gather(reach, cq_nvml_find_domain(&reach->gpu->facts, &own), &own, sizeof own, all));
    for (int rank = 1; rank < reach->size; rank++) {
        if (memcmp(all[rank].cluster, all[0].cluster, sizeof own.cluster) != 0 ||
            all[rank].clique != all[0].clique)
            return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                           "the GPUs of rank 0 and rank %d are in different clusters or cliques", rank);
    }
    return CLIQ_OK;
}

static cliq_status import_from_neighbour(const struct cq_reach *reach, uint64_t trial) {
    struct cq_handle sent = CQ_EMPTY_HANDLE(true);
    struct cq_handle received;
    uint64_t imported;
    cliq_status own = cq_handle_export(reach, trial, &sent);
    CQ_TRY(cq_handle_pass(reach, &own, &sent, 0, (reach->rank + 1) % reach->size, &received));
    if ((own = cq_handle_import(reach, &received, &imported)) == CLIQ_OK)
        reach->gpu->driver->release(imported);
    return cq_reach_agree(reach, own);
}

/* The allocation comes first: it is what fails on most machines, and costs far less than starting NVML. */
static cliq_status try_fabric(const struct cq_reach *reach) {
    const struct cq_gpu *gpu = reach->gpu;
    uint64_t trial = 0;
    cliq_status verdict = cq_reach_agree(
        reach, gpu->driver->nvswitch->allocate_for_fabric(gpu->facts.ordinal, reach->granularity, &trial));
    if (verdict == CLIQ_OK)
        verdict = compare_domains(reach);
    if (verdict == CLIQ_OK)
        verdict = import_from_neighbour(reach, trial);
    if (trial)
        gpu->driver->release(trial);
    return verdict;
}

cliq_status cq_handle_choose(const struct cq_reach *reach, bool *by_fabric) {
    const struct cq_group *group = cq_reach_group(reach);
    struct cq_findings *findings = reach->findings;
    if (reach->has_fabric && reach->size > 1 && !findings->has_tried_fabric) {
        const cliq_status verdict = try_fabric(reach);
        CQ_TRY(cq_reach_shrug(reach, verdict));
        findings->has_tried_fabric = true;
        findings->uses_fabric = verdict == CLIQ_OK;
        if (findings->uses_fabric)
            cq_log(&group->seat.settings, group->rank, "windows travel as fabric handles");
        else
            cq_log(&group->seat.settings, group->rank, "windows %s: %s",
                   reach->gather_widely ? "are mapped within each host" : "travel as fds", cq_error());
    }
    *by_fabric = findings->uses_fabric;
    return CLIQ_OK;
}
