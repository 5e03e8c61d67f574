/* The local stage for GPU memory. Three streams keep both directions of PCIe and the links between
 * the GPUs busy at once, each with a different partition:
 *
 *   enter   HOPS: reduce-scatter   then  TO_HOST: copy the slice out
 *   leave   TO_DEVICE: copy it in  then  HOPS: all-gather
 *
 * A machine's only GPU has no hops, and a machine that is the whole job has no copies. Where
 * the job shares its work with NCCL, `enter` starts with an allreduce across all machines.
 *
 * So that a stream can wait for an operation and the host need not, the rest of the operation is
 * enqueued at once, with a gate before each copy back. A gate may hold up all that is enqueued
 * after it, so these rules make it stop the GPU only where a waiting host would have stopped:
 *
 * - The order of the launches is one in which they can run one at a time, and the progress thread
 *   needs only flags to see them through.
 * - Steps leave early only while every local rank waits for them, and has no unsealed operation in
 *   another ring, which some peer might need first.
 * - Until they have left, an operation of another ring starts only if all its local ranks wait too.
 *   One that may be shared with NCCL does not start at all, since another machine's GPU would wait
 * in that allreduce, ahead of what this one's gates wait for.
 */
#pragma once

#include "worker/cuda/communicator.h"
#include "worker/cuda/stage/device/device.h"

/* A stage's communicators. */
enum span {
    SPAN_MACHINE,
    SPAN_JOB,
    SPAN_COUNT,
};

struct ring_flags {
    atomic_uint entered, left; /* by the GPU */
    atomic_uint combined;      /* by the host */
};

enum {
    ENTRY_EVENTS = 32
};

/* The steps of one order. */
struct ring {
    struct ring_flags *flags;
    atomic_uint unsealed; /* operations whose work is not all enqueued */

    /* The progress thread's. The first three are the latest values that the flags are due to get.
     */
    uint32_t entered, combined, left;
    unsigned early_leaves; /* that have not finished */

    /* The launcher's, made at their first use. An entry's event may since stand for a later one. */
    cudaEvent_t entries[ENTRY_EVENTS];
    cudaEvent_t early_leave; /* the latest */
};

struct gpu_stage {
    struct stage stage;
    struct stage_params params;
    struct gpu_device *device;
    struct gpu_stage *next;                        /* of the device's */
    struct communicator communicators[SPAN_COUNT]; /* the launcher's */
    atomic_bool is_checking;                       /* gpu_launch_check() is due to run */
    double checked_at;

    /* Each is NULL where the job's shape needs none. The first three hold this rank's slices. */
    char *host_slices;
    char *host_results; /* without RDMA, results replace the slices */
    char *device_slices;
    char *scratch;              /* hops run one after another, so they share it */
    char *coded_out, *coded_in; /* one slice in a lossy format, on its way through each stream */

    struct ring_flags *flags;
    struct ring rings[];
};

static inline struct gpu_stage *gpu_stage_of(struct stage *stage)
{
    return CONTAINER_OF(stage, struct gpu_stage, stage);
}

/* What one rank's slices take of one ring. */
static inline uint64_t gpu_stage_ring_bytes(const struct stage_params *params)
{
    return round_up(divide_up(params->staging_bytes, params->local_size), 4 * KIB);
}

/* The step's place in one of the three areas for slices. */
static inline char *gpu_stage_slice(const struct gpu_stage *gpu, char *slices,
                                    const struct step *step)
{
    if (!slices)
        return NULL;
    return slices + step->ring * gpu_stage_ring_bytes(&gpu->params) +
           step->staging_offset / gpu->params.local_size;
}

static inline char *gpu_stage_result(const struct gpu_stage *gpu, const struct step *step)
{
    return gpu_stage_slice(gpu, gpu->host_results ? gpu->host_results : gpu->host_slices, step);
}

static inline bool gpu_stage_uses_host(const struct gpu_stage *gpu, const struct step *step)
{
    return gpu->params.has_lanes || step->ticket->now.travels_as_messages;
}

/* The operations of struct stage_ops: in phases.c, those of the progress thread, which call
 * neither CUDA nor NCCL, */
enum status gpu_stage_enter(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_combine(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_leave(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_test_enter(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_test_leave(struct stage *stage, struct step *step, struct error *error);
void gpu_stage_note_combined(struct stage *stage, struct step *step);
enum status gpu_stage_test_input(struct stage *stage, struct ticket *ticket, struct error *error);
bool gpu_stage_may_run_ahead(struct stage *stage, uint32_t ring);
void gpu_stage_run_ahead(struct ticket *ticket);
enum status gpu_stage_seal(struct stage *stage, struct ticket *ticket, struct error *error);
enum status gpu_stage_deliver(struct stage *stage, struct ticket *ticket, struct error *error);
void gpu_stage_release(struct ticket *ticket, bool has_succeeded);

/* and in callers.c, those of the callers' threads, whose current device they leave as it was. */
enum status gpu_stage_capture(struct stage *stage, struct submission *submission,
                              struct ticket **ticket, struct error *error);
bool gpu_stage_hold(struct ticket *ticket);
enum status gpu_stage_stream_wait(struct ticket *ticket, void *stream, struct error *error);

/* In launches.c, what the launcher runs for them. A delivery's step has only its ticket. */
enum status gpu_launch_enter(const struct launch *launch, struct error *error);
enum status gpu_launch_leave(const struct launch *launch, struct error *error);
enum status gpu_launch_delivery(const struct launch *launch, struct error *error);

/* In nccl_calls.c: asks CUDA and NCCL for errors, which no flag would show. */
enum status gpu_launch_check(const struct launch *launch, struct error *error);

/* The GPU that holds `pointer`; STATUS_ARGUMENT if none does. */
enum status gpu_holding(const void *pointer, int *device, struct error *error);
