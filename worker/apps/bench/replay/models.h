/* The gradients of well-known models, and when a training step would produce and need each. The
 * bench replays them, and gradsum plan predicts that replay. */
#pragma once

#include <jansson.h>

#include "common/base/cli.h"

enum {
    MAX_LAYERS = 256,
    TENSORS_PER_LAYER = 2,
};

/* One matrix, convolution, table or normalisation. */
struct layer {
    uint64_t counts[TENSORS_PER_LAYER]; /* elements of its weight and bias; 0 for one it lacks */
    double forward, backward;           /* seconds */
};

struct model {
    const char *name;
    double scale, compute_seconds;
    bool by_priority; /* or else gradients travel in the order in which they are made */

    uint64_t count; /* of all elements */
    int tensor_count, layer_count;
    struct layer layers[MAX_LAYERS]; /* in the order of the forward pass */
};

/* What a command line says about the model. Negative values were not given. */
struct model_choice {
    int model, schedule;
    double scale, compute_ms;
};

#define MODEL_CHOICE_INIT \
    {                     \
        -1, -1, -1, -1    \
    }

extern const char *const model_names[];
extern const char *const schedule_names[];

/* clang-format off */
#define MODEL_OPTIONS(choice)                                                                     \
    {"model", CLI_CHOICE, &(choice).model, .choices = model_names,                                \
     .help = "A training step with this model's gradients, instead of --bytes"},                  \
    {"scale", CLI_NUMBER, &(choice).scale, "F", .min = 1e-6, .max = 1000,                         \
     .help = "Multiplies the size of each of its tensors (default 1)"},                           \
    {"compute-ms", CLI_NUMBER, &(choice).compute_ms, "T", .max = 6e5,                             \
     .help = "Its forward and backward pass take this long together (default 0)"},                \
    {"schedule", CLI_CHOICE, &(choice).schedule, .choices = schedule_names,                       \
     .help = "Send its front layers first (the default), or each in turn"}
/* clang-format on */

/* False if no model was chosen. Refuses the other options without one. */
bool model_build(const struct cli_command *command, const struct model_choice *choice,
                 struct model *model);

/* A new object, for the line that a command prints. */
json_t *model_as_json(const struct model *model);

/* The elements that an allreduce library gathers before it sums them: 25 MiB, as PyTorch's DDP
 * does, but no more than lets a small model overlap. */
static inline uint64_t model_least_bucket(const struct model *model, size_t element_bytes)
{
    return min_u64(25 * MIB / element_bytes, model->count / 8);
}

static inline uint64_t layer_elements(const struct layer *layer)
{
    return layer->counts[0] + layer->counts[1];
}
