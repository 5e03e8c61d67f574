#include "common/sum/feedback/feedback.h"

#include <fenv.h>

#include "common/sum/feedback/method.h"

enum {
    USES_COUNTED = 1 << 24 /* an f32 holds every whole number up to this */
};

static const struct feedback_method *const methods[WIRE_COUNT] = {
    [WIRE_ONEBIT] = &onebit_method,
    [WIRE_TOPK] = &topk_method,
};

struct feedback_layout feedback_layout_of(enum wire_format wire, uint64_t count)
{
    if (!methods[wire])
        return (struct feedback_layout){count, 0};
    struct feedback_layout layout = methods[wire]->layout(divide_up(count, BLOCK_COUNT));
    layout.history_count++;
    return layout;
}

double feedback_noise_gain(enum wire_format wire, int roundings)
{
    return methods[wire] ? 1 + roundings * methods[wire]->growth : 1;
}

/* A history may come from a file, and hold anything. */
static uint32_t uses_of(const struct feedback *feedback)
{
    float uses = feedback->history[0];
    return uses >= 0 && uses < USES_COUNTED ? (uint32_t)uses : 0;
}

static struct feedback without_uses(struct feedback feedback)
{
    feedback.history++;
    return feedback;
}

/* Frameworks turn on flush-to-zero, perhaps on some ranks only. */
static femode_t enter_default_mode(void)
{
    femode_t callers_mode;
    fegetmode(&callers_mode);
    fesetmode(FE_DFL_MODE); /* NOLINT(performance-no-int-to-ptr) */
    return callers_mode;
}

uint32_t feedback_encode(const struct feedback *feedback, const float *input)
{
    femode_t callers_mode = enter_default_mode();
    feedback->history[0] = (float)((uses_of(feedback) + 1) % USES_COUNTED);
    uint64_t key = scramble(uses_of(feedback));
    const struct feedback own = without_uses(*feedback);
    uint64_t digest = methods[feedback->wire]->encode(&own, input, key);
    fesetmode(&callers_mode);
    return (uint32_t)(scramble(key ^ digest) % UINT32_MAX) + 1;
}

void feedback_decode(const struct feedback *feedback, float *output)
{
    femode_t callers_mode = enter_default_mode();
    const struct feedback own = without_uses(*feedback);
    if (!methods[feedback->wire]->decode(&own, output, scramble(uses_of(feedback))))
        memset(feedback->residual, 0, feedback->count * sizeof(float));
    fesetmode(&callers_mode);
}
