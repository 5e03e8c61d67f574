#include "worker/apps/bench/comm.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "worker/apps/bench/coder.h"
#include "worker/lib/job_check.h"

enum status comm_connect(struct comm *comm, struct error *error)
{
    if (comm->kind == COMM_GRADSUM || comm->baseline)
        return STATUS_OK;
    struct baseline_setup setup = {comm->kind, comm->job, .dtype = (enum dtype)comm->dtype};
    return baseline_open(&setup, &comm->baseline, error);
}

void comm_disconnect(struct comm *comm)
{
    baseline_close(comm->baseline);
    comm->baseline = NULL;
}

enum status comm_join(struct comm *comm, struct error *error)
{
    if (comm->kind == COMM_MPI) {
        TRY(comm_connect(comm, error));
        const struct ranks *ranks = baseline_ranks(comm->baseline);
        comm->rank = ranks->rank;
        comm->size = ranks->size;
        comm->local_size = ranks->local_size;
        return STATUS_OK;
    }
    TRY(job_check(gradsum_init(NULL, &comm->job), error));
    comm->rank = gradsum_rank(comm->job);
    comm->size = gradsum_size(comm->job);
    comm->local_size = gradsum_local_size(comm->job);
    return STATUS_OK;
}

static gradsum_options options_for(const struct tensor *tensor)
{
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.memory = tensor->stream ? GRADSUM_MEMORY_CUDA : GRADSUM_MEMORY_HOST;
    options.stream = tensor->stream;
    options.wire = tensor->wire;
    return options;
}

static gradsum_status issue(gradsum_context *job, const struct op_call *call,
                            const struct tensor *memory, gradsum_handle **handle)
{
    gradsum_options options = options_for(memory);
    void *in = call->input, *out = call->output;
    uint64_t count = call->count;
    gradsum_dtype type = memory->dtype;
    switch (call->kind) {
    case OP_ALLREDUCE:
        return gradsum_allreduce(job, in, out, count, type, GRADSUM_SUM, &options, handle);
    case OP_REDUCE:
        return gradsum_reduce(job, in, out, count, type, GRADSUM_SUM, OP_ROOT, &options, handle);
    case OP_REDUCE_SCATTER:
        return gradsum_reduce_scatter(job, in, out, count, type, GRADSUM_SUM, &options, handle);
    case OP_BROADCAST:
        return gradsum_broadcast(job, out, count, type, OP_ROOT, &options, handle);
    case OP_ALLGATHER:
        return gradsum_allgather(job, in, out, count, type, &options, handle);
    default:
        return gradsum_all_to_all(job, in, out, count, type, &options, handle);
    }
}

/* Waits for the handles up to the first NULL, and releases them. `status` is that of starting them.
 */
static enum status finish_all(struct comm *comm, gradsum_handle **handles, uint64_t count,
                              enum status status, struct error *error)
{
    if (status != STATUS_OK)
        gradsum_abort(comm->job, error->message);
    for (uint64_t i = 0; i < count && handles[i]; i++) {
        gradsum_status result = gradsum_wait(handles[i]);
        status = status == STATUS_OK ? job_check(result, error) : status;
        gradsum_release(handles[i]);
    }
    return status;
}

/* It is an allreduce if `name` is NULL. */
static enum status sum_message(struct comm *comm, const char *name, const struct tensor *tensor,
                               gradsum_options options, gradsum_handle **handle,
                               struct error *error)
{
    const struct coded_part *part;
    TRY(coder_encode(comm->coder, tensor, &options, &part, error));
    uint64_t count = part->message_count;
    if (name)
        return job_check(gradsum_push_pull(comm->job, name, part->sent, part->summed, count,
                                           GRADSUM_F32, GRADSUM_SUM, &options, handle),
                         error);
    return job_check(gradsum_allreduce(comm->job, part->sent, part->summed, count, GRADSUM_F32,
                                       GRADSUM_SUM, &options, handle),
                     error);
}

enum status comm_run(struct comm *comm, const struct op_call *calls, int count,
                     const struct tensor *memory, struct error *error)
{
    if (comm->baseline)
        return baseline_run(comm->baseline, calls, count, memory->stream, error);
    if (comm->coder)
        return sum_message(comm, NULL, memory, options_for(memory), NULL, error);
    gradsum_handle *handles[OP_MOST_TOGETHER] = {0};
    enum status status = STATUS_OK;
    for (int i = 0; i < count && status == STATUS_OK; i++)
        status = job_check(issue(comm->job, &calls[i], memory, i + 1 < count ? &handles[i] : NULL),
                           error);
    return finish_all(comm, handles, COUNT_OF(handles), status, error);
}

enum status comm_allreduce(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    struct op_call call = {OP_ALLREDUCE, tensor->data, tensor->data, tensor->count};
    return comm_run(comm, &call, 1, tensor, error);
}

enum status comm_gradsum_start(struct comm *comm, const char *name, const struct tensor *tensor,
                               int priority, gradsum_handle **handle, struct error *error)
{
    gradsum_options options = options_for(tensor);
    options.priority = priority;
    if (comm->coder)
        return sum_message(comm, name, tensor, options, handle, error);
    return job_check(gradsum_push_pull(comm->job, name, tensor->data, tensor->data, tensor->count,
                                       tensor->dtype, GRADSUM_SUM, &options, handle),
                     error);
}

enum status comm_gradsum_wait(gradsum_handle *handle, struct error *error)
{
    return job_check(gradsum_wait(handle), error);
}

/* A name keeps its size, so each size of a sweep needs its own. */
static enum status start_part(struct comm *comm, const struct tensor *tensor, uint64_t index,
                              gradsum_handle **handle, struct error *error)
{
    uint64_t most = divide_up(tensor->count, comm->names);
    uint64_t first = min_u64(index * most, tensor->count);
    struct tensor part = *tensor;
    part.data = (char *)tensor->data + first * dtype_size((enum dtype)tensor->dtype);
    part.count = min_u64(most, tensor->count - first);
    char name[48];
    snprintf(name, sizeof name, "bench.%" PRIu64 ".%" PRIu64, tensor->count, index);
    return comm_gradsum_start(comm, name, &part, 0, handle, error);
}

enum status comm_push_pull(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    gradsum_handle **handles = calloc(comm->names, sizeof *handles);
    if (!handles)
        return FAIL_MEMORY(error, "the handles");
    enum status status = STATUS_OK;
    for (uint64_t i = 0; i < comm->names && status == STATUS_OK; i++)
        status = start_part(comm, tensor, i, i + 1 < comm->names ? &handles[i] : NULL, error);
    status = finish_all(comm, handles, comm->names, status, error);
    free(handles);
    return status;
}

static enum status gather_greatest(const struct ranks *ranks, double *value, struct error *error)
{
    double *all = calloc((size_t)ranks->size, sizeof *all);
    if (!all)
        return FAIL_MEMORY(error, "a number from each rank");
    enum status status = ranks->gather(ranks->owner, value, all, sizeof *value, error);
    for (int rank = 0; rank < ranks->size; rank++)
        *value = fmax(*value, all[rank]);
    free(all);
    return status;
}

enum status comm_greatest(struct comm *comm, double *value, struct error *error)
{
    if (!comm->job)
        return gather_greatest(baseline_ranks(comm->baseline), value, error);
    return job_check(
        gradsum_allreduce(comm->job, value, value, 1, GRADSUM_F64, GRADSUM_MAX, NULL, NULL), error);
}

/* MPI is left as the process exits, and mpirun ends the job if that is with a failure. */
enum status comm_leave(struct comm *comm, const char *cause, struct error *error)
{
    if (!comm->job)
        return STATUS_OK;
    if (cause)
        gradsum_abort(comm->job, cause);
    return job_check(gradsum_finalize(comm->job), error);
}
