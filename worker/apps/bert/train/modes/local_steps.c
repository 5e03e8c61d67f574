#include "worker/apps/bert/train/modes/local_steps.h"

#include <stdlib.h>

#include "worker/apps/bert/train/modes/fragments.h"

enum {
    MOST_FRAGMENTS = 8
};

struct local_steps {
    struct local_steps_setup setup;
    struct fragments fragments;
    struct extra *anchor, *momentum;
    struct extra *sent; /* the anchor less this rank's weights, as they were when it set out */
    float *weights;     /* of one fragment */
};

/* Turns count from 1, and 0 stands for the time before the first. */
static int64_t turns_by(const struct local_steps *local, int64_t step)
{
    return step * local->fragments.count / local->setup.options->sync_every;
}

/* The one that sets out at this turn. */
static struct fragment fragment_of(const struct local_steps *local, int64_t turn)
{
    return fragments_get(&local->fragments, (int)((turn - 1) % local->fragments.count));
}

enum status local_steps_open(const struct local_steps_setup *setup, struct local_steps **local,
                             struct error *error)
{
    struct local_steps *self = *local = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error, "local steps");
    self->setup = *setup;
    uint64_t count = bert_model_value_count(setup->model);
    TRY(extras_take(setup->extras, "anchor", count, EXTRA_SHARED, &self->anchor, error));
    setup->extras->anchor = self->anchor;
    TRY(extras_take(setup->extras, "outer_momentum", count, EXTRA_SHARED, &self->momentum, error));
    TRY(extras_take(setup->extras, "sent", count, EXTRA_OWN, &self->sent, error));
    self->fragments = (struct fragments){
        .job = setup->job,
        .wire = setup->options->wire,
        .count = (int)min_u64(setup->options->sync_every, MOST_FRAGMENTS),
        .value_count = count,
    };
    TRY(fragments_open(&self->fragments, setup->extras, error));
    self->weights = calloc(self->fragments.room, sizeof(float));
    return self->weights ? STATUS_OK : FAIL_MEMORY(error, "local steps");
}

void local_steps_close(struct local_steps *local)
{
    if (!local)
        return;
    fragments_close(&local->fragments);
    free(local->weights);
    free(local);
}

enum status local_steps_begin(struct local_steps *local, struct error *error)
{
    struct extra *anchor = local->anchor;
    if (anchor->is_restored)
        return STATUS_OK;
    anchor->is_restored = true;
    return bert_model_read_values(local->setup.model, BERT_WEIGHTS, 0, anchor->values,
                                  anchor->count, error);
}

static enum status read_weights(struct local_steps *local, struct fragment part,
                                struct error *error)
{
    return bert_model_read_values(local->setup.model, BERT_WEIGHTS, part.first, local->weights,
                                  part.count, error);
}

static enum status write_weights(struct local_steps *local, struct fragment part,
                                 struct error *error)
{
    return bert_model_write_values(local->setup.model, BERT_WEIGHTS, part.first, local->weights,
                                   part.count, error);
}

static enum status find_change(struct local_steps *local, struct fragment part, float *change,
                               struct error *error)
{
    TRY(read_weights(local, part, error));
    const float *anchor = local->anchor->values + part.first;
    for (uint64_t i = 0; i < part.count; i++)
        change[i] = anchor[i] - local->weights[i];
    return STATUS_OK;
}

enum status local_steps_send(struct local_steps *local, int64_t step, struct error *error)
{
    int64_t turn = turns_by(local, step);
    if (local->fragments.handle || turn == 0)
        return STATUS_OK;
    struct fragment part = fragment_of(local, turn);
    memcpy(local->fragments.values, local->sent->values + part.first, part.count * sizeof(float));
    return fragments_start(&local->fragments, part, (uint32_t)(turn % UINT32_MAX) + 1, false,
                           error);
}

bool local_steps_has_turn(const struct local_steps *local, int64_t step)
{
    return local && turns_by(local, step) > turns_by(local, step - 1);
}

enum status local_steps_await(struct local_steps *local, struct error *error)
{
    return fragments_await(&local->fragments, error);
}

static enum status take_outer_step(struct local_steps *local, struct fragment part,
                                   struct error *error)
{
    const float rate = (float)local->setup.options->outer_learning_rate;
    const float beta = (float)local->setup.options->outer_momentum;
    float *anchor = local->anchor->values + part.first, *sent = local->sent->values + part.first;
    float *momentum = local->momentum->values + part.first;
    float *mean = local->fragments.values;
    bert_model_clear_padding(local->setup.model, part.first, mean, part.count);
    fragments_keep(&local->fragments, part);
    TRY(read_weights(local, part, error));
    for (uint64_t i = 0; i < part.count; i++) {
        float since_sent = local->weights[i] - (anchor[i] - sent[i]);
        momentum[i] = beta * momentum[i] + mean[i];
        anchor[i] -= rate * (mean[i] + beta * momentum[i]);
        local->weights[i] = anchor[i] + since_sent;
        sent[i] = 0;
    }
    return write_weights(local, part, error);
}

enum status local_steps_turn(struct local_steps *local, int64_t step, struct error *error)
{
    int64_t turn = turns_by(local, step);
    if (turn > 1)
        TRY(take_outer_step(local, fragment_of(local, turn - 1), error));
    struct fragment next = fragment_of(local, turn);
    return find_change(local, next, local->sent->values + next.first, error);
}

/* The commit keeps the survivors' anchors equal. */
static enum status merge_fragment(struct local_steps *local, struct fragment part,
                                  struct error *error)
{
    TRY(find_change(local, part, local->fragments.values, error));
    TRY(fragments_start(&local->fragments, part, 1, true, error));
    TRY(local_steps_await(local, error));
    TRY(job_commit(local->setup.job, error));
    float *anchor = local->anchor->values + part.first;
    for (uint64_t i = 0; i < part.count; i++)
        local->weights[i] = anchor[i] -= local->fragments.values[i];
    memset(local->sent->values + part.first, 0, part.count * sizeof(float));
    return write_weights(local, part, error);
}

/* The fragment in flight is dropped, since its change is still in the weights. */
enum status local_steps_merge(struct local_steps *local, struct error *error)
{
    TRY(local_steps_await(local, error));
    for (int64_t turn = 1; turn <= local->fragments.count; turn++)
        TRY(merge_fragment(local, fragment_of(local, turn), error));
    return STATUS_OK;
}
