/* The libraries that gradsum-bench can time, behind one table of operations. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/status.h"
#include "gradsum.h"

/* What is summed, in place. The caller owns `data`. */
struct tensor {
    void *data;
    uint64_t count;
    gradsum_dtype dtype;
};

struct comm {
    const struct comm_kind *kind;
    int rank, size, local_size;
    void *state; /* the kind's own */
};

typedef enum status comm_sum(struct comm *comm, const struct tensor *tensor, struct error *error);

struct comm_kind {
    /* Joins the job, and fills in the ranks. */
    enum status (*open)(struct comm *comm, struct error *error);

    /* Each returns once the result is in the tensor. `push_pull` is NULL if there is none. */
    comm_sum *allreduce, *push_pull;

    /* Replaces `value` with the greatest of all ranks', which also makes it a barrier. */
    enum status (*greatest)(struct comm *comm, double *value, struct error *error);

    /* Leaves the job. With a `cause`, it ends the job for the other ranks too. */
    enum status (*close)(struct comm *comm, const char *cause, struct error *error);
};

extern const struct comm_kind comm_gradsum;
extern const struct comm_kind comm_mpi; /* only in a build with MPI */
