#include <immintrin.h>

#define VECTOR_BYTES 64
#include "reduce/lanes.h"

CQ_INLINE wide widen_f16(vec codes) {
    return (wide){{(vec)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)codes)),
                   (vec)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)codes, 1))}};
}

CQ_INLINE vec narrow_f16(wide values) {
    const __mmask16 all = 0xffff; /* without optimisation, gcc's unmasked form draws a warning */
    const __m256i low = _mm512_maskz_cvtps_ph(all, (__m512)values.part[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_maskz_cvtps_ph(all, (__m512)values.part[1], _MM_FROUND_TO_NEAREST_INT);
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

CQ_INLINE void stream_store(void *to, vec value) {
    _mm512_stream_si512(to, (__m512i)value);
}

CQ_INLINE void stream_fence(void) {
    _mm_sfence();
}

#include "reduce/loops.h"

const struct cq_instruction_set cq_avx512 = CQ_VECTOR_SET("avx512");
