/* The baselines against which gradsum is measured: plain collectives across all ranks, by NCCL,
 * Open MPI or Gloo. Each library is a module, so that programs start on a machine that lacks it. A
 * gradsum job introduces the ranks to each other, and says when one is lost.
 *
 * A process opens one baseline, and one thread uses it. Every rank makes the same calls in the
 * same order. */
#pragma once

#include <gradsum.h>

#include "proto/wire.h"
#include "worker/apps/baselines/module.h"

/* What --comm chooses among. All but the first are baselines. */
enum comm_kind {
    COMM_GRADSUM,
    COMM_NCCL,
    COMM_MPI,
    COMM_GLOO,
};

/* Indexed by kind, and ends with NULL. */
extern const char *const comm_names[];

/* Whether it sums the current GPU's memory, and not the host's. */
static inline bool baseline_is_for_gpus(enum comm_kind kind)
{
    return kind == COMM_NCCL;
}

struct baseline_setup {
    enum comm_kind kind;
    gradsum_context *job; /* may be NULL for MPI, if baseline_start() will not be called */
    enum dtype dtype;

    /* The rest is for baseline_start(). */
    enum wire_format wire;
    uint64_t most_count; /* of one tensor */
    int most_started;    /* before each baseline_finish() */
};

struct baseline;

/* Starts MPI for training, and sets the variables that make mpirun's processes a gradsum job. Call
 * it before that job is joined. */
enum status baseline_launch_mpi_job(struct error *error);

/* If it has set `baseline`, that must be closed even after a failure. */
enum status baseline_open(const struct baseline_setup *setup, struct baseline **baseline,
                          struct error *error);

const struct ranks *baseline_ranks(const struct baseline *baseline);

/* Returns once all are done. They are in flight together, if the library can do that. `stream` is
 * NULL for host memory. */
enum status baseline_run(struct baseline *baseline, const struct op_call *calls, int count,
                         void *stream, struct error *error);

/* The same, for one allreduce in place. */
enum status baseline_sum(struct baseline *baseline, void *elements, uint64_t count, void *stream,
                         struct error *error);

/* Starts summing f32 in place, after the work that is now on `stream`, and beside what follows. */
enum status baseline_start(struct baseline *baseline, void *elements, uint64_t count, void *stream,
                           struct error *error);

/* Waits for all that were started. */
enum status baseline_finish(struct baseline *baseline, struct error *error);

/* `baseline` may be NULL, and the job may have ended. */
void baseline_close(struct baseline *baseline);
