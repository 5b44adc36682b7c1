/* Every kernel, by the name under which device/gpu.c finds it. */
#include "device/kernels/delegated.cuh"
#include "device/kernels/direct.cuh"
#include "device/kernels/factor.cuh"
#include "device/kernels/receive.cuh"
#include "device/kernels/rmsnorm.cuh"

/* Fills or empties a staging buffer, or stages a factor. */
CQ_KERNEL cliq_stage_move(const CQ_ARGUMENT cq_launch launch) {
    if (launch.op == SCALED_SUM)
        stage_factor(launch);
    else
        copy_range(whole_grid(), launch.in, ToBuffer{launch.out}, launch.bytes);
}

#define KERNEL(name, Argument, ...)                                                                          \
    CQ_KERNEL cliq_##name(const CQ_ARGUMENT Argument argument) {                                             \
        __shared__ Notes notes;                                                                              \
        __VA_ARGS__(argument, notes);                                                                        \
    }

/* NOLINTBEGIN(bugprone-macro-parentheses): templates */
#define COLLECTIVE_KERNELS(algorithm)                                                                        \
    KERNEL(algorithm##_f32, cq_launch, algorithm<Sum<F32>>)                                                  \
    KERNEL(algorithm##_f16, cq_launch, algorithm<Sum<F16>>)                                                  \
    KERNEL(algorithm##_bf16, cq_launch, algorithm<Sum<BF16>>)                                                \
    KERNEL(algorithm##_general, cq_launch, algorithm<General>)                                               \
    KERNEL(algorithm##_move, cq_launch, algorithm<Move>)

#define NORM_KERNELS(algorithm)                                                                              \
    KERNEL(algorithm##_f32, cq_norm_launch, algorithm<F32>)                                                  \
    KERNEL(algorithm##_f16, cq_norm_launch, algorithm<F16>)                                                  \
    KERNEL(algorithm##_bf16, cq_norm_launch, algorithm<BF16>)
/* NOLINTEND(bugprone-macro-parentheses) */

COLLECTIVE_KERNELS(one_shot)
COLLECTIVE_KERNELS(two_shot)
COLLECTIVE_KERNELS(delegated)
NORM_KERNELS(fused_norm)
NORM_KERNELS(normalize_rows)
KERNEL(two_shot_uneven, cq_uneven_launch, two_shot_uneven)
KERNEL(delegated_uneven, cq_uneven_launch, delegated_uneven)
KERNEL(receive_move, cq_receive_launch, receive_all)
