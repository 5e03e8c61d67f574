/* The arithmetic of WIRE_INT8's blocks, which the reference, the vector kernels and the GPU's
 * share. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "common/sum/scramble.h"
#include "proto/int8_block.h"

/* A level is found in fixed point with this many bits of fraction. Adding as many random bits and
 * rounding down then gives, on average, the value itself. */
enum {
    FRACTION_BITS = 23
};

/* Turns a block's draw plus an element's index into that element's random bits, on a uint32_t or a
 * vector of them. Each step can be undone, so the bits are as uniform as the draw. */
#define SCATTER_DRAW(bits)             \
    do {                               \
        (bits) *= 0x9e3779b1U;         \
        (bits) ^= (bits) >> 15;        \
        (bits) *= 0x85ebca6bU;         \
        (bits) >>= 32 - FRACTION_BITS; \
    } while (0)

/* For the block that starts at this element of its tensor. */
PORTABLE uint32_t block_draw(uint64_t seed, uint64_t offset)
{
    return (uint32_t)scramble(scramble(seed) + offset);
}

PORTABLE float block_scale_value(uint16_t scale)
{
    uint32_t bits = (uint32_t)(scale & ~SCALE_HAS_SPECIALS) << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The least scale at which the levels reach `largest`, which is finite. */
PORTABLE uint16_t block_scale_for(float largest)
{
    float ideal = largest / LEVEL_MOST;
    uint32_t bits;
    memcpy(&bits, &ideal, sizeof bits);
    uint16_t scale = (uint16_t)(bits >> 16);
    return scale + (block_scale_value(scale) * LEVEL_MOST < largest);
}

/* What to divide elements by. A scale of 0 means that they are all 0. */
PORTABLE float block_divisor(uint16_t scale)
{
    return scale ? block_scale_value(scale) : 1;
}

/* `draw` is the block's plus the element's index in it. */
PORTABLE int8_t block_level(float value, uint16_t scale, uint32_t draw)
{
    if (isnan(value))
        return LEVEL_NAN;
    if (isinf(value))
        return value > 0 ? LEVEL_INFINITY : LEVEL_MINUS_INFINITY;
    SCATTER_DRAW(draw);
    int32_t fixed = (int32_t)(value / block_divisor(scale) * (float)(1 << FRACTION_BITS));
    return (int8_t)((fixed + (int32_t)draw) >> FRACTION_BITS);
}

/* `scale` is the block's own, with its sign bit. */
PORTABLE float block_value(int8_t level, uint16_t scale)
{
    if (scale & SCALE_HAS_SPECIALS && (level < -LEVEL_MOST || level > LEVEL_MOST))
        return level == LEVEL_NAN ? NAN : (float)level * INFINITY;
    return (float)level * block_scale_value(scale);
}

/* The reference, to which the vector kernels leave blocks that hold inf or NaN. */
void block_pack(struct int8_block *block, const float values[BLOCK_COUNT], uint32_t draw);
void block_unpack(float values[BLOCK_COUNT], const struct int8_block *block);
