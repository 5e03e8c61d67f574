#include "common/node/control.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/control/roster.h"
#include "common/control/session.h"
#include "common/control/timing.h"
#include "common/node/scheduler_connection.h"

static const double notice_period = 30;
static const double join_period = 0.5;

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
    char endpoint[ENDPOINT_SIZE], scheduler_label[ENDPOINT_SIZE], own_label[LABEL_SIZE];
    struct scheduler_connection *connection;

    pthread_mutex_t mutex; /* guards what follows */
    enum control_state state;
    bool has_joined;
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
    case GS__ENVELOPE__BODY_END:
        send_locked(control, EMPTY_ENVELOPE(HEARD_END, heard_end));
        control->state = CONTROL_ENDED;
        return false;
    case GS__ENVELOPE__BODY_ROSTER:
    case GS__ENVELOPE__BODY_STANDBY:
        control->state = CONTROL_JOINED;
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
        control->next_tick = control->next_heartbeat = clock_now() + join_period;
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
        add_event(control, &(struct control_event){CONTROL_LOST, .cause = *cause});
    control->state = CONTROL_ENDED;
    pthread_mutex_unlock(&control->mutex);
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
    bool is_deserted = now >= control->last_heard + settings->join_timeout;
    struct control_event event = {.kind = is_deserted ? CONTROL_DESERTED : CONTROL_SILENT};
    error_set(&event.cause, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
              control->scheduler_label, settings->timeout);
    add_event(control, &event);
}

/* A scheduler may defer a Join, or ignore it while it ends its previous job. Copies pile up in the
 * socket once that scheduler is gone, so a node that waits without a limit must start afresh. */
static void repeat_join(struct control *control, double now)
{
    const struct settings *settings = control->settings;
    double patience = timing_longest_silence(settings->timeout, settings->heartbeat_interval);
    if (now < control->last_heard + patience) {
        session_resend(&control->session);
        control->next_heartbeat = fmin(control->next_heartbeat, now + join_period);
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
        control->last_heard = now;
    }
    if (now >= control->next_heartbeat) {
        control->next_heartbeat = now + control->settings->heartbeat_interval;
        if (control->has_joined)
            send_heartbeat(control, false);
        else if (control->state == CONTROL_ASKING)
            repeat_join(control, now);
    }
    control->next_tick = control->next_heartbeat;
    if (control->state < CONTROL_JOINED)
        mind_assembly(control, now);
    if (control->has_joined)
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

static void find_scheduler(struct control *control)
{
    const struct settings *settings = control->settings;
    if (!settings_distributed(settings)) {
        endpoint_for_machine(control->endpoint, settings);
        snprintf(control->scheduler_label, ENDPOINT_SIZE, "worker 0, which hosts the scheduler,");
        return;
    }
    endpoint_for_tcp(control->endpoint, settings->scheduler_host, settings->scheduler_port);
    snprintf(control->scheduler_label, ENDPOINT_SIZE, "%sthe scheduler at %s:%d",
             settings->hosting == HOSTING_WORKER_0 ? "worker 0 with " : "",
             settings->scheduler_host, settings->scheduler_port);
}

enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error)
{
    uint64_t token;
    if (getrandom(&token, sizeof token, 0) < 0)
        return FAIL_ERRNO(error, "cannot draw this node's token");
    token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */
    struct control *control = *created = malloc(sizeof *control);
    if (!control)
        return FAIL_MEMORY(error, "the control client");
    *control = (struct control){
        .settings = params->settings,
        .loop = params->loop,
        .task = params->task,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .session = session_make((struct outbox){transmit, control}, token),
        .events = FIFO_OF(struct control_event),
        .opened_at = clock_now(),
        .next_notice = notice_period,
        .next_tick = clock_now(),
    };
    snprintf(control->own_label, LABEL_SIZE, "%s", params->own_label);
    find_scheduler(control);
    struct scheduler_connection_params connection = {
        .settings = params->settings,
        .endpoint = control->endpoint,
        .scheduler_label = control->scheduler_label,
        .own_label = control->own_label,
        .token = token,
        .hooks = {note_opened, hear, note_lost, tick, control},
    };
    return scheduler_connection_open(&connection, &control->connection, error);
}

void control_stop(struct control *control)
{
    if (!control)
        return;
    scheduler_connection_close(control->connection);
    for (struct control_event event; control_take_event(control, &event);)
        message_free(event.envelope);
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
