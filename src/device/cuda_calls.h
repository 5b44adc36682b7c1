/* What the files of the CUDA driver table share. Each keeps the functions that it needs in its own `cuda`. */
#pragma once

#include <cuda.h>

#include "device/driver.h"
#include "device/symbols.h"

#define CQ_CUDA_LIBRARY "libcuda.so.1"

CQ_COLD cliq_status cq_cuda_explain(CUresult result, const char *function);

static inline cliq_status check(CUresult result, const char *function) {
    return result == CUDA_SUCCESS ? CLIQ_OK : cq_cuda_explain(result, function);
}

#define CALL(name, ...) check(cuda.name(__VA_ARGS__), #name)

extern const struct cq_switch_driver cq_cuda_switch;
/* Sets `has_multicast` and `has_fabric` of the GPU `facts->ordinal`. */
void cq_cuda_describe_switch(struct cq_gpu_facts *facts);
