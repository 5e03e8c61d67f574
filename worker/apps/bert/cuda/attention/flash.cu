/* Attention on tensor cores, for 16-bit types and heads of 64, after Dao's FlashAttention-2.
 * Exponentials are in base 2, and constant factors wait until a row is stored. */
#include "worker/apps/bert/cuda/attention/tiles.cuh"

namespace
{

constexpr float SCORE_SCALE = 0.125F; /* 1 / sqrt(HEAD_SIZE) */
constexpr float LOG2_E = 1.44269504F;
constexpr float EXPONENT_SCALE = SCORE_SCALE * LOG2_E;

/* The backward kernels hold twice as many strips, so they take a tile in pieces. */
constexpr int PIECE = 32;

template <int COUNT> DEVICE void hide_past_end(Strip<COUNT> &scores, int first_key, int length)
{
    if (first_key + COUNT <= length)
        return;
    EACH (n, COUNT / 8)
        EACH (i, 4)
            if (first_key + column_of(n, i) >= length)
                scores.at[n][i] = -INFINITY;
}

/* Zeroes the dropped values of a strip whose rows are queries. */
template <int COUNT>
DEVICE void drop_keys(Strip<COUNT> &strip, const struct dropout &dropout, const uint32_t (&keys)[2],
                      int first_key)
{
    EACH (n, COUNT / 16) {
        EACH (i, 4) {
            uint32_t draw = dropout_draw(keys[i / 2], first_key + column_of(2 * n, i));
            EACH (second, 2)
                if (!dropout_draw_keeps(&dropout, draw, second))
                    strip.at[2 * n + second][i] = 0;
        }
    }
}

/* A softmax over the keys so far, for a thread's two rows. */
struct Softmax {
    float largest[2] = {FAR_BELOW, FAR_BELOW}; /* as an exponent */
    float sums[2] = {0, 0};                    /* of this thread's columns */

    /* Turns scores into weights, and rescales the output so far to match them. */
    __device__ __forceinline__ void extend(Strip<TILE_ROWS> &scores, Strip<HEAD_SIZE> &output)
    {
        EACH (half, 2) {
            float top = FAR_BELOW;
            EACH (n, TILE_ROWS / 8)
                top = fmaxf(top, fmaxf(scores.at[n][2 * half], scores.at[n][2 * half + 1]));
            top = fmaxf(largest[half], warp_reduce<4>(top, Max()) * EXPONENT_SCALE);
            float fade = fast_exp2(largest[half] - top);
            largest[half] = top;
            sums[half] *= fade;
            EACH (n, TILE_ROWS / 8) {
                EACH (i, 2) {
                    float &value = scores.at[n][2 * half + i];
                    value = fast_exp2(value * EXPONENT_SCALE - top);
                    sums[half] += value;
                    output.at[n][2 * half + i] *= fade;
                }
            }
        }
    }
};

struct KeyStage {
    Tile keys, values;
};

template <typename T>
DEVICE void start_keys(KeyStage &stage, const attention_op &op, const Head &head, int first)
{
    start_tile(stage.keys, head.in_qkv<const T>(op.qkv, KEYS), first, head.length);
    start_tile(stage.values, head.in_qkv<const T>(op.qkv, VALUES), first, head.length);
}

template <typename T> __global__ void __launch_bounds__(TILE_THREADS, 4) attend(attention_op op)
{
    __shared__ KeyStage stages[2];
    const Head head(op);
    if (block_is_idle<T>(head))
        return;
    auto start = [&](int stage, int first) { start_keys<T>(stages[stage], op, head, first); };
    start_own(stages[1].keys, head.in_qkv<const T>(op.qkv, QUERIES), head);
    start(0, 0);
    const uint32_t keys[2] = {head.dropout_key(op, own_row(0)), head.dropout_key(op, own_row(1))};
    finish_copies();
    const OwnRows queries = load_own(stages[1].keys);

    Softmax softmax;
    Strip<HEAD_SIZE> output = {};
    stream_tiles(head.length, start, [&](int stage, int first) {
        Strip<TILE_ROWS> weights = compare<T, TILE_ROWS>(queries, stages[stage].keys, 0);
        hide_past_end(weights, first, head.length);
        softmax.extend(weights, output);
        drop_keys(weights, op.dropout, keys, first);
        mix<T>(output, weights, stages[stage].values, 0);
    });

    float factors[2];
    EACH (half, 2) {
        float sum = warp_reduce<4>(softmax.sums[half], Add());
        factors[half] = op.dropout.scale / sum;
        if (lane_index() % 4 == 0 && own_row(half) < head.length)
            op.log_sums[head.first_statistic + own_row(half)] =
                softmax.largest[half] * (1 / LOG2_E) + logf(sum);
    }
    store_own(head.in_output<T>(op.output), head.length, output, {factors[0], factors[1]},
              stages[0].keys);
}

/* The four lanes that share a row each multiply a quarter of it. */
template <typename T>
DEVICE QueryNote note_query(const attention_op &op, const Head &head, const void *output_gradient,
                            int row)
{
    int query = head.clamped(row);
    float sum = 0;
    EACH (part, 2) {
        int column = 32 * part + 8 * (lane_index() % 4);
        Eight output = load<T>(head.in_output<const T>(op.output).row(query), column);
        Eight gradient = load<T>(head.in_output<const T>(output_gradient).row(query), column);
        EACH (i, 8)
            sum += output.at[i] * gradient.at[i];
    }
    return {op.log_sums[head.first_statistic + query] * LOG2_E,
            warp_reduce<4>(sum, Add()) / op.dropout.scale, head.dropout_key(op, query)};
}

template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 4)
    queries_backward(attention_op op, const void *output_gradient, void *qkv_gradient)
{
    __shared__ KeyStage stages[2];
    const Head head(op);
    if (block_is_idle<T>(head))
        return;
    auto start = [&](int stage, int first) { start_keys<T>(stages[stage], op, head, first); };
    start_own(stages[1].keys, head.in_qkv<const T>(op.qkv, QUERIES), head);
    start_own(stages[1].values, head.in_output<const T>(output_gradient), head);
    start(0, 0);
    const QueryNote notes[2] = {note_query<T>(op, head, output_gradient, own_row(0)),
                                note_query<T>(op, head, output_gradient, own_row(1))};
    EACH (half, 2)
        if (lane_index() % 4 == 0 && own_row(half) < head.length)
            reinterpret_cast<QueryNote *>(op.scratch)[head.first_statistic + own_row(half)] =
                notes[half];
    const uint32_t keys[2] = {notes[0].dropout_key, notes[1].dropout_key};
    finish_copies();
    const OwnRows queries = load_own(stages[1].keys);
    const OwnRows gradients = load_own(stages[1].values);

    Strip<HEAD_SIZE> sums = {};
    stream_tiles(head.length, start, [&](int stage, int first) {
#pragma unroll 1
        for (int row = 0; row < TILE_ROWS && first + row < head.length; row += PIECE) {
            Strip<PIECE> scores = compare<T, PIECE>(queries, stages[stage].keys, row);
            Strip<PIECE> slopes = compare<T, PIECE>(gradients, stages[stage].values, row);
            hide_past_end(scores, first + row, head.length);
            drop_keys(slopes, op.dropout, keys, first + row);
            EACH (n, PIECE / 8) {
                EACH (i, 4) {
                    const QueryNote &note = notes[i / 2];
                    float weight = fast_exp2(scores.at[n][i] * EXPONENT_SCALE - note.log_sum);
                    slopes.at[n][i] = weight * (slopes.at[n][i] - note.expected);
                }
            }
            mix<T>(sums, slopes, stages[stage].keys, row);
        }
    });
    float factor = op.dropout.scale * SCORE_SCALE;
    store_own(head.in_qkv<T>(qkv_gradient, QUERIES), head.length, sums, {factor, factor},
              stages[0].keys);
}

struct QueryStage {
    Tile queries, gradients;
    QueryNote notes[TILE_ROWS];
};

template <typename T>
DEVICE void start_queries(QueryStage &stage, const attention_op &op, const Head &head,
                          const void *output_gradient, int first)
{
    start_tile(stage.queries, head.in_qkv<const T>(op.qkv, QUERIES), first, head.length);
    start_tile(stage.gradients, head.in_output<const T>(output_gradient), first, head.length);
    const QueryNote *notes = reinterpret_cast<QueryNote *>(op.scratch) + head.first_statistic;
    int query = first + int(threadIdx.x);
    if (threadIdx.x < TILE_ROWS)
        start_copy(reinterpret_cast<uint4 *>(&stage.notes[threadIdx.x]),
                   &notes[head.clamped(query)], query < head.length);
}

/* Here rows are keys and columns queries. Scores become the weights that were kept, and the
 * weights' gradients become the scores'. */
DEVICE void softmax_backward(Strip<PIECE> &scores, Strip<PIECE> &slopes, const QueryNote *notes,
                             const struct dropout &dropout)
{
    EACH (n, PIECE / 8) {
        EACH (i, 2) {
            const QueryNote note = notes[column_of(n, i)];
            uint32_t draw = dropout_draw(note.dropout_key, own_row(0));
            EACH (half, 2) {
                float &score = scores.at[n][2 * half + i];
                float &slope = slopes.at[n][2 * half + i];
                float weight = fast_exp2(score * EXPONENT_SCALE - note.log_sum);
                score = dropout_draw_keeps(&dropout, draw, half) ? weight : 0;
                slope = score * slope - weight * note.expected;
            }
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 3)
    keys_backward(attention_op op, const void *output_gradient, void *qkv_gradient)
{
    __shared__ QueryStage stages[2];
    const Head head(op);
    if (block_is_idle<T>(head))
        return;
    auto start = [&](int stage, int first) {
        start_queries<T>(stages[stage], op, head, output_gradient, first);
    };
    start_own(stages[1].queries, head.in_qkv<const T>(op.qkv, KEYS), head);
    start_own(stages[1].gradients, head.in_qkv<const T>(op.qkv, VALUES), head);
    start(0, 0);
    finish_copies();
    const OwnRows keys = load_own(stages[1].queries);
    const OwnRows values = load_own(stages[1].gradients);

    Strip<HEAD_SIZE> key_sums = {}, value_sums = {};
    stream_tiles(head.length, start, [&](int stage, int first) {
        const QueryStage &other = stages[stage];
#pragma unroll 1
        for (int row = 0; row < TILE_ROWS && first + row < head.length; row += PIECE) {
            Strip<PIECE> weights = compare<T, PIECE>(keys, other.queries, row);
            Strip<PIECE> slopes = compare<T, PIECE>(values, other.gradients, row);
            softmax_backward(weights, slopes, other.notes + row, op.dropout);
            mix<T>(value_sums, weights, other.gradients, row);
            mix<T>(key_sums, slopes, other.queries, row);
        }
    });
    float factor = op.dropout.scale;
    store_own(head.in_qkv<T>(qkv_gradient, VALUES), head.length, value_sums, {factor, factor},
              stages[0].gradients);
    factor *= SCORE_SCALE;
    store_own(head.in_qkv<T>(qkv_gradient, KEYS), head.length, key_sums, {factor, factor},
              stages[0].queries);
}

template <typename T> void attention(bert_backend *backend, const attention_op *op)
{
    if (op->head_size == HEAD_SIZE)
        run(backend, "attention", attend<T>, attention_grid(op, TILE_ROWS), TILE_THREADS, *op);
    else
        plain_attention(backend, op);
}

template <typename T>
void attention_backward(bert_backend *backend, const attention_op *op, const void *output_gradient,
                        void *qkv_gradient)
{
    if (op->head_size == HEAD_SIZE)
        for (auto kernel : {queries_backward<T>, keys_backward<T>})
            run(backend, "attention's gradient", kernel, attention_grid(op, TILE_ROWS),
                TILE_THREADS, *op, output_gradient, qkv_gradient);
    else
        plain_attention_backward(backend, op, output_gradient, qkv_gradient);
}

} // namespace

void cuda_install_attention(cuda_backend *cuda)
{
    with_type(cuda, [ops = &cuda->ops](auto type) {
        using T = decltype(type);
        if constexpr (std::is_same_v<T, float>) {
            ops->attention = plain_attention;
            ops->attention_backward = plain_attention_backward;
        } else {
            ops->attention = attention<T>;
            ops->attention_backward = attention_backward<T>;
        }
    });
}
