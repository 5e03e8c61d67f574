/* --comm nccl: plain NCCL allreduce across all ranks, against which gradsum is measured. The job
 * only carries NCCL's id and says when a rank is lost. One thread uses a baseline, with its GPU as
 * the current device. */
#pragma once

#include <gradsum.h>

#include "common/base/status.h"

struct baseline;

/* Every rank calls it. */
enum status baseline_open(gradsum_context *job, struct baseline **created, struct error *error);

/* From now on f32 travels as `type`, in which NCCL also sums it, and no sum has more than `count`
 * elements. Call it once, before any sum. */
enum status baseline_narrow(struct baseline *baseline, gradsum_dtype type, uint64_t count,
                            struct error *error);

/* Starts summing device memory in place, after the work that is now on `stream`, and beside the
 * work that follows. Every rank starts the same sums in the same order. */
enum status baseline_start(struct baseline *baseline, void *buffer, uint64_t count,
                           gradsum_dtype dtype, void *stream, struct error *error);

/* Waits for all that were started. */
enum status baseline_finish(struct baseline *baseline, struct error *error);

/* `baseline` may be NULL, and the job may have ended. */
void baseline_close(struct baseline *baseline);
