/* The first half of an encoder layer: multi-head self-attention, merged with its input. */
#include <stdio.h>

#include "worker/apps/bert/model/layers/layers.h"

static struct linear declare_projection(struct network *net, const char *prefix)
{
    int hidden = net->config.hidden_size;
    struct store *store = &net->store;
    struct linear linear = {.inputs = hidden, .outputs = 3 * hidden};
    linear.weight = store_declare(store, prefix, "query.weight", ROLE_MATRIX, hidden, hidden);
    store_declare(store, prefix, "key.weight", ROLE_MATRIX, hidden, hidden);
    store_declare(store, prefix, "value.weight", ROLE_MATRIX, hidden, hidden);
    linear.bias = store_declare(store, prefix, "query.bias", ROLE_BIAS, hidden, 0);
    store_declare(store, prefix, "key.bias", ROLE_BIAS, hidden, 0);
    store_declare(store, prefix, "value.bias", ROLE_BIAS, hidden, 0);
    return linear;
}

void attention_declare(struct network *net, struct attention *layer, int index)
{
    int hidden = net->config.hidden_size;
    int heads = net->config.num_attention_heads;
    char prefix[64];
    snprintf(prefix, sizeof prefix, "bert.encoder.layer.%d.attention.self", index);
    layer->projection = declare_projection(net, prefix);
    layer->site = net->dropout_sites;
    net->dropout_sites += heads;
    layer->qkv = store_take_matrix(&net->store, net->max_tokens, 3 * hidden);
    layer->context = store_take_matrix(&net->store, net->max_tokens, hidden);
    layer->log_sums = store_take_floats(&net->store, net->max_tokens * heads);
    snprintf(prefix, sizeof prefix, "bert.encoder.layer.%d.attention.output", index);
    layer->merge = merge_declare(net, prefix, hidden);
}

static struct attention_op attention_op(const struct network *net, const struct attention *layer)
{
    return (struct attention_op){
        .sequences = net->inputs.segments,
        .tokens = net->inputs.tokens,
        .longest = net->inputs.longest,
        .heads = net->config.num_attention_heads,
        .head_size = net->config.hidden_size / net->config.num_attention_heads,
        .offsets = net->inputs.offsets,
        .qkv = layer->qkv,
        .dropout = network_dropout(net, layer->site, net->config.attention_probs_dropout_prob),
        .output = layer->context,
        .log_sums = layer->log_sums,
        .scratch = net->scratch,
    };
}

const void *attention_forward(const struct network *net, struct attention *layer, const void *input)
{
    struct attention_op op = attention_op(net, layer);
    layer->input = input;
    affine_forward(net, &layer->projection, input, layer->qkv, op.tokens);
    net->ops->attention(net->backend, &op);
    merge_forward(net, &layer->merge, layer->context, input);
    return layer->merge.norm.output;
}

void attention_backward(const struct network *net, const struct attention *layer)
{
    struct attention_op op = attention_op(net, layer);
    merge_backward(net, &layer->merge, layer->context, layer->input, net->inner_gradient);
    net->ops->attention_backward(net->backend, &op, net->inner_gradient, net->wide_gradient);
    affine_backward(net, &layer->projection, layer->input, net->wide_gradient, net->hidden_gradient,
                    true, op.tokens);
}
