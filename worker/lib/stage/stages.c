#include "worker/lib/stage/stages.h"

#include "common/net/verbs/fabric.h"
#include "worker/lib/order/cut.h"

#define BOARD_BYTES (4 * KIB)

static struct fabric *fabric_of(const struct stages *stages)
{
    return stages->group->runtime->member->mesh.fabric;
}

static struct stage_params params_for(const struct stages *stages, enum memory memory)
{
    const struct roster *roster = stages->group->roster;
    return (struct stage_params){
        .local_rank = roster_own_local_rank(roster),
        .local_size = roster->local_size,
        .job_rank = roster->self,
        .job_size = roster->geometry.shares_with_nccl ? roster_worker_count(roster) : 0,
        .has_lanes = roster_has_lanes(roster),
        .takes_landings = fabric_of(stages) && group_is_job(stages->group),
        .ring_count = ORDER_COUNT,
        .staging_bytes = cut_staging_bytes(roster, memory),
        .max_step_bytes = cut_largest_footprint(roster, memory),
        .board = stages->board,
        .device_state = &stages->group->runtime->device_state,
    };
}

static void close_stage(const struct stages *stages, struct stage *stage)
{
    if (!stage)
        return;
    fabric_withdraw(fabric_of(stages), stage->outbound);
    fabric_withdraw(fabric_of(stages), stage->inbound);
    stage->ops->destroy(stage);
}

static enum status register_stage(const struct stages *stages, const struct stage *stage,
                                  struct error *error)
{
    TRY(fabric_register(fabric_of(stages), stage->outbound, stage->outbound_bytes, error));
    return fabric_expose(fabric_of(stages), stage->inbound, stage->inbound_bytes, error);
}

static enum status open_stage(struct stages *stages, enum memory memory, const void *pointer,
                              struct error *error)
{
    struct stage_params params = params_for(stages, memory);
    struct stage *stage = NULL;
    if (memory == MEMORY_DEVICE)
        TRY(device_stage_open(&params, pointer, &stage, error));
    else
        TRY(host_stage_open(&params, stages->shared ? stages->shared + BOARD_BYTES : NULL, &stage,
                            error));
    enum status status = register_stage(stages, stage, error);
    if (status == STATUS_OK)
        stages->opened[memory] = stage;
    else
        close_stage(stages, stage);
    return status;
}

enum status stages_get(struct stages *stages, enum memory memory, const void *pointer,
                       struct stage **stage, struct error *error)
{
    if ((*stage = stages->opened[memory]))
        return STATUS_OK;
    pthread_mutex_lock(&stages->group->runtime->stage_mutex);
    enum status status =
        stages->opened[memory] ? STATUS_OK : open_stage(stages, memory, pointer, error);
    pthread_mutex_unlock(&stages->group->runtime->stage_mutex);
    *stage = stages->opened[memory];
    return status;
}

/* No group needs more than the job does, and no id is used twice. So a group's id says where its
 * part of the machine's memory lies. Only the pages that are touched exist. */
static enum status map_shared(struct stages *stages, struct error *error)
{
    struct runtime *runtime = stages->group->runtime;
    struct stage_params params = params_for(stages, MEMORY_HOST);
    stages->shared_bytes = BOARD_BYTES + host_stage_shared_bytes(&params);
    if (group_is_job(stages->group))
        runtime->shared_stride = round_up(stages->shared_bytes, 2 * MIB);
    if (stages->group->id >= INT64_MAX / runtime->shared_stride)
        return FAIL_MEMORY(error, "a group's shared memory");
    return local_map(runtime->local, stages->group->id * runtime->shared_stride,
                     stages->shared_bytes, &stages->shared, error);
}

/* The job's host stage is opened at once, so that a low limit on locked memory shows early. */
enum status stages_open(struct stages *stages, const struct group_info *group, struct error *error)
{
    stages->group = group;
    if (group->roster->local_size > 1)
        TRY(map_shared(stages, error));
    stages->board = stages->shared ? (struct stage_board *)stages->shared : &stages->lone_board;
    return group_is_job(group) ? open_stage(stages, MEMORY_HOST, NULL, error) : STATUS_OK;
}

/* This and the next do without the mutex, whose holder may be waiting for the GPU, and so for the
 * progress thread. */
void stages_close(struct stages *stages, bool is_spent)
{
    if (!stages->group)
        return;
    close_stage(stages, stages->opened[MEMORY_DEVICE]);
    close_stage(stages, stages->opened[MEMORY_HOST]);
    local_unmap(stages->shared, stages->shared_bytes, is_spent);
}

void stages_abort(struct stages *stages)
{
    struct stage *device = stages->opened[MEMORY_DEVICE];
    if (device)
        device->ops->abort(device, stages->group->runtime->member->verdict.message);
}
