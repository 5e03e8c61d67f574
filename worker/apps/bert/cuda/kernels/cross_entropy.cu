/* Softmax, cross-entropy and its gradient, in place. A block reads its row twice. */
#include "worker/apps/bert/cuda/kernels/kernel.cuh"
#include "worker/apps/bert/model/ops/scalar.h"

namespace
{

constexpr int MAX_THREADS = 512;
constexpr int TALLY_THREADS = 256;

template <typename T> DEVICE Eight load_logits(const T *logits, int column, int classes)
{
    Eight values = load<T>(logits, column);
    EACH (i, 8)
        values.at[i] = column + i < classes ? values.at[i] : -INFINITY;
    return values;
}

/* The largest logit, and the sum of e^(logit - largest). */
template <typename T> DEVICE float2 softmax_terms(const T *logits, int classes)
{
    float largest = FAR_BELOW;
    float sum = 0;
    for (int column = int(threadIdx.x) * 8; column < classes; column += int(blockDim.x) * 8) {
        Eight values = load_logits(logits, column, classes);
        float before = largest;
        EACH (i, 8)
            largest = fmaxf(largest, values.at[i]);
        sum *= scalar_exp(before - largest);
        EACH (i, 8)
            sum += scalar_exp(values.at[i] - largest);
    }
    float overall = block_reduce(largest, Max());
    return {overall, block_reduce(sum * scalar_exp(largest - overall), Add())};
}

template <typename T>
__global__ void __launch_bounds__(MAX_THREADS) cross_entropy_kernel(cross_entropy_op op)
{
    T *logits = static_cast<T *>(op.logits) + size_t(blockIdx.x) * op.width;
    int label = op.labels[blockIdx.x];
    bool labelled = label != BERT_NO_LABEL;
    float labelled_logit = labelled ? float(logits[label]) : 0;
    float2 terms = softmax_terms(logits, op.classes);
    float margin = terms.x - labelled_logit;
    if (threadIdx.x == 0)
        reinterpret_cast<float2 *>(op.scratch)[blockIdx.x] = {margin + logf(terms.y),
                                                              margin == 0 ? 1.0F : 0.0F};
    if (op.weight == 0)
        return;

    float factor = labelled ? op.weight * *op.loss_scale : 0;
    float share = factor / terms.y;
    for (int column = int(threadIdx.x) * 8; column < op.width; column += int(blockDim.x) * 8) {
        Eight values = load_logits(logits, column, op.classes);
        EACH (i, 8)
            values.at[i] =
                scalar_exp(values.at[i] - terms.x) * share - (column + i == label ? factor : 0);
        store<T>(logits, column, values);
    }
}

__global__ void tally_kernel(cross_entropy_op op)
{
    bert_score score = {};
    for (int row = int(threadIdx.x); row < op.rows; row += TALLY_THREADS) {
        if (op.labels[row] == BERT_NO_LABEL)
            continue;
        score.loss += op.scratch[2 * row];
        score.correct += op.scratch[2 * row + 1];
        score.count++;
    }
    double loss = block_reduce(score.loss, Add());
    double correct = block_reduce(score.correct, Add());
    double count = block_reduce(score.count, Add());
    if (threadIdx.x == 0)
        *op.score = {op.score->loss + loss, op.score->correct + correct, op.score->count + count};
}

template <typename T> void cross_entropy(bert_backend *backend, const cross_entropy_op *op)
{
    int threads = int(min_u64(round_up(op->width / 8, WARP), MAX_THREADS));
    run(backend, "cross-entropy", cross_entropy_kernel<T>, op->rows, threads, *op);
    run(backend, "adding up losses", tally_kernel, 1, TALLY_THREADS, *op);
}

} // namespace

void cuda_install_cross_entropy(cuda_backend *cuda)
{
    with_type(cuda, [ops = &cuda->ops](auto type) {
        ops->cross_entropy = cross_entropy<decltype(type)>;
    });
}
