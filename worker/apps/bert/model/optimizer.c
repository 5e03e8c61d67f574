/* Cuts the parameters into slices, and has the back end update them. */
#include <assert.h>

#include "worker/apps/bert/model/internal.h"

const char *const bert_optimizer_names[] = {"adamw", "lamb", NULL};

static int slices_of(const struct parameter *parameter)
{
    return (int)divide_up(parameter->public.count, SLICE_MAX);
}

void optimizer_declare(struct bert_model *model)
{
    struct store *store = &model->net.store;
    model->slice_count = 0;
    for (int i = 0; i < store->parameter_count; i++)
        model->slice_count += slices_of(&store->parameters[i]);
    model->slices = store_take(store, model->slice_count * sizeof(struct slice));
    model->slice_sums = store_take_floats(store, 2 * (uint64_t)model->slice_count);
    if (!model->net.backend->keeps_backup)
        return;
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++) {
        if (plane != BERT_GRADIENTS)
            model->backup_planes[plane] = store_take_floats(store, store->value_count);
    }
    model->backup_state = store_take(store, sizeof *model->backup_state);
}

/* Uploads a parameter's slices, the first of which is number `first`. */
static void upload_slices(struct bert_model *model, const struct parameter *parameter, int first)
{
    struct slice group[256];
    int count = slices_of(parameter);
    uint64_t values = round_up(parameter->public.count, 8);
    for (int i = 0, held = 0; i < count; i++) {
        uint64_t start = (uint64_t)i * SLICE_MAX;
        group[held++] = (struct slice){
            .offset = parameter->offset + start,
            .count = (int32_t)min_u64(values - start, SLICE_MAX),
            .first_peer = first,
            .end_peer = first + count,
            .decays = parameter->role == ROLE_MATRIX,
        };
        if (held == COUNT_OF(group) || i == count - 1) {
            model->net.ops->upload(model->net.backend, &model->slices[first + i + 1 - held], group,
                                   held * sizeof *group);
            held = 0;
        }
    }
}

static bool scales_loss(const struct bert_model *model)
{
    return model->net.backend->precision == BERT_PRECISION_FP16;
}

void optimizer_start(struct bert_model *model)
{
    const struct network *net = &model->net;
    for (int i = 0, first = 0; i < net->store.parameter_count; i++) {
        upload_slices(model, &net->store.parameters[i], first);
        first += slices_of(&net->store.parameters[i]);
    }
    struct step_state step_state = {
        .report.optimizer.loss_scale = scales_loss(model) ? LOSS_SCALE_INITIAL : 1,
    };
    net->ops->upload(net->backend, net->step_state, &step_state, sizeof step_state);
}

static bool is_fraction(double value)
{
    return value >= 0 && value < 1;
}

static bool is_amount(double value)
{
    return value >= 0 && isfinite(value);
}

static enum status check_update(const struct bert_update *update, struct error *error)
{
    if (!is_fraction(update->beta1) || !is_fraction(update->beta2))
        return FAIL(error, STATUS_ARGUMENT,
                    "the optimizer's betas are %g and %g, but must be at least 0 and under 1",
                    update->beta1, update->beta2);
    if (!is_amount(update->epsilon) || update->epsilon < 1e-30)
        return FAIL(error, STATUS_ARGUMENT, "the optimizer's epsilon is %g, not at least 1e-30",
                    update->epsilon);
    if (!is_amount(update->learning_rate) || !is_amount(update->weight_decay) ||
        !is_amount(update->clip_norm))
        return FAIL(error, STATUS_ARGUMENT,
                    "the learning rate (%g), weight decay (%g) and clipping norm (%g) must be "
                    "finite and not negative",
                    update->learning_rate, update->weight_decay, update->clip_norm);
    return STATUS_OK;
}

static int slices_before(const struct store *store, uint64_t offset)
{
    int count = 0;
    for (int i = 0; i < store->parameter_count && store->parameters[i].offset < offset; i++)
        count += slices_of(&store->parameters[i]);
    return count;
}

static enum status update_buckets(struct bert_model *model, const struct bert_update *update,
                                  int first, int last, struct error *error)
{
    const struct network *net = &model->net;
    const float *gradients = net->store.planes[BERT_GRADIENTS];
    uint64_t start = model->buckets[first].gradients - gradients;
    uint64_t end = model->buckets[last].gradients - gradients + model->buckets[last].count;
    if (update->freezes_next_sentence) /* its parameters are the last */
        end = min_u64(end, model->next_sentence.pooler.linear.weight);
    TRY(check_update(update, error));
    struct update_op op = {
        .options = *update,
        .scales_loss = scales_loss(model),
        .working = net->store.working,
        .slices = model->slices,
        .first_slice = slices_before(&net->store, start),
        .end_slice = slices_before(&net->store, end),
        .first_part = first == 0,
        .last_part = last == model->bucket_count - 1,
        .slice_sums = model->slice_sums,
        .step_state = net->step_state,
    };
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++)
        op.planes[plane] = net->store.planes[plane];
    net->ops->plan_update(net->backend, &op);
    net->ops->update(net->backend, &op);
    return net->ops->check(net->backend, error);
}

enum status bert_model_update(struct bert_model *model, const struct bert_update *update,
                              struct error *error)
{
    return update_buckets(model, update, 0, model->bucket_count - 1, error);
}

enum status bert_model_update_bucket(struct bert_model *model, const struct bert_update *update,
                                     int index, struct error *error)
{
    return update_buckets(model, update, index, index, error);
}

enum status bert_model_restore(struct bert_model *model, const struct bert_optimizer_state *state,
                               struct error *error)
{
    const struct network *net = &model->net;
    if (!(state->loss_scale >= 1 && state->loss_scale <= LOSS_SCALE_MAX))
        return FAIL(error, STATUS_ARGUMENT, "the loss scale is %g, but must be from 1 to %.0f",
                    state->loss_scale, LOSS_SCALE_MAX);
    struct bert_optimizer_state restored = *state;
    if (!scales_loss(model))
        restored.loss_scale = 1;
    net->ops->upload(net->backend, &net->step_state->report.optimizer, &restored, sizeof restored);
    return net->ops->check(net->backend, error);
}

static void copy_state(const struct network *net, float *const *to_planes,
                       struct bert_optimizer_state *to_state, float *const *planes,
                       const struct bert_optimizer_state *state)
{
    assert(net->backend->keeps_backup);
    for (int plane = 0; plane < BERT_PLANE_COUNT; plane++) {
        if (plane != BERT_GRADIENTS)
            net->ops->copy(net->backend, to_planes[plane], planes[plane],
                           net->store.value_count * sizeof(float));
    }
    net->ops->copy(net->backend, to_state, state, sizeof *state);
}

enum status bert_model_back_up(struct bert_model *model, struct error *error)
{
    const struct network *net = &model->net;
    copy_state(net, model->backup_planes, model->backup_state, net->store.planes,
               &net->step_state->report.optimizer);
    return net->ops->check(net->backend, error);
}

enum status bert_model_roll_back(struct bert_model *model, struct error *error)
{
    const struct network *net = &model->net;
    copy_state(net, net->store.planes, &net->step_state->report.optimizer, model->backup_planes,
               model->backup_state);
    net->ops->narrow(net->backend, net->store.working, net->store.planes[BERT_WEIGHTS],
                     net->store.value_count);
    return net->ops->check(net->backend, error);
}
