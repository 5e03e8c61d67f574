#include "common/base/clock.h"
#include "worker/cuda/stage/gpu_stage.h"

static const double check_period = 0.05;

static enum status add(struct gpu_stage *gpu, struct launch launch, struct error *error)
{
    launch.gpu = gpu;
    return launcher_add(&gpu->device->launcher, launch, error);
}

/* STATUS_PENDING, unless there is a reason why what is awaited will not come. */
static enum status keep_waiting(struct gpu_stage *gpu, struct error *error)
{
    TRY(launcher_check(&gpu->device->launcher, error));
    double now = clock_now();
    if (now > gpu->checked_at + check_period && !atomic_exchange(&gpu->is_checking, true)) {
        gpu->checked_at = now;
        TRY(add(gpu, (struct launch){.run = gpu_launch_check}, error));
    }
    return STATUS_PENDING;
}

/* In this order, so that whatever ended the work early has left its trace. A sibling aborts only
 * once the job has failed, so the cause is on its way here too. */
static enum status test(struct gpu_stage *gpu, const atomic_uint *flag, uint32_t value,
                        struct error *error)
{
    if (!flag_has_reached(flag, value) || gpu->params.board->has_aborted)
        return keep_waiting(gpu, error);
    return launcher_check(&gpu->device->launcher, error);
}

static bool is_ready(const struct ticket *ticket)
{
    return ticket->flags->ready == ticket->use;
}

enum status gpu_stage_test_input(struct stage *stage, struct ticket *ticket, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    const struct ring *ring = ticket->now.unsealed_in;
    bool is_held = ring && ring->early_leaves < gpu->device->early_leaves;
    bool may_start =
        ticket->now.runs_ahead ? !(is_held && gpu->params.job_size) : is_ready(ticket) && !is_held;
    return may_start ? STATUS_OK : keep_waiting(gpu, error);
}

bool gpu_stage_may_run_ahead(struct stage *stage, uint32_t ring)
{
    const struct gpu_stage *gpu = gpu_stage_of(stage);
    return gpu->rings[ring].unsealed == gpu->device->unsealed;
}

void gpu_stage_run_ahead(struct ticket *ticket)
{
    ticket->now.runs_ahead = true;
}

/* A step with nothing to do or to wait for has entered as soon as the one before it has. */
enum status gpu_stage_enter(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    struct ring *ring = &gpu->rings[step->ring];
    bool uses_host = gpu_stage_uses_host(gpu, step);
    bool copies = step->ticket->now.input || step->nccl_count > 0 ||
                  (step->count > 0 && step->source != STEP_NONE);
    bool awaits_input = step->is_first && !is_ready(step->ticket);
    bool awaits_leaves = ring->early_leaves > 0;
    bool launches = awaits_input || (uses_host && (copies || awaits_leaves));
    ring->entered += launches && uses_host;
    step->entered_at = ring->entered;
    step->combined_at = ++ring->combined;
    if (!launches)
        return STATUS_OK;
    return add(gpu,
               (struct launch){gpu_launch_enter, .step = *step, .awaits_input = awaits_input,
                               .awaits_leaves = awaits_leaves},
               error);
}

enum status gpu_stage_test_enter(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    return test(gpu, &gpu->rings[step->ring].flags->entered, step->entered_at, error);
}

enum status gpu_stage_combine(struct stage *stage, struct step *step, struct error *error)
{
    (void)error;
    struct gpu_stage *gpu = gpu_stage_of(stage);
    step->lane_input = gpu_stage_slice(gpu, gpu->host_slices, step);
    step->lane_output = gpu_stage_result(gpu, step);
    step->lane_wire = step->wire;
    return STATUS_OK;
}

void gpu_stage_note_combined(struct stage *stage, struct step *step)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    if (!gpu->device->is_aborted)
        gpu->rings[step->ring].flags->combined = step->combined_at;
}

enum status gpu_stage_leave(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    struct ring *ring = &gpu->rings[step->ring];
    bool launches = step->is_last || step->leaves_early || step->target != STEP_NONE;
    ring->left += launches;
    step->left_at = ring->left;
    ring->early_leaves += step->leaves_early;
    gpu->device->early_leaves += step->leaves_early;
    step->ticket->now.is_certain = stage->leave_is_certain && !step->leaves_early;
    return launches ? add(gpu, (struct launch){gpu_launch_leave, .step = *step}, error) : STATUS_OK;
}

enum status gpu_stage_test_leave(struct stage *stage, struct step *step, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    struct ring *ring = &gpu->rings[step->ring];
    if (step->is_last && !step->ticket->is_launched)
        return keep_waiting(gpu, error);
    TRY(test(gpu, &ring->flags->left, step->left_at, error));
    ring->early_leaves -= step->leaves_early;
    gpu->device->early_leaves -= step->leaves_early;
    return STATUS_OK;
}

static void count_as_sealed(struct ticket *ticket)
{
    if (!ticket->now.unsealed_in)
        return;
    ticket->now.device->unsealed--;
    ticket->now.unsealed_in->unsealed--;
    ticket->now.unsealed_in = NULL;
}

enum status gpu_stage_seal(struct stage *stage, struct ticket *ticket, struct error *error)
{
    if (!ticket->is_launched)
        return keep_waiting(gpu_stage_of(stage), error);
    count_as_sealed(ticket);
    return STATUS_OK;
}

enum status gpu_stage_deliver(struct stage *stage, struct ticket *ticket, struct error *error)
{
    struct gpu_stage *gpu = gpu_stage_of(stage);
    if (!ticket->now.output)
        return STATUS_OK;
    if (!ticket->now.is_delivering)
        TRY(add(gpu, (struct launch){gpu_launch_delivery, .step.ticket = ticket}, error));
    ticket->now.is_delivering = true;
    return ticket->is_launched && ticket->flags->delivered == ticket->use
               ? STATUS_OK
               : keep_waiting(gpu, error);
}

void gpu_stage_release(struct ticket *ticket, bool has_succeeded)
{
    struct gpu_device *device = ticket->now.device;
    if (has_succeeded)
        ticket->flags->succeeded = ticket->use;
    ticket->flags->ended = ticket->use;
    count_as_sealed(ticket);
    mirrors_return(&device->mirrors, ticket->now.input);
    mirrors_return(&device->mirrors, ticket->now.output);
    tickets_return(&device->tickets, ticket);
}
