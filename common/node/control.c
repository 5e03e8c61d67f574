#include "common/node/control.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/control/roster.h"
#include "common/control/session.h"
#include "common/control/timing.h"
#include "common/launch/standing.h"
#include "common/node/scheduler_connection.h"

static const double notice_period = 30;
static const double join_period = 0.5, join_period_after_move = 0.05;

enum control_state {
    CONTROL_DIALLING,
    CONTROL_ASKING, /* it has reached a scheduler, which has yet to take it */
    CONTROL_ASSEMBLING,
    CONTROL_JOINED,
    CONTROL_ENDED,
};

struct control {
    const struct settings *settings;
    struct loop *loop;
    struct task *task;
    char host[SETTING_TEXT_SIZE], endpoint[ENDPOINT_SIZE], scheduler_label[ENDPOINT_SIZE],
        own_label[LABEL_SIZE];
    struct scheduler_connection *connection;

    pthread_mutex_t mutex; /* guards what follows */
    enum control_state state;
    bool has_joined, has_moved, was_answered;
    bool resumes;                 /* it has been in the job */
    struct control_target target; /* without its host; zeroed for the settings' scheduler */
    double moved_at, woke_at;
    struct session session;
    struct fifo events;
    bool lacks_memory;
    char waiting_for[512];
    struct clock_offset clock_offset;
    double opened_at, last_heard, next_heartbeat, next_notice, next_tick;
};

static void add_event(struct control *control, const struct control_event *event)
{
    struct control_event *added = fifo_push(&control->events);
    if (added)
        *added = *event;
    else
        message_free(event->envelope);
    control->lacks_memory |= !added;
    loop_post(control->loop, control->task);
}

bool control_take_event(struct control *control, struct control_event *event)
{
    pthread_mutex_lock(&control->mutex);
    const struct control_event *first = fifo_front(&control->events);
    bool has_event = first || control->lacks_memory;
    if (first) {
        *event = *first;
        fifo_pop(&control->events);
    } else if (control->lacks_memory) {
        *event = (struct control_event){.kind = CONTROL_LOST};
        error_set(&event->cause, STATUS_MEMORY, "out of memory for a control message");
        control->lacks_memory = false;
    }
    pthread_mutex_unlock(&control->mutex);
    return has_event;
}

static bool transmit(void *owner, uint64_t token, struct packed packed)
{
    (void)token;
    struct control *control = owner;
    control->lacks_memory |= !scheduler_connection_send(control->connection, packed);
    return true;
}

static void send_locked(struct control *control, const Gs__Envelope *envelope)
{
    if (control->has_moved && control->session.sent == 0 &&
        envelope->body_case != GS__ENVELOPE__BODY_JOIN)
        return;
    control->lacks_memory |= session_send(&control->session, envelope) == SENDING_LACKS_MEMORY;
    if (control->lacks_memory)
        loop_post(control->loop, control->task);
}

void control_send(struct control *control, const Gs__Envelope *envelope)
{
    pthread_mutex_lock(&control->mutex);
    send_locked(control, envelope);
    pthread_mutex_unlock(&control->mutex);
}

static void send_heartbeat(struct control *control, bool resumes)
{
    Gs__Heartbeat heartbeat = GS__HEARTBEAT__INIT;
    heartbeat.resumes = resumes;
    send_locked(control, ENVELOPE(HEARTBEAT, heartbeat, &heartbeat));
}

static void check_clock(struct control *control, uint32_t repeats)
{
    if (!control->settings->trace || !control->has_joined)
        return;
    Gs__ClockCheck check = GS__CLOCK_CHECK__INIT;
    check.asked_at = clock_now();
    check.repeats = repeats;
    send_locked(control, ENVELOPE(CLOCK_CHECK, clock_check, &check));
}

static void hear_clock(struct control *control, const Gs__ClockCheck *check)
{
    clock_offset_refine(&control->clock_offset, check->asked_at, check->answered_at, clock_now());
    if (check->repeats > 0)
        check_clock(control, check->repeats - 1);
}

static void add_move(struct control *control, const char *address, int port)
{
    struct control_event event = {CONTROL_MOVED, .port = port};
    snprintf(event.address, sizeof event.address, "%s", address);
    add_event(control, &event);
    control->state = CONTROL_ENDED;
}

static void add_loss(struct control *control, enum control_event_kind kind,
                     const struct error *cause)
{
    /* What is read after a suspension may be as old as that was long. */
    double now = clock_now(), timeout = control->settings->timeout;
    bool has_slept = now > control->next_tick + OVERSLEPT_SECONDS ||
                     control->last_heard < control->woke_at + OVERSLEPT_SECONDS;
    add_event(control, &(struct control_event){kind, .cause = *cause,
                                               .lease_ends_at =
                                                   has_slept ? 0 : control->last_heard + timeout});
    control->state = CONTROL_ENDED;
}

/* False if the message is for the life cycle. */
static bool handle(struct control *control, const Gs__Envelope *envelope)
{
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_HEARTBEAT:
        snprintf(control->waiting_for, sizeof control->waiting_for, "%s",
                 envelope->heartbeat->waiting_for);
        check_clock(control, CLOCK_CHECK_REPEATS);
        return true;
    case GS__ENVELOPE__BODY_CLOCK_CHECK:
        hear_clock(control, envelope->clock_check);
        return true;
    case GS__ENVELOPE__BODY_PING:
        send_locked(control, EMPTY_ENVELOPE(PING, ping));
        return true;
    case GS__ENVELOPE__BODY_MOVED:
        add_move(control, envelope->moved->address, (int)envelope->moved->port);
        return true;
    case GS__ENVELOPE__BODY_END:
        if (envelope->end->is_unknown) {
            struct error cause;
            error_set(&cause, STATUS_PEER, "%s", envelope->end->message);
            add_loss(control, CONTROL_LOST, &cause);
            return true;
        }
        send_locked(control, EMPTY_ENVELOPE(HEARD_END, heard_end));
        control->state = CONTROL_ENDED;
        return false;
    case GS__ENVELOPE__BODY_ROSTER:
    case GS__ENVELOPE__BODY_STANDBY:
        control->state = CONTROL_JOINED;
        control->resumes = true;
        return false;
    default:
        return false;
    }
}

/* A heartbeat that does not acknowledge the Join tells the node to ask again later. */
static bool is_deferral(const Gs__Envelope *envelope)
{
    return envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT && envelope->acknowledged == 0;
}

static void hear(void *owner, Gs__Envelope *envelope)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    control->has_joined |= !is_deferral(envelope);
    control->was_answered = true;
    control->last_heard = clock_now();
    if (control->has_joined && control->state < CONTROL_ASSEMBLING)
        control->state = CONTROL_ASSEMBLING;
    if (control->state != CONTROL_ENDED && session_receive(&control->session, envelope) &&
        !handle(control, envelope))
        add_event(control, &(struct control_event){CONTROL_MESSAGE, .envelope = envelope});
    else
        message_free(envelope);
    pthread_mutex_unlock(&control->mutex);
}

static double period_of_joins(const struct control *control)
{
    return control->target.port ? join_period_after_move : join_period;
}

static void note_opened(void *owner, const char *address)
{
    struct control *control = owner;
    struct control_event event = {.kind = CONTROL_REACHED};
    snprintf(event.address, sizeof event.address, "%s", address);
    pthread_mutex_lock(&control->mutex);
    if (!control->has_joined)
        control->last_heard = clock_now();
    if (control->state == CONTROL_DIALLING) {
        control->state = CONTROL_ASKING;
        control->next_tick = control->next_heartbeat = clock_now() + period_of_joins(control);
        add_event(control, &event);
    } else if (control->state != CONTROL_ENDED) {
        if (control->has_joined)
            send_heartbeat(control, true);
        session_resend(&control->session);
    }
    pthread_mutex_unlock(&control->mutex);
}

static void note_lost(void *owner, const struct error *cause)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    if (control->state != CONTROL_ENDED)
        add_loss(control, CONTROL_LOST, cause);
    pthread_mutex_unlock(&control->mutex);
}

static void note_moved(void *owner, const char *address, int port)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    if (control->state == CONTROL_DIALLING)
        add_move(control, address, port);
    pthread_mutex_unlock(&control->mutex);
}

static void mind_target(struct control *control, double now)
{
    const struct control_target *target = &control->target;
    double deadline =
        control->moved_at + (control->was_answered ? target->accept_within : target->answer_within);
    struct error cause;
    error_set(&cause, STATUS_PEER, "%s does not %s", control->scheduler_label,
              control->was_answered ? "take this node" : "answer");
    if (now >= deadline)
        add_loss(control, control->was_answered ? CONTROL_DECLINED : CONTROL_SILENT, &cause);
    control->next_tick = fmin(control->next_tick, deadline);
}

static void mind_assembly(struct control *control, double now)
{
    char missing[sizeof control->waiting_for + ENDPOINT_SIZE];
    if (control->has_joined || control->waiting_for[0])
        snprintf(missing, sizeof missing, "%s", control->waiting_for);
    else
        snprintf(missing, sizeof missing,
                 "%s; is it running, and are DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT right?",
                 control->scheduler_label);

    double waited = now - control->opened_at, limit = control->settings->join_timeout;
    struct control_event event = {.kind = CONTROL_IMPATIENT};
    if (waited >= limit) {
        error_set(&event.cause, STATUS_TIMEOUT,
                  "gave up after %g s (GRADSUM_JOIN_TIMEOUT) waiting for %s", limit, missing);
        add_event(control, &event);
        return;
    }
    control->next_tick = fmin(control->next_tick, control->opened_at + limit);
    if (waited < control->next_notice)
        return;
    /* Who waits without a limit expects to be idle, but may have been given a wrong address. */
    if (isfinite(limit) || control->state == CONTROL_DIALLING)
        log_warning("still waiting after %.0f s for %s", waited, missing);
    control->next_notice = isfinite(limit) ? waited + notice_period : INFINITY;
}

static void mind_silence(struct control *control, double now)
{
    const struct settings *settings = control->settings;
    double deadline = control->last_heard +
                      timing_longest_silence(settings->timeout, settings->heartbeat_interval);
    if (now < deadline) {
        control->next_tick = fmin(control->next_tick, deadline);
        return;
    }
    struct error cause;
    error_set(&cause, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
              control->scheduler_label, settings->timeout);
    add_loss(control, CONTROL_SILENT, &cause);
}

/* A scheduler may defer a Join, or ignore it while it ends its previous job. Copies pile up in the
 * socket once that scheduler is gone, so a node that waits without a limit must start afresh. */
static void repeat_join(struct control *control, double now)
{
    const struct settings *settings = control->settings;
    double patience = timing_longest_silence(settings->timeout, settings->heartbeat_interval);
    if (now < control->last_heard + patience) {
        session_resend(&control->session);
        control->next_heartbeat = fmin(control->next_heartbeat, now + period_of_joins(control));
    } else if (isinf(settings->join_timeout)) {
        struct control_event event = {.kind = CONTROL_LOST};
        error_set(&event.cause, STATUS_PEER, "%s does not answer", control->scheduler_label);
        add_event(control, &event);
    }
}

static void keep_time(struct control *control, double now)
{
    if (now > control->next_tick + OVERSLEPT_SECONDS) {
        control->opened_at += now - control->next_tick;
        control->moved_at += now - control->next_tick;
        control->last_heard = control->woke_at = now;
    }
    if (now >= control->next_heartbeat) {
        control->next_heartbeat = now + control->settings->heartbeat_interval;
        if (control->has_joined)
            send_heartbeat(control, false);
        else if (control->state == CONTROL_ASKING)
            repeat_join(control, now);
        if (control->has_moved && control->resumes && control->settings->local_rank == 0)
            standing_announce(control->settings->machine_key, STANDING_MOVED);
    }
    control->next_tick = control->next_heartbeat;
    if (control->target.port && !control->has_joined)
        mind_target(control, now);
    else if (control->state < CONTROL_JOINED && !control->resumes)
        mind_assembly(control, now);
    if (control->has_joined && control->state != CONTROL_ENDED)
        mind_silence(control, now);
}

static double tick(void *owner)
{
    struct control *control = owner;
    double now = clock_now();
    pthread_mutex_lock(&control->mutex);
    if (control->state == CONTROL_ENDED)
        control->next_tick = INFINITY;
    else if (now >= control->next_tick)
        keep_time(control, now);
    double next_tick = control->next_tick;
    pthread_mutex_unlock(&control->mutex);
    return next_tick;
}

static void name_scheduler(struct control *control, const struct control_target *target)
{
    const struct settings *settings = control->settings;
    snprintf(control->host, sizeof control->host, "%s",
             target->host ? target->host : settings->scheduler_host);
    int port = target->host ? target->port : settings->scheduler_port;
    if (!settings_distributed(settings)) {
        endpoint_for_machine(control->endpoint, settings);
        snprintf(control->scheduler_label, ENDPOINT_SIZE, "worker 0, which hosts the scheduler,");
        return;
    }
    endpoint_for_tcp(control->endpoint, control->host, port);
    bool is_hosted = settings->hosting == HOSTING_WORKER_0 && !target->host;
    snprintf(control->scheduler_label, ENDPOINT_SIZE, "%sthe scheduler at %.180s:%d",
             is_hosted ? "worker 0 with " : "", control->host, port);
}

/* There is no connection, and so no other thread but those that send. */
static enum status connect_to(struct control *control, const struct control_target *target,
                              struct error *error)
{
    uint64_t token;
    if (getrandom(&token, sizeof token, 0) < 0)
        return FAIL_ERRNO(error, "cannot draw this node's token");
    token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */
    pthread_mutex_lock(&control->mutex);
    name_scheduler(control, target);
    control->state = CONTROL_DIALLING;
    control->has_joined = control->was_answered = false;
    control->target = target->host ? *target : (struct control_target){0};
    control->moved_at = control->next_tick = clock_now();
    pthread_mutex_unlock(&control->mutex);
    struct scheduler_connection_params connection = {
        .settings = control->settings,
        .endpoint = control->endpoint,
        .host = settings_distributed(control->settings) ? control->host : NULL,
        .port = target->host ? target->port : control->settings->scheduler_port,
        .was_listening = target->host != NULL,
        .scheduler_label = control->scheduler_label,
        .own_label = control->own_label,
        .token = token,
        .hooks = {note_opened, hear, note_lost, note_moved, tick, control},
    };
    return scheduler_connection_open(&connection, &control->connection, error);
}

enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error)
{
    struct control *control = *created = malloc(sizeof *control);
    if (!control)
        return FAIL_MEMORY(error, "the control client");
    *control = (struct control){
        .settings = params->settings,
        .loop = params->loop,
        .task = params->task,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .session = session_make((struct outbox){transmit, control}, 0),
        .events = FIFO_OF(struct control_event),
        .woke_at = -INFINITY,
        .opened_at = clock_now(),
        .next_notice = notice_period,
    };
    snprintf(control->own_label, LABEL_SIZE, "%s", params->own_label);
    return connect_to(control, &(struct control_target){0}, error);
}

static void hang_up(struct control *control, bool lingers)
{
    scheduler_connection_close(control->connection, lingers);
    control->connection = NULL;
    for (struct control_event event; control_take_event(control, &event);)
        message_free(event.envelope);
}

enum status control_move(struct control *control, const struct control_target *target,
                         struct error *error)
{
    pthread_mutex_lock(&control->mutex);
    control->state = CONTROL_ENDED;
    control->has_moved = true;
    session_free(&control->session);
    control->session = session_make(control->session.outbox, 0);
    pthread_mutex_unlock(&control->mutex);
    hang_up(control, false);
    return connect_to(control, target, error);
}

void control_stop(struct control *control)
{
    if (control)
        hang_up(control, true);
}

void control_close(struct control *control)
{
    if (!control)
        return;
    fifo_free(&control->events);
    session_free(&control->session);
    free(control);
}

bool control_has_joined(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool has_joined = control->has_joined;
    pthread_mutex_unlock(&control->mutex);
    return has_joined;
}

struct clock_offset control_clock_offset(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    struct clock_offset offset = control->clock_offset;
    pthread_mutex_unlock(&control->mutex);
    return offset;
}
