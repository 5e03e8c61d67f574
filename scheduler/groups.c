#include "scheduler/groups.h"

#include <stdio.h>
#include <stdlib.h>

static uint32_t rank_of(const struct peer *worker)
{
    return worker->join->node->number;
}

static bool has_bit(const uint8_t *bits, uint32_t rank)
{
    return !bits || bits[rank / 8] & 1 << rank % 8;
}

bool group_has(const struct group *group, uint32_t rank)
{
    return has_bit(group->members, rank);
}

static uint32_t size_of(const struct groups *groups, const struct group *group)
{
    return group->members ? group->size : membership_worker_count(groups->membership);
}

const struct group *groups_find(const struct groups *groups, uint32_t id)
{
    const struct group *group = &groups->job;
    while (group && group->id != id)
        group = group->newer;
    return group;
}

/* NULL unless the worker has joined it. */
static struct group *find_for(struct groups *groups, const struct peer *worker, uint32_t id)
{
    struct group *group = (struct group *)groups_find(groups, id);
    return group && has_bit(group->joined, rank_of(worker)) ? group : NULL;
}

void groups_name_in(const struct groups *groups, uint32_t id, struct error *error)
{
    const struct group *group = id > groups->job.id ? groups_find(groups, id) : NULL;
    if (group && group->name[0])
        error_prefix(error, "in the group \"%s\", ", group->name);
    else if (group)
        error_prefix(error, "in a group of %u ranks, ", group->size);
}

static void send_to_joined(const struct groups *groups, const struct group *group,
                           const Gs__Envelope *envelope)
{
    for (uint32_t rank = 0; rank < membership_worker_count(groups->membership); rank++) {
        if (has_bit(group->joined, rank))
            session_send(&groups->membership->nodes[rank]->session, envelope);
    }
}

static Gs__Leaving leaving_for(const struct group *group, const struct departure *departure)
{
    Gs__Leaving leaving = GS__LEAVING__INIT;
    leaving.group = group->id;
    leaving.who = (char *)departure->who->label;
    leaving.collectives = departure->submitted[ORDER_CALL];
    leaving.push_pulls = departure->submitted[ORDER_PRIORITY];
    return leaving;
}

/* Workers check their own counts against each one that is passed on; equal counts add nothing. */
static void note_departure(const struct groups *groups, struct group *group,
                           struct departure departure)
{
    bool is_least = false;
    for (int order = 0; order < ORDER_COUNT; order++) {
        struct departure *least = &group->departures[order];
        if (!least->who || departure.submitted[order] < least->submitted[order]) {
            *least = departure;
            is_least = true;
        }
    }
    Gs__Leaving leaving = leaving_for(group, &departure);
    if (is_least)
        send_to_joined(groups, group, ENVELOPE(LEAVING, leaving, &leaving));
}

/* A rank that has left the job will never come to a group that it has not joined. */
static void check_absence(const struct groups *groups, struct group *group,
                          const struct peer *worker)
{
    if (worker->has_left && group_has(group, rank_of(worker)) &&
        !has_bit(group->joined, rank_of(worker)))
        note_departure(groups, group, (struct departure){.who = worker});
}

static void free_group(struct group *group)
{
    tensors_free(&group->tensors);
    free(group->members);
    free(group);
}

static enum status add_group(struct groups *groups, const struct peer *worker,
                             const Gs__GroupJoin *join, struct group **added, struct error *error)
{
    const struct membership *membership = groups->membership;
    if (groups->count == MAX_GROUPS || groups->last_id == UINT32_MAX)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s made a group, but a job has at most %d at once; destroy some",
                    worker->label, MAX_GROUPS);
    struct group *group = calloc(1, sizeof *group);
    if (!group || !(group->members = calloc(2, join->members.len))) {
        free(group);
        return FAIL_MEMORY(error, "the scheduler's groups");
    }
    memcpy(group->members, join->members.data, join->members.len);
    group->joined = group->members + join->members.len;
    group->id = join->known_id ? join->known_id : groups->last_id + 1;
    groups->last_id = (uint32_t)max_u64(groups->last_id, group->id);
    group->digest = join->digest;
    snprintf(group->name, sizeof group->name, "%s", join->name);
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++) {
        group->size += group_has(group, rank);
        check_absence(groups, group, membership->nodes[rank]);
    }
    groups->count++;
    group->newer = *added;
    *added = group;
    return STATUS_OK;
}

static bool awaits(const struct group *group, const struct peer *worker, const Gs__GroupJoin *join)
{
    return group->digest == join->digest && !has_bit(group->joined, rank_of(worker)) &&
           strcmp(group->name, join->name) == 0 &&
           memcmp(group->members, join->members.data, join->members.len) == 0;
}

enum status groups_join(struct groups *groups, struct peer *worker, const Gs__GroupJoin *join,
                        struct error *error)
{
    uint32_t rank = rank_of(worker);
    if (join->generation != groups->job.id)
        return STATUS_OK;
    if (join->members.len != divide_up(membership_worker_count(groups->membership), 8) ||
        !has_bit(join->members.data, rank) || strlen(join->name) > MAX_NAME_BYTES)
        return FAIL(error, STATUS_PEER, "%s sent a malformed request for a group", worker->label);
    struct group **link = &groups->job.newer;
    while (*link && (join->known_id ? (*link)->id < join->known_id : !awaits(*link, worker, join)))
        link = &(*link)->newer;
    if (!*link || (join->known_id && (*link)->id != join->known_id))
        TRY(add_group(groups, worker, join, link, error));

    struct group *group = *link;
    Gs__GroupId answer = GS__GROUP_ID__INIT;
    answer.id = group->id;
    answer.request = join->request;
    group->joined[rank / 8] |= 1 << rank % 8;
    session_send(&worker->session, ENVELOPE(GROUP_ID, group_id, &answer));
    for (int order = 0; order < ORDER_COUNT && group->departures[order].who; order++) {
        Gs__Leaving leaving = leaving_for(group, &group->departures[order]);
        session_send(&worker->session, ENVELOPE(LEAVING, leaving, &leaving));
    }
    return STATUS_OK;
}

enum status groups_declare(struct groups *groups, struct peer *worker, const Gs__Declare *declare,
                           struct error *error)
{
    struct group *group = find_for(groups, worker, declare->group);
    Gs__TensorId answer = GS__TENSOR_ID__INIT;
    if (!group)
        return STATUS_OK;
    if (tensors_declare(&group->tensors, worker->label, declare, &answer, error) != STATUS_OK) {
        groups_name_in(groups, group->id, error);
        return error->status;
    }
    answer.group = group->id;
    session_send(&worker->session, ENVELOPE(TENSOR_ID, tensor_id, &answer));
    return STATUS_OK;
}

enum status groups_leave(struct groups *groups, struct peer *worker, const Gs__Leaving *leaving,
                         struct error *error)
{
    struct group *group = find_for(groups, worker, leaving->group);
    if (!group)
        return STATUS_OK;
    note_departure(
        groups, group,
        (struct departure){
            worker, {[ORDER_CALL] = leaving->collectives, [ORDER_PRIORITY] = leaving->push_pulls}});
    worker->has_left |= group == &groups->job;
    for (struct group *other = group->newer; other && group == &groups->job; other = other->newer)
        check_absence(groups, other, worker);

    uint32_t size = size_of(groups, group);
    if (++group->leaving_count < size ||
        tensors_check_shared(&group->tensors, size, error) == STATUS_OK)
        return STATUS_OK;
    groups_name_in(groups, group->id, error);
    return error->status;
}

void groups_say_goodbye(struct groups *groups, const struct peer *worker,
                        const Gs__Goodbye *goodbye)
{
    struct group *group = find_for(groups, worker, goodbye->group);
    if (!group)
        return;
    if (group->goodbye_epoch != goodbye->epoch)
        group->goodbye_count = 0;
    group->goodbye_epoch = goodbye->epoch;
    if (++group->goodbye_count == group->size)
        groups_close(groups, group->id);
}

void groups_close(struct groups *groups, uint32_t id)
{
    struct group *group = (struct group *)groups_find(groups, id);
    if (!group || group == &groups->job)
        return;
    Gs__GroupId closed = GS__GROUP_ID__INIT;
    closed.id = group->id;
    send_to_joined(groups, group, ENVELOPE(GROUP_CLOSED, group_closed, &closed));
    struct group **link = &groups->job.newer;
    while (*link != group)
        link = &(*link)->newer;
    *link = group->newer;
    groups->count--;
    free_group(group);
}

void groups_free(struct groups *groups)
{
    for (struct group *group = groups->job.newer, *newer; group; group = newer) {
        newer = group->newer;
        free_group(group);
    }
    tensors_free(&groups->job.tensors);
}

uint32_t groups_start_over(struct groups *groups)
{
    groups_free(groups);
    *groups = (struct groups){groups->membership, .job.id = groups->last_id + 1,
                              .last_id = groups->last_id + 1};
    return groups->job.id;
}
