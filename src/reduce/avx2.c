#include <immintrin.h>

#define VECTOR_BYTES 32
#include "reduce/lanes.h"

CQ_INLINE wide widen_f16(vec codes) {
    return (wide){{(vec)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)codes)),
                   (vec)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)codes, 1))}};
}

CQ_INLINE vec narrow_f16(wide values) {
    return (vec)_mm256_set_m128i(_mm256_cvtps_ph((__m256)values.part[1], _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph((__m256)values.part[0], _MM_FROUND_TO_NEAREST_INT));
}

CQ_INLINE void stream_store(void *to, vec value) {
    _mm256_stream_si256(to, (__m256i)value);
}

CQ_INLINE void stream_fence(void) {
    _mm_sfence();
}

#include "reduce/loops.h"

const struct cq_instruction_set cq_avx2 = CQ_VECTOR_SET("avx2");
