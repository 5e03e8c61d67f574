#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "worker/apps/bench/comm.h"
#include "worker/apps/bench/pattern.h"
#include "worker/lib/job_check.h"

static enum status join(struct comm *comm, struct error *error)
{
    gradsum_context *context = NULL;
    TRY(job_check(gradsum_init(NULL, &context), error));
    comm->state = context;
    comm->rank = gradsum_rank(context);
    comm->size = gradsum_size(context);
    comm->local_size = gradsum_local_size(context);
    return STATUS_OK;
}

static enum status allocate(struct comm *comm, uint64_t bytes, void **memory, struct error *error)
{
    return job_check(gradsum_alloc(comm->state, bytes, memory), error);
}

static gradsum_options options_for(const struct tensor *tensor)
{
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.memory = tensor->stream ? GRADSUM_MEMORY_CUDA : GRADSUM_MEMORY_HOST;
    options.stream = tensor->stream;
    options.wire = tensor->wire;
    return options;
}

static enum status allreduce(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    gradsum_options options = options_for(tensor);
    return job_check(gradsum_allreduce(comm->state, tensor->data, tensor->data, tensor->count,
                                       tensor->dtype, GRADSUM_SUM, &options, NULL),
                     error);
}

enum status comm_gradsum_start(struct comm *comm, const char *name, const struct tensor *tensor,
                               int priority, gradsum_handle **handle, struct error *error)
{
    gradsum_options options = options_for(tensor);
    options.priority = priority;
    return job_check(gradsum_push_pull(comm->state, name, tensor->data, tensor->data, tensor->count,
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
    part.data = (char *)tensor->data + first * element_size(tensor->dtype);
    part.count = min_u64(most, tensor->count - first);
    char name[48];
    snprintf(name, sizeof name, "bench.%" PRIu64 ".%" PRIu64, tensor->count, index);
    return comm_gradsum_start(comm, name, &part, 0, handle, error);
}

static enum status push_pull(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    gradsum_handle **handles = calloc(comm->names, sizeof *handles);
    if (!handles)
        return FAIL_MEMORY(error, "the handles");
    enum status status = STATUS_OK;
    for (uint64_t i = 0; i < comm->names && status == STATUS_OK; i++)
        status = start_part(comm, tensor, i, i + 1 < comm->names ? &handles[i] : NULL, error);
    if (status != STATUS_OK)
        gradsum_abort(comm->state, error->message);
    for (uint64_t i = 0; i < comm->names && handles[i]; i++) {
        gradsum_status result = gradsum_wait(handles[i]);
        status = status == STATUS_OK ? job_check(result, error) : status;
        gradsum_release(handles[i]);
    }
    free(handles);
    return status;
}

static enum status greatest(struct comm *comm, double *value, struct error *error)
{
    return job_check(
        gradsum_allreduce(comm->state, value, value, 1, GRADSUM_F64, GRADSUM_MAX, NULL, NULL),
        error);
}

static enum status leave(struct comm *comm, const char *cause, struct error *error)
{
    if (cause)
        gradsum_abort(comm->state, cause);
    return job_check(gradsum_finalize(comm->state), error);
}

const struct comm_kind comm_gradsum = {
    .open = join,
    .allocate = allocate,
    .allreduce = allreduce,
    .push_pull = push_pull,
    .greatest = greatest,
    .close = leave,
};
