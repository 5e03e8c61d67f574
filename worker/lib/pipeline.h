/* One group's work on the progress thread. It announces requests to the sequencer as their inputs
 * become ready, carries out the sequencer's commands with the local stage and the lanes, and
 * finishes the requests. */
#pragma once

#include "worker/lib/intake/watchdog.h"
#include "worker/lib/partition_state.h"
#include "worker/lib/stage/stages.h"

/* The open steps of one order. */
struct flow {
    struct partition_state *states; /* MAX_OPEN_STEPS of them */
    struct segment *segments;
    uint64_t started[PHASE_COUNT];
    uint64_t reported[PHASE_COUNT];
    uint64_t sealed; /* steps that are leaving, and if they end a request, have sealed it */
};

struct pipeline {
    const struct group_info *group;
    const struct lanes *lanes;
    struct task task;
    struct intake intake;
    struct stages stages;
    struct sequencer *sequencer;        /* NULL but on the group's local rank 0 */
    uint64_t sequencer_bit, local_bits; /* for addressing the group's processes on this machine */

    /* Requests that have been announced and have partitions left to start. */
    struct request_list collectives;
    struct request **tensors; /* by id */
    size_t tensor_capacity;

    struct request_list deliveries; /* receives whose data is on its way to the GPU */
    struct stream_waits waits;
    uint64_t answered_count; /* the sequencer need not hear of a wait for so many collectives */

    bool is_retired;
    struct flow flows[ORDER_COUNT];
    struct timer poll;
    double waiting_since; /* for a GPU; 0 after any progress */
    struct watchdog watchdog;
    struct trace *trace; /* NULL without BYTEPS_TRACE_ON */
};

/* An item of the runtime's commands. */
struct command {
    struct pipeline *pipeline;
    struct local_message message;
};

/* From here on its intake can hear from the scheduler. The group need not be open yet. */
void pipeline_init(struct pipeline *pipeline, const struct group_info *group,
                   const struct lanes *lanes);

/* On failure too, the caller closes it. `is_spent` if every rank has finished with the group. */
enum status pipeline_open(struct pipeline *pipeline, struct error *error);
void pipeline_close(struct pipeline *pipeline, bool is_spent);

/* Stops it for good, and withdraws its segments. No other loop may be running. Callers may still
 * use its intake and stages. */
void pipeline_retire(struct pipeline *pipeline);

/* A message from this machine for this group. */
void pipeline_hear(struct pipeline *pipeline, const struct local_message *message);
