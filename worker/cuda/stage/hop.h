/* Plans a partition's hops between GPUs. Nothing here calls CUDA. */
#pragma once

#include "worker/cuda/communicator.h"
#include "worker/cuda/convert.h"
#include "worker/lib/stage/stage.h"

/* One NCCL call, which is the same on all of its ranks, between two conversions that may be empty.
 */
struct hop {
    struct conversion before;
    struct collective_call call;
    struct conversion after;

    /* NCCL has no bitwise reductions. For those the call is a broadcast, which each of this many
     * ranks makes in turn, and `fold` follows it each time. The first only copies. */
    uint32_t turns;
    struct conversion fold;
};

/* Where one rank's hop takes place. Both buffers are device memory. */
struct hop_site {
    uint32_t local_rank, local_size;
    char *scratch; /* hop_scratch_bytes(), which only this hop uses while it runs */
    char *slice;   /* this rank's slice of the step, as it is carried */
};

uint64_t hop_scratch_bytes(const struct stage_params *params);

/* From the inputs to every rank's slice. */
struct hop hop_to_slices(const struct hop_site *site, const struct step *step);

/* From every rank's slice to the outputs. */
struct hop hop_from_slices(const struct hop_site *site, const struct step *step);

/* For the step's `nccl_count` elements, among all `job_size` ranks. */
struct hop hop_across(const struct hop_site *site, const struct step *step, uint32_t job_size);

/* From the inputs straight to the outputs, when the machine is the whole job. */
struct hop hop_to_outputs(const struct hop_site *site, const struct step *step);
