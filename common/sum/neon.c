/* The kernels for NEON on 64-bit Arm. */
#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "common/sum/vector_wire.h"

static inline f32s f16_to_f32(halves values)
{
    return (f32s)vcvt_f32_f16((float16x4_t)values);
}

static inline halves f32_to_f16(f32s values)
{
    return (halves)vcvt_f16_f32((float32x4_t)values);
}

static inline u32s widen(halves values)
{
    return (u32s)vmovl_u16((uint16x4_t)values);
}

static inline halves narrow(u32s values)
{
    return (halves)vmovn_u32((uint32x4_t)values);
}

static inline int32_t greatest(i32s values)
{
    return vmaxvq_s32((int32x4_t)values);
}

size_t sum_neon(const struct sum_task *task)
{
    return sum_any_vectors(task);
}
