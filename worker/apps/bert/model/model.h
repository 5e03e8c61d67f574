/* BERT for pretraining, on any back end. A training step is:
 *
 *     bert_model_accumulate()   for each micro-batch; the last hands out the gradients
 *     ...                       the caller sums each bucket over all ranks, in place
 *     bert_model_update()
 *     bert_model_report()       the only one of these that waits for a GPU
 *
 * To overlap the sums with the next forward pass, call bert_model_update_bucket() from that pass's
 * `bucket_needed` in place of bert_model_update().
 *
 * On a GPU the other calls only enqueue work on the back end's stream. All memory, other than
 * graphs, is allocated by bert_model_create(). The same calls give the same bits in every run. */
#pragma once

#include <stdbool.h>

#include "common/base/status.h"
#include "worker/apps/bert/model/batch.h"
#include "worker/apps/bert/model/config.h"
#include "worker/apps/bert/model/device.h"

struct bert_model;

/* The weights start as zeros. When `limits` do not fit in memory, the error names the largest
 * micro-batch that would. */
enum status bert_model_create(struct bert_backend *backend, const struct bert_config *config,
                              const struct bert_limits *limits, struct bert_model **model,
                              struct error *error);

/* `model` may be NULL. */
void bert_model_destroy(struct bert_model *model);

/* ---- Parameters ---- */

/* A tensor of Hugging Face's BertForPreTraining, in its layout. The decoder's weight and bias are
 * tied to the word embeddings and to "cls.predictions.bias", and are not listed again. */
struct bert_parameter {
    char name[80];
    int dimensions; /* 1 or 2 */
    int64_t shape[2];
    uint64_t count;
};

/* What a model holds for each parameter. */
enum bert_plane {
    BERT_WEIGHTS,
    BERT_GRADIENTS, /* times the loss scale */
    BERT_FIRST_MOMENTS,
    BERT_SECOND_MOMENTS,
    BERT_PLANE_COUNT,
};

int bert_model_parameter_count(const struct bert_model *model);
const struct bert_parameter *bert_model_parameter(const struct bert_model *model, int index);

/* Copies a whole parameter, of `count` values, to or from host memory. */
enum status bert_model_read(struct bert_model *model, const char *name, enum bert_plane plane,
                            float *values, uint64_t count, struct error *error);
enum status bert_model_write(struct bert_model *model, const char *name, enum bert_plane plane,
                             const float *values, uint64_t count, struct error *error);

/* A plane is also one array, of the buckets end to end. These copy a range of it that begins and
 * ends at multiples of 8. */
uint64_t bert_model_value_count(const struct bert_model *model);
enum status bert_model_read_values(struct bert_model *model, enum bert_plane plane, uint64_t first,
                                   float *values, uint64_t count, struct error *error);
enum status bert_model_write_values(struct bert_model *model, enum bert_plane plane, uint64_t first,
                                    const float *values, uint64_t count, struct error *error);

/* Sets to zero the padding between parameters, in a host copy of a plane's values from `first` on.
 */
void bert_model_clear_padding(const struct bert_model *model, uint64_t first, float *values,
                              uint64_t count);

/* Draws fresh weights: the same for a seed on every machine and back end. */
enum status bert_model_initialize(struct bert_model *model, uint64_t seed, struct error *error);

/* ---- Passes ---- */

/* Contiguous gradients that become final together: the embeddings, one layer, or the heads. */
struct bert_bucket {
    char name[32];    /* "embeddings", "layer.0" and so on, "heads" */
    int index;        /* in forward order, from 0 */
    float *gradients; /* in the back end's memory, at the same address for the model's life */
    uint64_t count;
};

int bert_model_bucket_count(const struct bert_model *model);
const struct bert_bucket *bert_model_bucket(const struct bert_model *model, int index);

struct bert_pass {
    uint64_t seed, step; /* with each sequence's sample index, these decide the dropout */

    /* The losses' divisors: the masked positions and the next-sentence labels in the whole global
     * batch. The sum of all ranks' gradients is then the gradient of the mean loss. */
    uint64_t masked_total, next_total;

    bool first; /* of its step: the gradients start from zero */

    /* May be NULL. Called for every bucket, from the embeddings to the heads,
     * before its weights are read or any gradient is written. A failure ends the pass. */
    enum status (*bucket_needed)(void *user, const struct bert_bucket *bucket, struct error *error);

    /* May be NULL. Called for every bucket, from the heads back to the embeddings, once this pass's
     * work on its gradients is done or is on the back end's stream. The model then leaves them
     * alone until the update or the next pass. A failure ends the pass. */
    enum status (*bucket_ready)(void *user, const struct bert_bucket *bucket, struct error *error);
    void *user;
};

/* Runs forward and backward, and adds to the gradients and to the report's losses. */
enum status bert_model_accumulate(struct bert_model *model, const struct bert_batch *batch,
                                  const struct bert_pass *pass, struct error *error);

/* Runs forward without dropout, and adds to the report's losses. */
enum status bert_model_evaluate(struct bert_model *model, const struct bert_batch *batch,
                                struct error *error);

/* ---- The optimizer ---- */

enum bert_optimizer {
    BERT_ADAMW,
    BERT_LAMB,
};

/* Indexed by enum bert_optimizer, and ends with NULL. */
extern const char *const bert_optimizer_names[];

struct bert_update {
    enum bert_optimizer optimizer;
    double learning_rate;
    double beta1, beta2, epsilon;
    double weight_decay; /* never applied to biases and layer norms */
    double clip_norm;    /* the most that the global gradient norm may be; 0 for no clipping */
    bool freezes_next_sentence; /* that head and its pooler stay as they are */
};

/* Steps the optimizer. If any gradient is not finite it changes no weight, and halves an fp16 loss
 * scale. That depends on the summed gradients alone, so all ranks skip together. */
enum status bert_model_update(struct bert_model *model, const struct bert_update *update,
                              struct error *error);

/* The same step in parts, one for each bucket in forward order. The norm is not known until the
 * last, so clipping goes by that of the previous step. A gradient that is not finite skips its
 * bucket and the later ones; an overflow in the backward pass reaches the first. Without clipping,
 * the weights get the same bits as from bert_model_update(). */
enum status bert_model_update_bucket(struct bert_model *model, const struct bert_update *update,
                                     int index, struct error *error);

/* With the weights and the two moments, this is all that a checkpoint needs from the model. */
struct bert_optimizer_state {
    uint64_t updates;     /* not counting skipped ones */
    uint32_t clean_steps; /* since the loss scale last changed */
    float loss_scale;     /* 1 except in fp16 */
    float last_norm;      /* the latest gradient norm that was finite, or 0 */
};

enum status bert_model_restore(struct bert_model *model, const struct bert_optimizer_state *state,
                               struct error *error);

/* Copies the weights, the moments and the optimizer's state, and goes back to that copy. An update
 * in parts can thus be undone if some sums never arrive. The back end must keep backups. */
enum status bert_model_back_up(struct bert_model *model, struct error *error);
enum status bert_model_roll_back(struct bert_model *model, struct error *error);

/* ---- Results ---- */

/* Sums over this rank's labels, not yet divided. All are doubles, for one allreduce. */
struct bert_score {
    double loss, correct, count;
};

struct bert_report {
    struct bert_score masked, next; /* since the previous report */

    /* Of the latest update. */
    float gradient_norm; /* without the loss scale, before clipping */
    bool skipped;
    struct bert_optimizer_state optimizer;
};

/* Waits for the back end's work, and starts the scores from zero again. */
enum status bert_model_report(struct bert_model *model, struct bert_report *report,
                              struct error *error);
