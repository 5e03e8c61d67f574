/* Operations that sum down columns: the gradients of biases and of embedding tables. A block has a
 * band of columns, and its warps take rows in turn. */
#include "worker/apps/bert/cuda/kernels/kernel.cuh"
#include "worker/apps/bert/model/ops/scalar.h"

namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BAND = 8 * WARP;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 4;

static_assert(BAND == THREADS, "each thread finishes one column");

DEVICE int first_column()
{
    return int(blockIdx.y) * BAND + lane_index() * 8;
}

DEVICE int finished_column()
{
    return int(blockIdx.y * BAND + threadIdx.x);
}

/* The sum over all warps, for this thread's finished_column(). */
DEVICE float sum_over_warps(const Eight &sums)
{
    __shared__ float4 shared[WARPS * BAND / 4];
    store<float>(shared, threadIdx.x * 8, sums);
    __syncthreads();
    float total = 0;
    EACH (warp, WARPS)
        total += reinterpret_cast<float *>(shared)[warp * BAND + threadIdx.x];
    return total;
}

/* Sums source.finish(source.start(index), ...) over rows. Starting only loads, so that two rows
 * are in flight before either is stored. */
template <typename Source>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    sum_columns(Source source, float *partials, int rows, int width)
{
    int column = first_column();
    int stride = int(gridDim.x) * WARPS;
    Eight sums = {};
    if (column < width) {
        Eight bias = source.bias(column);
        for (int row = int(blockIdx.x) * WARPS + warp_index(); row < rows; row += 2 * stride) {
            bool has_second = row + stride < rows;
            size_t first = size_t(row) * width + column;
            size_t second = first + (has_second ? size_t(stride) * width : 0);
            auto first_loaded = source.start(first);
            auto second_loaded = source.start(second);
            sums += source.finish(first_loaded, bias, first);
            if (has_second)
                sums += source.finish(second_loaded, bias, second);
        }
    }
    float total = sum_over_warps(sums);
    if (finished_column() < width)
        partials[size_t(blockIdx.x) * width + finished_column()] = total;
}

template <typename Source>
void run_columns(bert_backend *backend, const char *name, Source source, float *sums, int rows,
                 int width)
{
    cuda_backend *cuda = cuda_of(backend);
    uint64_t bands = divide_up(width, BAND);
    uint64_t resident = uint64_t(cuda->multiprocessors) * BLOCKS_PER_MULTIPROCESSOR;
    int groups = groups_that_fit(cuda, min_u64(resident / bands, divide_up(rows, WARPS)), width);
    run(backend, name, sum_columns<Source>, dim3(groups, bands), THREADS, source,
        static_cast<float *>(cuda->workspace), rows, width);
    add_partial_sums(backend, {{sums}, 1}, groups, width);
}

template <typename T> struct Matrix {
    const void *values;

    __device__ Eight bias(int /*column*/) const
    {
        return {};
    }
    __device__ Packed<T> start(size_t index) const
    {
        return fetch<T>(values, index);
    }
    __device__ Eight finish(const Packed<T> &loaded, const Eight & /*bias*/, size_t /*index*/) const
    {
        return widen(loaded);
    }
};

template <typename T>
void add_column_sums(bert_backend *backend, float *sums, const void *matrix, int rows, int width)
{
    run_columns(backend, "summing columns", Matrix<T>{matrix}, sums, rows, width);
}

template <typename T, activation FUNCTION> struct ActivationGradient {
    activation_op op;
    void *gradient;

    struct Loaded {
        Packed<T> input, gradient;
    };

    __device__ Eight bias(int column) const
    {
        return load<float>(op.bias, column);
    }
    __device__ Loaded start(size_t index) const
    {
        return {fetch<T>(op.input, index), fetch<T>(gradient, index)};
    }
    __device__ Eight finish(const Loaded &loaded, const Eight &bias, size_t index) const
    {
        Eight x = widen(loaded.input);
        Eight values = widen(loaded.gradient);
        x += bias;
        EACH (i, 8)
            values.at[i] *= FUNCTION == ACTIVATION_GELU        ? gelu_slope(x.at[i])
                            : FUNCTION == ACTIVATION_TANH_GELU ? tanh_gelu_slope(x.at[i])
                                                               : tanh_slope(x.at[i]);
        store<T>(gradient, index, values);
        return values;
    }
};

template <typename T>
void activation_backward(bert_backend *backend, const activation_op *op, void *gradient,
                         float *bias_gradient)
{
    if (op->function == ACTIVATION_GELU)
        run_columns(backend, "GELU's gradient",
                    ActivationGradient<T, ACTIVATION_GELU>{*op, gradient}, bias_gradient, op->rows,
                    op->width);
    else if (op->function == ACTIVATION_TANH_GELU)
        run_columns(backend, "GELU's gradient",
                    ActivationGradient<T, ACTIVATION_TANH_GELU>{*op, gradient}, bias_gradient,
                    op->rows, op->width);
    else
        run_columns(backend, "tanh's gradient",
                    ActivationGradient<T, ACTIVATION_TANH>{*op, gradient}, bias_gradient, op->rows,
                    op->width);
}

template <typename T>
__global__ void embed_backward_kernel(float *table, const void *gradient, grouping by, int width)
{
    int column = first_column();
    int end = by.starts[blockIdx.x + 1];
    Eight sums = {};
    if (column < width) {
#pragma unroll 8
        for (int i = by.starts[blockIdx.x] + warp_index(); i < end; i += WARPS)
            sums += load<T>(gradient, size_t(by.rows[i]) * width + column);
    }
    float total = sum_over_warps(sums);
    if (finished_column() < width)
        table[size_t(by.ids[blockIdx.x]) * width + finished_column()] += total;
}

template <typename T>
void embed_backward(bert_backend *backend, float *table_gradient, const void *gradient,
                    const grouping *by, int width)
{
    run(backend, "the embeddings' gradient", embed_backward_kernel<T>,
        dim3(by->count, divide_up(width, BAND)), THREADS, table_gradient, gradient, *by, width);
}

constexpr int FINISHING_WARPS = 16;

__global__ void add_partial_sums_kernel(Sums sums, const float *partials, int groups, int width)
{
    __shared__ float of_warps[FINISHING_WARPS][WARP];
    int column = int(blockIdx.x) * WARP + lane_index();
    float total = 0;
    if (column < width) {
#pragma unroll 8
        for (int group = warp_index(); group < groups; group += FINISHING_WARPS)
            total += partials[(size_t(group) * sums.count + blockIdx.y) * width + column];
    }
    of_warps[warp_index()][lane_index()] = total;
    __syncthreads();
    if (warp_index() > 0 || column >= width)
        return;
    for (int warp = 1; warp < FINISHING_WARPS; warp++)
        total += of_warps[warp][lane_index()];
    EACH (i, 3)
        if (i == int(blockIdx.y))
            sums.vectors[i][column] += total;
}

} // namespace

void add_partial_sums(bert_backend *backend, Sums sums, int groups, int width)
{
    run(backend, "adding partial sums", add_partial_sums_kernel,
        dim3(divide_up(width, WARP), sums.count), FINISHING_WARPS * WARP, sums,
        static_cast<const float *>(cuda_of(backend)->workspace), groups, width);
}

void cuda_install_columns(cuda_backend *cuda)
{
    with_type(cuda, [ops = &cuda->ops](auto type) {
        using T = decltype(type);
        ops->add_column_sums = add_column_sums<T>;
        ops->activation_backward = activation_backward<T>;
        ops->embed_backward = embed_backward<T>;
    });
}
