/* A rank's progress thread, the mesh's loop 0. It announces requests to the sequencer as their
 * inputs become ready, carries out the sequencer's commands with the local stage and the lanes, and
 * finishes the requests. When the job fails, it stops the mesh and fails them. */
#pragma once

#include "common/node/member.h"
#include "worker/lib/intake/intake.h"
#include "worker/lib/lane/lanes.h"

struct pipeline;

/* Meets the machine's other processes; the mesh must not have started. On failure too, the caller
 * closes `*created`. */
enum status pipeline_open(struct member *member, const struct lanes *lanes, struct intake *intake,
                          struct pipeline **created, struct error *error);

/* The mesh must have stopped. */
void pipeline_close(struct pipeline *pipeline);

/* From any thread: the stage for this memory. The first `pointer` to GPU memory chooses the GPU. */
enum status pipeline_stage(struct pipeline *pipeline, enum memory memory, const void *pointer,
                           struct stage **stage, struct error *error);
