#include "worker/apps/bert/train/schedule.h"

#include <math.h>

/* From 0 to pi/2. Not cos(), whose last bit may differ between ranks' libraries. */
static double cosine(double angle)
{
    double sum = 1;
    for (int power = 24; power > 0; power -= 2)
        sum = 1 - sum * angle * angle / (power * (power - 1));
    return sum;
}

/* Neither the first step nor the last has a rate of zero. */
static double share_of_peak(const struct train_options *options, int64_t step)
{
    if (step < options->warmup_steps)
        return (double)(step + 1) / (double)options->warmup_steps;
    if (options->schedule == SCHEDULE_CONSTANT)
        return 1;
    double left =
        (double)(options->steps - step) / (double)(options->steps - options->warmup_steps);
    if (options->schedule == SCHEDULE_LINEAR)
        return left;
    double root = cosine((1 - left) * M_PI_2);
    return root * root;
}

struct bert_update schedule_update(const struct train_options *options, int64_t step)
{
    return (struct bert_update){
        .optimizer = options->optimizer,
        .learning_rate = options->learning_rate * share_of_peak(options, step),
        .beta1 = 0.9,
        .beta2 = 0.999,
        .epsilon = 1e-6,
        .weight_decay = options->weight_decay,
        .clip_norm = options->clip_norm,
        .freezes_next_sentence = options->no_next_sentence,
    };
}
