/* topk: the 7 blocks in 16 that are most urgent. All ranks choose the same, so their messages add
 * up like dense tensors. Fewer blocks of more bits would arrive later, which Adam's momentum bears
 * far worse than rounding.
 *
 * A message has the chosen blocks, and then a score for every block: the fourth root of the
 * magnitude that the rank expects to hold there at the next use. A block's urgency is the sum of
 * its scores times its age, the uses since it was last sent. Adam moves a weight as fast however
 * small its gradient is, so magnitudes alone would starve some that matter. This way a block whose
 * gradients are a hundredth of another's waits about three times as long.
 *
 * The history has each block's urgency, and then each one's age, which is 0 while it is chosen. */
#include "common/sum/feedback/method.h"

static uint64_t chosen_count(uint64_t blocks)
{
    return divide_up(7 * blocks, 16);
}

static struct feedback_layout layout(uint64_t blocks)
{
    return (struct feedback_layout){chosen_count(blocks) * BLOCK_COUNT + blocks, 2 * blocks};
}

/* Bits order urgencies as numbers do, and also give a place to whatever else a file may hold. */
static uint32_t rank_of(float urgency)
{
    uint32_t bits;
    memcpy(&bits, &urgency, sizeof bits);
    return bits;
}

/* Those that rank above `least` are chosen, and the first `ties` that equal it. */
struct threshold {
    uint32_t least;
    uint64_t ties;
};

/* A radix selection, a byte at a time. */
static struct threshold find_threshold(const float *urgencies, uint64_t blocks)
{
    struct threshold found = {0, chosen_count(blocks)};
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint64_t counts[256] = {0};
        for (uint64_t i = 0; i < blocks; i++) {
            uint32_t digits = (rank_of(urgencies[i]) ^ found.least) >> shift;
            counts[digits & 0xff] += digits <= 0xff;
        }
        uint32_t digit = 0xff;
        for (; counts[digit] < found.ties; digit--)
            found.ties -= counts[digit];
        found.least |= digit << shift;
    }
    return found;
}

static bool take_if_chosen(struct threshold *threshold, float urgency)
{
    if (rank_of(urgency) != threshold->least || threshold->ties == 0)
        return rank_of(urgency) > threshold->least;
    threshold->ties--;
    return true;
}

static uint64_t encode(const struct feedback *feedback, const float *input, uint64_t key)
{
    (void)key;
    uint64_t blocks = divide_up(feedback->count, BLOCK_COUNT), digest = 0;
    float *urgencies = feedback->history, *ages = urgencies + blocks;
    float *sent = feedback->message, *scores = sent + chosen_count(blocks) * BLOCK_COUNT;
    struct threshold threshold = find_threshold(urgencies, blocks);
    for (uint64_t i = 0, at = 0; i < blocks; i++, at += BLOCK_COUNT) {
        struct quads block;
        quads_load(&block, input + at, feedback->count - at);
        float expected = quads_mean_magnitude(&block);
        load_corrected(&block, feedback, input, at);
        ages[i] = ages[i] > 0 ? ages[i] + 1 : 1;
        if (take_if_chosen(&threshold, urgencies[i])) {
            quads_store(sent, &block, BLOCK_COUNT);
            sent += BLOCK_COUNT;
            block = (struct quads){0};
            ages[i] = 0;
            digest = scramble(digest + i + 1);
        }
        quads_store(feedback->residual + at, &block, feedback->count - at);
        scores[i] = sqrtf(sqrtf(expected + quads_mean_magnitude(&block)));
    }
    return digest;
}

static bool decode(const struct feedback *feedback, float *output, uint64_t key)
{
    (void)key;
    uint64_t blocks = divide_up(feedback->count, BLOCK_COUNT);
    float *urgencies = feedback->history, *ages = urgencies + blocks;
    const float *sent = feedback->message, *scores = sent + chosen_count(blocks) * BLOCK_COUNT;
    bool is_finite = true;
    for (uint64_t i = 0, at = 0; i < blocks; i++, at += BLOCK_COUNT) {
        struct quads block = {0};
        float size = scores[i];
        if (ages[i] == 0 && sent < scores) {
            quads_load(&block, sent, BLOCK_COUNT);
            sent += BLOCK_COUNT;
            size += quads_mean_magnitude(&block);
        }
        urgencies[i] = isfinite(size) ? scores[i] * (ages[i] + 1) : 0;
        if (!isfinite(size)) {
            fill_with_nan(&block);
            is_finite = false;
        }
        quads_store(output + at, &block, feedback->count - at);
    }
    return is_finite;
}

const struct feedback_method topk_method = {layout, encode, decode, .growth = 0};
