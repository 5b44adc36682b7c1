/* The arithmetic of reduce/portable.c on the GPU, bit for bit. Built without fused multiply-add. */
#pragma once

#include <string.h>

#include "device/kernels/platform.cuh"
#include "device/kernels/protocol.h"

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
    static __device__ Wide extreme(bool least, Wide a, Wide b) {
        if (isnan(a) || isnan(b))
            return a + b;
        const bool a_is_below = a < b || (a == b && signbit(a));
        return a_is_below == least ? a : b;
    }
};

using U8 = IntegerFormat<uint8_t, uint32_t>;
using I32 = IntegerFormat<int32_t, uint32_t>;
using I64 = IntegerFormat<int64_t, uint64_t>;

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
    __device__ void take(cliq_op op, bool is_first, Raw raw) {
        Stored elements[LANES];
        memcpy(elements, &raw, sizeof raw);
#pragma unroll
        for (int i = 0; i < LANES; i++) {
            const Wide term = Format::widen(elements[i]);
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
