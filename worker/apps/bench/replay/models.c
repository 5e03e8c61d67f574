#include "worker/apps/bench/replay/models.h"

#include <assert.h>
#include <math.h>

enum {
    IMAGE_SIDE = 224,
    IMAGE_CLASSES = 1000,
};

/* `work` is the multiplications by weights for one token or image. Until share_compute(), it stands
 * in for the layer's time. */
static void add_layer(struct model *model, uint64_t weights, uint64_t biases, double work)
{
    assert(model->layer_count < MAX_LAYERS);
    model->layers[model->layer_count++] = (struct layer){{weights, biases}, .forward = work};
}

static void add_table(struct model *model, uint64_t rows, uint64_t width)
{
    add_layer(model, rows * width, 0, 0);
}

static void add_norm(struct model *model, uint64_t width)
{
    add_layer(model, width, width, 0);
}

static void add_dense(struct model *model, uint64_t in, uint64_t out, bool biased)
{
    add_layer(model, in * out, biased ? out : 0, (double)(in * out));
}

/* `side` is that of the output. */
static void add_convolution(struct model *model, uint64_t in, uint64_t out, uint64_t kernel,
                            uint64_t side, bool biased)
{
    uint64_t weights = in * out * kernel * kernel;
    add_layer(model, weights, biased ? out : 0, (double)(weights * side * side));
}

static void add_feed_forward(struct model *model, uint64_t width)
{
    add_dense(model, width, 4 * width, true);
    add_dense(model, 4 * width, width, true);
    add_norm(model, width);
}

/* With both pretraining heads. The decoder's weight is the table of words. */
static void add_bert(struct model *model, int depth, uint64_t width)
{
    const uint64_t words = 30522, positions = 512, segments = 2;
    const double masked_share = 0.15;
    add_table(model, words, width);
    add_table(model, positions, width);
    add_table(model, segments, width);
    add_norm(model, width);
    for (int block = 0; block < depth; block++) {
        for (int projection = 0; projection < 4; projection++)
            add_dense(model, width, width, true);
        add_norm(model, width);
        add_feed_forward(model, width);
    }
    add_layer(model, width * width, width, 0); /* the pooler, which sees one token of a sequence */
    add_layer(model, width * width, width, masked_share * (double)(width * width));
    add_norm(model, width);
    add_layer(model, 0, words, masked_share * (double)(words * width));
    add_layer(model, width * 2, 2, 0);
}

static void add_bert_base(struct model *model)
{
    add_bert(model, 12, 768);
}

static void add_bert_large(struct model *model)
{
    add_bert(model, 24, 1024);
}

/* For WikiText-103. Each cluster of rarer words has a table a quarter as wide, and the softmax
 * shares all tables and all projections but the first. */
static void add_transformer_xl(struct model *model)
{
    const uint64_t width = 1024, clusters[] = {20000, 20000, 160000, 67735};
    for (size_t i = 0; i < COUNT_OF(clusters); i++) {
        add_table(model, clusters[i], width >> 2 * i);
        add_table(model, width, width >> 2 * i);
    }
    for (int block = 0; block < 18; block++) {
        add_dense(model, width, 3 * width, false);
        add_dense(model, width, width, false); /* of the relative positions */
        add_layer(model, width, width, 0);     /* the biases of content and position */
        add_dense(model, width, width, false);
        add_norm(model, width);
        add_feed_forward(model, width);
    }
    add_dense(model, width, width, false);
    add_dense(model, width, COUNT_OF(clusters) - 1, true);
    for (size_t i = 0; i < COUNT_OF(clusters); i++)
        add_layer(model, 0, clusters[i], i == 0 ? (double)(clusters[i] * width) : 0);
}

static void add_normed_convolution(struct model *model, uint64_t in, uint64_t out, uint64_t kernel,
                                   uint64_t side)
{
    add_convolution(model, in, out, kernel, side, false);
    add_norm(model, out);
}

static void add_resnet_50(struct model *model)
{
    const int depths[] = {3, 4, 6, 3};
    uint64_t in = 64, in_side = IMAGE_SIDE / 4;
    add_normed_convolution(model, 3, in, 7, IMAGE_SIDE / 2);
    for (size_t stage = 0; stage < COUNT_OF(depths); stage++) {
        uint64_t narrow = (uint64_t)64 << stage, side = IMAGE_SIDE / 4 >> stage;
        for (int block = 0; block < depths[stage]; block++) {
            add_normed_convolution(model, in, narrow, 1, in_side);
            add_normed_convolution(model, narrow, narrow, 3, side);
            add_normed_convolution(model, narrow, 4 * narrow, 1, side);
            if (block == 0)
                add_normed_convolution(model, in, 4 * narrow, 1, side);
            in = 4 * narrow;
            in_side = side;
        }
    }
    add_dense(model, in, IMAGE_CLASSES, true);
}

static void add_vgg_16(struct model *model)
{
    const int depths[] = {2, 2, 3, 3, 3};
    const uint64_t hidden = 4096;
    uint64_t in = 3, side = IMAGE_SIDE;
    for (size_t stage = 0; stage < COUNT_OF(depths); stage++, side /= 2) {
        uint64_t out = min_u64((uint64_t)64 << stage, 512);
        for (int i = 0; i < depths[stage]; i++, in = out)
            add_convolution(model, in, out, 3, side, true);
    }
    add_dense(model, in * side * side, hidden, true);
    add_dense(model, hidden, hidden, true);
    add_dense(model, hidden, IMAGE_CLASSES, true);
}

const char *const model_names[] = {"bert-base", "bert-large", "transformer-xl",
                                   "resnet-50", "vgg-16",     NULL};
static void (*const architectures[])(struct model *) = {
    add_bert_base, add_bert_large, add_transformer_xl, add_resnet_50, add_vgg_16};

const char *const schedule_names[] = {"fifo", "priority", NULL};

/* No tensor vanishes, however small the scale. */
static void scale_tensors(struct model *model)
{
    for (struct layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        for (uint64_t *count = layer->counts; count < layer->counts + TENSORS_PER_LAYER; count++) {
            if (*count == 0)
                continue;
            *count = (uint64_t)fmax(round((double)*count * model->scale), 1);
            model->count += *count;
            model->tensor_count++;
        }
    }
}

/* A backward pass makes two products for each one of the forward pass. */
static void share_compute(struct model *model)
{
    double work = 0;
    for (int i = 0; i < model->layer_count; i++)
        work += model->layers[i].forward;
    for (struct layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        layer->forward *= model->compute_seconds / work / 3;
        layer->backward = 2 * layer->forward;
    }
}

bool model_build(const struct cli_command *command, const struct model_choice *choice,
                 struct model *model)
{
    if (choice->model < 0) {
        if (choice->scale >= 0 || choice->compute_ms >= 0 || choice->schedule >= 0)
            cli_refuse(command, "--scale, --compute-ms and --schedule need a --model");
        return false;
    }
    *model = (struct model){
        .name = model_names[choice->model],
        .scale = choice->scale < 0 ? 1 : choice->scale,
        .compute_seconds = fmax(choice->compute_ms, 0) / 1e3,
        .by_priority = choice->schedule != 0,
    };
    architectures[choice->model](model);
    scale_tensors(model);
    share_compute(model);
    return true;
}

json_t *model_as_json(const struct model *model)
{
    return json_pack("{ss sf si ss ss sf}", "model", model->name, "scale", model->scale, "tensors",
                     model->tensor_count, "schedule", schedule_names[model->by_priority], "compute",
                     "simulated", "compute_s", model->compute_seconds);
}
