/* The local stage for GPU memory. Three streams keep both directions of PCIe and the links between
 * the GPUs busy at once, each with a different partition:
 *
 *   enter   HOPS: reduce-scatter   then  TO_HOST: copy the slice out
 *   leave   TO_DEVICE: copy it in  then  HOPS: all-gather
 *
 * A machine's only GPU has no hops, and a machine that is the whole job has no copies. */
#pragma once

#include <stdatomic.h>

#include "worker/cuda/communicator.h"
#include "worker/cuda/stage/tickets.h"
#include "worker/lib/stage/stage.h"

enum stream_job {
    STREAM_TO_HOST,
    STREAM_TO_DEVICE,
    STREAM_HOPS,
    STREAM_COUNT,
};

/* What the local ranks share. */
struct gpu_board {
    ncclUniqueId id;

    /* A kernel that NCCL aborts skips its work but still signals its peers, whose kernels then end
     * with wrong results and no error. So a rank sets this before it aborts. */
    atomic_bool has_aborted;
};

_Static_assert(sizeof(struct gpu_board) <= STAGE_BOARD_BYTES, "the board has room");

/* What the stages of a process's groups share. With NCCL's calls for all of them on one stream,
 * every GPU runs them in the same order. */
struct gpu_streams {
    struct gpu_stage *users; /* a list */
    bool is_aborted;
    int device;
    cudaStream_t streams[STREAM_COUNT];
};

struct gpu_stage {
    struct stage stage;
    struct stage_params params;
    int device;
    struct tickets tickets;

    /* The progress thread's. */
    struct gpu_streams *shared;
    struct gpu_stage *next_user;
    cudaStream_t *streams; /* those of `shared` */
    cudaEvent_t handover;  /* from one of those to another */
    struct communicator communicator;
    bool calling; /* the phase that is being started has made its NCCL call */

    /* Each is NULL where the job's shape needs none. The first three hold this rank's slices. */
    char *host_slices;
    char *host_results; /* without RDMA, results replace the slices */
    char *device_slices;
    char *scratch; /* hops run one after another, so they share it */
};

static inline struct gpu_stage *gpu_stage_of(struct stage *stage)
{
    return CONTAINER_OF(stage, struct gpu_stage, stage);
}

/* NULL for a machine's only GPU. */
static inline struct gpu_board *gpu_stage_board(const struct gpu_stage *gpu)
{
    return gpu->params.board;
}

/* What one rank's slices take of one ring. */
static inline uint64_t gpu_stage_ring_bytes(const struct stage_params *params)
{
    return round_up(divide_up(params->staging_bytes, params->local_size), 4 * KIB);
}

/* The operations of struct stage_ops: in phases.c, those of the progress thread, */
enum status gpu_stage_enter(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_combine(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_leave(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_test(struct stage *stage, struct step *step, struct error *error);
enum status gpu_stage_test_input(struct stage *stage, struct ticket *ticket, struct error *error);
enum status gpu_stage_seal(struct stage *stage, struct ticket *ticket, struct error *error);

/* and in callers.c, those of the callers' threads, whose current device they leave as it was. */
enum status gpu_stage_capture(struct stage *stage, const void *input, const void *output,
                              void *stream, struct ticket **ticket, struct error *error);
enum status gpu_stage_stream_wait(struct stage *stage, struct ticket *ticket, void *stream,
                                  struct error *error);
void gpu_stage_release(struct stage *stage, struct ticket *ticket);

/* The GPU that holds `pointer`; STATUS_ARGUMENT if none does. */
enum status gpu_holding(const void *pointer, int *device, struct error *error);

/* Makes `device` current, until gpu_return() is given what was before. */
enum status gpu_visit(int device, int *before, struct error *error);
void gpu_return(int device, int before);
