/* BERT's layers. Each declares its parameters and buffers, and has a forward and a backward pass
 * over the operations table. A layer keeps what its backward pass needs. */
#pragma once

#include "worker/apps/bert/model/layers/inputs.h"
#include "worker/apps/bert/model/layers/store.h"

/* What all layers share. */
struct network {
    struct bert_backend *backend;
    const struct bert_ops *ops;
    struct bert_config config;
    struct store store;
    struct step_state *step_state;
    uint32_t dropout_sites;

    /* The most rows that a buffer needs. */
    uint64_t max_sequences, max_tokens, max_masked;

    /* The gradient of the hidden states, which each backward pass takes as its output's and leaves
     * as its input's. */
    void *hidden_gradient;

    /* For use within one layer's pass. The first two are as wide as the hidden states. */
    void *branch_gradient, *inner_gradient, *wide_gradient;
    void *column_sums; /* one row of the feed-forward layer's width */
    float *scratch;

    /* Of the pass in progress. */
    struct inputs inputs;
    bool training;
};

/* ---- Parts of layers (blocks.c) ---- */

struct dropout network_dropout(const struct network *net, uint32_t site, double rate);

static inline enum activation network_gelu(const struct network *net)
{
    return net->config.hidden_act == BERT_GELU_TANH ? ACTIVATION_TANH_GELU : ACTIVATION_GELU;
}

/* The loss of a head, and with a `total` to divide by, its gradient in place of the logits. */
void network_score(const struct network *net, struct cross_entropy_op op, uint64_t total);

/* Offsets of a weight [outputs, inputs] and a bias. */
struct linear {
    uint64_t weight, bias;
    int inputs, outputs;
};

/* Outputs are padded to a multiple of 8. */
struct linear linear_declare(struct network *net, const char *prefix, const char *name, int inputs,
                             int outputs);

/* These include the bias. */
void affine_forward(const struct network *net, const struct linear *linear, const void *input,
                    void *output, int rows);
void affine_backward(const struct network *net, const struct linear *linear, const void *input,
                     const void *output_gradient, void *input_gradient, bool accumulate, int rows);

/* A linear layer and its activation function. */
struct dense {
    struct linear linear;
    enum activation function;
    void *product, *output;
};

struct dense dense_declare(struct network *net, const char *prefix, const char *name,
                           enum activation function, int outputs, uint64_t max_rows);
void dense_forward(const struct network *net, const struct dense *dense, const void *input,
                   int rows);
/* Overwrites `output_gradient`. */
void dense_backward(const struct network *net, const struct dense *dense, const void *input,
                    void *output_gradient, void *input_gradient, bool accumulate, int rows);

struct norm {
    uint64_t gain, bias;
    void *output;
    float *statistics;
};

struct norm norm_declare(struct network *net, const char *prefix, uint64_t max_rows);
void norm_forward(const struct network *net, const struct norm *norm, void *input, int rows);
/* `gradient` is the output's, and becomes the input's. */
void norm_backward(const struct network *net, const struct norm *norm, void *input, void *gradient,
                   int rows);

/* How both halves of an encoder layer end: norm(dropout(linear(inner)) + residual). */
struct merge {
    struct linear linear;
    struct norm norm;
    uint32_t site;
    void *sum;
};

struct merge merge_declare(struct network *net, const char *prefix, int inputs);
void merge_forward(const struct network *net, const struct merge *merge, const void *inner,
                   const void *residual);
/* Leaves the residual's gradient in the network's hidden gradient. */
void merge_backward(const struct network *net, const struct merge *merge, const void *inner,
                    const void *residual, void *inner_gradient);

/* For a back end that fuses GELU into products. The first is in place of dense_forward(). The
 * second takes the network's hidden gradient through a merge and the dense layer before it. */
void fused_forward(const struct network *net, const struct dense *dense, const void *input,
                   int rows);
void fused_backward(const struct network *net, const struct dense *dense, const struct merge *merge,
                    const void *input);

/* ---- Layers. Forward passes return their output. ---- */

struct embeddings {
    uint64_t tables[TABLE_COUNT];
    struct norm norm;
    uint32_t site;
    void *sum;
};

/* The word table's rows, padded so that the decoder's product has a shape that tensor cores like.
 */
int embeddings_padded_vocabulary(const struct bert_config *config);

void embeddings_declare(struct network *net, struct embeddings *layer);
const void *embeddings_forward(const struct network *net, const struct embeddings *layer);
void embeddings_backward(const struct network *net, const struct embeddings *layer);

struct attention {
    struct linear projection; /* query, key and value as one */
    struct merge merge;
    uint32_t site;
    const void *input;
    void *qkv, *context;
    float *log_sums;
};

void attention_declare(struct network *net, struct attention *layer, int index);
const void *attention_forward(const struct network *net, struct attention *layer,
                              const void *input);
void attention_backward(const struct network *net, const struct attention *layer);

struct feed_forward {
    struct dense expand;
    struct merge merge;
    const void *input;
};

void feed_forward_declare(struct network *net, struct feed_forward *layer, int index);
/* Its output is that of the merge's norm. */
void feed_forward_forward(const struct network *net, struct feed_forward *layer, const void *input);
void feed_forward_backward(const struct network *net, const struct feed_forward *layer);

/* The heads add to the hidden gradient. `total` divides the loss, and is 0 in evaluation. */

struct masked_lm {
    struct dense transform;
    struct norm norm;
    struct linear decoder;
    void *picked, *logits;
};

void masked_lm_declare(struct network *net, struct masked_lm *head,
                       const struct embeddings *embeddings);
void masked_lm_forward(const struct network *net, const struct masked_lm *head, const void *hidden,
                       uint64_t total);
void masked_lm_backward(const struct network *net, const struct masked_lm *head);

struct next_sentence {
    struct dense pooler;
    struct linear classifier;
    void *picked, *logits;
};

void next_sentence_declare(struct network *net, struct next_sentence *head);
void next_sentence_forward(const struct network *net, const struct next_sentence *head,
                           const void *hidden, uint64_t total);
void next_sentence_backward(const struct network *net, const struct next_sentence *head);
