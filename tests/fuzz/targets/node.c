/* The scheduler's messages to a worker, which runs its real life cycle but makes no connections.
 * Each has a byte for what the worker does before it comes, as `enum deed` says, and its length. */
#include <math.h>
#include <string.h>
#include <sys/random.h>

#include "common/node/scheduler_connection.h"
#include "tests/fuzz/rig/fuzz.h"
#include "worker/lib/generations.h"
#include "worker/lib/operation.h"
#include "worker/lib/worker.h"

enum deed {
    ALLREDUCE = 1,
    PUSH_PULL = 2, /* of a tensor named "a", */
    NAMES = 4,     /* or of a later letter, by this many each */
    GROUP =
        128, /* makes a group of this rank alone; with ALLREDUCE, leaves the first that is open */
    MOST_STEPS = 8,
};

static struct scheduler_connection_hooks hooks;
static uint64_t answers;

/* The node's id is 1. */
WRAP(ssize_t, getrandom)(void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    *(char *)memset(bytes, 0, size) = 1;
    return (ssize_t)size;
}

WRAP(enum status, loop_start)(struct loop *loop, struct error *error)
{
    (void)loop, (void)error;
    return STATUS_OK;
}

WRAP(enum status, scheduler_connection_open)
(const struct scheduler_connection_params *params, struct scheduler_connection **created,
 struct error *error)
{
    (void)error;
    *created = NULL;
    hooks = params->hooks;
    return STATUS_OK;
}

WRAP(void, scheduler_connection_close)(struct scheduler_connection *closed, bool lingers)
{
    (void)closed, (void)lingers;
}

WRAP(enum status, scheduler_connection_listen)
(const char *address, int *port, int *fd, struct error *error)
{
    (void)address, (void)error;
    *port = 2;
    *fd = -1;
    return STATUS_OK;
}

/* The scheduler would hang up on a longer one. */
WRAP(bool, scheduler_connection_send)(struct scheduler_connection *sender, struct packed packed)
{
    (void)sender;
    REQUIRE(packed.size <= MAX_REQUEST_BYTES);
    answers++;
    return true;
}

WRAP(enum status, connector_open)
(const struct connector_params *params, const char *address, int *port, struct connector **created,
 struct error *error)
{
    (void)params, (void)address, (void)error;
    *port = 1;
    *created = (struct connector *)&hooks;
    return STATUS_OK;
}

WRAP(enum status, connector_begin_epoch)
(struct connector *connector, const struct roster *roster, size_t count, struct error *error)
{
    (void)connector, (void)roster, (void)count, (void)error;
    return STATUS_OK;
}

WRAP(enum status, connector_dial)
(struct connector *connector, const struct route *route, struct error *error)
{
    (void)connector, (void)route, (void)error;
    return STATUS_OK;
}

WRAP(void, connector_cancel)(struct connector *connector, const void *owner)
{
    (void)connector, (void)owner;
}

WRAP(void, connector_end_epoch)(struct connector *connector)
{
    (void)connector;
}

WRAP(void, connector_close)(struct connector *connector)
{
    (void)connector;
}

static void submit(struct worker *worker, enum collective collective, const char *name)
{
    static float value;
    struct operation operation = {collective, &value, &value, 1, .name = name};
    struct request *request;
    struct error error;
    if (accepted(operation_start(&worker->job->pipeline, &operation, &request, &error), &error))
        request_release(request);
}

static void change_groups(struct worker *worker, bool leaves)
{
    struct group *group = worker->job->newer;
    struct error error;
    while (leaves && group && (!group->is_open || group->is_leaving))
        group = group->newer;
    if (leaves && group)
        worker_leave_group(worker, group);
    else if (!leaves)
        accepted(
            worker_add_group(worker, &worker->job->info.roster->self, 1, "", 60, &group, &error),
            &error);
}

static void act(struct worker *worker, uint8_t deed)
{
    if (deed & GROUP) {
        change_groups(worker, deed & ALLREDUCE);
        return;
    }
    if (deed & ALLREDUCE)
        submit(worker, COLLECTIVE_ALLREDUCE, NULL);
    if (deed & PUSH_PULL)
        submit(worker, COLLECTIVE_PUSH_PULL, (char[]){(char)('a' + deed / NAMES % 26), 0});
}

static void settle(struct worker *worker)
{
    struct error error;
    for (int i = 0; i < MOST_STEPS; i++)
        loop_step(worker->member.mesh.loops[0]);
    if (worker->has_geometry && !worker->is_open && worker->member.roster->local_size == 1)
        accepted(worker_open_job(worker, &error), &error);
    if (worker->is_open && worker->job->is_open)
        generations_hand_over(worker);
}

/* Whoever asks a worker something is waiting for the answer. */
static bool deliver(struct worker *worker, struct input message)
{
    Gs__Envelope *envelope = gs__envelope__unpack(NULL, message.size, message.bytes);
    if (!envelope)
        return false;
    Gs__Envelope__BodyCase kind = envelope->body_case;
    bool asks = envelope->sequence == 0 && !worker->member.has_verdict &&
                (kind == GS__ENVELOPE__BODY_STATUS_QUERY || kind == GS__ENVELOPE__BODY_PING ||
                 kind == GS__ENVELOPE__BODY_END || kind == GS__ENVELOPE__BODY_STALL_QUERY);
    answers = 0;
    hooks.heard(hooks.owner, envelope);
    settle(worker);
    REQUIRE(answers >= asks);

    /* A trace's times are shifted by it, and written as whole microseconds. */
    struct clock_offset offset = control_clock_offset(worker->member.control);
    REQUIRE(fabs(offset.seconds) < 1e12 && offset.error >= 0 && offset.error < 1e12);
    return true;
}

/* True if the job has ended well. */
bool fuzz(struct input input)
{
    static const struct settings settings = {.machine_count = 2,
                                             .local_size = 1,
                                             .scheduler_host = "10.0.0.1",
                                             .join_timeout = 60,
                                             .stall_timeout = 60};
    static struct worker worker;
    struct member *member = &worker.member;
    struct error error;
    log_configure(LOG_FATAL, false);
    REQUIRE(worker_start(&worker, &settings, &error) == STATUS_OK);
    hooks.opened(hooks.owner, "10.0.0.2");

    bool all_taken = true;
    while (input.size > 0) {
        uint8_t deed = take_byte(&input);
        if (worker.job->is_open && !member->has_ended)
            act(&worker, deed);
        all_taken &= deliver(&worker, take_bytes(&input, take_byte(&input)));
    }
    bool ended_well = member->has_ended && accepted(member_check(member, &error), &error);
    REQUIRE(!member->has_ended || ended_well || !worker.job->pipeline.intake.oldest);
    member->role->end(member, &(struct error){STATUS_ABORTED, .message = "the input is over"});
    worker_stop(&worker);
    member_close(member);
    return all_taken && ended_well;
}
