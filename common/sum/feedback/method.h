/* What a format with error feedback consists of. */
#pragma once

#include <math.h>

#include "common/base/util.h"
#include "common/sum/feedback/arrays.h"
#include "common/sum/quads.h"
#include "common/sum/scramble.h"

struct feedback_method {
    /* Of a tensor of so many blocks. A history's first number, which counts the tensor's uses, is
     * not the method's, and is left out here and in the calls below. */
    struct feedback_layout (*layout)(uint64_t blocks);

    /* `key` is new for each use. Returns a digest of whatever else ranks must know alike. */
    uint64_t (*encode)(const struct feedback *feedback, const float *input, uint64_t key);

    /* Returns whether the output is finite. */
    bool (*decode)(const struct feedback *feedback, float *output, uint64_t key);

    double growth; /* of a sum's size, by the noise of each rounding */
};

extern const struct feedback_method onebit_method, topk_method;

/* The input plus the residual, in the block that starts at element `at`. */
static inline void load_corrected(struct quads *block, const struct feedback *feedback,
                                  const float *input, uint64_t at)
{
    struct quads residual;
    quads_load(block, input + at, feedback->count - at);
    quads_load(&residual, feedback->residual + at, feedback->count - at);
    EACH_QUAD (q)
        block->at[q] += residual.at[q];
}

/* The one canonical NaN, where arithmetic would give each CPU's own. */
static inline void fill_with_nan(struct quads *block)
{
    EACH_QUAD (q)
        block->at[q] = (quad){NAN, NAN, NAN, NAN};
}
