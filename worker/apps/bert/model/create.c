/* Lays a model out in one allocation of the back end's memory. */
#include <stdio.h>
#include <stdlib.h>

#include "worker/apps/bert/model/internal.h"

#define PARAMETERS_PER_BUCKET 16
#define MAX_SEQUENCES 32768
#define MAX_TOKENS (1 << 24)

static void take_shared_buffers(struct bert_model *model)
{
    struct network *net = &model->net;
    struct store *store = &net->store;
    uint64_t hidden = net->config.hidden_size;
    uint64_t widest = max_u64(3 * hidden, net->config.intermediate_size);
    uint64_t for_attention = attention_scratch_count(net->max_tokens, model->limits.sequence_length,
                                                     net->config.num_attention_heads);
    net->hidden_gradient = store_take_matrix(store, net->max_tokens, hidden);
    net->branch_gradient = store_take_matrix(store, net->max_tokens, hidden);
    net->inner_gradient = store_take_matrix(store, net->max_tokens, hidden);
    net->wide_gradient = store_take_matrix(store, net->max_tokens, widest);
    net->column_sums = store_take_matrix(store, 1, net->config.intermediate_size);
    net->scratch = store_take_floats(store, max_u64(for_attention, 2 * net->max_tokens));
    net->step_state = store_take(store, sizeof(struct step_state));
    model->input_buffers.device = store_take(store, input_words(&model->limits) * sizeof(int32_t));
}

/* A bucket is the parameters declared since `*start`. */
static void close_bucket(struct bert_model *model, int index, uint64_t *start)
{
    struct bert_bucket *bucket = &model->buckets[index];
    bucket->index = index;
    bucket->count = model->net.store.value_count - *start;
    *start += bucket->count;
    if (index == 0 || index == model->bucket_count - 1)
        snprintf(bucket->name, sizeof bucket->name, index == 0 ? "embeddings" : "heads");
    else
        snprintf(bucket->name, sizeof bucket->name, "layer.%d", index - 1);
}

static void declare_layers(struct bert_model *model)
{
    struct network *net = &model->net;
    uint64_t start = 0;
    embeddings_declare(net, &model->embeddings);
    close_bucket(model, 0, &start);
    for (int i = 0; i < net->config.num_hidden_layers; i++) {
        attention_declare(net, &model->layers[i].attention, i);
        feed_forward_declare(net, &model->layers[i].feed_forward, i);
        close_bucket(model, i + 1, &start);
    }
    masked_lm_declare(net, &model->masked_lm, &model->embeddings);
    next_sentence_declare(net, &model->next_sentence);
    close_bucket(model, model->bucket_count - 1, &start);
}

/* Returns the bytes needed for micro-batches of `sequences`. With no memory, that is all it does.
 */
static uint64_t lay_out(struct bert_model *model, int sequences, void *memory)
{
    struct network *net = &model->net;
    model->limits.sequences = sequences;
    net->max_sequences = (uint64_t)sequences * model->limits.split;
    net->max_tokens = (uint64_t)sequences * model->limits.sequence_length;
    net->max_masked = (uint64_t)sequences * model->limits.masked_per_sequence;
    net->dropout_sites = 0;
    net->store = (struct store){
        .memory = memory,
        .element_size = backend_element_size(net->backend),
        .gradients_apart = net->backend->gradient_allocator.allocate,
        .parameters = net->store.parameters,
    };
    declare_layers(model);
    take_shared_buffers(model);
    store_take_planes(&net->store);
    optimizer_declare(model);
    uint64_t apart = net->store.gradients_apart ? net->store.value_count * sizeof(float) : 0;
    return net->store.bytes + apart;
}

static int largest_that_fits(struct bert_model *model, uint64_t bytes)
{
    int fits = 0;
    for (int too_many = model->limits.sequences; too_many - fits > 1;) {
        int middle = (fits + too_many) / 2;
        if (lay_out(model, middle, NULL) <= bytes)
            fits = middle;
        else
            too_many = middle;
    }
    return fits;
}

static enum status refuse_size(struct bert_model *model, uint64_t needed, uint64_t available,
                               struct error *error)
{
    struct bert_limits asked = model->limits;
    int fits = largest_that_fits(model, available);
    char remedy[80] = "not even one sequence fits; use a smaller model or length";
    if (needed <= available)
        snprintf(remedy, sizeof remedy, "the system refused it all the same; check ulimit -v");
    else if (fits > 0)
        snprintf(remedy, sizeof remedy, "a micro-batch of %d would fit", fits);
    return FAIL(error, STATUS_MEMORY,
                "a micro-batch of %d sequences of length %d needs %.0f MiB, but %.0f MiB is "
                "available on %s: %s",
                asked.sequences, asked.sequence_length, (double)needed / MIB,
                (double)available / MIB, model->net.backend->description, remedy);
}

static enum status allocate_gradients(struct network *net, struct error *error)
{
    struct bert_allocator allocator = net->backend->gradient_allocator;
    void *memory = NULL;
    TRY(allocator.allocate(allocator.owner, net->store.value_count * sizeof(float), &memory,
                           error));
    net->store.planes[BERT_GRADIENTS] = memory;
    return STATUS_OK;
}

static enum status allocate_on_backend(struct bert_model *model, struct error *error)
{
    struct network *net = &model->net;
    uint64_t needed = lay_out(model, model->limits.sequences, NULL);
    uint64_t available = net->ops->available_bytes(net->backend);
    void *memory = needed <= available ? net->ops->allocate(net->backend, net->store.bytes) : NULL;
    TRY(net->ops->check(net->backend, error));
    if (!memory)
        return refuse_size(model, needed, net->ops->available_bytes(net->backend), error);

    lay_out(model, model->limits.sequences, memory);
    if (net->store.gradients_apart)
        TRY(allocate_gradients(net, error));
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++)
        net->ops->zero(net->backend, net->store.planes[plane],
                       net->store.value_count * sizeof(float));
    net->ops->zero(net->backend, net->store.working,
                   net->store.value_count * net->store.element_size);
    float *gradients = net->store.planes[BERT_GRADIENTS];
    for (int i = 0; i < model->bucket_count; i++) {
        model->buckets[i].gradients = gradients;
        gradients += model->buckets[i].count;
    }
    optimizer_start(model);
    return net->ops->check(net->backend, error);
}

static enum status allocate(struct bert_model *model, struct error *error)
{
    const struct bert_config *config = &model->net.config;
    model->bucket_count = config->num_hidden_layers + 2;
    model->buckets = calloc(model->bucket_count, sizeof *model->buckets);
    model->layers = calloc(config->num_hidden_layers, sizeof *model->layers);
    model->net.store.parameters =
        calloc(model->bucket_count, PARAMETERS_PER_BUCKET * sizeof(struct parameter));
    model->input_buffers.host = calloc(input_words(&model->limits), sizeof(int32_t));
    model->input_buffers.id_counts = calloc(input_id_count(config), sizeof(int32_t));
    if (!model->buckets || !model->layers || !model->net.store.parameters ||
        !model->input_buffers.host || !model->input_buffers.id_counts)
        return FAIL_MEMORY(error, "the model");
    TRY(graphs_init(&model->graphs, model->net.backend, 2 * config->num_hidden_layers, error));
    return allocate_on_backend(model, error);
}

static enum status check_limits(const struct bert_limits *limits, const struct bert_config *config,
                                struct error *error)
{
    if (limits->sequence_length < 1 || limits->sequence_length > config->max_position_embeddings)
        return FAIL(error, STATUS_ARGUMENT,
                    "the sequence length is %d, but this model takes from 1 to %d",
                    limits->sequence_length, config->max_position_embeddings);
    if (limits->split < 1 || limits->split > limits->sequence_length)
        return FAIL(error, STATUS_ARGUMENT, "a sequence of length %d cannot be split in %d",
                    limits->sequence_length, limits->split);
    int most = (int)min_u64(MAX_SEQUENCES / limits->split, MAX_TOKENS / limits->sequence_length);
    if (limits->sequences < 1 || limits->sequences > most)
        return FAIL(error, STATUS_ARGUMENT,
                    "a micro-batch is %d sequences, but at this length must be from 1 to %d",
                    limits->sequences, most);
    if (limits->masked_per_sequence < 1 || limits->masked_per_sequence > limits->sequence_length)
        return FAIL(error, STATUS_ARGUMENT,
                    "%d masked positions in a sequence is not from 1 to its length of %d",
                    limits->masked_per_sequence, limits->sequence_length);
    return STATUS_OK;
}

enum status bert_model_create(struct bert_backend *backend, const struct bert_config *config,
                              const struct bert_limits *limits, struct bert_model **model,
                              struct error *error)
{
    *model = NULL;
    TRY(bert_config_check(config, error));
    TRY(check_limits(limits, config, error));
    if (backend->fuses_gelu && config->hidden_act != BERT_GELU_TANH)
        return FAIL(
            error, STATUS_ARGUMENT,
            "--fused-gelu computes GELU's tanh form, but this model has the exact one; leave it "
            "out, or change the model with --gelu tanh");
    struct bert_model *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error, "the model");
    made->net = (struct network){.backend = backend, .ops = backend->ops, .config = *config};
    made->limits = *limits;
    enum status status = allocate(made, error);
    if (status == STATUS_OK)
        *model = made;
    else
        bert_model_destroy(made);
    return status;
}

void bert_model_destroy(struct bert_model *model)
{
    if (!model)
        return;
    graphs_free(&model->graphs);
    if (model->net.store.memory)
        model->net.ops->release(model->net.backend, model->net.store.memory);
    free(model->net.store.parameters);
    free(model->input_buffers.host);
    free(model->input_buffers.id_counts);
    free(model->layers);
    free(model->buckets);
    free(model);
}
