/* The local stage: what happens to a partition inside a machine, before and after the lanes.
 *
 *   enter    takes in every local rank's input         (on GPUs: reduce-scatter, copy to the host)
 *   combine  leaves this rank's slice in host memory, and says where the lane reads and writes it
 *   leave    puts all slices into the outputs          (on GPUs: copy back, all-gather)
 *
 * All local ranks get the same calls in the same order, across both orders and all groups. A phase
 * starts only when the one before has finished on every local rank; `enter`, only when every input
 * is ready; `leave`, only when the lanes have written every slice. Steps of one order pass each
 * phase in turn. The exception is an *early* leave, which a stage that works in the background gets
 * at any time after the step's `enter`, and must itself put behind the lanes' work.
 *
 * The calls come from the progress thread, except where noted, and must not block. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/status.h"
#include "proto/wire.h"

enum {
    STEP_ALL = -1,  /* as a step's source or target: every local rank */
    STEP_NONE = -2, /* a rank of another machine */
};

struct nccl_id {
    char bytes[128];
};

/* What a group's local ranks share, at first zeroed. What a rank writes while opening its stage,
 * all can read from their first `enter` on. */
struct stage_board {
    struct nccl_id machine_id;
    struct nccl_id job_id; /* the sequencers pass it on from the job's first rank */

    /* A kernel that NCCL aborts skips its work but still signals its peers, whose kernels then end
     * with wrong results and no error. So a rank sets this before it aborts, or forces its gates.
     */
    atomic_bool has_aborted;
};

/* Stands for one operation of the caller's on its stream. */
struct ticket;

/* One partition, as one rank sees it. */
struct step {
    uint64_t count;     /* may be 0 */
    enum dtype dtype;   /* of `input` and `output` */
    enum dtype carried; /* of the slices: `dtype`, or a wider type for an integer mean */
    const void *input;  /* NULL if this rank does not contribute */
    void *output;       /* NULL if it does not receive; may be `input` */

    /* These are the same on all local ranks. */
    int source, target;       /* a local rank, STEP_ALL or STEP_NONE */
    enum reduction reduction; /* over the local ranks, for STEP_ALL */
    uint32_t divisor;         /* for REDUCE_MEAN, whose sum of integers always fits `carried` */
    uint64_t slice_capacity;  /* local rank j's slice starts at j times this; a multiple of 64 */

    /* This step alone may use local_size * slice_capacity carried elements from here, in a ring of
     * `staging_bytes`, until it has left on every local rank. After an early leave the stage keeps
     * later steps from the place. A multiple of 64 * local_size. */
    uint32_t ring;
    uint64_t staging_offset;

    uint64_t slice_count; /* this rank's; short or 0 at the end of a partition */

    /* So many elements after those are summed over the whole job by NCCL, within `enter`. The
     * lanes' answer then proves that no machine had aborted by the end of that. */
    uint64_t nccl_count;
    bool is_mean;

    /* How the slice crosses the network. The last two are as in a struct sum_task. */
    enum wire_format wire;
    uint64_t seed, slice_offset;

    /* Set by `combine` in a job with lanes: host memory for the slice. They may be equal. */
    const void *lane_input;
    void *lane_output;
    enum wire_format lane_wire; /* of that memory: `wire` if the stage codes it, or else exact */

    /* The rest is for stages that work in the background. */
    struct ticket *ticket;
    bool is_first, is_last; /* of its operation */
    bool leaves_early;
    uint32_t entered_at, combined_at, left_at; /* the stage's own */
};

struct stage_params {
    uint32_t local_rank;
    uint32_t local_size;
    uint32_t job_rank, job_size; /* the size is 0 unless steps may have an `nccl_count` */
    bool has_lanes;              /* false when the machine is the whole job */
    bool takes_landings;         /* servers may write results into its memory by RDMA */
    uint32_t ring_count;
    uint64_t staging_bytes;  /* of each ring */
    uint64_t max_step_bytes; /* the most that one step takes of a ring */

    struct stage_board *board;

    /* For a struct device_state. It is NULL until the process's first GPU stage is opened. */
    void **device_state;
};

/* What the GPU stages of a process's groups share. */
struct device_state {
    /* Once, when the progress thread has done with its stages. Stages may be destroyed before or
     * after it. */
    void (*close)(struct device_state *state);
};

enum {
    NO_RING = -1
};

/* An operation as the caller submits it. Either buffer may be NULL. */
struct submission {
    const void *input;
    void *output;
    void *stream;
    int ring; /* that of its steps, or NO_RING for a send or a receive */

    /* For an operation that travels as messages: the buffers' sizes, and for `capture` to set, the
     * host memory that stands for them. That of the input is valid once the operation's step has
     * entered, or for a send once its input is ready. */
    bool travels_as_messages;
    uint64_t input_bytes, output_bytes;
    const char *host_input;
    char *host_output;
};

struct stage;

struct stage_ops {
    /* Each starts its phase. */
    enum status (*enter)(struct stage *stage, struct step *step, struct error *error);
    enum status (*combine)(struct stage *stage, struct step *step, struct error *error);
    enum status (*leave)(struct stage *stage, struct step *step, struct error *error);

    /* Nothing is under way, or the job has failed. */
    void (*destroy)(struct stage *stage);

    /* The rest is for stages that work in the background, and NULL in the others. */

    /* Polled after `enter` and after `leave`, until they no longer give STATUS_PENDING. */
    enum status (*test_enter)(struct stage *stage, struct step *step, struct error *error);
    enum status (*test_leave)(struct stage *stage, struct step *step, struct error *error);

    /* The lanes, or the operation's messages, have finished with the step on this rank. */
    void (*note_combined)(struct stage *stage, struct step *step);

    /* The job has failed: stop using the callers' buffers, within a bounded time. */
    void (*abort)(struct stage *stage, const char *cause);

    /* On the caller's thread: checks the buffers (STATUS_ARGUMENT refuses the operation), and marks
     * the point in the stream from which the input is valid. A send's ticket is sealed at once. */
    enum status (*capture)(struct stage *stage, struct submission *submission,
                           struct ticket **ticket, struct error *error);

    /* Polled until the operation may start. */
    enum status (*test_input)(struct stage *stage, struct ticket *ticket, struct error *error);

    /* Whether this ring's steps may leave early, as far as this process's other work goes. */
    bool (*may_run_ahead)(struct stage *stage, uint32_t ring);

    /* The operation may start before its input is ready, which its first step then waits for. */
    void (*run_ahead)(struct ticket *ticket);

    /* Polled after the `leave` of the operation's last step, until all its work is enqueued. */
    enum status (*seal)(struct stage *stage, struct ticket *ticket, struct error *error);

    /* Polled once a receive's message has arrived, until it is in the output. */
    enum status (*deliver)(struct stage *stage, struct ticket *ticket, struct error *error);

    /* On the caller's thread: keeps a sealed ticket for one `stream_wait`, which may come after
     * `release` and `destroy`. False if the job has failed. */
    bool (*hold)(struct ticket *ticket);

    /* On the caller's thread, which it may block, so with no lock that the progress thread takes.
     * Later work on `stream` sees the right result or never runs. STATUS_PENDING if the job's
     * failure has stopped the GPU: the operation's own outcome then says why. */
    enum status (*stream_wait)(struct ticket *ticket, void *stream, struct error *error);

    /* On any thread, once for each ticket, and before `destroy`. */
    void (*release)(struct ticket *ticket, bool has_succeeded);
};

struct stage {
    const struct stage_ops *ops;

    /* `leave` works in the background, and unless it is early, gives the right result even if the
     * job fails. */
    bool leave_is_certain;

    /* Host memory of the stage's own from which lanes send, if it has any. */
    void *outbound;
    uint64_t outbound_bytes;

    /* The same for memory that servers may write results into by RDMA. It never holds an input,
     * which a server that dies halfway would spoil. */
    void *inbound;
    uint64_t inbound_bytes;
};

/* For host memory. With several local ranks, `shared` is host_stage_shared_bytes() that all map. */
enum status host_stage_open(const struct stage_params *params, char *shared, struct stage **stage,
                            struct error *error);
uint64_t host_stage_shared_bytes(const struct stage_params *params);

/* For GPU memory, on the thread of the first caller to pass some. `pointer` is one of its buffers,
 * or NULL. */
enum status device_stage_open(const struct stage_params *params, const void *pointer,
                              struct stage **stage, struct error *error);

/* What the module stage.so offers to device_stage_open(). */
struct stage_module {
    enum status (*open)(const struct stage_params *params, const void *pointer,
                        struct stage **stage, struct error *error);
};
