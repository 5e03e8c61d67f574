/* The next-sentence head: a classifier on each sequence's first token. */
#include "worker/apps/bert/model/layers/layers.h"

#define CLASSES 2

void next_sentence_declare(struct network *net, struct next_sentence *head)
{
    int hidden = net->config.hidden_size;
    uint64_t rows = net->max_sequences;
    head->picked = store_take_matrix(&net->store, rows, hidden);
    head->pooler = dense_declare(net, "bert.pooler", "dense", ACTIVATION_TANH, hidden, rows);
    head->classifier = linear_declare(net, "cls", "seq_relationship", hidden, CLASSES);
    head->logits = store_take_matrix(&net->store, rows, head->classifier.outputs);
}

void next_sentence_forward(const struct network *net, const struct next_sentence *head,
                           const void *hidden, uint64_t total)
{
    int rows = net->inputs.sequences;
    if (net->inputs.next_labelled == 0)
        return;
    net->ops->pick_rows(net->backend, head->picked, hidden, net->inputs.offsets, rows,
                        net->config.hidden_size);
    dense_forward(net, &head->pooler, head->picked, rows);
    affine_forward(net, &head->classifier, head->pooler.output, head->logits, rows);
    struct cross_entropy_op op = {
        .rows = rows,
        .width = head->classifier.outputs,
        .classes = CLASSES,
        .logits = head->logits,
        .labels = net->inputs.next_labels,
        .score = &net->step_state->report.next,
    };
    network_score(net, op, total);
}

void next_sentence_backward(const struct network *net, const struct next_sentence *head)
{
    int rows = net->inputs.sequences;
    if (net->inputs.next_labelled == 0)
        return;
    void *gradient = net->inner_gradient;
    affine_backward(net, &head->classifier, head->pooler.output, head->logits, gradient, false,
                    rows);
    dense_backward(net, &head->pooler, head->picked, gradient, net->branch_gradient, false, rows);
    net->ops->pick_rows_backward(net->backend, net->branch_gradient, net->hidden_gradient,
                                 net->inputs.offsets, rows, net->config.hidden_size);
}
