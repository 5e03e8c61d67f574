/* The operations table: all that a back end provides, and all that the model uses.
 *
 * Pointers are into the back end's memory, aligned to 16 bytes where they are matrices. `void *` is
 * a row-major matrix in the back end's precision, with at least one row and a width that is a
 * multiple of 8. Gradients of parameters are fp32, and are added to.
 *
 * Operations may run later, in order. The first failure is kept, and check() and download() return
 * it from then on. */
#pragma once

#include "worker/apps/bert/model/device.h"
#include "worker/apps/bert/model/ops/dropout.h"
#include "worker/apps/bert/model/ops/update.h"

/* What a product does with GELU's tanh form. Only a back end that fuses GELU is asked to. */
enum gelu_epilogue {
    EPILOGUE_NONE,
    EPILOGUE_GELU,       /* gelu_input = a b + bias, and c = gelu(gelu_input) */
    EPILOGUE_GELU_SLOPE, /* c = a b times gelu'(gelu_input), and column_sums = those of c */
};

/* c[m, n] = a[m, k] b[k, n], where a transposed operand is stored the other way round. */
struct matmul_op {
    int m, n, k;
    const void *a, *b;
    bool transpose_a, transpose_b;
    void *c;
    bool c_is_fp32;
    bool accumulate;
    const void *bias; /* NULL, or a row to add to each of c's; not with the two flags above */

    /* Not with those flags either. Both arrays are in the back end's precision. */
    enum gelu_epilogue epilogue;
    void *gelu_input, *column_sums;
};

enum embedding_table {
    TABLE_WORDS,
    TABLE_POSITIONS,
    TABLE_TYPES,
    TABLE_COUNT,
};

/* Each output row is the sum of one row of each table. */
struct embed_op {
    int rows, width;
    const float *tables[TABLE_COUNT];
    const int32_t *ids[TABLE_COUNT];
    void *output;
};

/* Rows sorted by id, so that each id's gradient is summed in a fixed order without atomics. */
struct grouping {
    int count;
    const int32_t *ids;    /* of each group */
    const int32_t *starts; /* group g is rows[starts[g]] up to rows[starts[g + 1]] */
    const int32_t *rows;
};

/* output = layer_norm(input). With a residual, first input = dropout(input + input_bias) +
 * residual. */
struct norm_op {
    int rows, width;
    void *input;
    const void *residual;
    const float *input_bias;
    struct dropout dropout;
    const float *gain, *bias;
    float epsilon;
    void *output;
    float *statistics; /* each row's mean and reciprocal deviation, for the backward pass */
};

struct norm_gradients {
    void *hidden; /* the output's; becomes the residual's, or without one the input's */
    float *gain, *bias;
    void *input; /* these two only with a residual */
    float *input_bias;
};

enum activation {
    ACTIVATION_GELU,
    ACTIVATION_TANH_GELU,
    ACTIVATION_TANH,
};

/* output = function(input + bias) */
struct activation_op {
    enum activation function;
    int rows, width;
    const void *input;
    const float *bias;
    void *output;
};

/* Self-attention within each of the packed sequences. With graphs, some may be empty, and
 * `longest` may be more than any has. */
struct attention_op {
    int sequences, tokens, longest;
    int heads, head_size;
    const int32_t *offsets;
    const void *qkv; /* a token's row is all its queries, then its keys, then its values */
    struct dropout dropout;
    void *output;
    float *log_sums; /* [heads, tokens]: the softmax's log denominators, for the backward pass */
    float *scratch;  /* of attention_scratch_count() */
};

static inline uint64_t attention_scratch_count(uint64_t tokens, uint64_t longest, uint64_t heads)
{
    return max_u64(4 * tokens * heads, 2 * longest * longest);
}

/* Adds each labelled row to `score`. With a weight, the logits become the gradient of the summed
 * loss times that weight and the loss scale: zero past `classes` and in rows with no label. */
struct cross_entropy_op {
    int rows, width, classes;
    void *logits;
    const int32_t *labels;
    float weight;
    const float *loss_scale;
    struct bert_score *score;
    float *scratch; /* two for each row */
};

struct bert_ops {
    void (*close)(struct bert_backend *backend);
    enum status (*check)(struct bert_backend *backend, struct error *error);

    /* Sets stamp 0 or 1 to the time at which everything before it is done. */
    void (*stamp)(struct bert_backend *backend, int which);
    double (*between_stamps)(struct bert_backend *backend);

    /* Only for a back end that uses graphs. Between the first two, operations do not run but make a
     * graph, which is NULL after a failure. Those on memory, other than zero() and copy(), are not
     * allowed there. Replaying it runs them with the same arguments. */
    void (*start_graph)(struct bert_backend *backend);
    void *(*finish_graph)(struct bert_backend *backend);
    void (*replay_graph)(struct bert_backend *backend, void *graph);
    void (*release_graph)(struct bert_backend *backend, void *graph);

    uint64_t (*available_bytes)(struct bert_backend *backend);
    /* Aligned to 256 bytes; NULL when there is too little. */
    void *(*allocate)(struct bert_backend *backend, uint64_t bytes);
    void (*release)(struct bert_backend *backend, void *memory);
    void (*zero)(struct bert_backend *backend, void *memory, uint64_t bytes);
    void (*copy)(struct bert_backend *backend, void *to, const void *from, uint64_t bytes);
    /* `host` is free again on return. */
    void (*upload)(struct bert_backend *backend, void *memory, const void *host, uint64_t bytes);
    /* Waits for everything before it. */
    enum status (*download)(struct bert_backend *backend, void *host, const void *memory,
                            uint64_t bytes, struct error *error);
    /* Rounds a multiple of 8 values to the back end's precision. In fp32, `to` may be `from`. */
    void (*narrow)(struct bert_backend *backend, void *to, const float *from, uint64_t count);

    void (*matmul)(struct bert_backend *backend, const struct matmul_op *op);
    void (*add_column_sums)(struct bert_backend *backend, float *sums, const void *matrix, int rows,
                            int width);

    /* picked[i] = all[indices[i]], and its backward pass, which adds. No index repeats. */
    void (*pick_rows)(struct bert_backend *backend, void *picked, const void *all,
                      const int32_t *indices, int rows, int width);
    void (*pick_rows_backward)(struct bert_backend *backend, const void *picked, void *all,
                               const int32_t *indices, int rows, int width);

    void (*embed)(struct bert_backend *backend, const struct embed_op *op);
    void (*embed_backward)(struct bert_backend *backend, float *table_gradient,
                           const void *gradient, const struct grouping *grouping, int width);

    /* In place. It is its own backward pass. */
    void (*dropout)(struct bert_backend *backend, void *matrix, const struct dropout *dropout,
                    int rows, int width);

    void (*norm)(struct bert_backend *backend, const struct norm_op *op);
    void (*norm_backward)(struct bert_backend *backend, const struct norm_op *op,
                          const struct norm_gradients *gradients);

    void (*activation)(struct bert_backend *backend, const struct activation_op *op);
    /* `gradient` is the output's, and becomes the input's. */
    void (*activation_backward)(struct bert_backend *backend, const struct activation_op *op,
                                void *gradient, float *bias_gradient);

    void (*attention)(struct bert_backend *backend, const struct attention_op *op);
    void (*attention_backward)(struct bert_backend *backend, const struct attention_op *op,
                               const void *output_gradient, void *qkv_gradient);

    void (*cross_entropy)(struct bert_backend *backend, const struct cross_entropy_op *op);

    /* Takes the gradients' norm to update_decide(). */
    void (*plan_update)(struct bert_backend *backend, const struct update_op *op);
    /* Does what the step state says to a range of slices. */
    void (*update)(struct bert_backend *backend, const struct update_op *op);
};

static inline size_t backend_element_size(const struct bert_backend *backend)
{
    return backend->precision == BERT_PRECISION_FP32 ? 4 : 2;
}

/* How a back end is opened. `options->device` is not looked at, and the local rank is within the
 * local size. */
typedef enum status bert_backend_opener(const struct bert_backend_options *options,
                                        struct bert_backend **backend, struct error *error);
