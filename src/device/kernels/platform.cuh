/* What the kernels need beyond the common ground of CUDA and HIP. Each platform's header gives the same
 * names; platform_cuda.cuh explains them. */
#pragma once

#if defined(CQ_PLATFORM_HEADER)
#include CQ_PLATFORM_HEADER
#elif defined(__HIP__)
#include "device/kernels/platform_hip.cuh"
#else
#include "device/kernels/platform_cuda.cuh"
#endif

#define CQ_DEVICE static __device__ __forceinline__

/* Keeps the usual path in one piece, since a short kernel spends much of its time in fetching instructions.
 */
#define CQ_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)
