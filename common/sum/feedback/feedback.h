/* Error feedback, the layer above the codecs. Each rank turns its tensor plus its residual into a
 * message, and keeps what that leaves out as its next residual. The messages are summed like any
 * tensor, in the format's codec, and each rank turns their sum back into a tensor.
 *
 * The history is what ranks must know alike to read each other's messages. It follows from the
 * sums alone. It and the residual start as zeros. All memory is the caller's; any thread may call,
 * and the bits are the same on every CPU. */
#pragma once

#include "common/sum/feedback/arrays.h"

struct feedback_layout feedback_layout_of(enum wire_format wire, uint64_t count);

static inline bool wire_has_feedback(enum wire_format wire)
{
    return feedback_layout_of(wire, 0).history_count > 0;
}

/* About how many times as large a decoded sum is as the exact one, from noise that has no bias.
 * `roundings` counts the levels at which it was put into the format: ranks, machines and servers.
 */
double feedback_noise_gain(enum wire_format wire, int roundings);

/* Returns a digest of the history, which is never 0, as the use count of the message's sum. Ranks
 * whose histories differ thus fail to sum, and a run that resumes rounds as it would have. */
uint32_t feedback_encode(const struct feedback *feedback, const float *input);

/* Once the message holds the sum or the mean. If any rank's input was not finite, the output is not
 * either, and the residual starts again from zero. */
void feedback_decode(const struct feedback *feedback, float *output);
