/* Tiles of 6 by 16, in 12 of the 16 registers. A block takes 256 KiB. */
#include <immintrin.h>

#define LANES 8
#define TILE_VECTORS 2

typedef __m256 vector;

#define vector_splat _mm256_set1_ps
#define vector_fma _mm256_fmadd_ps

static inline __m256i first_lanes(int lanes)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

static inline vector vector_load(const float *from, int lanes)
{
    return lanes == LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(lanes));
}

static inline void vector_store(float *to, vector values, int lanes)
{
    if (lanes == LANES)
        _mm256_storeu_ps(to, values);
    else
        _mm256_maskstore_ps(to, first_lanes(lanes), values);
}

#include "worker/apps/bert/cpu/product/kernel.h"

const struct tile_kernel tile_kernel_avx2 = {TILE_COLUMNS, 128, multiply_tile, pack_panels};
