#include "device/nvml.h"

#include <string.h>

#include "base/error.h"
#include "base/library.h"

/* nvmlGpuFabricInfo_v2_t. It is declared here because nvml.h is not part of every CUDA installation. */
struct fabric_info {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};
_Static_assert(sizeof(struct fabric_info) == 36, "the size is part of the version");

enum { FABRIC_INFO_VERSION = 2 << 24 | sizeof(struct fabric_info), FABRIC_COMPLETED = 3 };

struct nvml {
    int (*init)(void);
    int (*shutdown)(void);
    const char *(*error_string)(int result);
    int (*find_device)(const char *uuid, void **device);
    int (*get_fabric_info)(void *device, struct fabric_info *info);
};

static cliq_status check(const struct nvml *nvml, int result, const char *doing) {
    return result ? CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "NVML cannot %s: %s", doing, nvml->error_string(result))
                  : CLIQ_OK;
}

static struct cq_phrase uuid_phrase(const unsigned char uuid[16]) {
    struct cq_phrase phrase = {"GPU"};
    for (int i = 0; i < 16; i++) {
        const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        phrase = cq_phrase("%s%s%02x", phrase.text, starts_group ? "-" : "", uuid[i]);
    }
    return phrase;
}

static cliq_status ask(const struct nvml *nvml, const struct cq_gpu_facts *gpu,
                       struct cq_fabric_domain *domain) {
    void *device;
    struct fabric_info info = {FABRIC_INFO_VERSION};
    CQ_TRY(check(nvml, nvml->find_device(uuid_phrase(gpu->uuid).text, &device), "find the GPU"));
    CQ_TRY(check(nvml, nvml->get_fabric_info(device, &info), "give the GPU's fabric state"));
    if (info.state != FABRIC_COMPLETED || info.status != 0)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "the GPU has not joined a fabric (state %d, status %d; see `nvidia-smi -q`)",
                       info.state, info.status);
    memcpy(domain->cluster, info.cluster, sizeof domain->cluster);
    domain->clique = info.clique;
    return CLIQ_OK;
}

cliq_status cq_nvml_find_domain(const struct cq_gpu_facts *gpu, struct cq_fabric_domain *domain) {
    static const struct cq_symbol symbols[] = {
        {"nvmlInit_v2", offsetof(struct nvml, init)},
        {"nvmlShutdown", offsetof(struct nvml, shutdown)},
        {"nvmlErrorString", offsetof(struct nvml, error_string)},
        {"nvmlDeviceGetHandleByUUID", offsetof(struct nvml, find_device)},
        {"nvmlDeviceGetGpuFabricInfoV", offsetof(struct nvml, get_fabric_info)},
    };
    struct nvml nvml;
    CQ_TRY(cq_library_load("libnvidia-ml.so.1", symbols, CQ_COUNT_OF(symbols), &nvml));
    CQ_TRY(check(&nvml, nvml.init(), "start"));
    const cliq_status status = ask(&nvml, gpu, domain);
    nvml.shutdown(); /* NVML counts its users */
    return status;
}
