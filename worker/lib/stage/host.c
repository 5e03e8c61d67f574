/* The local stage for host memory. A lone rank lends its tensors to the lane as they are. Several
 * meet in shared memory, where each ring has an area for the result and one for each rank's input.
 */
#include <stdlib.h>
#include <string.h>

#include "common/settings/settings.h"
#include "common/sum/sum.h"
#include "worker/lib/stage/stage.h"

struct host_stage {
    struct stage stage;
    struct stage_params params;
    char *shared;
};

static const struct host_stage *host_of(const struct stage *stage)
{
    return CONTAINER_OF(stage, struct host_stage, stage);
}

static enum status do_nothing(struct stage *stage, struct step *step, struct error *error)
{
    (void)stage;
    (void)step;
    (void)error;
    return STATUS_OK;
}

static enum status lend(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    step->lane_input = step->input;
    step->lane_output = step->output;
    if (!host_of(stage)->params.has_lanes && step->count > 0 && step->input != step->output)
        memcpy(step->output, step->input, step->count * dtype_size(step->dtype));
    return STATUS_OK;
}

static char *input_area(const struct host_stage *host, const struct step *step, uint32_t rank)
{
    uint64_t area = (uint64_t)rank * host->params.ring_count + step->ring;
    return host->shared + area * host->params.staging_bytes + step->staging_offset;
}

static char *result_area(const struct host_stage *host, const struct step *step)
{
    return input_area(host, step, host->params.local_size);
}

static uint64_t own_slice_start(const struct host_stage *host, const struct step *step)
{
    return min_u64(host->params.local_rank * step->slice_capacity, step->count);
}

static void copy_in(char *area, const struct step *step, uint64_t from, uint64_t to)
{
    sum_convert(area + from * dtype_size(step->carried), step->carried,
                (const char *)step->input + from * dtype_size(step->dtype), step->dtype, to - from);
}

static enum status shared_enter(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    const struct host_stage *host = host_of(stage);
    if (!step->input)
        return STATUS_OK;

    char *area = input_area(host, step, host->params.local_rank);
    if (step->source != STEP_ALL) {
        copy_in(result_area(host, step), step, 0, step->count);
    } else if (step->carried != step->dtype) {
        copy_in(area, step, 0, step->count);
    } else {
        /* This rank will read its own slice where it lies. */
        copy_in(area, step, 0, own_slice_start(host, step));
        copy_in(area, step, own_slice_start(host, step) + step->slice_count, step->count);
    }
    return STATUS_OK;
}

static enum status shared_combine(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    const struct host_stage *host = host_of(stage);
    uint64_t at = own_slice_start(host, step) * dtype_size(step->carried);
    step->lane_input = step->lane_output = result_area(host, step) + at;
    if (step->source != STEP_ALL || step->slice_count == 0)
        return STATUS_OK;

    const void *inputs[MAX_LOCAL_SIZE];
    for (uint32_t rank = 0; rank < host->params.local_size; rank++)
        inputs[rank] = input_area(host, step, rank) + at;
    if (step->carried == step->dtype)
        inputs[host->params.local_rank] = (const char *)step->input + at;
    sum_run(&(struct sum_task){
        .output = step->lane_output,
        .inputs = inputs,
        .input_count = host->params.local_size,
        .count = step->slice_count,
        .dtype = step->carried,
        .reduction = step->reduction,
        .divisor = step->divisor,
    });
    return STATUS_OK;
}

static enum status shared_leave(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    if (step->output)
        sum_convert(step->output, step->dtype, result_area(host_of(stage), step), step->carried,
                    step->count);
    return STATUS_OK;
}

static void destroy(struct stage *stage)
{
    free(CONTAINER_OF(stage, struct host_stage, stage));
}

static const struct stage_ops lone_ops = {
    .enter = do_nothing,
    .combine = lend,
    .leave = do_nothing,
    .destroy = destroy,
};

static const struct stage_ops shared_ops = {
    .enter = shared_enter,
    .combine = shared_combine,
    .leave = shared_leave,
    .destroy = destroy,
};

uint64_t host_stage_shared_bytes(const struct stage_params *params)
{
    return (uint64_t)params->ring_count * (params->local_size + 1) * params->staging_bytes;
}

enum status host_stage_open(const struct stage_params *params, char *shared, struct stage **stage,
                            struct error *error)
{
    struct host_stage *host = malloc(sizeof *host);
    if (!host)
        return FAIL_MEMORY(error, "the local stage");
    *host = (struct host_stage){
        {.ops = params->local_size > 1 ? &shared_ops : &lone_ops}, *params, shared};
    if (params->local_size > 1) {
        host->stage.outbound = result_area(host, &(struct step){0});
        host->stage.outbound_bytes = params->ring_count * params->staging_bytes;
    }
    *stage = &host->stage;
    return STATUS_OK;
}
