/* The forward and backward passes through all layers. */
#include "worker/apps/bert/model/internal.h"

int bert_model_bucket_count(const struct bert_model *model)
{
    return model->bucket_count;
}

const struct bert_bucket *bert_model_bucket(const struct bert_model *model, int index)
{
    return &model->buckets[index];
}

/* `pass` is NULL in evaluation. */
static enum status load(struct bert_model *model, const struct bert_batch *batch,
                        const struct bert_pass *pass, struct error *error)
{
    struct network *net = &model->net;
    TRY(bert_batch_check(batch, &net->config, &model->limits, error));
    net->inputs =
        inputs_load(net->backend, &model->input_buffers, &net->config, &model->limits, batch, pass);
    net->training = pass != NULL;
    graphs_select(&model->graphs, pass ? &net->inputs : NULL);
    return STATUS_OK;
}

/* A layer's pass is one graph, so that the caller can update weights and start sums in between. */
static const void *layer_forward(struct bert_model *model, int index, const void *hidden)
{
    struct encoder_layer *layer = &model->layers[index];
    if (graphs_enter(&model->graphs, 2 * index)) {
        hidden = attention_forward(&model->net, &layer->attention, hidden);
        feed_forward_forward(&model->net, &layer->feed_forward, hidden);
    }
    graphs_leave(&model->graphs, 2 * index);
    return layer->feed_forward.merge.norm.output;
}

static void layer_backward(struct bert_model *model, int index)
{
    if (graphs_enter(&model->graphs, 2 * index + 1)) {
        feed_forward_backward(&model->net, &model->layers[index].feed_forward);
        attention_backward(&model->net, &model->layers[index].attention);
    }
    graphs_leave(&model->graphs, 2 * index + 1);
}

/* The forward pass of the layers in one bucket. Returns the hidden states after them. */
static const void *forward(struct bert_model *model, int bucket, const void *hidden,
                           const struct bert_pass *pass)
{
    const struct network *net = &model->net;
    if (bucket == 0)
        return embeddings_forward(net, &model->embeddings);
    if (bucket < model->bucket_count - 1)
        return layer_forward(model, bucket - 1, hidden);
    masked_lm_forward(net, &model->masked_lm, hidden, pass->masked_total);
    next_sentence_forward(net, &model->next_sentence, hidden, pass->next_total);
    return hidden;
}

static enum status forward_pass(struct bert_model *model, const struct bert_pass *pass,
                                struct error *error)
{
    const void *hidden = NULL;
    for (int bucket = 0; bucket < model->bucket_count; bucket++) {
        if (pass->bucket_needed)
            TRY(pass->bucket_needed(pass->user, &model->buckets[bucket], error));
        if (model->net.inputs.tokens > 0)
            hidden = forward(model, bucket, hidden, pass);
    }
    return STATUS_OK;
}

/* The backward pass of the layers in one bucket. The decoder's gradient goes to the word table, and
 * so is handed out last, with the embeddings. */
static void backward(struct bert_model *model, int bucket)
{
    const struct network *net = &model->net;
    if (bucket == model->bucket_count - 1) {
        uint64_t values = (uint64_t)net->inputs.tokens * net->config.hidden_size;
        net->ops->zero(net->backend, net->hidden_gradient, values * net->store.element_size);
        next_sentence_backward(net, &model->next_sentence);
        masked_lm_backward(net, &model->masked_lm);
    } else if (bucket > 0) {
        layer_backward(model, bucket - 1);
    } else {
        embeddings_backward(net, &model->embeddings);
    }
}

static enum status check_totals(const struct inputs *inputs, const struct bert_pass *pass,
                                struct error *error)
{
    if (pass->masked_total >= (uint64_t)inputs->masked &&
        pass->next_total >= (uint64_t)inputs->next_labelled)
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT,
                "a micro-batch has %d masked positions and %d next-sentence labels, but its whole "
                "step only %llu and %llu",
                inputs->masked, inputs->next_labelled, (unsigned long long)pass->masked_total,
                (unsigned long long)pass->next_total);
}

enum status bert_model_accumulate(struct bert_model *model, const struct bert_batch *batch,
                                  const struct bert_pass *pass, struct error *error)
{
    const struct network *net = &model->net;
    TRY(load(model, batch, pass, error));
    TRY(check_totals(&net->inputs, pass, error));
    TRY(forward_pass(model, pass, error));
    if (pass->first)
        net->ops->zero(net->backend, net->store.planes[BERT_GRADIENTS],
                       net->store.value_count * sizeof(float));
    for (int bucket = model->bucket_count - 1; bucket >= 0; bucket--) {
        if (net->inputs.tokens > 0)
            backward(model, bucket);
        TRY(net->ops->check(net->backend, error));
        if (pass->bucket_ready)
            TRY(pass->bucket_ready(pass->user, &model->buckets[bucket], error));
    }
    return STATUS_OK;
}

enum status bert_model_evaluate(struct bert_model *model, const struct bert_batch *batch,
                                struct error *error)
{
    TRY(load(model, batch, NULL, error));
    TRY(forward_pass(model, &(struct bert_pass){0}, error));
    return model->net.ops->check(model->net.backend, error);
}

enum status bert_model_report(struct bert_model *model, struct bert_report *report,
                              struct error *error)
{
    const struct network *net = &model->net;
    struct bert_report *kept = &net->step_state->report;
    TRY(net->ops->download(net->backend, report, kept, sizeof *report, error));
    net->ops->zero(net->backend, &kept->masked, sizeof kept->masked);
    net->ops->zero(net->backend, &kept->next, sizeof kept->next);
    return STATUS_OK;
}
