/* The second half of an encoder layer: a wide GELU layer, merged with its input. */
#include <stdio.h>

#include "worker/apps/bert/model/layers/layers.h"

void feed_forward_declare(struct network *net, struct feed_forward *layer, int index)
{
    int wide = net->config.intermediate_size;
    char prefix[64];
    snprintf(prefix, sizeof prefix, "bert.encoder.layer.%d.intermediate", index);
    layer->expand = dense_declare(net, prefix, "dense", network_gelu(net), wide, net->max_tokens);
    snprintf(prefix, sizeof prefix, "bert.encoder.layer.%d.output", index);
    layer->merge = merge_declare(net, prefix, wide);
}

void feed_forward_forward(const struct network *net, struct feed_forward *layer, const void *input)
{
    layer->input = input;
    if (net->backend->fuses_gelu)
        fused_forward(net, &layer->expand, input, net->inputs.tokens);
    else
        dense_forward(net, &layer->expand, input, net->inputs.tokens);
    merge_forward(net, &layer->merge, layer->expand.output, input);
}

void feed_forward_backward(const struct network *net, const struct feed_forward *layer)
{
    if (net->backend->fuses_gelu) {
        fused_backward(net, &layer->expand, &layer->merge, layer->input);
        return;
    }
    merge_backward(net, &layer->merge, layer->expand.output, layer->input, net->wide_gradient);
    dense_backward(net, &layer->expand, layer->input, net->wide_gradient, net->hidden_gradient,
                   true, net->inputs.tokens);
}
