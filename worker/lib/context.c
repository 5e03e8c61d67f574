#include "worker/lib/context.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/control/notice.h"
#include "scheduler/geometry.h"
#include "worker/lib/lane/probe.h"

static enum status check_dismissed(void *owner, struct error *error)
{
    struct gradsum_context *context = owner;
    return context->scheduler_dismissed ? FAIL(error, STATUS_ABORTED, "ended with worker 0")
                                        : STATUS_OK;
}

static void *run_scheduler(void *argument)
{
    struct gradsum_context *context = argument;
    struct error verdict; /* this process hears it as every other does */
    service_run(context->scheduler, (struct interrupt){check_dismissed, context}, &verdict);
    return NULL;
}

static enum status host_scheduler(struct gradsum_context *context, struct error *error)
{
    TRY(service_open(&context->settings, &context->scheduler, error));
    enum status status =
        thread_start(&context->scheduler_thread, "gradsum-sched", run_scheduler, context, error);
    if (status != STATUS_OK) {
        service_close(context->scheduler);
        context->scheduler = NULL;
    }
    return status;
}

static enum status measure_links(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    Gs__Ready figures = GS__READY__INIT;
    TRY(mesh_start(&member->mesh, error));
    if (context->lanes.vote)
        TRY(probe_links(&member->mesh, context->lanes.vote, member_interrupt(member), &figures,
                        error));
    control_send(member->control, ENVELOPE(READY, ready, &figures));
    return STATUS_OK;
}

/* Follows the scheduler's rosters up to the first one that carries tensors. */
static enum status join_job(struct gradsum_context *context, struct error *error)
{
    struct member *member = &context->member;
    if (settings_hosts_scheduler(&context->settings))
        TRY(host_scheduler(context, error));
    TRY(member_join(member, ROLE_WORKER, intake_hooks(&context->intake), error));
    for (;;) {
        enum status status = control_await(member->control, member->interrupt, error);
        if (status == STATUS_OK)
            return FAIL(error, STATUS_PEER, "found that the job had already ended");
        if (status != STATUS_PENDING)
            return status;

        mesh_stop(&member->mesh);
        lanes_detach(&context->lanes);
        member_next_roster(member);
        TRY(member_connect(member, (uint32_t)max_u64(member->roster->geometry.stripes, 1), error));
        TRY(lanes_attach(&context->lanes, &member->mesh, error));
        if (!roster_measures(member->roster))
            return STATUS_OK;
        TRY(measure_links(context, error));
    }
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
    return mesh_open(&member->mesh, &(struct wiring_params){.roster = member->roster}, 1,
                     (struct fault_sink){hooks.failed, hooks.owner}, error);
}

static enum status start(struct gradsum_context *context, struct error *error)
{
    bool alone = !settings_distributed(&context->settings) && context->settings.local_size == 1;
    TRY(alone ? stand_alone(context, error) : join_job(context, error));
    TRY(pipeline_open(&context->member, &context->lanes, &context->intake, &context->pipeline,
                      error));
    return mesh_start(&context->member.mesh, error);
}

static void destroy(struct gradsum_context *context)
{
    mesh_stop(&context->member.mesh);
    intake_detach(&context->intake);
    pipeline_close(context->pipeline);
    lanes_detach(&context->lanes);
    allocator_close(&context->allocator);
    member_close(&context->member);
    if (context->scheduler) {
        context->scheduler_dismissed = true;
        pthread_join(context->scheduler_thread, NULL);
        service_close(context->scheduler);
    }
    intake_free(&context->intake);
    free(context);
}

enum status context_open(char *const *environment, struct interrupt interrupt,
                         struct gradsum_context **created, struct error *error)
{
    struct gradsum_context *context = calloc(1, sizeof *context);
    if (!context)
        return FAIL_MEMORY(error, "the context");
    context->process = getpid();
    context->member = (struct member){.settings = &context->settings, .interrupt = interrupt};
    context->allocator = ALLOCATOR_INIT;
    intake_init(&context->intake);

    enum status status = settings_read(&context->settings, ROLE_WORKER, environment, error);
    if (status != STATUS_OK)
        notice_send(&context->settings, ROLE_WORKER, error);
    if (status != STATUS_OK || start(context, error) != STATUS_OK) {
        member_fail(&context->member, error);
        destroy(context);
        return error->status;
    }
    context->member.interrupt = (struct interrupt){0};
    *created = context;
    return STATUS_OK;
}

/* A worker stays until all have finished, because its engines and its sequencer serve the others.
 */
enum status context_close(struct gradsum_context *context, struct error *error)
{
    struct control *control = context->member.control;
    enum status status = intake_drain(&context->intake, error);
    if (status == STATUS_OK && control) {
        control_send(control, EMPTY_ENVELOPE(GOODBYE, goodbye));
        status = control_await(control, (struct interrupt){0}, error);
    }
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
