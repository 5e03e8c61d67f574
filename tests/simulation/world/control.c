#include "tests/simulation/world/control.h"

#include <stdlib.h>

#include "scheduler/scheduler.h"
#include "tests/simulation/host.h"

struct letter {
    struct host *host; /* its sender or its receiver */
    Gs__Envelope *envelope;
};

static uint64_t token_of(const struct host *host)
{
    return host->index + 1;
}

static struct letter *unpack(struct host *host, struct packed packed)
{
    struct letter *letter = allocate(sizeof *letter);
    *letter = (struct letter){host, gs__envelope__unpack(NULL, packed.size, packed.bytes)};
    if (!letter->envelope)
        fail("a control message is malformed");
    /* Heartbeats follow the time alone, and a few faults race with the end of any job. */
    job.tally->scheduler_messages += letter->envelope->body_case != GS__ENVELOPE__BODY_HEARTBEAT &&
                                     letter->envelope->body_case != GS__ENVELOPE__BODY_FAULT;
    return letter;
}

static void reach_scheduler(void *subject)
{
    struct letter *letter = subject;
    scheduler_receive(job.scheduler, token_of(letter->host), letter->envelope, now());
    free(letter);
}

void control_post(struct host *host, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    soon_in_line(&host->to_scheduler, &job.world, reach_scheduler, unpack(host, packed));
    free(packed.bytes);
}

__typeof__(control_send) __wrap_control_send;

void __wrap_control_send(struct control *control, const Gs__Envelope *envelope)
{
    control_post((struct host *)control, envelope);
}

static void report(void *owner, const struct error *error)
{
    struct host *host = owner;
    if (error->link_fault.kind == LINK_FAULT_NONE)
        fail("%s reported: %s", host->name, error->message);
    if (host->reported_link_fault || host->has_verdict)
        return;
    host->reported_link_fault = true;
    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = error->status;
    fault.message = (char *)error->message;
    fault.link_fault = error->link_fault.kind;
    fault.peer = error->link_fault.peer;
    fault.epoch = host->context.member.mesh.roster->epoch;
    control_post(host, ENVELOPE(FAULT, fault, &fault));
}

struct fault_sink control_faults(struct host *host)
{
    return (struct fault_sink){report, host};
}

/* A host that is slow to follow skips the rosters that came meanwhile. */
static void accept_roster(struct host *host, const Gs__Roster *message)
{
    struct error error;
    if (!host->next_roster)
        soon(&host->actor, host_follow_roster, host);
    roster_free(host->next_roster);
    MUST(roster_read(message, token_of(host), &host->next_roster, &error));
    job.epoch = (uint32_t)max_u64(job.epoch, message->epoch);
}

static void reach_host(void *subject)
{
    struct letter *letter = subject;
    struct host *host = letter->host;
    const Gs__Envelope *envelope = letter->envelope;
    struct control_hooks hooks = intake_hooks(&host->context.intake);
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_ROSTER:
        accept_roster(host, envelope->roster);
        break;
    case GS__ENVELOPE__BODY_END:
        control_post(host, EMPTY_ENVELOPE(HEARD_END, heard_end));
        error_set(&host->verdict, message_status(envelope->end->status), "%s",
                  envelope->end->message);
        host_end(host);
        break;
    case GS__ENVELOPE__BODY_PING:
        control_post(host, envelope);
        break;
    case GS__ENVELOPE__BODY_TENSOR_ID:
    case GS__ENVELOPE__BODY_LEAVING:
        if (!host->is_server)
            hooks.message(hooks.owner, envelope);
        break;
    default:
        break;
    }
    message_free(letter->envelope);
    free(letter);
}

static void send_to_host(void *owner, uint64_t token, struct packed packed)
{
    (void)owner;
    struct host *host = job.hosts[token - 1];
    soon_in_line(&host->from_scheduler, &host->actor, reach_host, unpack(host, packed));
}

void control_start_scheduler(void)
{
    struct error error;
    MUST(scheduler_create(&job.settings, (struct outbox){send_to_host, NULL}, now(), &job.scheduler,
                          &error));
}

static void beat(void *subject)
{
    struct host *host = subject;
    control_post(host, ENVELOPE(HEARTBEAT, heartbeat, &(Gs__Heartbeat)GS__HEARTBEAT__INIT));
    after(job.settings.heartbeat_interval, &host->actor, beat, host);
}

void control_join(void *subject)
{
    struct host *host = subject;
    Gs__Node node = GS__NODE__INIT;
    node.token = token_of(host);
    node.host = node.address = host->name;

    Gs__Join join = GS__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.is_server = host->is_server;
    join.node = &node;
    join.machine_count = job.shape.workers;
    join.server_count = job.shape.servers;
    join.machine = host->is_server ? SETTING_UNSET : (int32_t)host->index;
    join.local_size = join.cpu_count = 1;
    join.boot_id = join.network = host->name;
    join.link = (char *)host->link;
    join.timeout = job.settings.timeout;
    join.heartbeat_interval = job.settings.heartbeat_interval;
    join.wishes = &job.shape.geometry;
    control_post(host, ENVELOPE(JOIN, join, &join));
    beat(host);
}
