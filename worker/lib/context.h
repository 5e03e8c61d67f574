/* A worker's whole life in a job: joining it, and leaving it. */
#pragma once

#include <sys/types.h>

#include "scheduler/port/hosted.h"
#include "worker/lib/lane/allocator.h"
#include "worker/lib/pipeline.h"

struct gradsum_context {
    struct settings settings;
    pid_t process;
    struct member member;
    struct lanes lanes;
    struct intake intake;
    struct pipeline *pipeline;
    struct allocator allocator;
    struct task follower;
    struct hosted_scheduler scheduler;
};

enum servers {
    SERVERS_MAY_CHANGE,
    SERVERS_ARE_FIXED, /* the caller uses the connections, and gives up when the epoch is over */
};

enum status context_open(char *const *environment, struct interrupt interrupt, enum servers servers,
                         struct gradsum_context **created, struct error *error);

/* Waits for the whole job to end, and frees the context. */
enum status context_close(struct gradsum_context *context, struct error *error);

void context_abort(struct gradsum_context *context, const char *cause);

/* The rank that a launcher gives this process, if PyTorch's variables describe the same job; or -1.
 * RANK itself may be left over. For the Python package alone, and so not in gradsum.h. */
__attribute__((visibility("default"))) int gradsum_rank_in_pytorch_store(void);
