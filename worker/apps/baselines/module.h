/* What each of mpi.so, gloo.so and nccl.so offers to baseline.c. A process opens one of them, once,
 * and makes one call to it at a time. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "common/base/thread.h"
#include "proto/types.h"
#include "worker/apps/baselines/ops.h"

/* The processes of a job, or those that MPI has started. */
struct ranks {
    int rank, size, local_size;

    /* `all` gets each rank's `size` bytes. */
    enum status (*gather)(void *owner, const void *own, void *all, size_t size,
                          struct error *error);
    void *owner;
};

/* Every rank's bytes become those of rank 0. */
static inline enum status ranks_broadcast(const struct ranks *ranks, void *bytes, size_t size,
                                          struct error *error)
{
    void *all = calloc((size_t)ranks->size, size);
    if (!all)
        return FAIL_MEMORY(error, "a message from each rank");
    enum status status = ranks->gather(ranks->owner, bytes, all, size, error);
    memcpy(bytes, all, size);
    free(all);
    return status;
}

struct module_setup {
    struct ranks ranks;
    enum dtype dtype;           /* of the program's tensors */
    enum dtype wire_dtype;      /* in which they travel, and are summed */
    uint64_t most_count;        /* of one tensor, if those two differ */
    const char *address;        /* this rank's, for a library that cannot choose one */
    double timeout;             /* seconds */
    struct interrupt interrupt; /* for a library whose waits can be ended */

    /* gradsum's kernels, for a type that the library cannot add as fast. */
    void (*add)(enum dtype dtype, void *output, const void *a, const void *b, size_t count);
};

struct baseline_module {
    /* Only MPI has it, and needs it before all else. With `trains`, a second thread may call. */
    enum status (*launch)(bool trains, struct ranks *ranks, struct error *error);

    /* `setup` lasts until the baseline is closed. */
    enum status (*open)(const struct module_setup *setup, struct error *error);

    /* Host memory holds `wire_dtype`, at most INT_MAX bytes of it, and the call blocks, perhaps for
     * good if a rank is lost. Device memory holds `dtype`, and the call only starts the collective,
     * after the work that is now on `stream`. Where the two types differ, it is an allreduce. */
    enum status (*call)(const struct op_call *call, void *stream, struct error *error);

    /* Starts up to OP_MOST_TOGETHER on host memory, and then waits for them. May be NULL. */
    enum status (*call_together)(const struct op_call *calls, int count, struct error *error);

    /* Only for device memory. The second is called even if `open` has failed. */
    enum status (*finish)(struct error *error);
    void (*close)(void);
};

/* A sum of host memory, in calls of at most `piece_bytes`. */
static inline enum status module_allreduce(const struct baseline_module *module, char *elements,
                                           uint64_t count, enum dtype dtype, uint64_t piece_bytes,
                                           struct error *error)
{
    uint64_t width = dtype_size(dtype), most = piece_bytes / width;
    for (uint64_t at = 0; at < count; at += most) {
        char *piece = elements + at * width;
        struct op_call call = {OP_ALLREDUCE, piece, piece, min_u64(count - at, most)};
        TRY(module->call(&call, NULL, error));
    }
    return STATUS_OK;
}
