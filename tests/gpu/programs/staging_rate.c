/* Measures the GPU stage beside plain pinned copies, in one run: staging-rate [MIB].
 *
 * A tensor goes to the host and back in partitions, as the progress thread would take it with the
 * least credit that a job gets, but with a lane that takes no time. The limit is two large pinned
 * copies at once, one each way. Rates count the tensor's bytes once. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "common/base/clock.h"
#include "common/base/parse.h"
#include "scheduler/epoch/geometry.h"
#include "worker/cuda/gpu.h"
#include "worker/lib/stage/stage.h"

enum {
    ROUNDS = 15,
    TIMER_SLACK_NS = 2000,
};
static const double poll_seconds = 20e-6;

enum measure {
    TO_HOST = 1,
    TO_DEVICE = 2,
    BOTH_WAYS = TO_HOST | TO_DEVICE,
    STAGED,
};

struct rig {
    uint64_t bytes, partition_bytes, credit;
    char *input, *output, *pinned; /* `pinned` has room for both */
    cudaStream_t streams[2];
    struct stage *stage;
    struct step *steps;
    struct ticket *ticket;
    struct stage_board board;
    void *device_state;
};

static enum status copy_plainly(const struct rig *rig, enum measure ways, struct error *error)
{
    if (ways & TO_HOST)
        TRY_GPU(cudaMemcpyAsync(rig->pinned, rig->input, rig->bytes, cudaMemcpyDeviceToHost,
                                rig->streams[0]),
                error);
    if (ways & TO_DEVICE)
        TRY_GPU(cudaMemcpyAsync(rig->output, rig->pinned + rig->bytes, rig->bytes,
                                cudaMemcpyHostToDevice, rig->streams[1]),
                error);
    TRY_GPU(cudaStreamSynchronize(rig->streams[0]), error);
    return GPU_CHECK(cudaStreamSynchronize(rig->streams[1]), error);
}

static struct step step_at(const struct rig *rig, uint64_t index)
{
    uint64_t at = index * rig->partition_bytes;
    uint64_t count = min_u64(rig->partition_bytes, rig->bytes - at);
    return (struct step){
        .count = count,
        .dtype = DTYPE_U8,
        .carried = DTYPE_U8,
        .input = rig->input + at,
        .output = rig->output + at,
        .source = STEP_ALL,
        .target = STEP_ALL,
        .slice_capacity = round_up(count, 64),
        .staging_offset = index % rig->credit * rig->partition_bytes,
        .slice_count = count,
        .ticket = rig->ticket,
    };
}

struct progress {
    uint64_t entered, leaving, left;
};

static enum status start_leaving(const struct rig *rig, struct progress *at, struct error *error)
{
    for (; at->leaving < at->entered; at->leaving++) {
        struct step *step = &rig->steps[at->leaving % rig->credit];
        TRY(rig->stage->ops->test_enter(rig->stage, step, error));
        TRY(rig->stage->ops->combine(rig->stage, step, error));
        TRY(rig->stage->ops->leave(rig->stage, step, error));
    }
    return STATUS_OK;
}

static enum status finish_leaving(const struct rig *rig, struct progress *at, struct error *error)
{
    for (; at->left < at->leaving; at->left++)
        TRY(rig->stage->ops->test_leave(rig->stage, &rig->steps[at->left % rig->credit], error));
    return STATUS_OK;
}

static enum status copy_staged(const struct rig *rig, struct error *error)
{
    uint64_t count = divide_up(rig->bytes, rig->partition_bytes);
    struct timespec pause = clock_timespec(poll_seconds);
    for (struct progress at = {0}; at.left < count;) {
        for (; at.entered < min_u64(count, at.left + rig->credit); at.entered++) {
            struct step *step = &rig->steps[at.entered % rig->credit];
            *step = step_at(rig, at.entered);
            TRY(rig->stage->ops->enter(rig->stage, step, error));
        }
        nanosleep(&pause, NULL);
        if (start_leaving(rig, &at, error) > STATUS_PENDING ||
            finish_leaving(rig, &at, error) > STATUS_PENDING)
            return error->status;
    }
    return STATUS_OK;
}

static int compare_numbers(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median, in GB/s. */
static enum status time_copies(const struct rig *rig, enum measure measure, double *rate,
                               struct error *error)
{
    double rates[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        double start = clock_now();
        TRY(measure == STAGED ? copy_staged(rig, error) : copy_plainly(rig, measure, error));
        rates[i] = (double)rig->bytes / (clock_now() - start) / 1e9;
    }
    qsort(rates, ROUNDS, sizeof *rates, compare_numbers);
    *rate = rates[ROUNDS / 2];
    return STATUS_OK;
}

static char pattern(uint64_t index)
{
    return (char)(index * 0x9e3779b97f4a7c15 >> 56);
}

static enum status check_output(const struct rig *rig, struct error *error)
{
    TRY_GPU(cudaMemcpy(rig->pinned, rig->output, rig->bytes, cudaMemcpyDeviceToHost), error);
    for (uint64_t i = 0; i < rig->bytes; i++)
        if (rig->pinned[i] != pattern(i))
            return FAIL(error, STATUS_DEVICE, "staging changed byte %zu", (size_t)i);
    return STATUS_OK;
}

static enum status set_up(struct rig *rig, struct error *error)
{
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    geometry_choose(&(struct layout){.local_size = 1, .reducer_count = 1},
                    &(Gs__Geometry)GS__GEOMETRY__INIT, &(struct measurement){0}, &geometry);
    rig->partition_bytes = geometry.device_partition_bytes;
    rig->credit = geometry.credit;
    rig->steps = calloc(rig->credit, sizeof *rig->steps);
    if (!rig->steps)
        return FAIL_MEMORY(error, "the steps");

    int count;
    TRY(gpu_count(&count, error));
    TRY_GPU(cudaMalloc((void **)&rig->input, rig->bytes), error);
    TRY_GPU(cudaMalloc((void **)&rig->output, rig->bytes), error);
    TRY_GPU(cudaMallocHost((void **)&rig->pinned, 2 * rig->bytes), error);
    for (uint64_t i = 0; i < 2 * rig->bytes; i++)
        rig->pinned[i] = pattern(i);
    TRY_GPU(cudaMemcpy(rig->input, rig->pinned, rig->bytes, cudaMemcpyHostToDevice), error);
    for (int i = 0; i < 2; i++)
        TRY(gpu_create_urgent_stream(&rig->streams[i], error));
    struct stage_params params = {
        .local_size = 1,
        .has_lanes = true,
        .ring_count = 1,
        .staging_bytes = rig->credit * rig->partition_bytes,
        .max_step_bytes = rig->partition_bytes,
        .board = &rig->board,
        .device_state = &rig->device_state,
    };
    TRY(device_stage_open(&params, rig->input, &rig->stage, error));
    struct submission submission = {rig->input, .output = rig->output};
    TRY(rig->stage->ops->capture(rig->stage, &submission, &rig->ticket, error));
    return GPU_CHECK(cudaDeviceSynchronize(), error);
}

static enum status run(struct rig *rig, struct error *error)
{
    double rates[STAGED + 1];
    TRY(set_up(rig, error));
    for (enum measure measure = TO_HOST; measure <= STAGED; measure++)
        TRY(time_copies(rig, measure, &rates[measure], error));
    TRY(check_output(rig, error));
    printf("staging %.1f GB/s, %.0f%% of pinned copies both ways at once (%.1f; alone %.1f to the "
           "host, %.1f back)\n",
           rates[STAGED], 100 * rates[STAGED] / rates[BOTH_WAYS], rates[BOTH_WAYS], rates[TO_HOST],
           rates[TO_DEVICE]);
    return STATUS_OK;
}

int main(int argc, char **argv)
{
    int64_t mebibytes = 256;
    if (argc > 2 || (argc == 2 && (!parse_integer(argv[1], &mebibytes) || mebibytes < 1)))
        return 2;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    struct rig rig = {.bytes = mebibytes * MIB};
    struct error error;
    enum status status = run(&rig, &error);
    if (status != STATUS_OK)
        fprintf(stderr, "staging-rate: %s\n", error.message);
    if (rig.ticket)
        rig.stage->ops->release(rig.ticket, status == STATUS_OK);
    if (rig.stage)
        rig.stage->ops->destroy(rig.stage);
    struct device_state *state = rig.device_state;
    if (state)
        state->close(state);
    free(rig.steps);
    return status != STATUS_OK;
}
