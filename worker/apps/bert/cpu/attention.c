/* Attention, one head of one sequence at a time, so that its square of probabilities stays in the
 * cache. The backward pass computes that square again instead of storing it. */
#include "worker/apps/bert/cpu/operations.h"

enum layout {
    AS_STORED,
    TRANSPOSED,
};

struct head {
    const struct multiplier *multiplier;
    const struct attention_op *op;
    int index, first_token, length;
    int hidden;
    float scale;
    size_t in_qkv, in_output; /* where its queries and its output start */
    float *log_sums;
};

static struct head head_of(struct bert_backend *backend, const struct attention_op *op,
                           int sequence, int index)
{
    int first = op->offsets[sequence];
    int hidden = op->heads * op->head_size;
    return (struct head){
        .multiplier = cpu_multiplier(backend),
        .op = op,
        .index = index,
        .first_token = first,
        .length = op->offsets[sequence + 1] - first,
        .hidden = hidden,
        .scale = 1 / sqrtf((float)op->head_size),
        .in_qkv = (size_t)first * 3 * hidden + (size_t)index * op->head_size,
        .in_output = (size_t)first * hidden + (size_t)index * op->head_size,
        .log_sums = op->log_sums + (size_t)index * op->tokens + first,
    };
}

/* square = factor * a b^T, where b lies in a qkv matrix. */
static void compare(const struct head *head, float *square, float factor, const float *a,
                    int a_stride, const float *b)
{
    const struct product product = {
        .m = head->length,
        .n = head->length,
        .k = head->op->head_size,
        .a = {.values = a, .stride = a_stride},
        .b = {.values = b, .stride = 3 * head->hidden, .transposed = true},
        .factor = factor,
        .c = square,
        .c_stride = head->length,
    };
    product_run(head->multiplier, &product);
}

/* to = factor * square from, with the square transposed or not. */
static void mix(const struct head *head, float *to, int to_stride, float factor, enum layout layout,
                const float *square, const float *from, int from_stride)
{
    const struct product product = {
        .m = head->length,
        .n = head->op->head_size,
        .k = head->length,
        .a = {.values = square, .stride = head->length, .transposed = layout == TRANSPOSED},
        .b = {.values = from, .stride = from_stride},
        .factor = factor,
        .c = to,
        .c_stride = to_stride,
    };
    product_run(head->multiplier, &product);
}

static void drop(const struct head *head, float *to, const float *from, int query)
{
    row_dropout(to, from, &head->op->dropout, head->first_token + query, head->index, head->length);
}

static void attend(const struct head *head)
{
    const struct attention_op *op = head->op;
    int length = head->length;
    int wide = 3 * head->hidden;
    const float *queries = (const float *)op->qkv + head->in_qkv;
    compare(head, op->scratch, head->scale, queries, wide, queries + head->hidden);
    for (int query = 0; query < length; query++) {
        float *row = row_of(op->scratch, query, length);
        float largest = row_max(row, length);
        row_exp(row, largest, length);
        float sum = row_sum(row, length);
        row_scale(row, 1 / sum, length);
        drop(head, row, row, query);
        head->log_sums[query] = largest + logf(sum);
    }
    mix(head, (float *)op->output + head->in_output, head->hidden, 1, AS_STORED, op->scratch,
        queries + 2 * head->hidden, wide);
}

void cpu_attention(struct bert_backend *backend, const struct attention_op *op)
{
    for (int sequence = 0; sequence < op->sequences; sequence++) {
        for (int index = 0; index < op->heads; index++) {
            struct head head = head_of(backend, op, sequence, index);
            attend(&head);
        }
    }
}

VECTORISED static void softmax_backward(float *gradient, const float *probabilities, int count)
{
    float expected = row_dot(gradient, probabilities, count);
    for (int i = 0; i < count; i++)
        gradient[i] = probabilities[i] * (gradient[i] - expected);
}

static void attend_backward(const struct head *head, const float *output_gradient,
                            float *query_gradient)
{
    int length = head->length;
    int hidden = head->hidden;
    int wide = 3 * hidden;
    const float *queries = (const float *)head->op->qkv + head->in_qkv;
    const float *keys = queries + hidden;
    float *probabilities = head->op->scratch;
    float *gradients = row_of(probabilities, length, length);

    compare(head, probabilities, head->scale, queries, wide, keys);
    compare(head, gradients, 1, output_gradient, hidden, keys + hidden);
    for (int query = 0; query < length; query++) {
        float *probability = row_of(probabilities, query, length);
        float *gradient = row_of(gradients, query, length);
        row_exp(probability, head->log_sums[query], length);
        drop(head, gradient, gradient, query);
        softmax_backward(gradient, probability, length);
        drop(head, probability, probability, query);
    }
    mix(head, query_gradient, wide, head->scale, AS_STORED, gradients, keys, wide);
    mix(head, query_gradient + hidden, wide, head->scale, TRANSPOSED, gradients, queries, wide);
    mix(head, query_gradient + 2 * hidden, wide, 1, TRANSPOSED, probabilities, output_gradient,
        hidden);
}

void cpu_attention_backward(struct bert_backend *backend, const struct attention_op *op,
                            const void *output_gradient, void *qkv_gradient)
{
    for (int sequence = 0; sequence < op->sequences; sequence++) {
        for (int index = 0; index < op->heads; index++) {
            struct head head = head_of(backend, op, sequence, index);
            attend_backward(&head, (const float *)output_gradient + head.in_output,
                            (float *)qkv_gradient + head.in_qkv);
        }
    }
}
