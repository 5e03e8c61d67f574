/* Arithmetic on one block of f32, in vectors of four, which every CPU has. The order of all sums is
 * fixed, so the bits are the same everywhere. */
#pragma once

#include <string.h>

#include "proto/int8_block.h"

typedef float quad __attribute__((vector_size(16)));
typedef uint32_t quad_bits __attribute__((vector_size(16)));

enum {
    BLOCK_QUADS = BLOCK_COUNT / 4,
    BF16_NAN = 0x7fc0,
};

#define SIGN_BIT 0x80000000U

/* Less counts as zero, which keeps subnormals out of residuals and reciprocals finite. */
#define LEAST_MAGNITUDE 0x1p-110F

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `q` is declared */
#define EACH_QUAD(q) _Pragma("GCC unroll 16") for (int q = 0; q < BLOCK_QUADS; q++)

struct quads {
    quad at[BLOCK_QUADS];
};

/* Fills the block up with zeros. */
static inline void quads_load(struct quads *block, const float *values, size_t count)
{
    if (count >= BLOCK_COUNT) {
        memcpy(block, values, sizeof *block);
        return;
    }
    *block = (struct quads){0};
    memcpy(block, values, count * sizeof *values);
}

static inline void quads_store(float *values, const struct quads *block, size_t count)
{
    if (count >= BLOCK_COUNT)
        memcpy(values, block, sizeof *block);
    else
        memcpy(values, block, count * sizeof *values);
}

static inline quad quad_magnitudes(quad values)
{
    return (quad)((quad_bits)values & ~SIGN_BIT);
}

static inline float quad_total(quad values)
{
    return (values[0] + values[1]) + (values[2] + values[3]);
}

/* It is finite if all elements are. */
static inline float quads_mean_magnitude(const struct quads *block)
{
    quad sums[2] = {0};
    EACH_QUAD (q)
        sums[q % 2] += quad_magnitudes(block->at[q]) * (1.0F / BLOCK_COUNT);
    return quad_total(sums[0] + sums[1]);
}

/* The bits of the nearest bf16, as those of an f32. */
static inline uint32_t nearest_bf16(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bits + 0x8000) & 0xffff0000;
}

/* Negates element i if bit i / 4 of the (i % 4)th 16 bits of `signs` is set. */
static inline void quads_flip(struct quads *block, uint64_t signs)
{
    quad_bits lanes = {(uint16_t)signs, (uint16_t)(signs >> 16), (uint16_t)(signs >> 32),
                       (uint16_t)(signs >> 48)};
    EACH_QUAD (q)
        block->at[q] = (quad)((quad_bits)block->at[q] ^ (lanes << (31 - q) & SIGN_BIT));
}

/* The orthonormal Walsh-Hadamard transform, which is its own inverse. */
static inline void quads_hadamard(struct quads *block)
{
    const quad_bits odd = {0, SIGN_BIT, 0, SIGN_BIT}, upper = {0, 0, SIGN_BIT, SIGN_BIT};
    quad *at = block->at;
    EACH_QUAD (q) {
        quad v = at[q] * 0.125F;
        v = (quad){v[1], v[0], v[3], v[2]} + (quad)((quad_bits)v ^ odd);
        at[q] = (quad){v[2], v[3], v[0], v[1]} + (quad)((quad_bits)v ^ upper);
    }
#pragma GCC unroll 4
    for (int span = 1; span < BLOCK_QUADS; span *= 2) {
        EACH_QUAD (q) {
            if (q & span)
                continue;
            quad low = at[q], high = at[q + span];
            at[q] = low + high;
            at[q + span] = low - high;
        }
    }
}

/* With random `signs`, this spreads the block's length about evenly over its elements. */
static inline void quads_rotate(struct quads *block, uint64_t signs)
{
    quads_flip(block, signs);
    quads_hadamard(block);
}

static inline void quads_rotate_back(struct quads *block, uint64_t signs)
{
    quads_hadamard(block);
    quads_flip(block, signs);
}
