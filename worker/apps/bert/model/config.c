#include "worker/apps/bert/model/config.h"

#include <stdio.h>

const char *const bert_size_names[] = {"tiny", "mini", "base", "large", NULL};
const char *const bert_gelu_names[] = {"erf", "tanh", NULL};

struct bert_config bert_config_of_size(enum bert_size size, int vocab_size)
{
    static const struct {
        int layers, hidden;
    } shapes[] = {
        [BERT_TINY] = {2, 128},
        [BERT_MINI] = {4, 256},
        [BERT_BASE] = {12, 768},
        [BERT_LARGE] = {24, 1024},
    };
    return (struct bert_config){
        .vocab_size = vocab_size,
        .hidden_size = shapes[size].hidden,
        .num_hidden_layers = shapes[size].layers,
        .num_attention_heads = shapes[size].hidden / 64,
        .intermediate_size = shapes[size].hidden * 4,
        .max_position_embeddings = 512,
        .type_vocab_size = 2,
        .hidden_dropout_prob = 0.1,
        .attention_probs_dropout_prob = 0.1,
        .layer_norm_eps = 1e-12,
        .initializer_range = 0.02,
    };
}

static enum status check_ranges(const struct bert_config *config, struct error *error)
{
    const struct {
        const char *name;
        double value, min, max;
    } fields[] = {
        {"vocab_size", config->vocab_size, 2, BERT_MAX_VOCAB_SIZE},
        {"hidden_size", config->hidden_size, 8, BERT_MAX_HIDDEN_SIZE},
        {"num_hidden_layers", config->num_hidden_layers, 1, 1000},
        {"num_attention_heads", config->num_attention_heads, 1, 256},
        {"intermediate_size", config->intermediate_size, 8, 65536},
        {"max_position_embeddings", config->max_position_embeddings, 1, 8192},
        {"type_vocab_size", config->type_vocab_size, 1, 1024},
        {"hidden_dropout_prob", config->hidden_dropout_prob, 0, 0.99},
        {"attention_probs_dropout_prob", config->attention_probs_dropout_prob, 0, 0.99},
        {"layer_norm_eps", config->layer_norm_eps, 1e-30, 1},
        {"initializer_range", config->initializer_range, 0, 1},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!(fields[i].value >= fields[i].min && fields[i].value <= fields[i].max))
            return FAIL(error, STATUS_ARGUMENT, "%s is %.10g, but must be from %.10g to %.10g",
                        fields[i].name, fields[i].value, fields[i].min, fields[i].max);
    return STATUS_OK;
}

enum status bert_config_check(const struct bert_config *config, struct error *error)
{
    TRY(check_ranges(config, error));
    if (config->hidden_size % 8 != 0 || config->intermediate_size % 8 != 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "hidden_size (%d) and intermediate_size (%d) must be multiples of 8",
                    config->hidden_size, config->intermediate_size);
    if (config->hidden_size % config->num_attention_heads != 0)
        return FAIL(error, STATUS_ARGUMENT,
                    "hidden_size (%d) must be a multiple of num_attention_heads (%d)",
                    config->hidden_size, config->num_attention_heads);
    return STATUS_OK;
}

const char *bert_config_describe(const struct bert_config *config, char text[BERT_DESCRIPTION_SIZE])
{
    snprintf(text, BERT_DESCRIPTION_SIZE,
             "%d layers of width %d (%d heads, %d inside; %d words, %d positions, %d types%s)",
             config->num_hidden_layers, config->hidden_size, config->num_attention_heads,
             config->intermediate_size, config->vocab_size, config->max_position_embeddings,
             config->type_vocab_size, config->hidden_act == BERT_GELU_TANH ? "; tanh GELU" : "");
    return text;
}
