/* The arithmetic of reduce/portable.c on the GPU, bit for bit. Built without fused multiply-add. */
#pragma once

#include <string.h>

#include "device/kernels/platform.cuh"
#include "device/kernels/protocol.h"

/* As in reduce/types.h. */
constexpr cliq_op SCALED_SUM = CLIQ_MAXLOC + 1;

/* How a type is stored, how it accumulates, and the conversions between the two. */
template <typename Integer, typename Unsigned>
struct IntegerFormat {
    using Stored = Integer;
    using Wide = Integer;
    static __device__ Wide widen(Stored value) {
        return value;
    }
    static __device__ Stored narrow(Wide value) {
        return value;
    }
    static __device__ Wide add(Wide a, Wide b) {
        return static_cast<Wide>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
    }
    static __device__ Wide multiply(Wide a, Wide b) {
        return static_cast<Wide>(static_cast<Unsigned>(a) * static_cast<Unsigned>(b));
    }
    static __device__ Wide factor(double value) {
        return static_cast<Wide>(static_cast<int64_t>(value));
    }
    static __device__ Wide extreme(bool least, Wide a, Wide b) {
        return (a < b) == least ? a : b;
    }
};

template <typename Float>
struct FloatArithmetic {
    using Wide = Float;
    static __device__ Wide add(Wide a, Wide b) {
        return a + b;
    }
    static __device__ Wide multiply(Wide a, Wide b) {
        return a * b;
    }
    static __device__ Wide factor(double value) {
        return static_cast<Wide>(value);
    }
    static __device__ Wide extreme(bool least, Wide a, Wide b) {
        if (isnan(a) || isnan(b))
            return a + b;
        const bool a_is_below = a < b || (a == b && signbit(a));
        return a_is_below == least ? a : b;
    }
};

using I8 = IntegerFormat<int8_t, uint32_t>;
using U8 = IntegerFormat<uint8_t, uint32_t>;
using I32 = IntegerFormat<int32_t, uint32_t>;
using U32 = IntegerFormat<uint32_t, uint32_t>;
using I64 = IntegerFormat<int64_t, uint64_t>;
using U64 = IntegerFormat<uint64_t, uint64_t>;

/* Few GPUs convert fp8 in hardware, so it goes by way of f16 and of integer rounding. */
template <unsigned MANTISSA_BITS, unsigned BIAS, uint32_t LARGEST, uint8_t NAN_CODE>
struct Fp8 : FloatArithmetic<float> {
    using Stored = uint8_t;
    static __device__ Wide widen(Stored code) {
        if (MANTISSA_BITS == 2)
            return f16_to_float(static_cast<uint16_t>(code << 8));
        const uint32_t magnitude = code & 0x7fU;
        const uint32_t f16 = magnitude == NAN_CODE ? 0x7e00 : (code & 0x80U) << 8 | magnitude << 7;
        return f16_to_float(static_cast<uint16_t>(f16)) * 256;
    }
    static __device__ Stored narrow(Wide value) {
        constexpr uint32_t SHIFT = 23 - MANTISSA_BITS;
        constexpr uint32_t REBIAS = (127 - BIAS) << 23;
        constexpr uint32_t ANCHOR = REBIAS + ((SHIFT + 1) << 23); /* its last place is the least subnormal */
        const uint32_t rebased = __float_as_uint(fabsf(value)) - REBIAS;
        const uint32_t code = static_cast<int32_t>(rebased) < 1 << 23
                                  ? __float_as_uint(fabsf(value) + __uint_as_float(ANCHOR)) - ANCHOR
                                  : (rebased + (1U << (SHIFT - 1)) - 1 + (rebased >> SHIFT & 1)) >> SHIFT;
        const uint32_t sign = __float_as_uint(value) >> 31 << 7;
        return isnan(value) ? NAN_CODE : static_cast<Stored>((code < LARGEST ? code : LARGEST) | sign);
    }
};

using F8E4M3 = Fp8<3, 7, 0x7e, 0x7f>;
using F8E5M2 = Fp8<2, 15, 0x7b, 0x7e>;

struct F16 : FloatArithmetic<float> {
    using Stored = uint16_t;
    static __device__ Wide widen(Stored code) {
        return f16_to_float(code);
    }
    static __device__ Stored narrow(Wide value) {
        return isnan(value) ? 0x7e00 : float_to_f16(value);
    }
};

struct BF16 : FloatArithmetic<float> {
    using Stored = uint16_t;
    static __device__ Wide widen(Stored code) {
        return __uint_as_float(static_cast<uint32_t>(code) << 16);
    }
    static __device__ Stored narrow(Wide value) {
        return isnan(value) ? 0x7fc0 : float_to_bf16(value);
    }
};

struct F32 : FloatArithmetic<float> {
    using Stored = uint32_t;
    static __device__ Wide widen(Stored code) {
        return __uint_as_float(code);
    }
    static __device__ Stored narrow(Wide value) {
        return isnan(value) ? 0x7fc00000 : __float_as_uint(value);
    }
};

struct F64 : FloatArithmetic<double> {
    using Stored = int64_t;
    static __device__ Wide widen(Stored code) {
        return __longlong_as_double(code);
    }
    static __device__ Stored narrow(Wide value) {
        return isnan(value) ? 0x7ff8000000000000 : __double_as_longlong(value);
    }
};

/* The running reduction of the elements in one `Raw`. A constant `op` folds to one instruction a lane. */
template <typename Format, typename Raw>
class Accumulator {
  public:
    __device__ void take(cliq_op op, bool is_first, Raw raw, const double &scale) {
        Stored elements[LANES];
        memcpy(elements, &raw, sizeof raw);
        const Wide factor = op == SCALED_SUM ? Format::factor(scale) : 0;
#pragma unroll
        for (int i = 0; i < LANES; i++) {
            Wide term = Format::widen(elements[i]);
            if (op == SCALED_SUM)
                term = Format::multiply(term, factor);
            total[i] = is_first ? term : combine(op, total[i], term);
        }
    }

    __device__ Raw result(cliq_op op, int ranks) const {
        Stored elements[LANES];
#pragma unroll
        for (int i = 0; i < LANES; i++)
            elements[i] = Format::narrow(op == CLIQ_AVG ? divide(total[i], ranks) : total[i]);
        Raw raw;
        memcpy(&raw, elements, sizeof raw);
        return raw;
    }

  private:
    using Stored = typename Format::Stored;
    using Wide = typename Format::Wide;
    static constexpr int LANES = sizeof(Raw) / sizeof(Stored); /* NOLINT(*sizeof*,cert-arr39-c): may be 1 */

    static __device__ Wide combine(cliq_op op, Wide a, Wide b) {
        if (op == CLIQ_MIN || op == CLIQ_MAX)
            return Format::extreme(op == CLIQ_MIN, a, b);
        return op == CLIQ_PROD ? Format::multiply(a, b) : Format::add(a, b);
    }

    static __device__ Wide divide(Wide sum, int ranks) {
        return static_cast<Wide>(sum / static_cast<Wide>(ranks));
    }

    Wide total[LANES] = {};
};

/* What a kernel is specialised for. `apply(launch, body)` calls body(format, op). */

struct Move {
    static constexpr bool REDUCES = false;
    static constexpr bool IS_SUM = false;
    static constexpr bool MAY_SCALE = false;
};

template <typename SumFormat>
struct Sum {
    using Format = SumFormat;
    static constexpr bool REDUCES = true;
    static constexpr bool IS_SUM = true;
    static constexpr bool MAY_SCALE = false;
    static constexpr int DEPTH = 2;
    template <typename Body>
    CQ_DEVICE void apply(const cq_launch &, Body body) {
        body(Format{}, CLIQ_SUM);
    }
};

struct General {
    static constexpr bool REDUCES = true;
    static constexpr bool IS_SUM = false;
    static constexpr bool MAY_SCALE = true;
    static constexpr int DEPTH = 1;
    template <typename Body>
    CQ_DEVICE void apply(const cq_launch &launch, Body body) {
        switch (launch.type) {
        case CLIQ_I8: return body(I8{}, launch.op);
        case CLIQ_U8: return body(U8{}, launch.op);
        case CLIQ_I32: return body(I32{}, launch.op);
        case CLIQ_U32: return body(U32{}, launch.op);
        case CLIQ_I64: return body(I64{}, launch.op);
        case CLIQ_U64: return body(U64{}, launch.op);
        case CLIQ_F8E4M3: return body(F8E4M3{}, launch.op);
        case CLIQ_F8E5M2: return body(F8E5M2{}, launch.op);
        case CLIQ_F16: return body(F16{}, launch.op);
        case CLIQ_BF16: return body(BF16{}, launch.op);
        case CLIQ_F32: return body(F32{}, launch.op);
        case CLIQ_F64: return body(F64{}, launch.op);
        default: return;
        }
    }
};
