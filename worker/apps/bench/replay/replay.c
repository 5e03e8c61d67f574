#include "worker/apps/bench/replay/replay.h"

#include <errno.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "worker/apps/bench/pattern.h"

struct step {
    struct comm *comm;
    const struct model *model;
    gradsum_handle *handles[MAX_LAYERS][TENSORS_PER_LAYER];

    /* When the simulated device finishes what it has been given. Sleeping until then, and not for
     * each layer's duration, keeps the lateness of hundreds of wake-ups from adding up. */
    double busy_until;
};

static void compute(struct step *step, double seconds)
{
    if (seconds == 0)
        return;
    step->busy_until += seconds;
    struct timespec until = clock_timespec(step->busy_until);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        continue;
}

static enum status backward(struct step *step, const struct tensor *gradients, struct error *error)
{
    const struct model *model = step->model;
    struct tensor tensor = *gradients;
    for (int layer = model->layer_count - 1; layer >= 0; layer--) {
        compute(step, model->layers[layer].backward);
        for (int i = 0; i < TENSORS_PER_LAYER; i++) {
            tensor.count = model->layers[layer].counts[i];
            if (tensor.count == 0)
                continue;
            char name[32];
            snprintf(name, sizeof name, "%d.%s", layer, i == 0 ? "weight" : "bias");
            TRY(comm_gradsum_start(step->comm, name, &tensor, model->by_priority ? -layer : 0,
                                   &step->handles[layer][i], error));
            tensor.data = (char *)tensor.data + tensor.count * element_size(tensor.dtype);
        }
    }
    return STATUS_OK;
}

/* Blocking does not hold the backward pass up, since that keeps a time of its own. */
static enum status backward_in_buckets(struct step *step, const struct tensor *gradients,
                                       struct error *error)
{
    const struct model *model = step->model;
    struct tensor bucket = *gradients;
    uint64_t least = model_least_bucket(model, element_size(bucket.dtype));
    bucket.count = 0;
    for (int layer = model->layer_count - 1; layer >= 0; layer--) {
        compute(step, model->layers[layer].backward);
        bucket.count += layer_elements(&model->layers[layer]);
        if (layer > 0 && bucket.count < least)
            continue;
        TRY(comm_allreduce(step->comm, &bucket, error));
        bucket.data = (char *)bucket.data + bucket.count * element_size(bucket.dtype);
        bucket.count = 0;
    }
    step->busy_until = clock_now();
    return STATUS_OK;
}

static enum status forward(struct step *step, struct error *error)
{
    for (int layer = 0; layer < step->model->layer_count; layer++) {
        for (int i = 0; i < TENSORS_PER_LAYER; i++) {
            gradsum_handle *handle = step->handles[layer][i];
            if (!handle || gradsum_test(handle) == GRADSUM_OK)
                continue;
            TRY(comm_gradsum_wait(handle, error));
            step->busy_until = clock_now();
        }
        compute(step, step->model->layers[layer].forward);
    }
    return STATUS_OK;
}

enum status replay_step(struct comm *comm, const struct model *model,
                        const struct tensor *gradients, struct error *error)
{
    struct step step = {.comm = comm, .model = model, .busy_until = clock_now()};
    if (comm->kind != COMM_GRADSUM) {
        TRY(backward_in_buckets(&step, gradients, error));
        return forward(&step, error);
    }
    enum status status = backward(&step, gradients, error);
    if (status == STATUS_OK)
        status = forward(&step, error);
    else
        gradsum_abort(comm->job, error->message);
    for (int layer = 0; layer < model->layer_count; layer++) {
        for (int i = 0; i < TENSORS_PER_LAYER; i++) {
            if (step.handles[layer][i])
                gradsum_wait(step.handles[layer][i]);
            gradsum_release(step.handles[layer][i]);
        }
    }
    return status;
}
