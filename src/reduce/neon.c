#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "reduce/lanes.h"

CQ_INLINE wide widen_f16(vec codes) {
    return (wide){
        {(vec)vcvt_f32_f16(vget_low_f16((float16x8_t)codes)), (vec)vcvt_high_f32_f16((float16x8_t)codes)}};
}

CQ_INLINE vec narrow_f16(wide values) {
    return (vec)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)values.part[0]), (float32x4_t)values.part[1]);
}

/* Arm cores notice a run of whole-line stores by themselves, and stop allocating for it. */
CQ_INLINE void stream_store(void *to, vec value) {
    vst1q_u32(to, (uint32x4_t)value);
}

CQ_INLINE void stream_fence(void) {}

#include "reduce/loops.h"

const struct cq_instruction_set cq_neon = CQ_VECTOR_SET("neon");
