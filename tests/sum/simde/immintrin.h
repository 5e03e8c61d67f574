/* Stands in for the compiler's header, so that common/sum/avx512.c runs on any CPU. SIMDe 0.7 lacks
 * the four 512-bit conversions, so each is made of its two halves, and the reduction. */
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/types.h>
#include <simde/x86/f16c.h>

union wide {
    __m512 floats;
    __m512i integers;
    __m256 float_halves[2];
    __m256i integer_halves[2];
};

union narrow {
    __m256i whole;
    __m128i halves[2];
};

static inline __m512 _mm512_cvtph_ps(__m256i values)
{
    union narrow in = {values};
    union wide out;
    for (int i = 0; i < 2; i++)
        out.float_halves[i] = simde_mm256_cvtph_ps(in.halves[i]);
    return out.floats;
}

static inline __m256i _mm512_cvtps_ph(__m512 values, int rounding)
{
    union wide in = {.floats = values};
    union narrow out;
    for (int i = 0; i < 2; i++)
        out.halves[i] = simde_mm256_cvtps_ph(in.float_halves[i], rounding);
    return out.whole;
}

static inline __m512i _mm512_cvtepu16_epi32(__m256i values)
{
    union narrow in = {values};
    union wide out;
    for (int i = 0; i < 2; i++)
        out.integer_halves[i] = simde_mm256_cvtepu16_epi32(in.halves[i]);
    return out.integers;
}

static inline int32_t _mm512_reduce_max_epi32(__m512i values)
{
    int32_t lanes[16], most = INT32_MIN;
    simde_memcpy(lanes, &values, sizeof lanes);
    for (int i = 0; i < 16; i++)
        most = lanes[i] > most ? lanes[i] : most;
    return most;
}

static inline __m256i _mm512_cvtepi32_epi16(__m512i values)
{
    union wide in = {.integers = values};
    union narrow out;
    for (int i = 0; i < 2; i++) {
        __m256i low = simde_mm256_and_si256(in.integer_halves[i], simde_mm256_set1_epi32(0xffff));
        out.halves[i] = simde_mm_packus_epi32(simde_mm256_castsi256_si128(low),
                                              simde_mm256_extracti128_si256(low, 1));
    }
    return out.whole;
}
