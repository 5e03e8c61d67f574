/* What the two implementations of attention share. Their blocks are numbered (rows, head,
 * sequence). A block owns some rows of one head, and streams past all rows of the other side:
 * queries past keys, or for the keys' gradients the other way round. So each output has one writer,
 * and no square of probabilities reaches memory. */
#pragma once

#include "worker/apps/bert/cuda/kernels/kernel.cuh"

/* One head's columns of one sequence's rows. */
template <typename T> struct View {
    T *first;
    int stride;

    /* One sequence is small enough for 32-bit arithmetic. */
    __device__ T *row(int index) const
    {
        return first + unsigned(index * stride);
    }
};

enum Part {
    QUERIES,
    KEYS,
    VALUES
};

struct Head {
    int first_token, length;
    int hidden, column;
    size_t first_statistic; /* in arrays of [heads, tokens] */

    __device__ explicit Head(const attention_op &op)
        : first_token(op.offsets[blockIdx.z]), length(op.offsets[blockIdx.z + 1] - first_token),
          hidden(op.heads * op.head_size), column(int(blockIdx.y) * op.head_size),
          first_statistic(size_t(blockIdx.y) * op.tokens + first_token)
    {
    }

    template <typename T, typename Void> __device__ View<T> in_qkv(Void *qkv, Part part) const
    {
        return {static_cast<T *>(qkv) + (size_t(first_token) * 3 + part) * hidden + column,
                3 * hidden};
    }

    template <typename T, typename Void> __device__ View<T> in_output(Void *output) const
    {
        return {static_cast<T *>(output) + size_t(first_token) * hidden + column, hidden};
    }

    /* A row past the end stands for the last one; its results are not stored. */
    __device__ int clamped(int row) const
    {
        return row < length ? row : length - 1;
    }

    __device__ uint32_t dropout_key(const attention_op &op, int query) const
    {
        return dropout_row_key(&op.dropout, first_token + clamped(query), int(blockIdx.y));
    }
};

/* What the queries' backward kernel leaves in the scratch for the keys'. All zeros, with a zero
 * query and output gradient, make a row that adds nothing. */
struct alignas(16) QueryNote {
    float log_sum;
    float expected; /* the output's gradient times the output */
    uint32_t dropout_key;
};

static inline dim3 attention_grid(const attention_op *op, int rows_each)
{
    return dim3(divide_up(op->longest, rows_each), op->heads, op->sequences);
}

/* For any type and head size, without tensor cores. */
void plain_attention(bert_backend *backend, const attention_op *op);
void plain_attention_backward(bert_backend *backend, const attention_op *op,
                              const void *output_gradient, void *qkv_gradient);
