/* The CPU back end's entries in the operations table, and the loops that they share. */
#pragma once

#include "worker/apps/bert/cpu/product/product.h"
#include "worker/apps/bert/model/ops/ops.h"

/* Compiles a function for each vector width; the loader picks one. All give the same bits.
 * Clang 14 cannot call such a function from another file, and the choice would be made before
 * ThreadSanitizer is ready for it. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

static inline float *row_of(void *matrix, size_t row, size_t width)
{
    return (float *)matrix + row * width;
}

static inline const float *const_row(const void *matrix, size_t row, size_t width)
{
    return (const float *)matrix + row * width;
}

float row_sum(const float *x, int count);
float row_dot(const float *x, const float *y, int count);
void row_add(float *sums, const float *x, int count);
void row_scale(float *x, float factor, int count);
float row_max(const float *x, int count);

/* x = e^(x - shift) */
void row_exp(float *x, float shift, int count);

/* to = dropout(from), which may be the same row. */
void row_dropout(float *to, const float *from, const struct dropout *dropout, int token, int head,
                 int count);

const struct multiplier *cpu_multiplier(struct bert_backend *backend);

void cpu_add_column_sums(struct bert_backend *backend, float *sums, const void *matrix, int rows,
                         int width);
void cpu_pick_rows(struct bert_backend *backend, void *picked, const void *all,
                   const int32_t *indices, int rows, int width);
void cpu_pick_rows_backward(struct bert_backend *backend, const void *picked, void *all,
                            const int32_t *indices, int rows, int width);
void cpu_embed(struct bert_backend *backend, const struct embed_op *op);
void cpu_embed_backward(struct bert_backend *backend, float *table_gradient, const void *gradient,
                        const struct grouping *grouping, int width);
void cpu_dropout(struct bert_backend *backend, void *matrix, const struct dropout *dropout,
                 int rows, int width);
void cpu_norm(struct bert_backend *backend, const struct norm_op *op);
void cpu_norm_backward(struct bert_backend *backend, const struct norm_op *op,
                       const struct norm_gradients *gradients);
void cpu_activation(struct bert_backend *backend, const struct activation_op *op);
void cpu_activation_backward(struct bert_backend *backend, const struct activation_op *op,
                             void *gradient, float *bias_gradient);
void cpu_attention(struct bert_backend *backend, const struct attention_op *op);
void cpu_attention_backward(struct bert_backend *backend, const struct attention_op *op,
                            const void *output_gradient, void *qkv_gradient);
void cpu_cross_entropy(struct bert_backend *backend, const struct cross_entropy_op *op);
void cpu_plan_update(struct bert_backend *backend, const struct update_op *op);
void cpu_update(struct bert_backend *backend, const struct update_op *op);
