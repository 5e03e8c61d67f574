/* Layer norm, fused with the bias, dropout and residual before it. A block holds one row in its
 * registers, so each matrix crosses memory once. */
#include "worker/apps/bert/cuda/kernels/kernel.cuh"

namespace
{

constexpr int MAX_THREADS = BERT_MAX_HIDDEN_SIZE / 8;

int threads_for(int width)
{
    return int(round_up(width / 8, WARP));
}

/* The input as the backward pass will find it: rounded to T. */
template <typename T> DEVICE Eight merged_input(const norm_op &op, int row, int column)
{
    size_t index = size_t(row) * op.width + column;
    Packed<T> input = fetch<T>(op.input, index);
    if (!op.residual)
        return widen(input);
    Eight residual = load<T>(op.residual, index);
    Eight values = load<float>(op.input_bias, column);
    values += widen(input);
    drop(values, op.dropout, row, column);
    values += residual;
    return widen(store<T>(op.input, index, values));
}

template <typename T> __global__ void __launch_bounds__(MAX_THREADS) norm_kernel(norm_op op)
{
    int row = int(blockIdx.x);
    int column = int(threadIdx.x) * 8;
    bool active = column < op.width;
    Eight values = active ? merged_input<T>(op, row, column) : Eight{};

    float sum = 0;
    EACH (i, 8)
        sum += values.at[i];
    float mean = block_reduce(sum, Add()) / float(op.width);
    float squares = 0;
    EACH (i, 8) {
        values.at[i] -= mean;
        squares += values.at[i] * values.at[i];
    }
    float scale = rsqrtf(block_reduce(active ? squares : 0, Add()) / float(op.width) + op.epsilon);
    if (!active)
        return;

    Eight gain = load<float>(op.gain, column);
    Eight bias = load<float>(op.bias, column);
    EACH (i, 8)
        values.at[i] = values.at[i] * scale * gain.at[i] + bias.at[i];
    store<T>(op.output, size_t(row) * op.width + column, values);
    if (column == 0)
        reinterpret_cast<float2 *>(op.statistics)[row] = {mean, scale};
}

template <typename T> void norm_forward(bert_backend *backend, const norm_op *op)
{
    run(backend, "layer norm", norm_kernel<T>, op->rows, threads_for(op->width), *op);
}

template <typename T> struct Row {
    Packed<T> input, gradient;
    float2 statistics;
};

/* Zeros outside the matrix, which add nothing to any sum. */
template <typename T>
DEVICE Row<T> fetch_row(const norm_op &op, const norm_gradients &gradients, int row, int column)
{
    if (row >= op.rows || column >= op.width)
        return {};
    size_t index = size_t(row) * op.width + column;
    return {fetch<T>(op.input, index), fetch<T>(gradients.hidden, index),
            reinterpret_cast<const float2 *>(op.statistics)[row]};
}

template <typename T>
DEVICE Eight input_gradient(const Row<T> &row, const Eight &gain, float per_column,
                            Eight &gain_sums, Eight &bias_sums)
{
    Eight normal = widen(row.input);
    Eight gradient = widen(row.gradient);
    float scale = row.statistics.y;
    float2 sums = {0, 0};
    bias_sums += gradient;
    EACH (i, 8) {
        normal.at[i] = (normal.at[i] - row.statistics.x) * scale;
        gain_sums.at[i] += gradient.at[i] * normal.at[i];
        gradient.at[i] *= gain.at[i];
        sums.x += gradient.at[i];
        sums.y += gradient.at[i] * normal.at[i];
    }
    sums = block_reduce(sums, Add());
    float shift = sums.x * per_column;
    float slope = sums.y * per_column;
    EACH (i, 8)
        gradient.at[i] = (gradient.at[i] - shift - normal.at[i] * slope) * scale;
    return gradient;
}

/* Blocks take rows in turn, fetching one ahead, and keep the parameters' gradients in registers. */
template <typename T>
__global__ void __launch_bounds__(MAX_THREADS)
    norm_backward_kernel(norm_op op, norm_gradients gradients, float *partials)
{
    int column = int(threadIdx.x) * 8;
    bool active = column < op.width;
    float per_column = 1 / float(op.width);
    Eight gain = active ? load<float>(op.gain, column) : Eight{};
    Eight gain_sums = {}, bias_sums = {}, input_bias_sums = {};
    Row<T> next = fetch_row<T>(op, gradients, int(blockIdx.x), column);
    for (int row = int(blockIdx.x); row < op.rows; row += int(gridDim.x)) {
        Row<T> current = next;
        next = fetch_row<T>(op, gradients, row + int(gridDim.x), column);
        Eight gradient = input_gradient(current, gain, per_column, gain_sums, bias_sums);
        size_t index = size_t(row) * op.width + column;
        if (active)
            store<T>(gradients.hidden, index, gradient);
        if (active && op.residual) {
            drop(gradient, op.dropout, row, column);
            store<T>(gradients.input, index, gradient);
            input_bias_sums += gradient;
        }
    }
    if (!active)
        return;
    size_t first = size_t(blockIdx.x) * (op.residual ? 3 : 2) * op.width + column;
    store<float>(partials, first, gain_sums);
    store<float>(partials, first + op.width, bias_sums);
    if (op.residual)
        store<float>(partials, first + 2 * size_t(op.width), input_bias_sums);
}

template <typename T>
void norm_backward(bert_backend *backend, const norm_op *op, const norm_gradients *gradients)
{
    cuda_backend *cuda = cuda_of(backend);
    int threads = threads_for(op->width);
    uint64_t resident = uint64_t(cuda->multiprocessors) * (MAX_THREADS / threads);
    int groups = groups_that_fit(cuda, min_u64(resident, op->rows), 3 * uint64_t(op->width));
    run(backend, "layer norm's gradient", norm_backward_kernel<T>, groups, threads, *op, *gradients,
        static_cast<float *>(cuda->workspace));
    Sums sums = {{gradients->gain, gradients->bias, gradients->input_bias}, op->residual ? 3 : 2};
    add_partial_sums(backend, sums, groups, op->width);
}

} // namespace

void cuda_install_norm(cuda_backend *cuda)
{
    with_type(cuda, [ops = &cuda->ops](auto type) {
        ops->norm = norm_forward<decltype(type)>;
        ops->norm_backward = norm_backward<decltype(type)>;
    });
}
