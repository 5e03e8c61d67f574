/* The callers' side of a worker: the calls that wait for its life cycle. A gradsum_context is one
 * of the worker's groups. */
#pragma once

#include "scheduler/port/deputy.h"
#include "scheduler/port/hosted.h"
#include "worker/lib/lane/allocator.h"
#include "worker/lib/worker.h"

/* All that gradsum_init() makes. */
struct instance {
    struct settings settings;
    struct worker worker;
    struct allocator allocator;
    struct hosted_scheduler scheduler;
    struct deputy deputy;
};

static inline struct instance *instance_of(const struct group *group)
{
    return CONTAINER_OF(group->info.runtime, struct instance, worker.runtime);
}

enum status context_open(char *const *environment, struct interrupt interrupt, struct group **job,
                         struct error *error);

/* `ranks` are those of `parent`, and have yet to be checked. */
enum status context_open_group(struct group *parent, const int *ranks, int count, const char *name,
                               double stall_timeout, struct group **group, struct error *error);

/* Waits for this rank's operations. For the job itself it then waits for the whole job to end, and
 * frees the instance. */
enum status context_close(struct group *group, struct error *error);

/* As gradsum_commit(), gradsum_regroup(), gradsum_leave() and gradsum_check(). */
enum status context_commit(struct group *job, struct error *error);
enum status context_regroup(struct group **job, struct error *error);
enum status context_depart(struct group *job, struct error *error);
enum status context_check(struct group *group, struct error *error);

void context_abort(struct group *group, const char *cause);

/* STATUS_ARGUMENT if an unfinished operation of any group uses the memory. */
enum status context_check_unused(struct instance *instance, const void *memory, size_t bytes,
                                 struct error *error);

/* The rank that a launcher gives this process, if PyTorch's variables describe the same job; or -1.
 * RANK itself may be left over. For the Python package alone, and so not in gradsum.h. */
__attribute__((visibility("default"))) int gradsum_rank_in_pytorch_store(void);
