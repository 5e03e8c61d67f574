/* Attention in ordinary arithmetic, for fp32 and for heads that are not 64 wide. A warp owns a few
 * rows. When it compares, each lane has one row of the other side; when it mixes, some columns. */
#include "worker/apps/bert/cuda/attention/head.cuh"
#include "worker/apps/bert/model/ops/scalar.h"

namespace
{

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int ROWS = 4;
constexpr int MAX_HEAD_SIZE = 128;
constexpr int COLUMNS = MAX_HEAD_SIZE / WARP;

/* The odd pitch spreads a column over all banks. */
struct Tile {
    float at[WARP][MAX_HEAD_SIZE + 1];
};

struct Weights {
    float at[ROWS];
};

struct Rows {
    float at[ROWS][COLUMNS];
};

DEVICE int own_row(int row)
{
    return (int(blockIdx.x) * WARPS + warp_index()) * ROWS + row;
}

struct Block {
    Head head;
    int size;
    float scale;

    __device__ explicit Block(const attention_op &op)
        : head(op), size(op.head_size), scale(1 / sqrtf(float(size)))
    {
    }

    __device__ bool idle() const
    {
        return int(blockIdx.x) * WARPS * ROWS >= head.length;
    }

    /* Replaces both tiles. Rows past the end become zeros. */
    template <typename T>
    __device__ void fill(Tile (&tiles)[2], View<const T> a, View<const T> b, int first) const
    {
        __syncthreads();
#pragma unroll 1
        for (int row = warp_index(); row < WARP; row += WARPS) {
            bool inside = first + row < head.length;
#pragma unroll 1
            for (int column = lane_index(); column < size; column += WARP) {
                tiles[0].at[row][column] = inside ? float(a.row(first + row)[column]) : 0;
                tiles[1].at[row][column] = inside ? float(b.row(first + row)[column]) : 0;
            }
        }
        __syncthreads();
    }

    template <typename T> __device__ Weights compare(View<const T> own, const Tile &tile) const
    {
        Weights products = {};
#pragma unroll 2
        for (int column = 0; column < size; column++)
            EACH (row, ROWS)
                products.at[row] += float(own.row(head.clamped(own_row(row)))[column]) *
                                    tile.at[lane_index()][column];
        return products;
    }

    __device__ void mix(Rows &sums, const Weights &weights, const Tile &tile) const
    {
        __shared__ Weights all[WARPS][WARP];
        all[warp_index()][lane_index()] = weights;
        __syncwarp();
#pragma unroll 1
        for (int other = 0; other < WARP; other++) {
            EACH (i, COLUMNS) {
                int column = i * WARP + lane_index();
                if (column < size)
                    EACH (row, ROWS)
                        sums.at[row][i] +=
                            all[warp_index()][other].at[row] * tile.at[other][column];
            }
        }
        __syncwarp();
    }

    template <typename T> __device__ void put(View<T> to, const Rows &sums, float factor) const
    {
        EACH (row, ROWS)
            EACH (i, COLUMNS)
                if (own_row(row) < head.length && i * WARP + lane_index() < size)
                    to.row(own_row(row))[i * WARP + lane_index()] = T(sums.at[row][i] * factor);
    }
};

template <typename T> __global__ void attend(attention_op op)
{
    __shared__ Tile tiles[2];
    const Block block(op);
    const Head &head = block.head;
    if (block.idle())
        return;
    Rows output = {};
    Weights sums = {};
    Weights largest = {{FAR_BELOW, FAR_BELOW, FAR_BELOW, FAR_BELOW}};
    for (int first = 0; first < head.length; first += WARP) {
        int key = first + lane_index();
        block.fill(tiles, head.in_qkv<const T>(op.qkv, KEYS), head.in_qkv<const T>(op.qkv, VALUES),
                   first);
        Weights weights = block.compare(head.in_qkv<const T>(op.qkv, QUERIES), tiles[0]);
        EACH (row, ROWS) {
            float score = key < head.length ? weights.at[row] * block.scale : -INFINITY;
            float top = fmaxf(largest.at[row], warp_reduce(score, Max()));
            float fade = scalar_exp(largest.at[row] - top);
            float weight = scalar_exp(score - top);
            largest.at[row] = top;
            sums.at[row] = sums.at[row] * fade + weight;
            EACH (i, COLUMNS)
                output.at[row][i] *= fade;
            weights.at[row] =
                weight * dropout_factor(&op.dropout, head.dropout_key(op, own_row(row)), key);
        }
        block.mix(output, weights, tiles[1]);
    }
    EACH (row, ROWS) {
        float sum = warp_reduce(sums.at[row], Add());
        float share = 1 / sum;
        EACH (i, COLUMNS)
            output.at[row][i] *= share;
        if (lane_index() == 0 && own_row(row) < head.length)
            op.log_sums[head.first_statistic + own_row(row)] = largest.at[row] + logf(sum);
    }
    block.put(head.in_output<T>(op.output), output, 1);
}

template <typename T>
DEVICE QueryNote note_query(const attention_op &op, const Head &head, View<const T> gradients,
                            int row)
{
    int query = head.clamped(row);
    const T *output = head.in_output<const T>(op.output).row(query);
    float sum = 0;
#pragma unroll 1
    for (int column = lane_index(); column < op.head_size; column += WARP)
        sum += float(output[column]) * float(gradients.row(query)[column]);
    QueryNote note = {op.log_sums[head.first_statistic + query], warp_reduce(sum, Add()),
                      head.dropout_key(op, query)};
    if (lane_index() == 0 && row < head.length)
        reinterpret_cast<QueryNote *>(op.scratch)[head.first_statistic + row] = note;
    return note;
}

/* A score becomes its weight after dropout, and that weight's gradient becomes the score's. */
DEVICE void softmax_backward(float &score, float &slope, const attention_op &op, const Block &block,
                             const QueryNote &note, int key, bool inside)
{
    float weight = inside ? scalar_exp(score * block.scale - note.log_sum) : 0;
    score = weight * dropout_factor(&op.dropout, note.dropout_key, key);
    slope = score * slope - weight * note.expected;
}

template <typename T>
__global__ void queries_backward(attention_op op, const void *output_gradient, void *qkv_gradient)
{
    __shared__ Tile tiles[2];
    const Block block(op);
    const Head &head = block.head;
    if (block.idle())
        return;
    View<const T> gradients = head.in_output<const T>(output_gradient);
    QueryNote notes[ROWS];
    EACH (row, ROWS)
        notes[row] = note_query(op, head, gradients, own_row(row));
    Rows sums = {};
    for (int first = 0; first < head.length; first += WARP) {
        int key = first + lane_index();
        block.fill(tiles, head.in_qkv<const T>(op.qkv, KEYS), head.in_qkv<const T>(op.qkv, VALUES),
                   first);
        Weights scores = block.compare(head.in_qkv<const T>(op.qkv, QUERIES), tiles[0]);
        Weights slopes = block.compare(gradients, tiles[1]);
        EACH (row, ROWS)
            softmax_backward(scores.at[row], slopes.at[row], op, block, notes[row], key,
                             key < head.length);
        block.mix(sums, slopes, tiles[0]);
    }
    block.put(head.in_qkv<T>(qkv_gradient, QUERIES), sums, block.scale);
}

template <typename T>
__global__ void keys_backward(attention_op op, const void *output_gradient, void *qkv_gradient)
{
    __shared__ Tile tiles[2];
    const Block block(op);
    const Head &head = block.head;
    if (block.idle())
        return;
    const QueryNote *notes = reinterpret_cast<QueryNote *>(op.scratch) + head.first_statistic;
    Rows key_sums = {}, value_sums = {};
    for (int first = 0; first < head.length; first += WARP) {
        int query = first + lane_index();
        block.fill(tiles, head.in_qkv<const T>(op.qkv, QUERIES),
                   head.in_output<const T>(output_gradient), first);
        Weights weights = block.compare(head.in_qkv<const T>(op.qkv, KEYS), tiles[0]);
        Weights slopes = block.compare(head.in_qkv<const T>(op.qkv, VALUES), tiles[1]);
        EACH (row, ROWS)
            softmax_backward(weights.at[row], slopes.at[row], op, block, notes[head.clamped(query)],
                             own_row(row), query < head.length);
        block.mix(key_sums, slopes, tiles[0]);
        block.mix(value_sums, weights, tiles[1]);
    }
    block.put(head.in_qkv<T>(qkv_gradient, KEYS), key_sums, block.scale);
    block.put(head.in_qkv<T>(qkv_gradient, VALUES), value_sums, 1);
}

template <typename Kernel, typename... Arguments>
void run_heads(bert_backend *backend, Kernel kernel, const attention_op *op, Arguments... arguments)
{
    if (op->head_size <= MAX_HEAD_SIZE)
        run(backend, "attention", kernel, attention_grid(op, WARPS * ROWS), THREADS, *op,
            arguments...);
    else
        cuda_fail(cuda_of(backend), "attention heads are %d wide, but on a GPU at most %d can be",
                  op->head_size, MAX_HEAD_SIZE);
}

template <typename T> void attention(bert_backend *backend, const attention_op *op)
{
    run_heads(backend, attend<T>, op);
}

template <typename T>
void attention_backward(bert_backend *backend, const attention_op *op, const void *output_gradient,
                        void *qkv_gradient)
{
    run_heads(backend, queries_backward<T>, op, output_gradient, qkv_gradient);
    run_heads(backend, keys_backward<T>, op, output_gradient, qkv_gradient);
}

} // namespace

void plain_attention(bert_backend *backend, const attention_op *op)
{
    with_type(cuda_of(backend), [=](auto type) { attention<decltype(type)>(backend, op); });
}

void plain_attention_backward(bert_backend *backend, const attention_op *op,
                              const void *output_gradient, void *qkv_gradient)
{
    with_type(cuda_of(backend), [=](auto type) {
        attention_backward<decltype(type)>(backend, op, output_gradient, qkv_gradient);
    });
}
