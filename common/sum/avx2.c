/* The kernels for AVX2 with F16C. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#include "common/sum/vector_wire.h"

static inline f32s f16_to_f32(halves values)
{
    return (f32s)_mm256_cvtph_ps((__m128i)values);
}

static inline halves f32_to_f16(f32s values)
{
    return (halves)_mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT);
}

static inline u32s widen(halves values)
{
    return (u32s)_mm256_cvtepu16_epi32((__m128i)values);
}

static inline halves narrow(u32s values)
{
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                    _mm256_extracti128_si256((__m256i)values, 1));
}

static inline int32_t greatest(i32s values)
{
    __m128i most = _mm_max_epi32(_mm256_castsi256_si128((__m256i)values),
                                 _mm256_extracti128_si256((__m256i)values, 1));
    most = _mm_max_epi32(most, _mm_unpackhi_epi64(most, most));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_srli_epi64(most, 32)));
}

size_t sum_avx2(const struct sum_task *task)
{
    return sum_any_vectors(task);
}
