/* What NVML, loaded at run time, knows of a GPU's NVLink fabric. */
#pragma once

#include "device/driver.h"

/* GPUs can use each other's fabric handles only if theirs are equal. */
struct cq_fabric_domain {
    unsigned char cluster[16];
    uint32_t clique;
};

/* CLIQ_ERR_UNSUPPORTED unless the GPU has finished joining a fabric. */
cliq_status cq_nvml_find_domain(const struct cq_gpu_facts *gpu, struct cq_fabric_domain *domain);
