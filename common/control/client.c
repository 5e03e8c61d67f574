#include "common/control/client.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/fifo.h"

#define MONITOR_ENDPOINT "inproc://monitor"
#define MAX_ROSTER_BYTES (64 * MIB)

static const double notice_period = 30;

/* A message may still be on its way through ZeroMQ when the disconnection is announced. */
static const double disconnect_grace = 0.2;

struct control {
    const struct settings *settings;
    struct control_hooks hooks;
    char scheduler_label[ENDPOINT_SIZE];
    uint64_t token;
    double opened_at;
    int wake_fd;
    pthread_t thread;
    bool running;

    /* The control thread's own. */
    struct channel channel;
    void *monitor;
    struct packed join;
    double last_heard;
    double next_heartbeat;
    double disconnected_at;

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    struct fifo outbox;
    char label[LABEL_SIZE];
    bool contacted;
    char address[ADDRESS_SIZE];
    bool answered;
    char waiting_for[512];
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
    if (control->answered)
        return;
    pthread_mutex_lock(&control->mutex);
    if (!address_of_socket(fd, control->address))
        snprintf(control->address, sizeof control->address, "127.0.0.1");
    control->contacted = true;
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->mutex);
    transmit(control, control->join);
}

static void read_monitor(struct control *control)
{
    struct __attribute__((packed)) {
        uint16_t kind;
        int32_t fd;
    } event;
    while (zmq_recv(control->monitor, &event, sizeof event, ZMQ_DONTWAIT) == sizeof event) {
        zmq_recv(control->monitor, NULL, 0, ZMQ_DONTWAIT); /* the endpoint's name */
        if (event.kind == ZMQ_EVENT_CONNECTED)
            connected(control, event.fd);
        else if (control->answered)
            control->disconnected_at = fmin(control->disconnected_at, clock_now());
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
        {.socket = control->monitor, .events = ZMQ_POLLIN},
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

static enum status start(struct control *control, const char *endpoint, struct error *error)
{
    control->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (control->wake_fd < 0 || getrandom(&control->token, sizeof control->token, 0) < 0)
        return FAIL_ERRNO(error, "cannot start the control thread");
    control->token |= 1; /* ZeroMQ reserves ids whose first byte is 0 */

    TRY(channel_open(&control->channel, ZMQ_DEALER, endpoint, MAX_ROSTER_BYTES, error));
    void *socket = control->channel.socket;
    zmq_setsockopt(socket, ZMQ_ROUTING_ID, &control->token, sizeof control->token);
    control->monitor = zmq_socket(control->channel.context, ZMQ_PAIR);
    if (zmq_socket_monitor(socket, MONITOR_ENDPOINT,
                           ZMQ_EVENT_CONNECTED | ZMQ_EVENT_DISCONNECTED) != 0 ||
        zmq_connect(control->monitor, MONITOR_ENDPOINT) != 0 || zmq_connect(socket, endpoint) != 0)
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
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .outbox = FIFO_OF(struct letter),
    };
    snprintf(control->scheduler_label, ENDPOINT_SIZE, "%s", params->scheduler_label);
    snprintf(control->label, LABEL_SIZE, "%s", params->own_label);

    enum status status = start(control, params->endpoint, error);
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
    if (control->monitor) {
        zmq_socket_monitor(control->channel.socket, NULL, 0);
        zmq_close(control->monitor);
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
