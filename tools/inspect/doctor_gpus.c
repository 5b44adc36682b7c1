/* What `cliq doctor` finds out about GPUs. */
#include <stdio.h>
#include <stdlib.h>

#include "api/comm.h"
#include "base/thread.h"
#include "device/nvml.h"
#include "inspect/inspect.h"

static void examine_fabric(const struct cq_gpu *gpu) {
    struct cq_fabric_domain domain;
    struct cq_visit visit;
    uint64_t trial;
    if (!gpu->facts.has_fabric) {
        finding("  fabric", "not offered");
        return;
    }
    cliq_status status = cq_gpu_enter(gpu, &visit);
    if (status == CLIQ_OK) {
        status = gpu->driver->nvswitch->allocate_for_fabric(gpu->facts.ordinal, gpu->granularity, &trial);
        if (status == CLIQ_OK)
            gpu->driver->release(trial);
        cq_gpu_leave(&visit);
    }
    if (status == CLIQ_OK && cq_nvml_find_domain(&gpu->facts, &domain) == CLIQ_OK) {
        finding("  fabric", "joined, in clique %u", domain.clique);
        return;
    }
    finding("  fabric", "offered, but %s", cq_error());
    remedy("none is needed within a host; else start nvidia-imex, and give this user an IMEX channel");
}

static void examine_gpu(struct cq_gpu *const *gpus, int count, int own) {
    const struct cq_gpu *gpu = gpus[own];
    struct cq_phrase unreached = {""};
    struct cq_visit visit;
    finding(cq_phrase("GPU %d", own).text, "%s, %d multiprocessors%s", gpu->facts.name,
            gpu->facts.multiprocessors,
            gpu->facts.architecture ? cq_phrase(", sm_%d", gpu->facts.architecture).text : "");
    finding("  memory is shared", "%s", gpu->facts.has_vmm ? "by VMM handles" : "by IPC handles");
    if (count > 1 && cq_gpu_enter(gpu, &visit) == CLIQ_OK) {
        for (int other = 0; other < count; other++) {
            if (other != own && gpu->driver->enable_peer(gpus[other]->context) != CLIQ_OK)
                unreached = cq_phrase("%s %d", unreached.text, other);
        }
        cq_gpu_leave(&visit);
        finding("  peer access", "%s%s", *unreached.text ? "none to GPU" : "to all", unreached.text);
    }
    if (*unreached.text)
        remedy("choose GPUs that `nvidia-smi topo -p2p r` shows as OK, and none that MIG divides");
    finding("  multicast", "%s", gpu->facts.has_multicast ? "offered" : "not offered");
    examine_fabric(gpu);
}

/* ---- A rank on each GPU ---- */

struct trial {
    const cliq_id *id;
    int rank, size;
    pthread_t thread;
    cliq_status status;
    char error[CQ_MESSAGE_MAX];
};

static void describe_gpu_paths(cliq_comm *comm, const cliq_win *win) {
    const struct cq_streams *streams = &comm->streams;
    if (streams->plan == CQ_BY_RELAY) {
        finding("collectives", "through pinned host memory, since the GPUs do not map each other's");
        remedy("see peer access above, CLIQ_GPU_STAGING and CLIQ_LINKS");
    } else if (streams->plan == CQ_BY_DELEGATION) {
        finding("collectives", "one rank's kernel works for all, since the ranks share a GPU");
    } else {
        finding("collectives", "kernels side by side; one-shot to %zu bytes, then two-shot",
                streams->limits.one_shot_most);
    }
    finding("windows travel as", "%s",
            comm->reach.findings->uses_fabric ? "fabric handles"
            : comm->reach.has_vmm             ? "descriptors"
                                              : "IPC handles");
    if (cliq_win_multicast(win) || cq_reach_check_multicast(&comm->reach) == CLIQ_OK) {
        finding("multicast", "works");
        return;
    }
    finding("multicast", "%s", cq_error());
    if (comm->gpu->facts.has_multicast && comm->size > 1)
        remedy("check CLIQ_MULTICAST, and that nvidia-fabricmanager runs");
}

static void *try_rank(void *argument) {
    struct trial *trial = argument;
    const cliq_options options = {sizeof options, 60, CLIQ_GPU(trial->rank)};
    cliq_comm *comm = NULL;
    cliq_win *win = NULL;
    if ((trial->status = cliq_comm_create(trial->id, trial->rank, trial->size, &options, &comm)) == CLIQ_OK)
        trial->status = cliq_win_create(comm, 1, CLIQ_DEVICE, NULL, &win);
    snprintf(trial->error, sizeof trial->error, "%s", cq_error());
    if (trial->status == CLIQ_OK && trial->rank == 0)
        describe_gpu_paths(comm, win);
    cliq_win_free(win);
    cliq_comm_free(comm);
    return NULL;
}

static bool try_gpus(int count) {
    static struct trial trials[CQ_MAX_RANKS];
    static cliq_id id;
    heading("A rank on each GPU");
    if (cliq_id_create(NULL, &id) != CLIQ_OK)
        quit(EXIT_FAILURE, "%s", cq_error());
    for (int rank = 0; rank < count; rank++) {
        trials[rank] = (struct trial){&id, rank, count};
        if (cq_thread_start("cliq-doctor", try_rank, &trials[rank], &trials[rank].thread) != CLIQ_OK)
            quit(EXIT_FAILURE, "%s", cq_error());
    }
    for (int rank = 0; rank < count; rank++)
        pthread_join(trials[rank].thread, NULL);
    const bool has_passed = trials->status == CLIQ_OK; /* the verdicts are shared */
    finding("trial", "%s%s", has_passed ? "passed" : "FAILED: ", has_passed ? "" : trials->error);
    return has_passed;
}

bool examine_gpus(void) {
    struct cq_gpu *gpus[CQ_MAX_RANKS];
    int count = 0;
    cliq_status status = CLIQ_OK;
    heading("GPUs");
    while (count < CQ_MAX_RANKS && (status = cq_gpu_open(CLIQ_GPU(count), &gpus[count])) == CLIQ_OK)
        count++;
    if (count == 0) {
        finding("none", "%s", cq_error());
        remedy(
            "for a GPU, install its driver, check CUDA_VISIBLE_DEVICES, and build cliq with nvcc or hipcc");
        return true;
    }
    if (status != CLIQ_OK && status != CLIQ_ERR_ARGUMENT) /* else there are no more */
        finding(cq_phrase("GPU %d", count).text, "%s", cq_error());
    for (int own = 0; own < count; own++)
        examine_gpu(gpus, count, own);
    const bool has_passed = try_gpus(count);
    while (count > 0)
        cq_gpu_release(gpus[--count]);
    return has_passed;
}
