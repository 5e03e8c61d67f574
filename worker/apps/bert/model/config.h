/* The shape of a BERT. Fields are named as in Hugging Face's config.json. */
#pragma once

#include "common/base/status.h"

enum bert_size {
    BERT_TINY,
    BERT_MINI,
    BERT_BASE,
    BERT_LARGE,
};

/* Indexed by enum bert_size, and ends with NULL. */
extern const char *const bert_size_names[];

/* The exact GELU, or its approximation by tanh. */
enum bert_gelu {
    BERT_GELU_ERF,
    BERT_GELU_TANH,
};

/* Indexed by enum bert_gelu, and ends with NULL. */
extern const char *const bert_gelu_names[];

/* A layer norm holds a whole row in one block of GPU threads. */
#define BERT_MAX_HIDDEN_SIZE 4096
#define BERT_MAX_VOCAB_SIZE (1 << 20)

struct bert_config {
    int vocab_size;
    int hidden_size;
    int num_hidden_layers;
    int num_attention_heads;
    int intermediate_size;
    int max_position_embeddings;
    int type_vocab_size;
    double hidden_dropout_prob;
    double attention_probs_dropout_prob;
    double layer_norm_eps;
    double initializer_range;
    enum bert_gelu hidden_act;
};

/* Google's published shape of that size, with 512 positions and dropout of 0.1. */
struct bert_config bert_config_of_size(enum bert_size size, int vocab_size);

enum status bert_config_check(const struct bert_config *config, struct error *error);

#define BERT_DESCRIPTION_SIZE 160

/* Everything that shapes the weights, and a GELU that is not the exact one, in words. Returns
 * `text`. */
const char *bert_config_describe(const struct bert_config *config,
                                 char text[BERT_DESCRIPTION_SIZE]);
