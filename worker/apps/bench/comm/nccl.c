/* NCCL sums the tensor. A gradsum job introduces the ranks to each other and keeps them in step. */
#include "worker/apps/baselines/baseline.h"
#include "worker/apps/bench/comm.h"

static enum status join(struct comm *comm, struct error *error)
{
    return comm_gradsum.open(comm, error);
}

static enum status connect_gpus(struct comm *comm, struct error *error)
{
    return baseline_open(comm->state, &comm->baseline, error);
}

static enum status allreduce(struct comm *comm, const struct tensor *tensor, struct error *error)
{
    TRY(baseline_start(comm->baseline, tensor->data, tensor->count, tensor->dtype, tensor->stream,
                       error));
    return baseline_finish(comm->baseline, error);
}

static enum status greatest(struct comm *comm, double *value, struct error *error)
{
    return comm_gradsum.greatest(comm, value, error);
}

static void disconnect_gpus(struct comm *comm)
{
    baseline_close(comm->baseline);
}

static enum status leave(struct comm *comm, const char *cause, struct error *error)
{
    return comm_gradsum.close(comm, cause, error);
}

const struct comm_kind comm_nccl = {
    .open = join,
    .connect_gpus = connect_gpus,
    .allreduce = allreduce,
    .greatest = greatest,
    .disconnect_gpus = disconnect_gpus,
    .close = leave,
};
