#include "common/sum/onebit.h"

#include <math.h>
#include <stdbool.h>

#include "common/sum/quads.h"
#include "common/sum/scramble.h"

enum {
    /* After one turn, the larger of a block's only two elements would decide all of its signs. */
    TURNS = 2,
};

static uint64_t signs_of_turn(uint16_t rotation, int turn)
{
    return scramble((uint64_t)rotation * TURNS + (uint64_t)turn);
}

static bool is_kept_exactly(const struct quads *block)
{
    uint32_t first = ((quad_bits)block->at[0])[0] & 0x7fff0000;
    quad_bits others = {0};
    EACH_QUAD (q)
        others |= (quad_bits)quad_magnitudes(block->at[q]) ^ first;
    return !(others[0] | others[1] | others[2] | others[3]);
}

/* The sum of squares over the sum of magnitudes, in an order that cannot overflow. */
static float unbiased_scale(const struct quads *block)
{
    float mean = quads_mean_magnitude(block);
    if (mean < LEAST_MAGNITUDE)
        return 0;
    float share = 1.0F / BLOCK_COUNT / mean;
    quad sums[2] = {0};
    EACH_QUAD (q)
        sums[q % 2] += block->at[q] * share * block->at[q];
    return quad_total(sums[0] + sums[1]);
}

void onebit_pack(struct onebit_block *packed, const float values[BLOCK_COUNT], uint32_t draw)
{
    struct quads block;
    quads_load(&block, values, BLOCK_COUNT);
    uint16_t rotation = 0;
    float scale = fabsf(values[0]);
    if (!is_kept_exactly(&block)) {
        rotation = (uint16_t)(1 + draw % UINT16_MAX);
        for (int turn = 0; turn < TURNS; turn++)
            quads_rotate(&block, signs_of_turn(rotation, turn));
        scale = unbiased_scale(&block);
    }
    if (!isfinite(scale)) {
        *packed = (struct onebit_block){.scale = BF16_NAN};
        return;
    }
    quad_bits signs = {0};
    EACH_QUAD (q)
        signs |= (quad_bits)block.at[q] >> 31 << q;
    *packed = (struct onebit_block){
        (uint16_t)(nearest_bf16(scale) >> 16),
        rotation,
        {(uint16_t)signs[0], (uint16_t)signs[1], (uint16_t)signs[2], (uint16_t)signs[3]},
    };
}

void onebit_unpack(float values[BLOCK_COUNT], const struct onebit_block *packed)
{
    uint32_t scale = (uint32_t)packed->scale << 16;
    quad_bits signs = {packed->signs[0], packed->signs[1], packed->signs[2], packed->signs[3]};
    struct quads block;
    EACH_QUAD (q)
        block.at[q] = (quad)((signs << (31 - q) & SIGN_BIT) ^ scale);
    for (int turn = TURNS - 1; packed->rotation && turn >= 0; turn--)
        quads_rotate_back(&block, signs_of_turn(packed->rotation, turn));
    quads_store(values, &block, BLOCK_COUNT);
}
