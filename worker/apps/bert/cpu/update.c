/* The gradient norm, AdamW and LAMB. */
#include "worker/apps/bert/cpu/operations.h"

void cpu_plan_update(struct bert_backend *backend, const struct update_op *op)
{
    (void)backend;
    double squares = 0;
    for (int i = op->first_slice; i < op->end_slice; i++) {
        const float *gradients = op->planes[BERT_GRADIENTS] + op->slices[i].offset;
        squares += row_dot(gradients, gradients, op->slices[i].count);
    }
    update_decide(op, squares);
}

VECTORISED static void observe(const struct update_op *op, const struct slice *slice)
{
    const struct adam adam = adam_for(op, slice);
    const float *gradients = op->planes[BERT_GRADIENTS] + slice->offset;
    float *first = op->planes[BERT_FIRST_MOMENTS] + slice->offset;
    float *second = op->planes[BERT_SECOND_MOMENTS] + slice->offset;
    for (int i = 0; i < slice->count; i++)
        adam_observe(&adam, gradients[i], &first[i], &second[i]);
}

VECTORISED static void find_direction(const struct update_op *op, const struct slice *slice,
                                      float *direction)
{
    const struct adam adam = adam_for(op, slice);
    const float *weights = op->planes[BERT_WEIGHTS] + slice->offset;
    const float *first = op->planes[BERT_FIRST_MOMENTS] + slice->offset;
    const float *second = op->planes[BERT_SECOND_MOMENTS] + slice->offset;
    for (int i = 0; i < slice->count; i++)
        direction[i] = adam_direction(&adam, weights[i], first[i], second[i]);
}

static void descend(const struct update_op *op, const struct slice *slice, float rate)
{
    float direction[SLICE_MAX];
    find_direction(op, slice, direction);
    row_scale(direction, -rate, slice->count);
    row_add(op->planes[BERT_WEIGHTS] + slice->offset, direction, slice->count);
}

/* In one pass, so that the arithmetic hides behind the traffic to memory. */
VECTORISED static void adamw(const struct update_op *op, const struct slice *slice)
{
    const struct adam adam = adam_for(op, slice);
    const float rate = (float)op->options.learning_rate;
    const float *gradients = op->planes[BERT_GRADIENTS] + slice->offset;
    float *weights = op->planes[BERT_WEIGHTS] + slice->offset;
    float *first = op->planes[BERT_FIRST_MOMENTS] + slice->offset;
    float *second = op->planes[BERT_SECOND_MOMENTS] + slice->offset;
#pragma omp simd
    for (int i = 0; i < slice->count; i++) {
        adam_observe(&adam, gradients[i], &first[i], &second[i]);
        weights[i] -= rate * adam_direction(&adam, weights[i], first[i], second[i]);
    }
}

static void lamb(const struct update_op *op, const struct slice *first, const struct slice *end)
{
    double weight_squares = 0;
    double direction_squares = 0;
    for (const struct slice *slice = first; slice < end; slice++) {
        const float *weights = op->planes[BERT_WEIGHTS] + slice->offset;
        float direction[SLICE_MAX];
        observe(op, slice);
        find_direction(op, slice, direction);
        weight_squares += row_dot(weights, weights, slice->count);
        direction_squares += row_dot(direction, direction, slice->count);
    }
    for (const struct slice *slice = first; slice < end; slice++)
        descend(op, slice, lamb_rate(op, slice, weight_squares, direction_squares));
}

void cpu_update(struct bert_backend *backend, const struct update_op *op)
{
    (void)backend;
    if (op->step_state->report.skipped)
        return;
    if (op->options.optimizer == BERT_LAMB) {
        for (int i = op->first_slice; i < op->end_slice; i = op->slices[i].end_peer)
            lamb(op, &op->slices[i], &op->slices[op->slices[i].end_peer]);
    } else {
        for (int i = op->first_slice; i < op->end_slice; i++)
            adamw(op, &op->slices[i]);
    }
}
