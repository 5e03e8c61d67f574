/* One group's local stages, for host and GPU memory. Each is opened when it is first needed. */
#pragma once

#include <stdatomic.h>

#include "worker/lib/runtime.h"
#include "worker/lib/stage/stage.h"

struct stages {
    const struct group_info *group;
    char *shared; /* the board, and then the host stage's areas; NULL for one local rank */
    size_t shared_bytes;
    struct stage_board *board, lone_board;
    _Atomic(struct stage *) opened[MEMORY_COUNT];
};

/* On failure too, the caller closes them. */
enum status stages_open(struct stages *stages, const struct group_info *group, struct error *error);

/* `is_spent` if every rank has finished with the group. */
void stages_close(struct stages *stages, bool is_spent);

/* From any thread. The process's first `pointer` to GPU memory chooses the GPU. */
enum status stages_get(struct stages *stages, enum memory memory, const void *pointer,
                       struct stage **stage, struct error *error);

/* The job has failed: after this no GPU touches the callers' buffers. */
void stages_abort(struct stages *stages);
