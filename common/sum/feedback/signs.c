/* onebit: the signs of each block times one scale, which the codec carries exactly.
 *
 * All ranks first rotate the block alike, and anew for each use. Otherwise one large element would
 * take dozens of steps to get through. */
#include "common/sum/feedback/method.h"

/* The scale, over the block's mean magnitude. At 1 the error is least, but only 64% of a gradient
 * arrives in its own step, and Adam's momentum bears lateness worse than noise. This brings 76%. */
#define OVERSHOOT 1.2F

static struct feedback_layout layout(uint64_t blocks)
{
    return (struct feedback_layout){blocks * BLOCK_COUNT, 0};
}

/* Leaves the rest in `block`. */
static void take_signs(struct quads *signs, struct quads *block)
{
    float mean = quads_mean_magnitude(block);
    if (mean < LEAST_MAGNITUDE)
        *block = (struct quads){0};
    uint32_t scale = nearest_bf16(mean < LEAST_MAGNITUDE ? 0
                                  : isfinite(mean)       ? OVERSHOOT * mean
                                                         : NAN);
    EACH_QUAD (q) {
        signs->at[q] = (quad)(((quad_bits)block->at[q] & SIGN_BIT) | scale);
        block->at[q] -= signs->at[q];
    }
}

static uint64_t encode(const struct feedback *feedback, const float *input, uint64_t key)
{
    for (uint64_t at = 0; at < feedback->count; at += BLOCK_COUNT) {
        struct quads block, signs;
        uint64_t rotation = scramble(key + at);
        load_corrected(&block, feedback, input, at);
        quads_rotate(&block, rotation);
        take_signs(&signs, &block);
        quads_store(feedback->message + at, &signs, BLOCK_COUNT);
        quads_rotate_back(&block, rotation);
        quads_store(feedback->residual + at, &block, feedback->count - at);
    }
    return 0;
}

static bool decode(const struct feedback *feedback, float *output, uint64_t key)
{
    bool is_finite = true;
    for (uint64_t at = 0; at < feedback->count; at += BLOCK_COUNT) {
        struct quads block;
        quads_load(&block, feedback->message + at, BLOCK_COUNT);
        quads_rotate_back(&block, scramble(key + at));
        if (!isfinite(quads_mean_magnitude(&block))) {
            fill_with_nan(&block);
            is_finite = false;
        }
        quads_store(output + at, &block, feedback->count - at);
    }
    return is_finite;
}

const struct feedback_method onebit_method = {layout, encode, decode, .growth = 0.25};
