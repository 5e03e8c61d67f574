#include "common/node/member.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/control/timing.h"
#include "common/launch/standing.h"
#include "common/net/socket.h"

/* ---- Failures ---- */

/* Only the first counts. Loop 0 acts on it. */
static void conclude(struct member *member, const struct error *verdict)
{
    pthread_mutex_lock(&member->mutex);
    if (!member->has_verdict)
        member->verdict = *verdict;
    member->has_verdict = true;
    pthread_mutex_unlock(&member->mutex);
    loop_post(member->mesh.loops[0], &member->task);
}

static void send_fault(struct member *member, const struct error *error)
{
    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = error->status;
    fault.message = (char *)error->message;
    fault.group = error->group;
    fault.attempt = settings_attempt(member->settings);
    fault.job_name = (char *)member->settings->job_name;
    fault.has_joined = member->control && control_has_joined(member->control);

    pthread_mutex_lock(&member->mutex);
    bool is_news = !member->has_reported_failure && !member->has_verdict;
    if (is_news)
        member->own_verdict = *error;
    member->has_reported_failure = member->is_leaving = true;
    pthread_mutex_unlock(&member->mutex);
    if (is_news)
        member_send(member, ENVELOPE(FAULT, fault, &fault));
    if (!fault.has_joined)
        conclude(member, error);
}

static void report(void *owner, const struct error *error)
{
    struct member *member = owner;
    if (error->link_fault.kind == LINK_FAULT_NONE)
        send_fault(member, error);
    else
        link_reports_add(&member->link_reports, error);
}

static struct error with_label(struct member *member, const struct error *error)
{
    struct error labelled = *error;
    pthread_mutex_lock(&member->mutex);
    error_prefix(&labelled, "%s ", member->label);
    pthread_mutex_unlock(&member->mutex);
    return labelled;
}

void member_report_failure(struct member *member, const struct error *error)
{
    struct error labelled = with_label(member, error);
    send_fault(member, &labelled);
}

/* ---- Transitions ---- */

static void disconnect(struct member *member)
{
    mesh_pause(&member->mesh);
    member->role->disconnect(member);
    floods_stop_all(&member->floods);
    link_meter_clear(&member->meter);
    mesh_disconnect(&member->mesh);
    link_reports_clear(&member->link_reports);
}

/* Longer than the scheduler's, since a lost node explains more than a silent path. */
double member_patience(const struct member *member)
{
    double heartbeat = member->settings->heartbeat_interval;
    return timing_longest_silence(member->settings->timeout, heartbeat) + fmax(2 * heartbeat, 1);
}

/* A node that listens on every address is on the scheduler's host. */
static enum status complete_address(struct member *member, char address[ADDRESS_SIZE],
                                    struct error *error)
{
    if (strcmp(address, wildcard_like(address)) != 0)
        return STATUS_OK;
    if (!member->scheduler_address[0])
        TRY(address_of_host(member->settings->scheduler_host, member->scheduler_address, error));
    memcpy(address, member->scheduler_address, ADDRESS_SIZE);
    return STATUS_OK;
}

static enum status begin_epoch(struct member *member, struct roster *roster, struct error *error)
{
    disconnect(member);
    if (!member->roster && member->role->role == ROLE_WORKER)
        standing_announce(member->settings->machine_key, STANDING_MEMBER);
    /* Memory is registered only for tensors. After that the fabric stays, even unused. */
    if ((!member->roster || member->roster->measures) && !roster->nodes[roster->self].uses_rdma)
        mesh_close_fabric(&member->mesh);
    roster_free(member->roster);
    member->roster = roster;
    member->state = MEMBER_CONNECTING;
    pthread_mutex_lock(&member->mutex);
    memcpy(member->label, roster_own_label(roster), LABEL_SIZE);
    pthread_mutex_unlock(&member->mutex);

    for (uint32_t i = 0; i < roster->node_count; i++)
        TRY(complete_address(member, roster->nodes[i].address, error));
    TRY(mesh_add_loops(&member->mesh, member->role->loop_count(member), error));
    if (member->role->follow)
        TRY(member->role->follow(member, error));
    double outage = fmin(fmax(roster->outage, 0), member->settings->timeout);
    return mesh_connect(&member->mesh, roster, member_patience(member) - outage, error);
}

static void run_epoch(struct task *task)
{
    struct member *member = CONTAINER_OF(task, struct member, connected);
    struct error error;
    member->state = MEMBER_RUNNING;
    member->mesh.patience = member_patience(member); /* for trunks: any outage is over */
    if (member->role->connect(member, &error) != STATUS_OK ||
        mesh_resume(&member->mesh, &error) != STATUS_OK)
        member_report_failure(member, &error);
}

static void stand_by(struct member *member, const Gs__Standby *standby)
{
    if (standby->cause[0])
        log_warning("the job goes on without this server for now, as %s", standby->cause);
    search_end(&member->search);
    if (member->state != MEMBER_STANDING_BY)
        disconnect(member);
    member->state = MEMBER_STANDING_BY;
}

/* The sockets stay open, so that peers do not mistake this node for the one that failed. */
static void end(struct member *member)
{
    member->state = MEMBER_ENDED;
    loop_stop(member->mesh.loops[0]);
    mesh_pause(&member->mesh);
    member->role->end(member, &member->verdict);
    member_signal(member, &member->has_ended);
}

/* ---- Events ---- */

static enum status hear_roster(struct member *member, const Gs__Envelope *envelope,
                               struct error *error)
{
    struct roster *roster = NULL;
    TRY(roster_read(envelope->roster, member->joiner.id, &roster, error));
    search_end(&member->search);
    pthread_mutex_lock(&member->mutex);
    member->knows_agreement &= member->roster && member->roster->generation == roster->generation;
    free(member->last_roster.bytes);
    member->last_roster = member->joiner.deputy_port && !roster->measures ? message_pack(envelope)
                                                                          : (struct packed){0};
    pthread_mutex_unlock(&member->mutex);
    return begin_epoch(member, roster, error);
}

static enum status hear_trial(struct member *member, const Gs__Trial *trial, struct error *error)
{
    if (!trial->node || !member->mesh.connector)
        return FAIL(error, STATUS_PEER, "got a malformed message from the scheduler");
    struct node server = node_read(trial->node, true);
    TRY(complete_address(member, server.address, error));
    return link_reports_try(&member->link_reports, trial->number, &server,
                            member->settings->timeout, error);
}

static struct route echo_route(struct mesh *mesh, uint32_t thread)
{
    struct member *member = CONTAINER_OF(mesh, struct member, mesh);
    struct route route = link_meter_route(&member->meter, thread);
    route.params.self = member->label;
    return route;
}

static enum status hear_gauge(struct member *member, const Gs__Gauge *gauge, struct error *error)
{
    bool may_flood = member->role->role == ROLE_WORKER && member->state == MEMBER_RUNNING;
    if (!member->mesh.connector || gauge->n_targets > (may_flood ? MAX_GAUGE_TARGETS : 0))
        return FAIL(error, STATUS_PEER, "got a malformed message from the scheduler");
    floods_stop(&member->floods, gauge->number);
    link_meter_stop(&member->meter, gauge->number);
    if (gauge->sharers > 0)
        link_meter_start(&member->meter, gauge->number, gauge->sharers, gauge->round_trip);
    for (size_t i = 0; i < gauge->n_targets; i++) {
        struct node target = node_read(gauge->targets[i], true);
        TRY(complete_address(member, target.address, error));
        TRY(floods_start(&member->floods, gauge->number, &target, gauge->round_trip, error));
    }
    return STATUS_OK;
}

static void hear_end(struct member *member, const Gs__End *message)
{
    struct error verdict;
    error_set(&verdict, message_status(message->status), "%s",
              message->message[0] ? message->message : "the scheduler ended the job");
    conclude(member, &verdict);
}

static enum status hear(struct member *member, const Gs__Envelope *envelope, struct error *error)
{
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_ROSTER:
        return hear_roster(member, envelope, error);
    case GS__ENVELOPE__BODY_TRIAL:
        return hear_trial(member, envelope->trial, error);
    case GS__ENVELOPE__BODY_GAUGE:
        return hear_gauge(member, envelope->gauge, error);
    case GS__ENVELOPE__BODY_STANDBY:
        stand_by(member, envelope->standby);
        return STATUS_OK;
    case GS__ENVELOPE__BODY_END:
        hear_end(member, envelope->end);
        return STATUS_OK;
    default:
        member->role->hear(member, envelope);
        return STATUS_OK;
    }
}

/* What a node says between two schedulers reaches neither. */
static void restate(struct member *member)
{
    if (member->role->restate)
        member->role->restate(member);
    pthread_mutex_lock(&member->mutex);
    bool has_left = member->is_leaving && !member->has_reported_failure;
    Gs__Goodbye goodbye = member->goodbye;
    pthread_mutex_unlock(&member->mutex);
    if (has_left)
        member_send(member, ENVELOPE(GOODBYE, goodbye, &goodbye));
}

static enum status join(struct member *member, const char address[ADDRESS_SIZE],
                        struct error *error)
{
    TRY(joiner_listen(&member->joiner, member->label, &member->mesh, address, error));
    if (!member->search.is_on) {
        joiner_join(&member->joiner, member->control, NULL);
        return STATUS_OK;
    }
    Gs__Resumption resumption = GS__RESUMPTION__INIT;
    resumption.ticket = member->roster->ticket;
    resumption.epoch = member->roster->epoch;
    resumption.generation = member->roster->generation;
    resumption.cause = member->search.cause.message;
    resumption.lease_ends_at = member->search.lease_ends_at;
    joiner_join(&member->joiner, member->control, &resumption);
    restate(member);
    return STATUS_OK;
}

/* A newcomer starts over if it was sent on to a deputy in vain, or if the scheduler that was to
 * send it on has been started again. */
static void bear_loss(struct member *member, const struct control_event *event)
{
    struct error verdict = event->cause;
    pthread_mutex_lock(&member->mutex);
    bool is_leaving = member->is_leaving;
    if (is_leaving)
        verdict = member->own_verdict;
    pthread_mutex_unlock(&member->mutex);
    bool may_go_on =
        !is_leaving && event->cause.status == STATUS_PEER && settings_distributed(member->settings);
    bool may_start_over =
        member->search.tried.deputy_port ||
        (event->kind == CONTROL_LOST && member->settings->min_machines != SETTING_UNSET);
    if (may_go_on && !member->roster && may_start_over) {
        member->search.tried = (struct node){0};
        if (control_move(member->control, &(struct control_target){0}, &verdict) == STATUS_OK)
            return;
    } else if (may_go_on && member->roster && !member->roster->measures) {
        if (search_go_on(&member->search, member->control, member->settings, member->roster, event,
                         &verdict) == STATUS_OK)
            return;
    }
    conclude(member, &verdict);
}

static enum status handle(struct member *member, struct control_event *event, struct error *error)
{
    switch (event->kind) {
    case CONTROL_REACHED:
        return join(member, event->address, error);
    case CONTROL_MESSAGE:
        return hear(member, event->envelope, error);
    case CONTROL_MOVED:
        return search_follow(&member->search, member->control, member->settings, event, error);
    case CONTROL_IMPATIENT:
        *error = event->cause;
        return error->status;
    default:
        bear_loss(member, event);
        return STATUS_OK;
    }
}

static bool has_verdict(struct member *member)
{
    pthread_mutex_lock(&member->mutex);
    bool has = member->has_verdict;
    pthread_mutex_unlock(&member->mutex);
    return has;
}

static void take_events(struct task *task)
{
    struct member *member = CONTAINER_OF(task, struct member, task);
    struct control_event event;
    struct error error;
    while (!has_verdict(member) && member->control && control_take_event(member->control, &event)) {
        if (handle(member, &event, &error) != STATUS_OK)
            member_report_failure(member, &error);
        message_free(event.envelope);
    }
    if (has_verdict(member))
        end(member);
}

/* ---- For the node's own threads ---- */

enum status member_open(struct member *member, const struct settings *settings,
                        const struct member_role *role, struct stream_acceptor streams,
                        struct error *error)
{
    *member = (struct member){
        .settings = settings,
        .role = role,
        .mesh = {{report, member},
                 streams,
                 .connected = &member->connected,
                 .echo_route = echo_route},
        .joiner.deputy_fd = -1,
        .floods.mesh = &member->mesh,
        .task.run = take_events,
        .connected.run = run_epoch,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
    };
    condition_init(&member->changed);
    return mesh_add_loops(&member->mesh, 1, error);
}

enum status member_join(struct member *member, struct error *error)
{
    TRY(joiner_init(&member->joiner, member->settings, member->role->role, error));
    joiner_label(&member->joiner, member->label);
    struct control_params params = {member->settings, member->label, member->mesh.loops[0],
                                    &member->task};
    TRY(control_open(&params, &member->control, error));
    link_meter_init(&member->meter, &member->mesh, member->control);
    link_reports_init(&member->link_reports, &member->mesh, member->control);
    return loop_start(member->mesh.loops[0], error);
}

enum status member_stand_alone(struct member *member, struct roster *roster, struct error *error)
{
    TRY(begin_epoch(member, roster, error));
    return loop_start(member->mesh.loops[0], error);
}

void member_stop(struct member *member)
{
    if (member->mesh.loop_count == 0)
        return;
    loop_stop(member->mesh.loops[0]);
    mesh_pause(&member->mesh);
    control_stop(member->control);
    for (uint32_t i = 0; i < member->mesh.loop_count; i++)
        loop_clear(member->mesh.loops[i]);
    disconnect(member);
}

void member_close(struct member *member)
{
    control_close(member->control);
    mesh_close(&member->mesh);
    roster_free(member->roster);
    free(member->last_roster.bytes);
    if (member->joiner.deputy_fd >= 0)
        close(member->joiner.deputy_fd);
}

void member_send(struct member *member, const Gs__Envelope *envelope)
{
    if (member->control)
        control_send(member->control, envelope);
}

void member_report_ready(struct member *member, Gs__Ready ready)
{
    ready.epoch = member->roster->epoch;
    ready.round_trip = member->mesh.round_trip;
    member_send(member, ENVELOPE(READY, ready, &ready));
}

void member_leave(struct member *member, Gs__Goodbye goodbye)
{
    pthread_mutex_lock(&member->mutex);
    member->goodbye = goodbye;
    member->is_leaving |= goodbye.departs || member->role->role == ROLE_SERVER;
    pthread_mutex_unlock(&member->mutex);
    member_send(member, ENVELOPE(GOODBYE, goodbye, &goodbye));
    if (!member->control)
        conclude(member, &(struct error){.status = STATUS_OK});
}

Gs__Envelope *member_recall(struct member *member, bool *is_agreed)
{
    pthread_mutex_lock(&member->mutex);
    struct packed packed = member->last_roster;
    Gs__Envelope *envelope =
        packed.bytes ? gs__envelope__unpack(NULL, packed.size, packed.bytes) : NULL;
    *is_agreed = member->knows_agreement;
    pthread_mutex_unlock(&member->mutex);
    return envelope;
}

void member_signal(struct member *member, bool *flag)
{
    pthread_mutex_lock(&member->mutex);
    *flag = true;
    pthread_cond_broadcast(&member->changed);
    pthread_mutex_unlock(&member->mutex);
}

void member_clear_signal(struct member *member, bool *flag)
{
    pthread_mutex_lock(&member->mutex);
    *flag = false;
    pthread_mutex_unlock(&member->mutex);
}

/* The scheduler answers, or its silence becomes the verdict. */
static enum status await_flag_or_end(struct member *member, const bool *flag,
                                     struct interrupt interrupt, bool *is_set, struct error *error)
{
    for (;;) {
        pthread_mutex_lock(&member->mutex);
        double until = clock_now() + INTERRUPT_PERIOD;
        while (!*flag && !member->has_ended &&
               condition_wait_until(&member->changed, &member->mutex, until))
            continue;
        *is_set = *flag;
        bool is_over = *flag || member->has_ended;
        pthread_mutex_unlock(&member->mutex);
        if (is_over)
            return STATUS_OK;
        TRY(interrupt_check(interrupt, error));
    }
}

enum status member_await(struct member *member, const bool *flag, struct interrupt interrupt,
                         struct error *error)
{
    bool is_set = false;
    TRY(await_flag_or_end(member, flag, interrupt, &is_set, error));
    if (is_set)
        return STATUS_OK;
    TRY(member_check(member, error));
    return FAIL(error, STATUS_PEER, "found that the job had already ended");
}

enum status member_await_end(struct member *member, struct interrupt interrupt, struct error *error)
{
    bool is_set = false;
    TRY(await_flag_or_end(member, &member->has_ended, interrupt, &is_set, error));
    *error = member->verdict;
    return error->status;
}

enum status member_check(struct member *member, struct error *error)
{
    pthread_mutex_lock(&member->mutex);
    enum status status = member->has_verdict ? member->verdict.status : STATUS_OK;
    if (status != STATUS_OK)
        *error = member->verdict;
    pthread_mutex_unlock(&member->mutex);
    return status;
}

enum status member_fail(struct member *member, struct error *error)
{
    struct error verdict;
    member_report_failure(member, error);
    *error = member_await_end(member, (struct interrupt){0}, &verdict) == STATUS_OK
                 ? with_label(member, error)
                 : verdict;
    return error->status;
}
