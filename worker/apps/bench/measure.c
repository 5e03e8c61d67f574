#include <stdlib.h>

#include "common/base/clock.h"
#include "common/sum/feedback/feedback.h"
#include "worker/apps/bench/bench.h"
#include "worker/apps/bench/coder.h"
#include "worker/apps/bench/device.h"
#include "worker/apps/bench/operands.h"
#include "worker/apps/bench/pattern.h"
#include "worker/apps/bench/replay/replay.h"
#include "worker/lib/job_check.h"

struct run {
    const struct request *request;
    struct comm *comm;
    struct tensor memory;  /* holds the buffers of every call */
    struct device *device; /* NULL unless they are used on a GPU */
    uint64_t bytes;        /* the size that is being measured */
    bool wrong;            /* this rank has seen a wrong result at this size */
    double *seconds;       /* of each timed iteration at this size */
    int64_t capacity;
    double began;   /* the timed iterations at this size */
    double elapsed; /* from then until the latest one's end; the same on every rank */
};

static struct operands lay_out(const struct run *run, void *memory)
{
    return operands_lay_out(run->request, run->comm, run->bytes, memory);
}

static enum status time_calls(struct run *run, double *seconds, struct error *error)
{
    const struct request *request = run->request;
    struct comm *comm = run->comm;
    const struct tensor *memory = run->device ? &run->device->tensor : &run->memory;
    struct operands operands = lay_out(run, memory->data);
    run->elapsed = clock_now() - run->began;
    TRY(comm_greatest(comm, &run->elapsed, error));
    double start = clock_now();
    if (request->model)
        TRY(replay_step(comm, request->model, memory, error));
    else if (request->named)
        TRY(comm_push_pull(comm, memory, error));
    else
        TRY(comm_run(comm, operands.calls, request->op_count, memory, error));
    if (comm->coder)
        TRY(coder_decode_all(comm->coder, error));
    *seconds = clock_now() - start;
    /* This also keeps a quick rank's checking from taking the CPU of a slow one. */
    TRY(comm_greatest(comm, seconds, error));
    run->elapsed += *seconds;
    return STATUS_OK;
}

static enum status run_coded_round(struct run *run, double *seconds, struct error *error)
{
    bool is_right;
    TRY(time_calls(run, seconds, error));
    TRY(coder_check(run->comm->coder, run->comm->job, &is_right, error));
    run->wrong |= !is_right;
    return STATUS_OK;
}

static enum status run_round(struct run *run, int64_t round, double *seconds, struct error *error)
{
    struct operands operands = lay_out(run, run->memory.data);
    operands_fill(&operands, round);
    if (run->comm->coder)
        return run_coded_round(run, seconds, error);
    if (run->device)
        TRY(device_copy(run->device, &run->device->tensor, &run->memory, error));
    TRY(time_calls(run, seconds, error));
    if (run->device)
        TRY(device_copy(run->device, &run->memory, &run->device->tensor, error));
    run->wrong = run->wrong || !operands_check(&operands, round);
    return STATUS_OK;
}

static int compare_seconds(const void *a, const void *b)
{
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

/* Of the first `count` times. */
static enum status report(struct run *run, int64_t count, bool *verified, struct error *error)
{
    double any_wrong = run->wrong, *timed = run->seconds;
    TRY(comm_greatest(run->comm, &any_wrong, error));
    qsort(timed, (size_t)count, sizeof *timed, compare_seconds);
    struct result result = {
        .bytes = lay_out(run, NULL).whole_bytes,
        .iterations = count,
        .median = (timed[(count - 1) / 2] + timed[count / 2]) / 2,
        .fastest = timed[0],
        .slowest = timed[count - 1],
        .verified = !run->wrong && any_wrong == 0,
    };
    if (run->comm->rank == 0)
        bench_report(run->request, run->comm, &result);
    *verified &= result.verified;
    return STATUS_OK;
}

static enum status make_room(struct run *run, int64_t index, struct error *error)
{
    if (index < run->capacity)
        return STATUS_OK;
    run->capacity = 2 * index + 1;
    double *seconds = realloc(run->seconds, (size_t)run->capacity * sizeof *seconds);
    if (!seconds)
        return FAIL_MEMORY(error, "the times");
    run->seconds = seconds;
    return STATUS_OK;
}

static enum status run_rounds(struct run *run, bool *verified, struct error *error)
{
    const struct request *request = run->request;
    run->wrong = false;
    for (int64_t round = 0; round < request->warmups; round++)
        TRY(run_round(run, round, &(double){0}, error));
    int64_t count = 0;
    run->began = clock_now();
    do {
        int64_t index = request->reports_each ? 0 : count;
        TRY(make_room(run, index, error));
        TRY(run_round(run, request->warmups + count, &run->seconds[index], error));
        if (request->reports_each)
            TRY(report(run, 1, verified, error));
    } while (++count < request->iterations || run->elapsed < request->min_seconds);
    return request->reports_each ? STATUS_OK : report(run, count, verified, error);
}

static void set_size(struct run *run, uint64_t bytes)
{
    run->bytes = bytes;
    run->memory.count = lay_out(run, NULL).memory_bytes / element_size(run->memory.dtype);
    if (run->device)
        run->device->tensor.count = run->memory.count;
}

static enum status run_sizes(struct run *run, bool *verified, struct error *error)
{
    const struct request *request = run->request;
    if (run->device)
        TRY(device_open(run->device, run->comm, &run->memory, error));
    TRY(comm_connect(run->comm, error));
    if (run->comm->rank == 0)
        bench_report_heading(request, run->comm);
    *verified = true;
    for (uint64_t bytes = request->min_bytes;; bytes *= request->factor) {
        set_size(run, bytes);
        if (run->comm->coder)
            coder_clear(run->comm->coder);
        TRY(run_rounds(run, verified, error));
        if (!request->sweeps || bytes > request->max_bytes / request->factor)
            break;
    }
    /* A launcher may end rank 0 as soon as another rank fails, so it must have reported by then. */
    return *verified ? STATUS_OK : comm_greatest(run->comm, &(double){0}, error);
}

enum status bench_measure(const struct request *request, struct comm *comm, bool *verified,
                          struct error *error)
{
    struct device device = {0};
    struct coder coder = {0};
    comm->coder = wire_has_feedback((enum wire_format)request->wire) ? &coder : NULL;
    struct run run = {request,
                      comm,
                      {.dtype = request->dtype, .wire = request->wire},
                      .device = request->on_gpu ? &device : NULL};
    set_size(&run, request->max_bytes);
    uint64_t bytes = run.memory.count * element_size(request->dtype);

    /* gradsum sends its own memory without a copy, and frees it when the rank leaves. */
    bool borrows = comm->kind == COMM_GRADSUM && !request->on_gpu;
    if (borrows)
        TRY(job_check(gradsum_alloc(comm->job, bytes, &run.memory.data), error));
    else
        run.memory.data = malloc(max_u64(bytes, 1));

    enum status status =
        run.memory.data ? run_sizes(&run, verified, error) : FAIL_MEMORY(error, "the tensor");
    comm_disconnect(comm);
    device_close(&device);
    if (status != STATUS_OK && comm->coder)
        gradsum_abort(comm->job, error->message); /* messages may be in flight */
    coder_clear(&coder);
    comm->coder = NULL;
    free(run.seconds);
    if (!borrows)
        free(run.memory.data);
    return status;
}
