/* The ranks of a run, and their collectives by gradsum or by a baseline. */
#pragma once

#include "worker/apps/baselines/baseline.h"
#include "worker/apps/bench/tensor.h"

struct comm {
    enum comm_kind kind;
    gradsum_dtype dtype;
    uint64_t names; /* among which comm_push_pull() divides a tensor */

    int rank, size, local_size;
    gradsum_context *job;      /* NULL for MPI, which is timed with no gradsum thread beside it */
    struct baseline *baseline; /* NULL for gradsum */

    struct coder *coder; /* NULL unless the wire format has error feedback */
};

/* Joins the job, and fills in the second group of fields. */
enum status comm_join(struct comm *comm, struct error *error);

/* The first is called once the rank has its GPU; the second, even if that has failed, before any
 * memory there is freed. */
enum status comm_connect(struct comm *comm, struct error *error);
void comm_disconnect(struct comm *comm);

/* Starts the calls, and returns once all are done. Their buffers lie in `memory`. */
enum status comm_run(struct comm *comm, const struct op_call *calls, int count,
                     const struct tensor *memory, struct error *error);

/* Each sums in place, and returns once that is done. Only gradsum has the second. */
enum status comm_allreduce(struct comm *comm, const struct tensor *tensor, struct error *error);
enum status comm_push_pull(struct comm *comm, const struct tensor *tensor, struct error *error);

/* Replaces `value` with the greatest of all ranks', which also makes it a barrier. */
enum status comm_greatest(struct comm *comm, double *value, struct error *error);

/* With a `cause`, it ends the job for the other ranks too. */
enum status comm_leave(struct comm *comm, const char *cause, struct error *error);

/* A push_pull that blocks only if `handle` is NULL, and the wait for one. */
enum status comm_gradsum_start(struct comm *comm, const char *name, const struct tensor *tensor,
                               int priority, gradsum_handle **handle, struct error *error);
enum status comm_gradsum_wait(gradsum_handle *handle, struct error *error);
