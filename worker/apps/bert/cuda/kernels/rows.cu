/* Operations in which each thread has eight values of one row to itself. */
#include "worker/apps/bert/cuda/kernels/kernel.cuh"
#include "worker/apps/bert/model/ops/scalar.h"

namespace
{

constexpr int THREADS = 256;

/* Runs body(row, column, index) for every eighth value. */
template <typename Body> __global__ void each_eight(Body body, int rows, int width)
{
    int row = int(blockIdx.x * blockDim.y + threadIdx.y);
    int column = int(blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (row < rows && column < width)
        body(row, column, size_t(row) * width + column);
}

template <typename Body>
void run_rows(bert_backend *backend, const char *name, int rows, int width, Body body)
{
    unsigned across = width % (8 * THREADS) == 0 ? THREADS : WARP;
    dim3 block(across, THREADS / across);
    dim3 grid(divide_up(rows, block.y), divide_up(width / 8, block.x));
    cuda_backend *cuda = cuda_of(backend);
    cuda_note(cuda, launch(each_eight<Body>, grid, block, 0, cuda->stream, body, rows, width),
              name);
}

template <typename T> __global__ void narrow_kernel(void *to, const float *from, uint64_t count)
{
    size_t index = (size_t(blockIdx.x) * THREADS + threadIdx.x) * 8;
    if (index < count)
        store<T>(to, index, load<float>(from, index));
}

template <typename T>
void narrow(bert_backend *backend, void *to, const float *from, uint64_t count)
{
    if (to != from)
        run(backend, "rounding weights", narrow_kernel<T>, divide_up(count, 8 * THREADS), THREADS,
            to, from, count);
}

template <typename T> struct Pick {
    void *picked;
    const void *all;
    const int32_t *indices;
    size_t width;

    __device__ void operator()(int row, int column, size_t index) const
    {
        store<T>(picked, index, load<T>(all, indices[row] * width + column));
    }
};

template <typename T>
void pick_rows(bert_backend *backend, void *picked, const void *all, const int32_t *indices,
               int rows, int width)
{
    run_rows(backend, "picking rows", rows, width, Pick<T>{picked, all, indices, size_t(width)});
}

template <typename T> struct PutBack {
    const void *picked;
    void *all;
    const int32_t *indices;
    size_t width;

    __device__ void operator()(int row, int column, size_t index) const
    {
        size_t place = indices[row] * width + column;
        Eight sums = load<T>(all, place);
        sums += load<T>(picked, index);
        store<T>(all, place, sums);
    }
};

template <typename T>
void pick_rows_backward(bert_backend *backend, const void *picked, void *all,
                        const int32_t *indices, int rows, int width)
{
    run_rows(backend, "putting rows back", rows, width,
             PutBack<T>{picked, all, indices, size_t(width)});
}

template <typename T> struct Embed {
    embed_op op;

    __device__ void operator()(int row, int column, size_t index) const
    {
        Eight sums = {};
        EACH (table, TABLE_COUNT)
            sums += load<float>(op.tables[table], size_t(op.ids[table][row]) * op.width + column);
        store<T>(op.output, index, sums);
    }
};

template <typename T> void embed(bert_backend *backend, const embed_op *op)
{
    run_rows(backend, "embedding", op->rows, op->width, Embed<T>{*op});
}

template <typename T> struct Drop {
    void *matrix;
    struct dropout dropout;

    __device__ void operator()(int row, int column, size_t index) const
    {
        Eight values = load<T>(matrix, index);
        drop(values, dropout, row, column);
        store<T>(matrix, index, values);
    }
};

template <typename T>
void apply_dropout(bert_backend *backend, void *matrix, const struct dropout *dropout, int rows,
                   int width)
{
    run_rows(backend, "dropout", rows, width, Drop<T>{matrix, *dropout});
}

template <typename T, activation FUNCTION> struct Activate {
    activation_op op;

    __device__ void operator()(int /*row*/, int column, size_t index) const
    {
        Eight values = load<T>(op.input, index);
        values += load<float>(op.bias, column);
        EACH (i, 8)
            values.at[i] = FUNCTION == ACTIVATION_GELU        ? gelu(values.at[i])
                           : FUNCTION == ACTIVATION_TANH_GELU ? tanh_gelu(values.at[i])
                                                              : tanhf(values.at[i]);
        store<T>(op.output, index, values);
    }
};

template <typename T> void activate(bert_backend *backend, const activation_op *op)
{
    if (op->function == ACTIVATION_GELU)
        run_rows(backend, "GELU", op->rows, op->width, Activate<T, ACTIVATION_GELU>{*op});
    else if (op->function == ACTIVATION_TANH_GELU)
        run_rows(backend, "GELU", op->rows, op->width, Activate<T, ACTIVATION_TANH_GELU>{*op});
    else
        run_rows(backend, "tanh", op->rows, op->width, Activate<T, ACTIVATION_TANH>{*op});
}

} // namespace

void cuda_install_rows(cuda_backend *cuda)
{
    with_type(cuda, [ops = &cuda->ops](auto type) {
        using T = decltype(type);
        ops->narrow = narrow<T>;
        ops->pick_rows = pick_rows<T>;
        ops->pick_rows_backward = pick_rows_backward<T>;
        ops->embed = embed<T>;
        ops->dropout = apply_dropout<T>;
        ops->activation = activate<T>;
    });
}
