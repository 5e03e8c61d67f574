#include "common/node/scheduler_connection.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#include "common/auth/refusal.h"
#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/fifo.h"
#include "common/base/thread.h"
#include "common/control/timing.h"
#include "common/launch/registry.h"
#include "common/net/socket.h"

/* A message may still be on its way through ZeroMQ when the disconnection is announced. */
static const double disconnect_grace = 0.2;

static const double registry_period = 0.5;

enum link_state {
    LINK_NEW, /* the scheduler has not answered yet, and may be one of an earlier attempt */
    LINK_UP,
    LINK_DOWN,
};

struct scheduler_connection {
    struct scheduler_connection_params params;
    int wake_fd;
    pthread_t thread;
    bool running;

    /* The thread's own. */
    struct channel channel;
    enum link_state state;
    char address[ADDRESS_SIZE];
    char scheduler_address[ADDRESS_SIZE];
    double refused_since; /* these three are INFINITY for never */
    double probe_at;
    double registry_at;
    int probe_fd;

    pthread_mutex_t mutex; /* guards what follows */
    struct fifo outbox;
    bool closing;
};

static void lose(const struct scheduler_connection *connection, const struct error *cause)
{
    connection->params.hooks.lost(connection->params.hooks.owner, cause);
}

bool scheduler_connection_send(struct scheduler_connection *connection, struct packed packed)
{
    uint8_t *copy = malloc(packed.size);
    pthread_mutex_lock(&connection->mutex);
    struct packed *queued = copy ? fifo_push(&connection->outbox) : NULL;
    if (queued)
        *queued = (struct packed){memcpy(copy, packed.bytes, packed.size), packed.size};
    else
        free(copy);
    pthread_mutex_unlock(&connection->mutex);
    eventfd_write(connection->wake_fd, 1);
    return queued != NULL;
}

static void note_connected(struct scheduler_connection *connection, int fd)
{
    if (!address_of_socket(fd, connection->address))
        snprintf(connection->address, sizeof connection->address, "127.0.0.1");
    address_of_peer(fd, connection->scheduler_address);
    if (socket_own_port(fd) >= 0)
        descriptor_mark_private(fd);
}

static void note_let_in(struct scheduler_connection *connection)
{
    connection->refused_since = connection->probe_at = connection->registry_at = INFINITY;
    if (connection->state == LINK_DOWN)
        connection->state = LINK_UP;
    connection->params.hooks.opened(connection->params.hooks.owner, connection->address);
}

/* ZeroMQ calls again after the other end has hung up, which the scheduler of the job's previous
 * attempt may do for a while. After any other failure it gives up. */
static void note_refused(struct scheduler_connection *connection, bool is_final)
{
    const struct scheduler_connection_params *params = &connection->params;
    connection->refused_since = fmin(connection->refused_since, clock_now());
    if (!is_final && clock_now() < connection->refused_since + HANDOVER_SECONDS)
        return;
    connection->refused_since = INFINITY;
    const char *cause =
        refusal_explain(connection->channel.context, params->endpoint,
                        connection->channel.allows_ipv6, params->settings->secret.size > 0);
    struct error failure;
    if (cause)
        error_set(&failure, STATUS_SETTING,
                  "was refused by %s: %s; set GRADSUM_SECRET or GRADSUM_SECRET_FILE alike for "
                  "every role",
                  params->scheduler_label, cause);
    else if (is_final)
        error_set(&failure, STATUS_SETTING,
                  "got a strange answer from %s; has another program "
                  "that port, or has it another GRADSUM_SECRET?",
                  params->scheduler_label);
    else
        return;
    error_prefix(&failure, "%s ", params->own_label);
    lose(connection, &failure);
}

static void note_gone(const struct scheduler_connection *connection, const char *sign)
{
    struct error failure;
    error_set(&failure, STATUS_PEER, "%s was lost: its connection closed, and %s",
              connection->params.scheduler_label, sign);
    lose(connection, &failure);
}

static void read_messages(struct scheduler_connection *connection)
{
    for (Gs__Envelope *envelope; message_receive(connection->channel.socket, NULL, &envelope);) {
        if (!envelope || envelope->body_case == GS__ENVELOPE__BODY_JOIN) {
            message_free(envelope);
            continue;
        }
        if (connection->state == LINK_NEW)
            connection->state = LINK_UP;
        connection->params.hooks.heard(connection->params.hooks.owner, envelope);
    }
}

static void read_monitor(struct scheduler_connection *connection)
{
    for (struct channel_event event; channel_next_event(&connection->channel, &event);) {
        bool is_final = event.kind != ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;
        if (event.kind == ZMQ_EVENT_CONNECTED) {
            note_connected(connection, event.value);
        } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
            note_let_in(connection);
        } else if (event.kind == ZMQ_EVENT_DISCONNECTED && connection->state == LINK_UP) {
            connection->state = LINK_DOWN;
            connection->probe_at = clock_now() + disconnect_grace;
        } else if (event.kind & HANDSHAKE_FAILURES && connection->state == LINK_NEW) {
            note_refused(connection, is_final);
        } else if (event.kind & HANDSHAKE_FAILURES && is_final) {
            note_gone(connection, "another program has its port now");
        }
    }
}

static void close_probe(struct scheduler_connection *connection)
{
    if (connection->probe_fd >= 0)
        close(connection->probe_fd);
    connection->probe_fd = -1;
}

/* A reset may come from anywhere on the path, but a refusal says that the scheduler has exited.
 * ZeroMQ does not tell why a try has failed, so a plain socket asks. */
static void probe_port(struct scheduler_connection *connection, bool has_answered)
{
    const struct settings *settings = connection->params.settings;
    bool is_refused = has_answered && socket_take_error(connection->probe_fd) == ECONNREFUSED;
    if (has_answered)
        close_probe(connection);
    if (clock_now() >= connection->probe_at) {
        close_probe(connection);
        connection->probe_at = clock_now() + timing_retry(settings->timeout);
        if (connection->params.host)
            connection->probe_fd =
                socket_connect(connection->scheduler_address, connection->params.port);
        else
            is_refused = true; /* nothing resets a local socket */
    }
    if (is_refused && connection->state == LINK_DOWN)
        note_gone(connection, "nothing listens there any more");
}

static void consult_registry(struct scheduler_connection *connection)
{
    const struct scheduler_connection_params *params = &connection->params;
    struct job_record record;
    if (clock_now() < connection->registry_at)
        return;
    connection->registry_at = clock_now() + registry_period;
    if (registry_find_deputy(params->endpoint, &record))
        params->hooks.moved(params->hooks.owner, record.deputy_address, record.deputy_port);
}

/* False once the connection is closing. */
static bool send_outbox(struct scheduler_connection *connection)
{
    pthread_mutex_lock(&connection->mutex);
    for (struct packed *packed; (packed = fifo_front(&connection->outbox));
         fifo_pop(&connection->outbox)) {
        zmq_send(connection->channel.socket, packed->bytes, packed->size, ZMQ_DONTWAIT);
        free(packed->bytes);
    }
    bool closing = connection->closing;
    pthread_mutex_unlock(&connection->mutex);
    return !closing;
}

static void *run(void *argument)
{
    struct scheduler_connection *connection = argument;
    zmq_pollitem_t items[] = {
        {.socket = connection->channel.socket, .events = ZMQ_POLLIN},
        {.socket = connection->channel.monitor, .events = ZMQ_POLLIN},
        {.fd = connection->wake_fd, .events = ZMQ_POLLIN},
        {.events = ZMQ_POLLOUT},
    };
    zmq_pollitem_t *probe = &items[COUNT_OF(items) - 1];
    for (;;) {
        eventfd_t posts = 0;
        eventfd_read(connection->wake_fd, &posts);
        read_messages(connection);
        read_monitor(connection);
        probe_port(connection, connection->probe_fd >= 0 && probe->revents);
        consult_registry(connection);
        double wake_at = connection->params.hooks.tick(connection->params.hooks.owner);
        if (!send_outbox(connection))
            return NULL;
        *probe = (zmq_pollitem_t){.fd = connection->probe_fd, .events = ZMQ_POLLOUT};
        zmq_poll(
            items, (int)COUNT_OF(items) - (probe->fd < 0),
            clock_ms_until(fmin(wake_at, fmin(connection->probe_at, connection->registry_at))));
    }
}

static enum status start(struct scheduler_connection *connection, struct error *error)
{
    const struct scheduler_connection_params *params = &connection->params;
    connection->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (connection->wake_fd < 0)
        return FAIL_ERRNO(error, "cannot start the control thread");

    if (params->was_listening) {
        TRY(address_of_host(params->host, connection->scheduler_address, error));
        connection->state = LINK_DOWN;
        connection->probe_at = clock_now();
    } else if (params->host) {
        connection->registry_at = clock_now() + registry_period;
    }

    struct channel *channel = &connection->channel;
    TRY(channel_open(channel, ZMQ_DEALER, params->endpoint, &params->settings->secret, error));
    TRY(channel_monitor(channel,
                        ZMQ_EVENT_CONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILURES |
                            ZMQ_EVENT_DISCONNECTED,
                        error));
    zmq_setsockopt(channel->socket, ZMQ_ROUTING_ID, &params->token, sizeof params->token);
    channel_limit_waits(channel, params->settings->timeout);
    if (zmq_connect(channel->socket, params->endpoint) != 0)
        return FAIL_ERRNO(error, "cannot connect to %s", params->scheduler_label);

    TRY(thread_start(&connection->thread, "gradsum-control", run, connection, error));
    connection->running = true;
    return STATUS_OK;
}

enum status scheduler_connection_open(const struct scheduler_connection_params *params,
                                      struct scheduler_connection **created, struct error *error)
{
    struct scheduler_connection *connection = *created = malloc(sizeof *connection);
    if (!connection)
        return FAIL_MEMORY(error, "the control thread");
    *connection = (struct scheduler_connection){
        .params = *params,
        .refused_since = INFINITY,
        .probe_at = INFINITY,
        .registry_at = INFINITY,
        .probe_fd = -1,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .outbox = FIFO_OF(struct packed),
    };
    return start(connection, error);
}

void scheduler_connection_close(struct scheduler_connection *connection, bool lingers)
{
    if (!connection)
        return;
    if (connection->running) {
        pthread_mutex_lock(&connection->mutex);
        connection->closing = true;
        pthread_mutex_unlock(&connection->mutex);
        eventfd_write(connection->wake_fd, 1);
        pthread_join(connection->thread, NULL);
    }
    if (!lingers)
        zmq_setsockopt(connection->channel.socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    channel_close(&connection->channel);
    for (struct packed *packed; (packed = fifo_front(&connection->outbox));
         fifo_pop(&connection->outbox))
        free(packed->bytes);
    fifo_free(&connection->outbox);
    close_probe(connection);
    close(connection->wake_fd);
    free(connection);
}

enum status scheduler_connection_listen(const char *address, int *port, int *fd,
                                        struct error *error)
{
    return socket_listen(address, port, fd, error);
}
