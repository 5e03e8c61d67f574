#include "worker/lib/context.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/node/notice.h"
#include "common/node/torch_store.h"
#include "common/settings/placement.h"
#include "scheduler/epoch/geometry.h"
#include "worker/lib/lane/probe.h"

/* Takes rosters until one is connected and has lanes that flow. The caller is loop 0, or no loop
 * runs. STATUS_PENDING if the job has ended well in the meantime. */
static enum status reconnect(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    enum status status;
    do {
        status = control_await(member->control, member->interrupt, error);
        if (status != STATUS_PENDING)
            return status == STATUS_OK ? STATUS_PENDING : status;
        member_next_roster(member);
    } while ((status = member_connect(member, error)) == STATUS_PENDING);
    TRY(status);
    return lanes_connect(&context->lanes, &member->mesh, error);
}

/* Loop 0 does this itself, so that all else on it simply waits. */
static void follow_roster(struct task *task)
{
    struct gradsum_context *context = CONTAINER_OF(task, struct gradsum_context, follower);
    struct member *member = &context->member;
    struct error error;
    double began = clock_now();
    if (!control_epoch_is_over(member->control))
        return;
    mesh_pause(&member->mesh);
    lanes_disconnect(&context->lanes);
    enum status status = reconnect(context, &error);
    if (status == STATUS_OK && (status = mesh_start(&member->mesh, &error)) == STATUS_OK) {
        log_line(member->roster->self == 0 ? LOG_WARNING : LOG_INFO, "%s paused for %.2f s, as %s",
                 roster_own_label(member->roster), clock_now() - began, member->latest->news);
        return;
    }
    if (status != STATUS_PENDING)
        member_fail(member, &error);
    mesh_pause(&member->mesh);
    lanes_disconnect(&context->lanes);
    mesh_disconnect(&member->mesh);
}

/* STATUS_PENDING if the epoch has come to nothing. */
static enum status measure_links(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    Gs__Ready figures = GS__READY__INIT;
    TRY(member_connect(member, error));
    TRY(lanes_connect(&context->lanes, &member->mesh, error));
    TRY(mesh_start(&member->mesh, error));
    if (context->lanes.vote)
        TRY(probe_links(&member->mesh, context->lanes.vote, member_epoch_interrupt(member),
                        &figures, error));
    member_report_ready(member, figures);
    return STATUS_OK;
}

static enum status fail_as_ended(struct error *error)
{
    return FAIL(error, STATUS_PEER, "found that the job had already ended");
}

/* Follows the scheduler's rosters up to the first one that carries tensors. */
static enum status await_geometry(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    for (;;) {
        enum status status = control_await(member->control, member->interrupt, error);
        if (status != STATUS_PENDING)
            return status == STATUS_OK ? fail_as_ended(error) : status;

        mesh_stop(&member->mesh);
        lanes_close(&context->lanes);
        member_next_roster(member);
        uint64_t loop_count = max_u64(member->roster->geometry.lanes_per_order, 1);
        TRY(member_open_mesh(member, (uint32_t)loop_count, error));
        TRY(lanes_open(&context->lanes, &member->mesh, error));
        if (!roster_measures(member->roster))
            return STATUS_OK;
        status = measure_links(context, error);
        if (status != STATUS_OK && status != STATUS_PENDING)
            return status;
    }
}

static enum status open_pipeline(struct gradsum_context *context, struct error *error)
{
    return pipeline_open(&context->member, &context->lanes, &context->intake, &context->pipeline,
                         error);
}

/* A machine's processes meet first: one that waited for its siblings would miss a new roster. */
static enum status join_job(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    if (context->settings.secret_from_store && context->settings.secret.size == 0)
        TRY(torch_store_agree_secret(&context->settings, member->interrupt, error));
    TRY(hosted_scheduler_start(&context->scheduler, &context->settings, error));
    TRY(member_join(member, ROLE_WORKER, intake_hooks(&context->intake), error));
    TRY(await_geometry(context, error));
    hosted_scheduler_note_assembly(&context->scheduler);
    TRY(open_pipeline(context, error));

    enum status status = member_connect(member, error);
    if (status == STATUS_OK)
        return lanes_connect(&context->lanes, &member->mesh, error);
    if (status == STATUS_PENDING)
        status = reconnect(context, error);
    return status == STATUS_PENDING ? fail_as_ended(error) : status;
}

/* With nobody to ask, a fault is the verdict. */
static enum status stand_alone(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    struct control_hooks hooks = intake_hooks(&context->intake);
    Gs__Geometry wishes = message_wishes(&context->settings);
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    geometry_choose(&(struct layout){.local_size = 1}, &wishes, NULL, &geometry);
    TRY(roster_of_one(&geometry, &member->roster, error));
    member->mesh = (struct mesh){.roster = member->roster, .faults = {hooks.failed, hooks.owner}};
    TRY(mesh_open(&member->mesh, 1, error));
    return open_pipeline(context, error);
}

static enum status start(struct gradsum_context *context, enum servers servers, struct error *error)
{
    struct member *member = &context->member;
    bool alone = !settings_distributed(&context->settings) && context->settings.local_size == 1;
    TRY(alone ? stand_alone(context, error) : join_job(context, error));
    member->interrupt = (struct interrupt){0};
    if (!alone && servers == SERVERS_MAY_CHANGE)
        control_follow(member->control, member->mesh.loops[0], &context->follower);
    return mesh_start(&member->mesh, error);
}

static void destroy(struct gradsum_context *context)
{
    if (context->member.control)
        control_follow(context->member.control, NULL, NULL);
    mesh_stop(&context->member.mesh);
    intake_detach(&context->intake);
    lanes_close(&context->lanes);
    mesh_disconnect(&context->member.mesh);
    pipeline_close(context->pipeline);
    allocator_close(&context->allocator);
    member_close(&context->member);
    hosted_scheduler_stop(&context->scheduler);
    intake_free(&context->intake);
    free(context);
}

enum status context_open(char *const *environment, struct interrupt interrupt, enum servers servers,
                         struct gradsum_context **created, struct error *error)
{
    struct gradsum_context *context = calloc(1, sizeof *context);
    if (!context)
        return FAIL_MEMORY(error, "the context");
    context->process = getpid();
    context->member = (struct member){.settings = &context->settings, .interrupt = interrupt};
    context->follower.run = follow_roster;
    context->allocator = ALLOCATOR_INIT;
    intake_init(&context->intake);

    enum status status = settings_read(&context->settings, ROLE_WORKER, environment, error);
    if (status != STATUS_OK)
        notice_send(&context->settings, ROLE_WORKER, error);
    if (status != STATUS_OK || start(context, servers, error) != STATUS_OK) {
        member_fail(&context->member, error);
        destroy(context);
        return error->status;
    }
    *created = context;
    return STATUS_OK;
}

/* A worker stays until all have finished, because its engines and its sequencer serve the others.
 */
enum status context_close(struct gradsum_context *context, struct error *error)
{
    struct control *control = context->member.control;
    enum status status = intake_drain(&context->intake, error);
    if (status == STATUS_OK && control)
        status = control_leave(control, error);
    destroy(context);
    return status;
}

void context_abort(struct gradsum_context *context, const char *cause)
{
    struct member *member = &context->member;
    struct error error;
    error_set(&error, STATUS_ABORTED, "ended the job: %s", cause);
    if (member->control)
        control_fail(member->control, &error);
    else
        error_prefix(&error, "%s ", roster_own_label(member->roster));
    intake_hooks(&context->intake).failed(&context->intake, &error);
}

int gradsum_rank_in_pytorch_store(void)
{
    struct placement placement = {0};
    struct error ignored; /* PyTorch's store can place ranks that the variables alone cannot */
    char **environment = environment_trim(environ);
    placement_read(environment, &placement, &ignored);
    bool is_its_job =
        placement.size > 0 && placement.size == launcher_number(environment, "WORLD_SIZE");
    free(environment);
    return is_its_job ? (int)placement.rank : -1;
}
