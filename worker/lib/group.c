#include "worker/lib/group.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/sum/sum.h"

static const double goodbye_retry = 0.01;

static struct member *member_of(const struct group *group)
{
    return group->info.runtime->member;
}

static void report(void *owner, const struct error *error)
{
    const struct group *group = owner;
    struct error named = *error;
    named.group = group->info.id;
    fault_report(member_of(group)->mesh.faults, &named);
}

/* A new epoch sends chunks again. Until that is over, connections borrow the lanes' memory. */
static void say_goodbye(struct task *task)
{
    struct group *group = CONTAINER_OF(task, struct group, goodbye.expired);
    struct member *member = member_of(group);
    if (member->state != MEMBER_RUNNING || group->goodbye_epoch == member->roster->epoch)
        return;
    if (!lanes_are_quiet(&group->lanes)) {
        timer_arm(&group->goodbye, goodbye_retry);
        return;
    }
    Gs__Goodbye goodbye = GS__GOODBYE__INIT;
    goodbye.group = group->info.id;
    goodbye.epoch = group->goodbye_epoch = member->roster->epoch;
    member_send(member, ENVELOPE(GOODBYE, goodbye, &goodbye));
}

struct group *group_create(struct runtime *runtime, const uint32_t *ranks, uint32_t size,
                           const char *name, double stall_timeout)
{
    struct group *group = calloc(1, sizeof *group + size * sizeof *ranks);
    if (!group)
        return NULL;
    struct loop *loop = runtime->member->mesh.loops[0];
    group->info = (struct group_info){runtime, .is_job = !ranks, .stall_timeout = stall_timeout,
                                      .loop = loop, .faults = {report, group}};
    snprintf(group->info.name, sizeof group->info.name, "%s", name);
    group->ranks = ranks ? memcpy(group + 1, ranks, size * sizeof *ranks) : NULL;
    group->size = size;
    group->goodbye = (struct timer){loop, .expired.run = say_goodbye};
    pipeline_init(&group->pipeline, &group->info, &group->lanes);
    return group;
}

void group_destroy(struct group *group, bool is_spent)
{
    timer_cancel(&group->goodbye);
    pipeline_close(&group->pipeline, is_spent);
    lanes_close(&group->lanes);
    roster_free(group->info.roster);
    free(group);
}

static enum status make_roster(const struct group *group, struct roster **roster,
                               struct error *error)
{
    const struct roster *job = member_of(group)->roster;
    return group->ranks ? roster_of_group(job, group->ranks, group->size, roster, error)
                        : roster_copy(job, roster, error);
}

static void send_join(const struct group *group)
{
    uint8_t members[MAX_GROUPED_RANKS / 8] = {0};
    Gs__GroupJoin join = GS__GROUP_JOIN__INIT;
    join.request = group->request;
    join.known_id = group->has_lanes ? group->info.id : 0;
    join.generation = group->info.roster->generation;
    join.name = (char *)group->info.name;
    join.members =
        (ProtobufCBinaryData){divide_up(roster_worker_count(member_of(group)->roster), 8), members};
    for (uint32_t i = 0; i < group->size; i++) {
        members[group->ranks[i] / 8] |= 1 << group->ranks[i] % 8;
        join.digest = scramble(join.digest + group->ranks[i] + 1);
    }
    member_send(member_of(group), ENVELOPE(GROUP_JOIN, group_join, &join));
}

enum status group_join(struct group *group, uint32_t request, struct error *error)
{
    TRY(make_roster(group, &group->info.roster, error));
    group->request = request;
    send_join(group);
    return STATUS_OK;
}

void group_restate(struct group *group)
{
    if (!group_is_job(&group->info))
        send_join(group);
    if (group->has_lanes)
        intake_restate(&group->pipeline.intake);
}

enum status group_open_lanes(struct group *group, struct error *error)
{
    if (!group->info.roster)
        TRY(make_roster(group, &group->info.roster, error));
    TRY(lanes_open(&group->lanes, &group->info, error));
    group->has_lanes = true;
    return STATUS_OK;
}

enum status group_open(struct group *group, struct error *error)
{
    TRY(pipeline_open(&group->pipeline, error));
    member_signal(member_of(group), &group->is_open);
    return STATUS_OK;
}

enum status group_connect(struct group *group, struct error *error)
{
    struct roster *roster = NULL;
    TRY(make_roster(group, &roster, error));
    enum status status = lanes_connect(&group->lanes, &group->info, roster, error);
    group->info.spare_part =
        (uint32_t)(roster->spare_weight * WHOLE_PART / max_u64(roster->total_weight, 1));
    roster_free(roster);
    if (group->is_leaving)
        timer_arm(&group->goodbye, 0);
    return status;
}

void group_retire(struct group *group)
{
    pipeline_retire(&group->pipeline);
    lanes_close(&group->lanes);
    member_signal(member_of(group), &group->is_open);
}

void group_leave(struct group *group)
{
    group->is_leaving = true;
    if (!group->pipeline.is_retired)
        timer_arm(&group->goodbye, 0);
}
