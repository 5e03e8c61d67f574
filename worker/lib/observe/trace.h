/* BYTEPS_TRACE_ON: records the chosen steps in memory of a fixed size, and has a thread of its own
 * write them out once they are over. For the progress thread.
 *
 * A named tensor's step is the number of its use. A collective belongs to the latest step of any
 * name; until a name has been used, each collective is a step. */
#pragma once

#include "common/base/clock.h"
#include "worker/lib/partition_state.h"

struct trace;

/* Fails if the file could not be written. On failure too, the caller closes it. */
enum status trace_open(const struct group_info *group, struct trace **created, struct error *error);

/* Writes what has not been written. The intake and the member must still be there. */
void trace_close(struct trace *trace);

/* Decides whether the request is traced. */
void trace_note_ready(struct trace *trace, struct request *request);

/* `time` is one of the partition state's. */
static inline void trace_stamp(const struct partition_state *state, double *time)
{
    if (state->request->traced_step)
        *time = clock_now();
}

/* A partition of a traced request has finished. */
void trace_note_partition(struct trace *trace, const struct partition_state *state);
