#include "common/sum/int4.h"

#include "common/sum/blocks.h"
#include "common/sum/quads.h"

enum {
    MOST_LEVEL = 7,
    QUADS_PER_WORD = 8,
    INFINITY_BITS = 0x7f800000,
};

typedef int32_t quad_integers __attribute__((vector_size(16)));

/* As bits, which order magnitudes as integers do, with NaN above inf. */
static int32_t largest_magnitude(const struct quads *block)
{
    quad_integers most = {0};
    EACH_QUAD (q) {
        quad_integers next = (quad_integers)quad_magnitudes(block->at[q]), is_more = next > most;
        most = (next & is_more) | (most & ~is_more);
    }
    int32_t largest = 0;
    for (int i = 0; i < 4; i++)
        largest = most[i] > largest ? most[i] : largest;
    return largest;
}

void int4_pack(struct int4_block *packed, const float values[BLOCK_COUNT], uint32_t draw)
{
    struct quads block;
    quads_load(&block, values, BLOCK_COUNT);
    union {
        int32_t bits;
        float value;
    } largest = {largest_magnitude(&block)}, ideal;
    if (largest.bits >= INFINITY_BITS || largest.value < LEAST_MAGNITUDE) {
        *packed = (struct int4_block){.scale = largest.bits >= INFINITY_BITS ? BF16_NAN : 0};
        return;
    }
    /* The next bf16 above the ideal, so that no element passes the last level. */
    ideal.value = largest.value / MOST_LEVEL;
    packed->scale = (uint16_t)((ideal.bits >> 16) + 1);
    float scale = block_scale_value(packed->scale);
    quad_bits levels[2] = {0};
    EACH_QUAD (q) {
        quad_bits noise = (quad_bits){0, 1, 2, 3} + (draw + 4 * (uint32_t)q);
        SCATTER_DRAW(noise);
        quad fixed = block.at[q] / scale * (float)(1 << FRACTION_BITS);
        quad_integers level =
            (__builtin_convertvector(fixed, quad_integers) + (quad_integers)noise) >> FRACTION_BITS;
        levels[q / QUADS_PER_WORD] |= ((quad_bits)level & 0xf) << 4 * (q % QUADS_PER_WORD);
    }
    memcpy((char *)packed + sizeof packed->scale, levels, sizeof levels);
}

void int4_unpack(float values[BLOCK_COUNT], const struct int4_block *packed)
{
    float scale = block_scale_value(packed->scale);
    quad_bits levels[2];
    memcpy(levels, (const char *)packed + sizeof packed->scale, sizeof levels);
    struct quads block;
    EACH_QUAD (q) {
        quad_bits highest = levels[q / QUADS_PER_WORD] << (28 - 4 * (q % QUADS_PER_WORD));
        block.at[q] = __builtin_convertvector((quad_integers)highest >> 28, quad) * scale;
    }
    quads_store(values, &block, BLOCK_COUNT);
}
