/* Puts a scaled sum's factor, which the program keeps in memory, on the board: see CQ_FACTOR_ON_BOARD. */
#pragma once

#include "device/kernels/arithmetic.cuh"

/* Whether a double holds a 64-bit integer. */
CQ_DEVICE bool is_exact(int64_t value) {
    const double rounded = static_cast<double>(value);
    return rounded < 0x1p63 && static_cast<int64_t>(rounded) == value;
}

CQ_DEVICE void stage_factor(const cq_launch &launch) {
    if (threadIdx.x != 0)
        return;
    cq_stream_member *own = &launch.board->member[launch.rank];
    double factor = 0;
    General::apply(launch, [&](auto format, cliq_op) {
        using Format = decltype(format);
        factor =
            static_cast<double>(Format::widen(*reinterpret_cast<const typename Format::Stored *>(launch.in)));
    });
    if (launch.type == CLIQ_I64 || launch.type == CLIQ_U64) {
        const int64_t whole =
            *reinterpret_cast<const int64_t *>(launch.in); /* products wrap, so signs do not matter */
        factor = is_exact(whole) ? static_cast<double>(whole) : 0;
        if (!is_exact(whole)) {
            poke<uint32_t>(&own->trouble, CQ_FACTOR_INEXACT);
            __threadfence_system();
            poke(&launch.board->stop, 1U);
        }
    }
    poke<uint64_t>(&own->factor, F64::narrow(factor));
    __threadfence_system();
}
