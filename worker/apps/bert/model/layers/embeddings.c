/* dropout(norm(word + position + type)) */
#include "worker/apps/bert/model/layers/layers.h"

int embeddings_padded_vocabulary(const struct bert_config *config)
{
    return (int)round_up(config->vocab_size, 64);
}

static uint64_t declare_table(struct network *net, const char *name, int rows)
{
    return store_declare(&net->store, "bert.embeddings", name, ROLE_MATRIX, rows,
                         net->config.hidden_size);
}

void embeddings_declare(struct network *net, struct embeddings *layer)
{
    const struct bert_config *config = &net->config;
    uint64_t spare_words = embeddings_padded_vocabulary(config) - config->vocab_size;
    layer->tables[TABLE_WORDS] = declare_table(net, "word_embeddings.weight", config->vocab_size);
    store_pad(&net->store, spare_words * config->hidden_size);
    layer->tables[TABLE_POSITIONS] =
        declare_table(net, "position_embeddings.weight", config->max_position_embeddings);
    layer->tables[TABLE_TYPES] =
        declare_table(net, "token_type_embeddings.weight", config->type_vocab_size);
    layer->norm = norm_declare(net, "bert.embeddings", net->max_tokens);
    layer->site = net->dropout_sites++;
    layer->sum = store_take_matrix(&net->store, net->max_tokens, config->hidden_size);
}

static void drop(const struct network *net, const struct embeddings *layer, void *matrix)
{
    struct dropout dropout = network_dropout(net, layer->site, net->config.hidden_dropout_prob);
    if (dropout.threshold > 0)
        net->ops->dropout(net->backend, matrix, &dropout, net->inputs.tokens,
                          net->config.hidden_size);
}

const void *embeddings_forward(const struct network *net, const struct embeddings *layer)
{
    struct embed_op op = {
        .rows = net->inputs.tokens,
        .width = net->config.hidden_size,
        .output = layer->sum,
    };
    for (int table = 0; table < TABLE_COUNT; table++) {
        op.tables[table] = store_weights(&net->store, layer->tables[table]);
        op.ids[table] = net->inputs.ids[table];
    }
    net->ops->embed(net->backend, &op);
    norm_forward(net, &layer->norm, layer->sum, op.rows);
    drop(net, layer, layer->norm.output);
    return layer->norm.output;
}

void embeddings_backward(const struct network *net, const struct embeddings *layer)
{
    drop(net, layer, net->hidden_gradient);
    norm_backward(net, &layer->norm, layer->sum, net->hidden_gradient, net->inputs.tokens);
    for (int table = 0; table < TABLE_COUNT; table++)
        net->ops->embed_backward(net->backend, store_gradients(&net->store, layer->tables[table]),
                                 net->hidden_gradient, &net->inputs.groupings[table],
                                 net->config.hidden_size);
}
