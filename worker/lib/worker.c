#include "worker/lib/worker.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/launch/standing.h"
#include "scheduler/epoch/geometry.h"
#include "worker/lib/generations.h"

static struct worker *worker_of(struct member *member)
{
    return CONTAINER_OF(member, struct worker, member);
}

/* ---- Groups ---- */

/* Until the scheduler has answered, a group has no id. */
static struct group *find_group(const struct worker *worker, uint32_t id)
{
    struct group *group = worker->job;
    while (group && !(group->info.id == id && (group == worker->job || group->has_lanes)))
        group = group->newer;
    return group;
}

/* A sibling may be ready before this process has made the group. Its last report may come after the
 * group was closed. */
static void hear_sibling(void *owner, const struct local_message *message)
{
    struct worker *worker = owner;
    struct group *group = find_group(worker, message->group);
    struct local_message *kept = NULL;
    if (message->group < worker->job->info.id)
        return;
    if (group && group->is_open)
        pipeline_hear(&group->pipeline, message);
    else if (message->type == LOCAL_READY && (kept = fifo_push(&worker->early)))
        *kept = *message;
    else if (message->type == LOCAL_READY)
        member_report_failure(&worker->member,
                              &(struct error){STATUS_MEMORY, .message = "ran out of memory"});
}

static enum status open_pipeline(struct worker *worker, struct group *group, struct error *error)
{
    TRY(group_open(group, error));
    for (size_t count = worker->early.count; count > 0; count--) {
        struct local_message message = *(struct local_message *)fifo_front(&worker->early);
        fifo_pop(&worker->early);
        hear_sibling(worker, &message);
    }
    return STATUS_OK;
}

static enum status open_group(struct worker *worker, struct group *group, uint32_t id,
                              struct error *error)
{
    group->info.id = id;
    worker->last_group_id = (uint32_t)max_u64(worker->last_group_id, id);
    TRY(group_open_lanes(group, error));
    if (worker->member.state == MEMBER_RUNNING)
        TRY(group_connect(group, error));
    return open_pipeline(worker, group, error);
}

static void remove_group(struct worker *worker, struct group *group)
{
    struct group **link = &worker->job;
    while (*link != group)
        link = &(*link)->newer;
    *link = group->newer;
    lanes_disconnect(&group->lanes);
    group_destroy(group, true);
}

enum status worker_add_group(struct worker *worker, const uint32_t *ranks, uint32_t size,
                             const char *name, double stall_timeout, struct group **added,
                             struct error *error)
{
    TRY(member_check(&worker->member, error));
    TRY(intake_check(&worker->generations.callers_job->pipeline.intake, error));
    struct group *group = group_create(&worker->runtime, ranks, size, name, stall_timeout);
    if (!group)
        return FAIL_MEMORY(error, "a group");
    struct group **end = &worker->job;
    while (*end)
        end = &(*end)->newer;
    *end = group;
    enum status status = group_join(group, ++worker->request_count, error);
    if (status == STATUS_OK && !worker->member.control)
        status = open_group(worker, group, group->request, error);
    if (status == STATUS_OK)
        *added = group;
    else
        remove_group(worker, group);
    return status;
}

void worker_leave_group(struct worker *worker, struct group *group)
{
    if (worker->member.control)
        group_leave(group);
    else
        remove_group(worker, group);
}

/* A rank that has left the job makes no more groups. */
static bool has_left(struct mailbox *mailbox, uint32_t id)
{
    struct worker *worker = CONTAINER_OF(mailbox, struct worker, runtime.mailbox);
    struct group *group = find_group(worker, id);
    return intake_is_closed(&(group ? group : worker->job)->pipeline.intake);
}

/* ---- The scheduler's messages ---- */

static void hear_group_id(struct worker *worker, const Gs__GroupId *answer)
{
    struct group *group = worker->job->newer;
    struct error error;
    while (group && (group->request != answer->request || group->has_lanes))
        group = group->newer;
    if (group && !find_group(worker, answer->id) &&
        open_group(worker, group, answer->id, &error) != STATUS_OK)
        member_report_failure(&worker->member, &error);
}

/* An operation of the given group if there is any, or else of the first that has one. */
static void describe_awaited(const struct worker *worker, struct group *group, char *text,
                             size_t size)
{
    struct progress ignored;
    if (group && intake_describe_oldest(&group->pipeline.intake, &ignored, text, size))
        return;
    for (group = worker->job;
         group && !intake_describe_oldest(&group->pipeline.intake, &ignored, text, size);)
        group = group->newer;
}

static void answer_stall_query(struct worker *worker, const Gs__StallQuery *query)
{
    struct group *group = find_group(worker, query->group);
    char awaits[REQUEST_TEXT_SIZE] = "";
    Gs__StallAnswer answer = GS__STALL_ANSWER__INIT;
    answer.number = query->number;
    answer.has_submitted = group && intake_has_submitted(&group->pipeline.intake, query);
    answer.awaits = awaits;
    describe_awaited(worker, group, awaits, sizeof awaits);
    member_send(&worker->member, ENVELOPE(STALL_ANSWER, stall_answer, &answer));
}

static void answer_status_query(struct worker *worker, const Gs__StatusQuery *query)
{
    char awaits[AWAITS_SIZE] = "";
    Gs__Activity activity = GS__ACTIVITY__INIT;
    activity.status_query = query->number;
    activity.awaits = awaits;
    counters_read(&worker->runtime.counters, &activity);
    describe_awaited(worker, NULL, awaits, sizeof awaits);
    member_send(&worker->member, ENVELOPE(ACTIVITY, activity, &activity));
}

static void log_pause(struct worker *worker)
{
    const struct roster *roster = worker->member.roster;
    if (worker->is_paused)
        log_warning("%s paused for %.2f s, as %s", roster_own_label(roster),
                    clock_now() - worker->paused_at, roster->news);
    worker->is_paused = false;
}

static void hear(struct member *member, const Gs__Envelope *envelope)
{
    struct worker *worker = worker_of(member);
    struct group *group = NULL;
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_TENSOR_ID:
        if ((group = find_group(worker, envelope->tensor_id->group)))
            intake_hear_id(&group->pipeline.intake, envelope->tensor_id);
        break;
    case GS__ENVELOPE__BODY_LEAVING:
        if ((group = find_group(worker, envelope->leaving->group)))
            intake_hear_departure(&group->pipeline.intake, envelope->leaving);
        break;
    case GS__ENVELOPE__BODY_GROUP_ID:
        hear_group_id(worker, envelope->group_id);
        break;
    case GS__ENVELOPE__BODY_GROUP_CLOSED:
        worker->closed_groups[worker->closed_count++ % MAX_CLOSED_GROUPS] =
            envelope->group_closed->id;
        if ((group = find_group(worker, envelope->group_closed->id)) && group->is_leaving)
            remove_group(worker, group);
        break;
    case GS__ENVELOPE__BODY_INVITATION:
        worker->generations.is_invited |= envelope->invitation->id == worker->job->info.id;
        break;
    case GS__ENVELOPE__BODY_AGREEMENT:
        generations_hear_agreement(worker, envelope->agreement);
        break;
    case GS__ENVELOPE__BODY_RESUMED:
        log_pause(worker);
        break;
    case GS__ENVELOPE__BODY_STALL_QUERY:
        answer_stall_query(worker, envelope->stall_query);
        break;
    case GS__ENVELOPE__BODY_STATUS_QUERY:
        answer_status_query(worker, envelope->status_query);
        break;
    default:
        break;
    }
}

static void restate(struct member *member)
{
    struct worker *worker = worker_of(member);
    for (struct group *group = worker->job; group; group = group->newer)
        group_restate(group);
    generations_restate(worker);
    Gs__Restated restated = GS__RESTATED__INIT;
    restated.last_group = worker->last_group_id;
    restated.closed_groups = worker->closed_groups;
    restated.n_closed_groups = min_u64(worker->closed_count, MAX_CLOSED_GROUPS);
    member_send(member, ENVELOPE(RESTATED, restated, &restated));
}

/* ---- Epochs ---- */

static uint32_t count_loops(const struct member *member)
{
    return (uint32_t)member->roster->geometry.lanes_per_order;
}

/* The first lane of local rank 0 stands for all of its machine's. */
static void report_pace(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, pace_report);
    const struct roster *roster = worker->member.roster;
    struct window_share *share = &worker->runtime.windows[0];
    Gs__Pace pace = GS__PACE__INIT;
    pace.epoch = roster->epoch;
    pace.bytes_per_second =
        (double)(share->answered_bytes * roster->local_size * roster->geometry.lanes_per_order) /
        share->seconds;
    if (share->seconds > 0)
        member_send(&worker->member, ENVELOPE(PACE, pace, &pace));
    share->answered_bytes = 0;
    share->seconds = 0;
}

/* Lanes and pipelines are made for their generation's first roster, and outlast epochs. A machine's
 * shared memory is laid out for the first of all. */
static enum status check_roster(const struct worker *worker, struct error *error)
{
    const struct roster *roster = worker->member.roster, *first = worker->job->info.roster;
    bool is_sound = roster->self < roster_worker_count(roster);
    if (is_sound && first) {
        struct geometry geometry = roster->geometry;
        geometry.shares_with_nccl = first->geometry.shares_with_nccl;
        bool has_same_ranks =
            roster->self == first->self && roster->machine_count == first->machine_count;
        is_sound = !roster->measures && roster->local_size == first->local_size &&
                   roster_own_local_rank(roster) == roster_own_local_rank(first) &&
                   roster_has_lanes(roster) == roster_has_lanes(first) &&
                   memcmp(&geometry, &first->geometry, sizeof geometry) == 0 &&
                   (roster->generation == first->generation
                        ? has_same_ranks
                        : roster->generation > first->generation && geometry.min_machines > 0);
    }
    return is_sound ? STATUS_OK
                    : FAIL(error, STATUS_PEER, "got a malformed roster from the scheduler");
}

static enum status follow_roster(struct member *member, struct error *error)
{
    struct worker *worker = worker_of(member);
    TRY(check_roster(worker, error));
    if (member->roster->measures)
        return STATUS_OK;
    TRY(generations_follow(worker, error));
    if (!worker->job->has_lanes)
        TRY(group_open_lanes(worker->job, error));
    return worker->is_open && !worker->job->is_open ? open_pipeline(worker, worker->job, error)
                                                    : STATUS_OK;
}

static enum status connect_groups(struct member *member, struct error *error)
{
    struct worker *worker = worker_of(member);
    TRY(engines_attach(&worker->engines, error));
    if (member->roster->measures) {
        generations_report_ready(worker);
        return STATUS_OK;
    }
    worker->runtime.windows[0] = (struct window_share){
        .measured = roster_own_local_rank(member->roster) == 0 ? &worker->pace_report : NULL};
    for (struct group *group = worker->job; group; group = group->newer) {
        if (group->has_lanes)
            TRY(group_connect(group, error));
    }
    mailbox_connect(&worker->runtime.mailbox);
    worker->is_paused &= member->roster->self == 0; /* the others will not hear of its end */
    generations_report_ready(worker);
    member_signal(member, &worker->has_geometry);
    return STATUS_OK;
}

/* The engines go last, since lanes borrow their results. */
static void disconnect_groups(struct member *member)
{
    struct worker *worker = worker_of(member);
    if (worker->has_geometry && !worker->is_paused) {
        worker->is_paused = true;
        worker->paused_at = clock_now();
    }
    for (struct group *group = worker->job; group; group = group->newer) {
        timer_cancel(&group->goodbye);
        lanes_disconnect(&group->lanes);
    }
    mailbox_disconnect(&worker->runtime.mailbox);
    engines_detach(&worker->engines);
}

static void fail_groups(struct member *member, const struct error *verdict)
{
    struct worker *worker = worker_of(member);
    mailbox_close(&worker->runtime.mailbox);
    if (verdict->status != STATUS_OK)
        generations_fail(worker, verdict);
    else
        standing_announce(member->settings->machine_key,
                          worker->generations.is_finishing ? STANDING_FINISHED : STANDING_LEFT);
}

static enum status stand_alone(struct member *member, struct error *error)
{
    Gs__Geometry wishes = message_wishes(member->settings);
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    struct roster *roster = NULL;
    geometry_choose(&(struct layout){.local_size = 1}, &wishes, NULL, &geometry);
    TRY(roster_of_one(&geometry, &roster, error));
    return member_stand_alone(member, roster, error);
}

enum status worker_start(struct worker *worker, const struct settings *settings,
                         struct error *error)
{
    static const struct member_role role = {
        ROLE_WORKER,       count_loops, follow_roster, connect_groups,
        disconnect_groups, fail_groups, hear,          restate};
    struct member *member = &worker->member;
    *worker = (struct worker){
        .runtime = {getpid(), member, .commands = FIFO_OF(struct command),
                    .stage_mutex = PTHREAD_MUTEX_INITIALIZER},
        .pace_report.run = report_pace,
        .early = FIFO_OF(struct local_message),
    };
    TRY(member_open(member, settings, &role, engines_init(&worker->engines, &member->mesh), error));
    mailbox_open(&worker->runtime.mailbox, &member->mesh, has_left);
    if (!(worker->job = group_create(&worker->runtime, NULL, 0, "", settings->stall_timeout)))
        return FAIL_MEMORY(error, "the context");
    bool is_alone = !settings_distributed(settings) && settings->local_size == 1;
    return is_alone ? stand_alone(member, error) : member_join(member, error);
}

enum status worker_make_local(struct worker *worker, struct interrupt interrupt,
                              struct error *error)
{
    const struct roster *roster = worker->member.roster;
    struct local_params params = {
        .loop = worker->job->info.loop,
        .faults = worker->member.mesh.faults,
        /* The others may spend their whole patience on connecting first. */
        .timeout = 2 * member_patience(&worker->member),
        .interrupt = interrupt,
        .arrivals = {hear_sibling, worker},
    };
    return roster->local_size > 1 ? local_create(&params, roster, &worker->runtime.local, error)
                                  : STATUS_OK;
}

enum status worker_open_job(struct worker *worker, struct error *error)
{
    TRY(member_check(&worker->member, error));
    worker->is_open = true;
    TRY(group_open(worker->job, error));
    return worker->runtime.local ? local_attach(worker->runtime.local, error) : STATUS_OK;
}

void worker_stop(struct worker *worker)
{
    member_stop(&worker->member);
    mailbox_close(&worker->runtime.mailbox);
    local_close(worker->runtime.local);
    generations_close(worker);
    fifo_free(&worker->runtime.commands);
    fifo_free(&worker->early);
}
