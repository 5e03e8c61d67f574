#include "common/node/line.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "common/auth/refusal.h"
#include "common/base/clock.h"
#include "common/base/fifo.h"
#include "common/base/thread.h"
#include "common/control/roster.h"
#include "common/net/socket.h"

/* A message may still be on its way through ZeroMQ when the disconnection is announced. */
static const double disconnect_grace = 0.2;

struct line {
    const struct settings *settings;
    struct line_hooks hooks;
    char endpoint[ENDPOINT_SIZE];
    char scheduler_label[ENDPOINT_SIZE];
    char own_label[LABEL_SIZE];
    int wake_fd;
    pthread_t thread;
    bool running;

    /* The thread's own. */
    struct channel channel;
    char address[ADDRESS_SIZE];
    struct packed join;
    bool answered;
    double last_heard;
    double next_heartbeat;
    double disconnected_at;
    double refused_since;

    pthread_mutex_t mutex; /* guards what follows */
    struct fifo outbox;
    bool closing;
};

struct letter {
    struct packed packed;
    bool is_join;
};

static void lose(const struct line *line, const struct error *cause)
{
    line->hooks.lost(line->hooks.owner, cause);
}

void line_send(struct line *line, const Gs__Envelope *envelope)
{
    struct packed packed = message_pack(envelope);
    pthread_mutex_lock(&line->mutex);
    struct letter *letter = packed.bytes ? fifo_push(&line->outbox) : NULL;
    if (letter)
        *letter = (struct letter){packed, envelope->body_case == GS__ENVELOPE__BODY_JOIN};
    pthread_mutex_unlock(&line->mutex);
    eventfd_write(line->wake_fd, 1);
    if (!letter) {
        free(packed.bytes);
        lose(line,
             &(struct error){STATUS_MEMORY, .message = "out of memory for a control message"});
    }
}

static void transmit(struct line *line, struct packed packed)
{
    if (packed.bytes)
        zmq_send(line->channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
}

static void connected(struct line *line, int fd)
{
    if (!address_of_socket(fd, line->address))
        snprintf(line->address, sizeof line->address, "127.0.0.1");
}

static void let_in(struct line *line)
{
    line->refused_since = INFINITY;
    line->hooks.opened(line->hooks.owner, line->address);
    transmit(line, line->join);
}

/* ZeroMQ calls again after the other end has hung up, which the scheduler of the job's previous
 * attempt may do for a while. After any other failure it gives up. */
static void refused(struct line *line, bool is_final)
{
    line->refused_since = fmin(line->refused_since, clock_now());
    if (!is_final && clock_now() < line->refused_since + HANDOVER_SECONDS)
        return;
    line->refused_since = INFINITY;
    const char *cause = refusal_explain(line->channel.context, line->endpoint,
                                        line->channel.allows_ipv6, line->settings->secret.size > 0);
    struct error failure;
    if (cause)
        error_set(&failure, STATUS_SETTING,
                  "was refused by %s: %s; set GRADSUM_SECRET or GRADSUM_SECRET_FILE alike for "
                  "every role",
                  line->scheduler_label, cause);
    else if (is_final)
        error_set(&failure, STATUS_SETTING,
                  "got a strange answer from %s; has another program "
                  "that port, or has it another GRADSUM_SECRET?",
                  line->scheduler_label);
    else
        return;
    error_prefix(&failure, "%s ", line->own_label);
    lose(line, &failure);
}

static void read_messages(struct line *line)
{
    for (Gs__Envelope *envelope; message_receive(line->channel.socket, NULL, &envelope);) {
        if (envelope && envelope->body_case != GS__ENVELOPE__BODY_JOIN) {
            line->answered = true;
            line->last_heard = clock_now();
            line->hooks.heard(line->hooks.owner, envelope);
        }
        message_free(envelope);
    }
}

static void read_monitor(struct line *line)
{
    for (struct channel_event event; channel_next_event(&line->channel, &event);) {
        if (line->answered) {
            if (event.kind == ZMQ_EVENT_DISCONNECTED)
                line->disconnected_at = fmin(line->disconnected_at, clock_now());
        } else if (event.kind == ZMQ_EVENT_CONNECTED) {
            connected(line, event.value);
        } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            let_in(line);
        } else if (event.kind & HANDSHAKE_FAILURES) {
            refused(line, event.kind != ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL);
        }
    }
}

/* False once the line is closing. */
static bool send_outbox(struct line *line)
{
    pthread_mutex_lock(&line->mutex);
    for (struct letter *letter; (letter = fifo_front(&line->outbox)); fifo_pop(&line->outbox)) {
        transmit(line, letter->packed);
        if (letter->is_join)
            line->join = letter->packed;
        else
            free(letter->packed.bytes);
    }
    bool closing = line->closing;
    pthread_mutex_unlock(&line->mutex);
    return !closing;
}

/* Returns when it next needs to run. */
static double keep_time(struct line *line)
{
    double now = clock_now();
    if (line->answered && now > line->next_heartbeat + OVERSLEPT_SECONDS)
        line->last_heard = now;
    if (now >= line->next_heartbeat) {
        if (line->answered)
            line_send(line, ENVELOPE(HEARTBEAT, heartbeat, &(Gs__Heartbeat)GS__HEARTBEAT__INIT));
        line->next_heartbeat = now + line->settings->heartbeat_interval;
    }

    double deadline =
        fmin(line->disconnected_at + disconnect_grace, line->last_heard + line->settings->timeout);
    if (now < deadline)
        return fmin(deadline, line->next_heartbeat);

    struct error failure;
    if (isfinite(line->disconnected_at))
        error_set(&failure, STATUS_PEER, "%s was lost: its connection closed",
                  line->scheduler_label);
    else
        error_set(&failure, STATUS_PEER, "%s was lost: silent for %g s (GRADSUM_TIMEOUT)",
                  line->scheduler_label, line->settings->timeout);
    lose(line, &failure);
    return line->next_heartbeat;
}

static void *run(void *argument)
{
    struct line *line = argument;
    zmq_pollitem_t items[] = {
        {.socket = line->channel.socket, .events = ZMQ_POLLIN},
        {.socket = line->channel.monitor, .events = ZMQ_POLLIN},
        {.fd = line->wake_fd, .events = ZMQ_POLLIN},
    };
    for (;;) {
        eventfd_t posts = 0;
        eventfd_read(line->wake_fd, &posts);
        read_messages(line);
        read_monitor(line);
        double wake_at = keep_time(line);
        if (!send_outbox(line))
            return NULL;
        zmq_poll(items, COUNT_OF(items), clock_ms_until(wake_at));
    }
}

static enum status start(struct line *line, uint64_t token, struct error *error)
{
    line->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (line->wake_fd < 0)
        return FAIL_ERRNO(error, "cannot start the control thread");

    struct channel *channel = &line->channel;
    TRY(channel_open(channel, ZMQ_DEALER, line->endpoint, &line->settings->secret, error));
    TRY(channel_monitor(channel,
                        ZMQ_EVENT_CONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILURES |
                            ZMQ_EVENT_DISCONNECTED,
                        error));
    zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, &token, sizeof token);
    if (zmq_connect(channel->socket, line->endpoint) != 0)
        return FAIL_ERRNO(error, "cannot connect to %s", line->scheduler_label);

    TRY(thread_start(&line->thread, "gradsum-control", run, line, error));
    line->running = true;
    return STATUS_OK;
}

enum status line_open(const struct line_params *params, struct line **created, struct error *error)
{
    struct line *line = *created = malloc(sizeof *line);
    if (!line)
        return FAIL_MEMORY(error, "the control thread");
    *line = (struct line){
        .settings = params->settings,
        .hooks = params->hooks,
        .last_heard = INFINITY,
        .disconnected_at = INFINITY,
        .refused_since = INFINITY,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .outbox = FIFO_OF(struct letter),
    };
    snprintf(line->endpoint, ENDPOINT_SIZE, "%s", params->endpoint);
    snprintf(line->scheduler_label, ENDPOINT_SIZE, "%s", params->scheduler_label);
    snprintf(line->own_label, LABEL_SIZE, "%s", params->own_label);
    return start(line, params->token, error);
}

void line_close(struct line *line)
{
    if (!line)
        return;
    if (line->running) {
        pthread_mutex_lock(&line->mutex);
        line->closing = true;
        pthread_mutex_unlock(&line->mutex);
        eventfd_write(line->wake_fd, 1);
        pthread_join(line->thread, NULL);
    }
    channel_close(&line->channel);
    for (struct letter *letter; (letter = fifo_front(&line->outbox)); fifo_pop(&line->outbox))
        free(letter->packed.bytes);
    fifo_free(&line->outbox);
    free(line->join.bytes);
    close(line->wake_fd);
    free(line);
}
