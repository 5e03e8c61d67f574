/* The optimizer's arithmetic, for C and CUDA alike. Whether to skip a step, and how much to clip,
 * is decided where the gradients are, so the host never waits for the norm. */
#pragma once

#include <float.h>
#include <math.h>

#include "worker/apps/bert/model/model.h"
#include "worker/apps/bert/model/random.h"

#define LOSS_SCALE_INITIAL 65536.0F
#define LOSS_SCALE_MAX 16777216.0F
#define LOSS_SCALE_GROWTH_STEPS 2000

/* The unit of the optimizer's work: part of one parameter. Sums over a parameter, or over all, add
 * up slices in a fixed order. */
struct slice {
    uint64_t offset;
    int32_t count;                /* a multiple of 8 */
    int32_t first_peer, end_peer; /* the slices of the same parameter */
    int32_t decays;
};

#define SLICE_MAX 16384

/* What a model keeps in the back end's memory between steps. */
struct step_state {
    struct bert_report report;
    double squares;        /* of the gradients in this step's parts so far */
    float gradient_factor; /* removes the loss scale, and clips */
    float first_correction, second_correction;
};

struct update_op {
    struct bert_update options;
    bool scales_loss;
    float *planes[BERT_PLANE_COUNT];
    void *working; /* the weights in the back end's precision; in fp32, the weights themselves */
    const struct slice *slices;
    int first_slice, end_slice; /* whole parameters */
    bool first_part, last_part; /* of the step */
    float *slice_sums;          /* scratch: two for each slice */
    struct step_state *step_state;
};

/* Not pow(), whose last bit may differ between ranks' libraries. */
PORTABLE double whole_power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        result *= exponent % 2 ? base : 1;
        base *= base;
    }
    return result;
}

PORTABLE void adapt_loss_scale(struct bert_optimizer_state *state, bool overflowed)
{
    if (overflowed) {
        state->loss_scale = fmaxf(state->loss_scale / 2, 1);
        state->clean_steps = 0;
    } else if (++state->clean_steps >= LOSS_SCALE_GROWTH_STEPS) {
        state->loss_scale = fminf(state->loss_scale * 2, LOSS_SCALE_MAX);
        state->clean_steps = 0;
    }
}

PORTABLE void begin_update(const struct update_op *op, double norm)
{
    struct step_state *step_state = op->step_state;
    struct bert_optimizer_state *state = &step_state->report.optimizer;
    double clip = op->options.clip_norm > 0 ? fmin(op->options.clip_norm / (norm + 1e-6), 1.0) : 1;
    state->updates++;
    step_state->gradient_factor = (float)(clip / state->loss_scale);
    step_state->first_correction = 1 / (1 - whole_power(op->options.beta1, state->updates));
    step_state->second_correction = 1 / (1 - whole_power(op->options.beta2, state->updates));
}

/* Fills in the step state, given the sum of the squares of this part's gradients. */
PORTABLE void update_decide(const struct update_op *op, double squares)
{
    struct step_state *step_state = op->step_state;
    struct bert_optimizer_state *state = &step_state->report.optimizer;
    step_state->squares = op->first_part ? squares : step_state->squares + squares;
    double norm = sqrt(step_state->squares) / state->loss_scale;
    bool finite = norm < INFINITY;

    step_state->report.gradient_norm = (float)norm;
    step_state->report.skipped = !finite;
    if (op->first_part && finite)
        begin_update(op, op->last_part ? norm : state->last_norm);
    if (op->last_part && finite)
        state->last_norm = (float)fmin(norm, (double)FLT_MAX);
    if (op->last_part && op->scales_loss)
        adapt_loss_scale(state, !finite);
}

/* The constants of one slice's update. */
struct adam {
    float gradient_factor, first_rate, second_rate;
    float first_correction, second_correction, epsilon, decay;
};

PORTABLE struct adam adam_for(const struct update_op *op, const struct slice *slice)
{
    struct adam adam;
    adam.gradient_factor = op->step_state->gradient_factor;
    adam.first_rate = (float)(1 - op->options.beta1);
    adam.second_rate = (float)(1 - op->options.beta2);
    adam.first_correction = op->step_state->first_correction;
    adam.second_correction = op->step_state->second_correction;
    adam.epsilon = (float)op->options.epsilon;
    adam.decay = slice->decays ? (float)op->options.weight_decay : 0.0F;
    return adam;
}

PORTABLE void adam_observe(const struct adam *adam, float gradient, float *first, float *second)
{
    gradient *= adam->gradient_factor;
    *first += adam->first_rate * (gradient - *first);
    *second += adam->second_rate * (gradient * gradient - *second);
}

/* AdamW subtracts this, times the learning rate. */
PORTABLE float adam_direction(const struct adam *adam, float weight, float first, float second)
{
    float spread = sqrtf(second * adam->second_correction) + adam->epsilon;
    return first * adam->first_correction / spread + adam->decay * weight;
}

/* LAMB also multiplies by the ratio of a parameter's norm to its direction's. As in its authors'
 * BERT code, parameters that do not decay are not adapted either. */
PORTABLE float lamb_rate(const struct update_op *op, const struct slice *slice,
                         double weight_squares, double direction_squares)
{
    bool adapts = slice->decays && weight_squares > 0 && direction_squares > 0;
    double trust = adapts ? sqrt(weight_squares / direction_squares) : 1;
    return (float)(op->options.learning_rate * trust);
}
