/* The masked language model's head. It sees the masked positions only, and its decoder is the word
 * embedding table. */
#include "worker/apps/bert/model/layers/layers.h"

void masked_lm_declare(struct network *net, struct masked_lm *head,
                       const struct embeddings *embeddings)
{
    const char *prefix = "cls.predictions.transform";
    int hidden = net->config.hidden_size;
    int words = net->config.vocab_size;
    int padded = embeddings_padded_vocabulary(&net->config);
    head->picked = store_take_matrix(&net->store, net->max_masked, hidden);
    head->transform =
        dense_declare(net, prefix, "dense", network_gelu(net), hidden, net->max_masked);
    head->norm = norm_declare(net, prefix, net->max_masked);
    head->decoder = (struct linear){
        .weight = embeddings->tables[TABLE_WORDS],
        .bias = store_declare(&net->store, "cls.predictions", "bias", ROLE_BIAS, words, 0),
        .inputs = hidden,
        .outputs = padded,
    };
    store_pad(&net->store, padded - words);
    head->logits = store_take_matrix(&net->store, net->max_masked, padded);
}

void masked_lm_forward(const struct network *net, const struct masked_lm *head, const void *hidden,
                       uint64_t total)
{
    int rows = net->inputs.masked;
    if (rows == 0)
        return;
    net->ops->pick_rows(net->backend, head->picked, hidden, net->inputs.masked_positions, rows,
                        net->config.hidden_size);
    dense_forward(net, &head->transform, head->picked, rows);
    norm_forward(net, &head->norm, head->transform.output, rows);
    affine_forward(net, &head->decoder, head->norm.output, head->logits, rows);
    struct cross_entropy_op op = {
        .rows = rows,
        .width = head->decoder.outputs,
        .classes = net->config.vocab_size,
        .logits = head->logits,
        .labels = net->inputs.masked_labels,
        .score = &net->step_state->report.masked,
    };
    network_score(net, op, total);
}

void masked_lm_backward(const struct network *net, const struct masked_lm *head)
{
    int rows = net->inputs.masked;
    if (rows == 0)
        return;
    void *gradient = net->inner_gradient;
    affine_backward(net, &head->decoder, head->norm.output, head->logits, gradient, false, rows);
    norm_backward(net, &head->norm, head->transform.output, gradient, rows);
    dense_backward(net, &head->transform, head->picked, gradient, net->branch_gradient, false,
                   rows);
    net->ops->pick_rows_backward(net->backend, net->branch_gradient, net->hidden_gradient,
                                 net->inputs.masked_positions, rows, net->config.hidden_size);
}
