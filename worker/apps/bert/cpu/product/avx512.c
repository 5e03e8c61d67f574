/* Tiles of 6 by 64, in 24 of the 32 registers. A block takes 512 KiB. */
#include <immintrin.h>

#define LANES 16
#define TILE_VECTORS 4

typedef __m512 vector;

#define vector_splat _mm512_set1_ps
#define vector_fma _mm512_fmadd_ps

static inline vector vector_load(const float *from, int lanes)
{
    return lanes == LANES ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps((1U << lanes) - 1, from);
}

static inline void vector_store(float *to, vector values, int lanes)
{
    _mm512_mask_storeu_ps(to, (1U << lanes) - 1, values);
}

#include "worker/apps/bert/cpu/product/kernel.h"

const struct tile_kernel tile_kernel_avx512 = {TILE_COLUMNS, 256, multiply_tile, pack_panels};
