#include "common/control/node/client.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>
#include <zmq.h>

#include "common/auth/refusal.h"
#include "common/base/clock.h"
#include "common/base/fifo.h"

static const double notice_period = 30;

/* A message may still be on its way through ZeroMQ when the disconnection is announced. */
static const double disconnect_grace = 0.2;

struct control {
    const struct settings *settings;
    struct control_hooks hooks;
    char endpoint[ENDPOINT_SIZE];
    char scheduler_label[ENDPOINT_SIZE];
    uint64_t token;
    double opened_at;
    int wake_fd;
    pthread_t thread;
    bool running;

    /* The control thread's own. */
    struct channel channel;
    struct packed join;
    double last_heard;
    double next_heartbeat;
    double disconnected_at;
    double refused_since;

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    struct fifo outbox;
    char label[LABEL_SIZE];
    bool contacted;
    char address[ADDRESS_SIZE];
    bool answered;
    char waiting_for[512];
    struct clock_offset clock_offset;
    struct roster *next_roster;
    struct loop *follower_loop; /* NULL unless someone follows the rosters */
    struct task *follower;
    uint32_t epoch;
    bool reported_breach; /* in this epoch */
    bool reported_failure;
    bool ended;
    struct error verdict;
    bool closing;
};

struct letter {
    struct packed packed;
    bool is_join;
};

static void conclude(struct control *control, const struct error *verdict)
{
    pthread_mutex_lock(&control->mutex);
    bool first = !control->ended;
    if (first)
        control->verdict = *verdict;
    control->ended = true;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
    if (first && verdict->status != STATUS_OK && control->hooks.failed)
        control->hooks.failed(control->hooks.owner, verdict);
}

void control_send(struct control *control, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    pthread_mutex_lock(&control->mutex);
    struct letter *letter = packed.bytes ? fifo_push(&control->outbox) : NULL;
    if (letter)
        *letter = (struct letter){packed, envelope->body_case == GS__ENVELOPE__BODY_JOIN};
    pthread_mutex_unlock(&control->mutex);
    eventfd_write(control->wake_fd, 1);
    if (!letter) {
        free(packed.bytes);
        conclude(control,
                 &(struct error){STATUS_MEMORY, .message = "out of memory for a control message"});
    }
}

static void report(void *owner, const struct error *error)
{
    struct control *control = owner;
    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = error->status;
    fault.message = (char *)error->message;
    fault.breach = error->breach.kind;
    fault.peer = error->breach.peer;

    pthread_mutex_lock(&control->mutex);
    fault.epoch = control->epoch;
    bool *reported = fault.breach ? &control->reported_breach : &control->reported_failure;
    bool repeated = *reported || control->ended;
    bool answered = control->answered;
    *reported = true;
    pthread_mutex_unlock(&control->mutex);

    if (!repeated)
        control_send(control, ENVELOPE(FAULT, fault, &fault));
    if (!answered)
        conclude(control, error);
}

static void accept_roster(struct control *control, const Gs__Roster *message)
{
    struct roster *roster = NULL;
    struct error error;
    if (roster_read(message, control->token, &roster, &error) != STATUS_OK) {
        FAULT(control_fault_sink(control), STATUS_SYSTEM, "%s %s", control->label, error.message);
        return;
    }
    pthread_mutex_lock(&control->mutex);
    roster_free(control->next_roster);
    control->next_roster = roster;
    memcpy(control->label, roster_own_label(roster), LABEL_SIZE);
    if (control->follower_loop)
        loop_post(control->follower_loop, control->follower);
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
}

static void answer_survey(struct control *control, const Gs__Survey *survey)
{
    char awaits[AWAITS_SIZE] = "";
    Gs__Activity activity = GS__ACTIVITY__INIT;
    activity.survey = survey->number;
    activity.clock = clock_now();
    activity.awaits = awaits;
    if (control->hooks.surveyed)
        control->hooks.surveyed(control->hooks.owner, &activity);
    control_send(control, ENVELOPE(ACTIVITY, activity, &activity));
}

static void check_clock(struct control *control, uint32_t repeats)
{
    if (!control->settings->trace)
        return;
    Gs__ClockCheck check = GS__CLOCK_CHECK__INIT;
    check.asked_at = clock_now();
    check.repeats = repeats;
    control_send(control, ENVELOPE(CLOCK_CHECK, clock_check, &check));
}

static void hear_clock(struct control *control, const Gs__ClockCheck *check)
{
    pthread_mutex_lock(&control->mutex);
    clock_offset_refine(&control->clock_offset, check->asked_at, check->answered_at, clock_now());
    pthread_mutex_unlock(&control->mutex);
    if (check->repeats > 0)
        check_clock(control, check->repeats - 1);
}

static void handle(struct control *control, const Gs__Envelope *envelope)
{
    control->last_heard = clock_now();
    pthread_mutex_lock(&control->mutex);
    control->answered = true;
    if (envelope->body_case == GS__ENVELOPE__BODY_HEARTBEAT)
        snprintf(control->waiting_for, sizeof control->waiting_for, "%s",
                 envelope->heartbeat->waiting_for);
    pthread_mutex_unlock(&control->mutex);

    struct error verdict;
    switch (envelope->body_case) {
    case GS__ENVELOPE__BODY_ROSTER:
        accept_roster(control, envelope->roster);
        break;
    case GS__ENVELOPE__BODY_HEARTBEAT:
        check_clock(control, CLOCK_CHECK_REPEATS);
        break;
    case GS__ENVELOPE__BODY_CLOCK_CHECK:
        hear_clock(control, envelope->clock_check);
        break;
    case GS__ENVELOPE__BODY_SURVEY:
        answer_survey(control, envelope->survey);
        break;
    case GS__ENVELOPE__BODY_END:
        control_send(control, EMPTY_ENVELOPE(HEARD_END, heard_end));
        error_set(&verdict, message_status(envelope->end->status), "%s", envelope->end->message);
        conclude(control, &verdict);
        break;
    case GS__ENVELOPE__BODY_ROLL_CALL:
        control_send(control, envelope);
        break;
    case GS__ENVELOPE__BODY_TENSOR_ID:
    case GS__ENVELOPE__BODY_LEAVING:
    case GS__ENVELOPE__BODY_CENSUS:
        if (control->hooks.message)
            control->hooks.message(control->hooks.owner, envelope);
        break;
    default:
        break;
    }
}

static void transmit(struct control *control, struct packed packed)
{
    if (packed.bytes)
        zmq_send(control->channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
}

static void connected(struct control *control, int fd)
{
    pthread_mutex_lock(&control->mutex);
    if (!control->contacted && !address_of_socket(fd, control->address))
        snprintf(control->address, sizeof control->address, "127.0.0.1");
    pthread_mutex_unlock(&control->mutex);
}

static void let_in(struct control *control)
{
    control->refused_since = INFINITY;
    pthread_mutex_lock(&control->mutex);
    control->contacted = true;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
    transmit(control, control->join);
}

/* ZeroMQ calls again after the other end has hung up, which the scheduler of the job's previous
 * attempt may do for a while. After any other failure it gives up. */
static void refused(struct control *control, bool is_final)
{
    control->refused_since = fmin(control->refused_since, clock_now());
    if (!is_final && clock_now() < control->refused_since + HANDOVER_SECONDS)
        return;
    control->refused_since = INFINITY;
    const char *cause = refusal_explain(control->channel.context, control->endpoint,
                                        control->settings->secret.size > 0);
    struct error verdict;
    if (cause)
        error_set(&verdict, STATUS_SETTING,
                  "was refused by %s: %s; set GRADSUM_SECRET or GRADSUM_SECRET_FILE alike for "
                  "every role",
                  control->scheduler_label, cause);
    else if (is_final)
        error_set(&verdict, STATUS_SETTING,
                  "got a strange answer from %s; has another program "
                  "that port, or has it another GRADSUM_SECRET?",
                  control->scheduler_label);
    else
        return;
    error_prefix(&verdict, "%s ", control->label);
    conclude(control, &verdict);
}

static void read_monitor(struct control *control)
{
    for (struct channel_event event; channel_next_event(&control->channel, &event);) {
        if (control->answered) {
            if (event.kind == ZMQ_EVENT_DISCONNECTED)
                control->disconnected_at = fmin(control->disconnected_at, clock_now());
        } else if (event.kind == ZMQ_EVENT_CONNECTED) {
            connected(control, event.value);
        } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            let_in(control);
        } else if (event.kind & HANDSHAKE_FAILURES) {
            refused(control, event.kind != ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL);
        }
    }
}

/* False once the client is closing. */
static bool send_outbox(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    for (struct letter *letter; (letter = fifo_front(&control->outbox));
         fifo_pop(&control->outbox)) {
        transmit(control, letter->packed);
        if (letter->is_join)
            control->join = letter->packed;
        else
            free(letter->packed.bytes);
    }
    bool closing = control->closing;
    pthread_mutex_unlock(&control->mutex);
    return !closing;
}

/* Returns when it next needs to run. */
static double keep_time(struct control *control)
{
    double now = clock_now();
    if (control->answered && now > control->next_heartbeat + OVERSLEPT_SECONDS)
        control->last_heard = now;
    if (now >= control->next_heartbeat) {
        if (control->answered)
            control_send(control,
                         ENVELOPE(HEARTBEAT, heartbeat, &(Gs__Heartbeat)GS__HEARTBEAT__INIT));
        control->next_heartbeat = now + control->settings->heartbeat_interval;
    }

    double deadline = fmin(control->disconnected_at + disconnect_grace,
                           control->last_heard + control->settings->timeout);
    if (now < deadline)
        return fmin(deadline, control->next_heartbeat);

    struct error verdict;
    if (isfinite(control->disconnected_at))
        error_set(&verdict, STATUS_PEER, "%s was lost: its connection closed",
                  control->scheduler_label);
    else
        error_set(&verdict, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
                  control->scheduler_label, control->settings->timeout);
    conclude(control, &verdict);
    return control->next_heartbeat;
}

static void *run(void *argument)
{
    struct control *control = argument;
    zmq_pollitem_t items[] = {
        {.socket = control->channel.socket, .events = ZMQ_POLLIN},
        {.socket = control->channel.monitor, .events = ZMQ_POLLIN},
        {.fd = control->wake_fd, .events = ZMQ_POLLIN},
    };
    for (;;) {
        eventfd_t posts = 0;
        eventfd_read(control->wake_fd, &posts);
        Gs__Envelope *envelope = NULL;
        while (message_receive(control->channel.socket, NULL, &envelope)) {
            if (envelope && envelope->body_case != GS__ENVELOPE__BODY_JOIN)
                handle(control, envelope);
            message_free(envelope);
        }
        read_monitor(control);
        double wake_at = keep_time(control);
        if (!send_outbox(control))
            return NULL;
        zmq_poll(items, COUNT_OF(items), clock_ms_until(wake_at));
    }
}

static enum status start(struct control *control, struct error *error)
{
    control->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (control->wake_fd < 0 || getrandom(&control->token, sizeof control->token, 0) < 0)
        return FAIL_ERRNO(error, "cannot start the control thread");
    control->token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */

    struct channel *channel = &control->channel;
    TRY(channel_open(channel, ZMQ_DEALER, control->endpoint, &control->settings->secret, error));
    TRY(channel_monitor(channel,
                        ZMQ_EVENT_CONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILURES |
                            ZMQ_EVENT_DISCONNECTED,
                        error));
    zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, &control->token, sizeof control->token);
    if (zmq_connect(channel->socket, control->endpoint) != 0)
        return FAIL_ERRNO(error, "cannot connect to %s", control->scheduler_label);

    TRY(thread_start(&control->thread, "gradsum-control", run, control, error));
    control->running = true;
    return STATUS_OK;
}

enum status control_open(const struct control_params *params, struct control **created,
                         struct error *error)
{
    struct control *control = malloc(sizeof *control);
    if (!control)
        return FAIL_MEMORY(error, "the control client");
    *control = (struct control){
        .settings = params->settings,
        .hooks = params->hooks,
        .opened_at = clock_now(),
        .last_heard = INFINITY,
        .disconnected_at = INFINITY,
        .refused_since = INFINITY,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .outbox = FIFO_OF(struct letter),
    };
    snprintf(control->endpoint, ENDPOINT_SIZE, "%s", params->endpoint);
    snprintf(control->scheduler_label, ENDPOINT_SIZE, "%s", params->scheduler_label);
    snprintf(control->label, LABEL_SIZE, "%s", params->own_label);

    enum status status = start(control, error);
    if (status != STATUS_OK)
        control_close(control);
    else
        *created = control;
    return status;
}

void control_close(struct control *control)
{
    if (!control)
        return;
    if (control->running) {
        pthread_mutex_lock(&control->mutex);
        control->closing = true;
        pthread_mutex_unlock(&control->mutex);
        eventfd_write(control->wake_fd, 1);
        pthread_join(control->thread, NULL);
    }
    channel_close(&control->channel);
    for (struct letter *letter; (letter = fifo_front(&control->outbox)); fifo_pop(&control->outbox))
        free(letter->packed.bytes);
    fifo_free(&control->outbox);
    free(control->join.bytes);
    roster_free(control->next_roster);
    close(control->wake_fd);
    free(control);
}

uint64_t control_token(const struct control *control)
{
    return control->token;
}

struct clock_offset control_clock_offset(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    struct clock_offset offset = control->clock_offset;
    pthread_mutex_unlock(&control->mutex);
    return offset;
}

/* Called with the mutex held, until the first roster has come. */
static enum status mind_assembly(const struct control *control, double *next_notice,
                                 struct error *error)
{
    char missing[sizeof control->waiting_for + ENDPOINT_SIZE];
    if (control->answered)
        snprintf(missing, sizeof missing, "%s", control->waiting_for);
    else
        snprintf(missing, sizeof missing,
                 "%s; is it running, and are DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT right?",
                 control->scheduler_label);

    double waited = clock_now() - control->opened_at;
    if (waited > control->settings->join_timeout)
        return FAIL(error, STATUS_TIMEOUT,
                    "gave up after %g s (GRADSUM_JOIN_TIMEOUT) waiting for %s",
                    control->settings->join_timeout, missing);
    if (waited > *next_notice) {
        log_warning("still waiting after %.0f s for %s", waited, missing);
        *next_notice = waited + notice_period;
    }
    return STATUS_OK;
}

/* STATUS_PENDING once `has_come`; otherwise the verdict, or why this node gave up. */
static enum status await(struct control *control, bool (*has_come)(const struct control *),
                         struct interrupt interrupt, struct error *error)
{
    double next_notice = notice_period;
    enum status status = STATUS_OK;
    pthread_mutex_lock(&control->mutex);
    while (status == STATUS_OK && !control->ended && !has_come(control)) {
        if (control->epoch == 0)
            status = mind_assembly(control, &next_notice, error);
        if (status != STATUS_OK || condition_wait_until(&control->changed, &control->mutex,
                                                        clock_now() + INTERRUPT_PERIOD))
            continue;
        pthread_mutex_unlock(&control->mutex);
        status = interrupt_check(interrupt, error);
        pthread_mutex_lock(&control->mutex);
    }
    if (control->ended) {
        *error = control->verdict;
        status = error->status;
    } else if (status == STATUS_OK) {
        status = STATUS_PENDING;
    }
    pthread_mutex_unlock(&control->mutex);
    return status;
}

static bool has_contact(const struct control *control)
{
    return control->contacted;
}

static bool has_roster(const struct control *control)
{
    return control->next_roster != NULL;
}

static bool never(const struct control *control)
{
    (void)control;
    return false;
}

enum status control_await_contact(struct control *control, struct interrupt interrupt,
                                  char address[ADDRESS_SIZE], struct error *error)
{
    enum status status = await(control, has_contact, interrupt, error);
    pthread_mutex_lock(&control->mutex);
    memcpy(address, control->address, ADDRESS_SIZE);
    pthread_mutex_unlock(&control->mutex);
    return status == STATUS_PENDING ? STATUS_OK : status;
}

enum status control_await(struct control *control, struct interrupt interrupt, struct error *error)
{
    return await(control, has_roster, interrupt, error);
}

enum status control_leave(struct control *control, struct error *error)
{
    control_send(control, EMPTY_ENVELOPE(GOODBYE, goodbye));
    return await(control, never, (struct interrupt){0}, error);
}

void control_follow(struct control *control, struct loop *loop, struct task *task)
{
    pthread_mutex_lock(&control->mutex);
    control->follower_loop = loop;
    control->follower = task;
    if (loop && has_roster(control))
        loop_post(loop, task);
    pthread_mutex_unlock(&control->mutex);
}

bool control_epoch_is_over(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool over = has_roster(control) || control->ended;
    pthread_mutex_unlock(&control->mutex);
    return over;
}

struct roster *control_take_roster(struct control *control)
{
    pthread_mutex_lock(&control->mutex);
    struct roster *roster = control->next_roster;
    control->next_roster = NULL;
    control->epoch = roster->epoch;
    control->reported_breach = false;
    pthread_mutex_unlock(&control->mutex);
    return roster;
}

struct fault_sink control_fault_sink(struct control *control)
{
    return (struct fault_sink){report, control};
}

static enum status check_failed(void *owner, struct error *error)
{
    struct control *control = owner;
    pthread_mutex_lock(&control->mutex);
    enum status status = control->verdict.status;
    if (status != STATUS_OK)
        *error = control->verdict;
    pthread_mutex_unlock(&control->mutex);
    return status;
}

struct interrupt control_interrupt(struct control *control)
{
    return (struct interrupt){check_failed, control};
}

enum status control_fail(struct control *control, struct error *error)
{
    pthread_mutex_lock(&control->mutex);
    error_prefix(error, "%s ", control->label);
    pthread_mutex_unlock(&control->mutex);
    error->breach = (struct breach){0};
    report(control, error);

    /* The scheduler answers a report at once, or its silence becomes the verdict. */
    pthread_mutex_lock(&control->mutex);
    while (!control->ended)
        pthread_cond_wait(&control->changed, &control->mutex);
    if (control->verdict.status != STATUS_OK)
        *error = control->verdict;
    pthread_mutex_unlock(&control->mutex);
    return error->status;
}
