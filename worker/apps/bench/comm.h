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
    void *stream; /* for data on a GPU, which is ready; else NULL */
    gradsum_wire wire;
};

struct comm {
    const struct comm_kind *kind;
    int rank, size, local_size;
    uint64_t names;            /* among which `push_pull` divides a tensor */
    void *state;               /* the kind's own */
    struct baseline *baseline; /* also NCCL's own */
};

typedef enum status comm_sum(struct comm *comm, const struct tensor *tensor, struct error *error);

struct comm_kind {
    /* Joins the job, and fills in the ranks. */
    enum status (*open)(struct comm *comm, struct error *error);

    /* May be NULL. The first is called once the rank has its GPU; the second, even if that has
     * failed, before any memory there is freed. */
    enum status (*connect_gpus)(struct comm *comm, struct error *error);
    void (*disconnect_gpus)(struct comm *comm);

    /* May be NULL. The memory that the library sends best from, which lasts until `close`. */
    enum status (*allocate)(struct comm *comm, uint64_t bytes, void **memory, struct error *error);

    /* Each returns once the result is in the tensor. `push_pull` is NULL if there is none. */
    comm_sum *allreduce, *push_pull;

    /* Replaces `value` with the greatest of all ranks', which also makes it a barrier. */
    enum status (*greatest)(struct comm *comm, double *value, struct error *error);

    /* Leaves the job. With a `cause`, it ends the job for the other ranks too. */
    enum status (*close)(struct comm *comm, const char *cause, struct error *error);
};

extern const struct comm_kind comm_gradsum, comm_nccl;
extern const struct comm_kind comm_mpi; /* only in a build with MPI */

/* A push_pull that blocks only if `handle` is NULL, and the wait for one. */
enum status comm_gradsum_start(struct comm *comm, const char *name, const struct tensor *tensor,
                               int priority, gradsum_handle **handle, struct error *error);
enum status comm_gradsum_wait(gradsum_handle *handle, struct error *error);
