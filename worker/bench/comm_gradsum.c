#include <inttypes.h>
#include <stdio.h>

#include "worker/bench/comm.h"

static enum status check(gradsum_status status, struct error *error)
{
    if (status == GRADSUM_OK)
        return STATUS_OK;
    return FAIL(error, (enum status)status, "%s", gradsum_last_error());
}

static enum status join(struct comm *comm, struct error *error)
{
    gradsum_context *context = NULL;
    TRY(check(gradsum_init(NULL, &context), error));
    comm->state = context;
    comm->rank = gradsum_rank(context);
    comm->size = gradsum_size(context);
    comm->local_size = gradsum_local_size(context);
    return STATUS_OK;
}

static enum status allocate(struct comm *comm, uint64_t bytes, void **memory, struct error *error)
{
    return check(gradsum_alloc(comm->state, bytes, memory), error);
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
    return check(gradsum_allreduce(comm->state, tensor->data, tensor->data, tensor->count,
                                   tensor->dtype, GRADSUM_SUM, &options, NULL),
                 error);
}

enum status comm_gradsum_start(struct comm *comm, const char *name, const struct tensor *tensor,
                               int priority, gradsum_handle **handle, struct error *error)
{
    gradsum_options options = options_for(tensor);
    options.priority = priority;
    return check(gradsum_push_pull(comm->state, name, tensor->data, tensor->data, tensor->count,
                                   tensor->dtype, GRADSUM_SUM, &options, handle),
                 error);
}

enum status comm_gradsum_wait(gradsum_handle *handle, struct error *error)
{
    return check(gradsum_wait(handle), error);
}

/* A name keeps its size, so each size of a sweep needs its own. */
static enum status push_pull(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    char name[32];
    snprintf(name, sizeof name, "bench.%" PRIu64, tensor->count);
    return comm_gradsum_start(comm, name, tensor, 0, NULL, error);
}

static enum status greatest(struct comm *comm, double *value, struct error *error)
{
    return check(
        gradsum_allreduce(comm->state, value, value, 1, GRADSUM_F64, GRADSUM_MAX, NULL, NULL),
        error);
}

static enum status leave(struct comm *comm, const char *cause, struct error *error)
{
    if (cause)
        gradsum_abort(comm->state, cause);
    return check(gradsum_finalize(comm->state), error);
}

const struct comm_kind comm_gradsum = {
    .open = join,
    .allocate = allocate,
    .allreduce = allreduce,
    .push_pull = push_pull,
    .greatest = greatest,
    .close = leave,
};
