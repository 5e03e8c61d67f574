/* The kernels for AVX-512 F, BW and DQ. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#include "common/sum/vector_wire.h"

static inline f32s f16_to_f32(halves values)
{
    return (f32s)_mm512_cvtph_ps((__m256i)values);
}

static inline halves f32_to_f16(f32s values)
{
    return (halves)_mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT);
}

static inline u32s widen(halves values)
{
    return (u32s)_mm512_cvtepu16_epi32((__m256i)values);
}

static inline halves narrow(u32s values)
{
    return (halves)_mm512_cvtepi32_epi16((__m512i)values);
}

static inline int32_t greatest(i32s values)
{
    return _mm512_reduce_max_epi32((__m512i)values);
}

size_t sum_avx512(const struct sum_task *task)
{
    return sum_any_vectors(task);
}
