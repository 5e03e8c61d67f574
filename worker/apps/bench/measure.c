#include <inttypes.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/apps/bench/bench.h"
#include "worker/apps/bench/device.h"
#include "worker/apps/bench/pattern.h"
#include "worker/apps/bench/replay/replay.h"
#include "worker/lib/job_check.h"

struct run {
    struct comm *comm;
    comm_sum *sum;
    const struct model *model; /* if not NULL, a step of it replaces the sum */
    struct tensor tensor;
    struct device *device; /* NULL unless the sum is on a GPU */
    bool wrong;            /* this rank has seen a wrong sum */
};

static enum status time_sum(struct run *run, double *seconds, struct error *error)
{
    struct comm *comm = run->comm;
    double ignored = 0;
    TRY(comm_greatest(comm, &ignored, error));
    const struct tensor *tensor = run->device ? &run->device->tensor : &run->tensor;
    double start = clock_now();
    TRY(run->model ? replay_step(comm, run->model, tensor, error) : run->sum(comm, tensor, error));
    *seconds = clock_now() - start;
    /* This also keeps a quick rank's checking from taking the CPU of a slow one. */
    return comm_greatest(comm, seconds, error);
}

static enum status run_round(struct run *run, int64_t round, double *seconds, struct error *error)
{
    const struct comm *comm = run->comm;
    pattern_fill(&run->tensor, comm->rank, comm->size, round);
    if (run->device)
        TRY(device_copy(run->device, &run->device->tensor, &run->tensor, error));
    TRY(time_sum(run, seconds, error));
    if (run->device)
        TRY(device_copy(run->device, &run->tensor, &run->device->tensor, error));
    uint64_t index = pattern_check(&run->tensor, comm->size, round);
    if (index < run->tensor.count && !run->wrong) {
        run->wrong = true;
        log_error("rank %d got a wrong sum at element %" PRIu64 " in round %" PRId64, comm->rank,
                  index, round);
    }
    return STATUS_OK;
}

static int compare_seconds(const void *a, const void *b)
{
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

static enum status run_rounds(const struct request *request, struct run *run, double *seconds,
                              struct result *result, struct error *error)
{
    run->wrong = false;
    int64_t count = request->iterations;
    for (int64_t round = 0; round < request->warmups + count; round++)
        TRY(run_round(run, round, &seconds[round], error));
    double any_wrong = run->wrong;
    TRY(comm_greatest(run->comm, &any_wrong, error));

    double *timed = seconds + request->warmups;
    qsort(timed, (size_t)count, sizeof *timed, compare_seconds);
    *result = (struct result){
        .bytes = run->tensor.count * element_size(run->tensor.dtype),
        .median = (timed[(count - 1) / 2] + timed[count / 2]) / 2,
        .fastest = timed[0],
        .slowest = timed[count - 1],
        .verified = !run->wrong && any_wrong == 0,
    };
    return STATUS_OK;
}

static enum status run_sizes(const struct request *request, struct run *run, double *seconds,
                             bool *verified, struct error *error)
{
    if (run->device)
        TRY(device_open(run->device, run->comm, &run->tensor, error));
    TRY(comm_connect(run->comm, error));
    *verified = true;
    for (uint64_t bytes = request->min_bytes;; bytes *= request->factor) {
        struct result result;
        run->tensor.count = bytes / element_size(request->dtype);
        if (run->device)
            run->device->tensor.count = run->tensor.count;
        TRY(run_rounds(request, run, seconds, &result, error));
        if (run->comm->rank == 0)
            bench_report(request, run->comm, &result);
        *verified &= result.verified;
        if (!request->sweeps || bytes > request->max_bytes / request->factor)
            break;
    }
    /* A launcher may end rank 0 as soon as another rank fails, so it must have reported by then. */
    return *verified ? STATUS_OK : comm_greatest(run->comm, &(double){0}, error);
}

enum status bench_measure(const struct request *request, struct comm *comm, bool *verified,
                          struct error *error)
{
    /* gradsum sends its own memory without a copy, and frees it when the rank leaves. */
    bool borrows = comm->kind == COMM_GRADSUM && !request->on_gpu;
    void *data = NULL;
    if (borrows)
        TRY(job_check(gradsum_alloc(comm->job, request->max_bytes, &data), error));
    else
        data = malloc(max_u64(request->max_bytes, 1));

    struct device device = {0};
    struct run run = {
        .comm = comm,
        .sum = request->named ? comm_push_pull : comm_allreduce,
        .model = request->model,
        .tensor = {data, request->max_bytes / element_size(request->dtype), request->dtype,
                   .wire = request->wire},
        .device = request->on_gpu ? &device : NULL,
    };
    double *seconds = calloc((size_t)(request->warmups + request->iterations), sizeof *seconds);
    enum status status = run.tensor.data && seconds
                             ? run_sizes(request, &run, seconds, verified, error)
                             : FAIL_MEMORY(error, "the tensor");
    comm_disconnect(comm);
    device_close(&device);
    free(seconds);
    if (!borrows)
        free(data);
    return status;
}
