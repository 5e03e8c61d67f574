/* The gradient norm, AdamW and LAMB. A block has one slice. */
#include "worker/apps/bert/cuda/kernels/kernel.cuh"

namespace
{

constexpr int THREADS = 256;

DEVICE int slice_index(const update_op &op)
{
    return op.first_slice + int(blockIdx.x);
}

template <typename Body> DEVICE void each_eight(const slice &part, Body body)
{
    for (int i = int(threadIdx.x) * 8; i < part.count; i += THREADS * 8)
        body(part.offset + i);
}

DEVICE float sum_of_squares(const Eight &values)
{
    float sum = 0;
    EACH (i, 8)
        sum += values.at[i] * values.at[i];
    return sum;
}

/* The total of one of the two sums of each slice in a range. */
DEVICE double add_slices(const update_op &op, int first, int end, int which)
{
    double sum = 0;
    for (int i = first + int(threadIdx.x); i < end; i += THREADS)
        sum += op.slice_sums[2 * i + which];
    return block_reduce(sum, Add());
}

__global__ void square_gradients(update_op op)
{
    float squares = 0;
    each_eight(op.slices[slice_index(op)], [&](size_t index) {
        squares += sum_of_squares(load<float>(op.planes[BERT_GRADIENTS], index));
    });
    squares = block_reduce(squares, Add());
    if (threadIdx.x == 0)
        op.slice_sums[2 * slice_index(op)] = squares;
}

__global__ void decide(update_op op)
{
    double squares = add_slices(op, op.first_slice, op.end_slice, 0);
    if (threadIdx.x == 0)
        update_decide(&op, squares);
}

void plan_update(bert_backend *backend, const update_op *op)
{
    run(backend, "the gradient norm", square_gradients, op->end_slice - op->first_slice, THREADS,
        *op);
    run(backend, "planning the update", decide, 1, THREADS, *op);
}

struct Step {
    Eight weights, direction;
};

/* With OBSERVE, the moments first take in the gradient. */
template <bool OBSERVE> DEVICE Step find_step(const update_op &op, const adam &rule, size_t index)
{
    Step step = {load<float>(op.planes[BERT_WEIGHTS], index), {}};
    Eight first = load<float>(op.planes[BERT_FIRST_MOMENTS], index);
    Eight second = load<float>(op.planes[BERT_SECOND_MOMENTS], index);
    if (OBSERVE) {
        Eight gradients = load<float>(op.planes[BERT_GRADIENTS], index);
        EACH (i, 8)
            adam_observe(&rule, gradients.at[i], &first.at[i], &second.at[i]);
        store<float>(op.planes[BERT_FIRST_MOMENTS], index, first);
        store<float>(op.planes[BERT_SECOND_MOMENTS], index, second);
    }
    EACH (i, 8)
        step.direction.at[i] = adam_direction(&rule, step.weights.at[i], first.at[i], second.at[i]);
    return step;
}

__global__ void measure_for_lamb(update_op op)
{
    if (op.step_state->report.skipped)
        return;
    const slice part = op.slices[slice_index(op)];
    const adam rule = adam_for(&op, &part);
    float2 squares = {0, 0};
    each_eight(part, [&](size_t index) {
        Step step = find_step<true>(op, rule, index);
        squares.x += sum_of_squares(step.weights);
        squares.y += sum_of_squares(step.direction);
    });
    squares = block_reduce(squares, Add());
    if (threadIdx.x == 0)
        reinterpret_cast<float2 *>(op.slice_sums)[slice_index(op)] = squares;
}

template <typename T, bert_optimizer OPTIMIZER> __global__ void descend(update_op op)
{
    if (op.step_state->report.skipped)
        return;
    const slice part = op.slices[slice_index(op)];
    const adam rule = adam_for(&op, &part);
    auto rate = float(op.options.learning_rate);
    if (OPTIMIZER == BERT_LAMB) {
        double weight_squares = add_slices(op, part.first_peer, part.end_peer, 0);
        double direction_squares = add_slices(op, part.first_peer, part.end_peer, 1);
        rate = lamb_rate(&op, &part, weight_squares, direction_squares);
    }
    each_eight(part, [&](size_t index) {
        Step step = find_step<OPTIMIZER == BERT_ADAMW>(op, rule, index);
        EACH (i, 8)
            step.weights.at[i] -= rate * step.direction.at[i];
        store<float>(op.planes[BERT_WEIGHTS], index, step.weights);
        if (!std::is_same_v<T, float>)
            store<T>(op.working, index, step.weights);
    });
}

template <typename T> void update(bert_backend *backend, const update_op *op)
{
    int slices = op->end_slice - op->first_slice;
    if (op->options.optimizer == BERT_LAMB) {
        run(backend, "LAMB's norms", measure_for_lamb, slices, THREADS, *op);
        run(backend, "LAMB", descend<T, BERT_LAMB>, slices, THREADS, *op);
    } else {
        run(backend, "AdamW", descend<T, BERT_ADAMW>, slices, THREADS, *op);
    }
}

} // namespace

void cuda_install_update(cuda_backend *cuda)
{
    cuda->ops.plan_update = plan_update;
    with_type(cuda, [ops = &cuda->ops](auto type) { ops->update = update<decltype(type)>; });
}
