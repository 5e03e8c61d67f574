#include "scheduler/port/listener.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/net/socket.h"

/* Where ZeroMQ asks whom to let in, by its authentication protocol, ZAP. */
#define CHECKER_ENDPOINT "inproc://zeromq.zap.01"

enum {
    ZAP_VERSION = 0,
    ZAP_REQUEST_ID = 1,
    ZAP_CLIENT_KEY = 6,
    ZAP_REQUEST_PARTS,
};

static const size_t shortest_sound_secret = 16;
static const double complaint_period = 30;

static const char *host_to_bind(const struct settings *settings)
{
    /* A name may stand for a service in front of this host, or resolve to loopback only here. */
    const char *host = settings->scheduler_host;
    if (strcmp(host, "localhost") == 0)
        return "127.0.0.1";
    return settings->kubernetes || host_is_shared_name(host) ? "*" : host;
}

/* The scheduler of the job's previous attempt may still be giving its verdict. */
static enum status bind_patiently(void *socket, const char *endpoint, double patience,
                                  struct error *error)
{
    const int retry_ms = 50;
    double deadline = clock_now() + patience;
    while (zmq_bind(socket, endpoint) != 0) {
        if (errno != EADDRINUSE || clock_now() >= deadline)
            return FAIL_ERRNO(error, "the scheduler cannot listen at %s", endpoint);
        poll(NULL, 0, retry_ms);
    }
    return STATUS_OK;
}

static void warn_if_exposed(struct listener *listener, const char *address)
{
    if (listener->checker || listener->has_warned || address_is_loopback(address))
        return;
    listener->has_warned = true;
    log_warning("this job listens beyond loopback without a secret, so whoever reaches it while it "
                "assembles can take a node's place or end it; set GRADSUM_SECRET or "
                "GRADSUM_SECRET_FILE for every role");
}

static enum status open_checker(struct listener *listener, const struct secret *secret,
                                struct error *error)
{
    if (secret->size < shortest_sound_secret)
        log_warning("a secret of under %zu bytes can be guessed; `openssl rand -hex 32` makes one "
                    "that cannot",
                    shortest_sound_secret);
    listener->checker = zmq_socket(listener->channel.context, ZMQ_REP);
    if (!listener->checker ||
        zmq_setsockopt(listener->checker, ZMQ_LINGER, &(int){0}, sizeof(int)) != 0 ||
        zmq_bind(listener->checker, CHECKER_ENDPOINT) != 0)
        return FAIL_ERRNO(error, "the scheduler cannot check keys");
    return STATUS_OK;
}

static enum status make_socket(struct listener *listener, const struct settings *settings,
                               const char *endpoint, struct error *error)
{
    TRY(channel_open(&listener->channel, ZMQ_ROUTER, endpoint, &settings->secret, error));
    TRY(channel_monitor(&listener->channel,
                        ZMQ_EVENT_LISTENING | ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED |
                            HANDSHAKE_FAILURES,
                        error));
    zmq_setsockopt(listener->channel.socket, ZMQ_ROUTER_HANDOVER, &(int){1}, sizeof(int));
    zmq_setsockopt(listener->channel.socket, ZMQ_ROUTER_MANDATORY, &(int){1}, sizeof(int));
    /* Or a persistent scheduler would keep the connections of hosts that have died. */
    zmq_setsockopt(listener->channel.socket, ZMQ_TCP_KEEPALIVE, &(int){1}, sizeof(int));
    return settings->secret.size > 0 ? open_checker(listener, &settings->secret, error) : STATUS_OK;
}

enum status listener_open(struct listener *listener, const struct settings *settings, bool waits,
                          struct error *error)
{
    char endpoint[ENDPOINT_SIZE];
    if (settings_distributed(settings))
        endpoint_for_tcp(endpoint, host_to_bind(settings), settings->scheduler_port);
    else
        endpoint_for_machine(endpoint, settings);
    *listener = (struct listener){.strangers.port = settings->scheduler_port};

    TRY(make_socket(listener, settings, endpoint, error));
    enum status status =
        bind_patiently(listener->channel.socket, endpoint, waits ? HANDOVER_SECONDS : 0, error);
    if (status != STATUS_OK && !settings_distributed(settings))
        error_prefix(error,
                     "jobs that share a host each need a GRADSUM_MACHINE_KEY of their own; ");
    TRY(status);
    if (settings_distributed(settings))
        warn_if_exposed(listener, host_to_bind(settings));
    return STATUS_OK;
}

/* ZeroMQ wants an address, but only to name the socket by. */
enum status listener_adopt(struct listener *listener, const struct settings *settings, int fd,
                           struct error *error)
{
    char endpoint[ENDPOINT_SIZE];
    *listener = (struct listener){.strangers.port = socket_own_port(fd), .has_warned = true};
    endpoint_for_tcp(endpoint, "*", listener->strangers.port);
    if (make_socket(listener, settings, endpoint, error) != STATUS_OK) {
        close(fd);
        return error->status;
    }
    zmq_setsockopt(listener->channel.socket, ZMQ_USE_FD, &fd, sizeof fd);
    return bind_patiently(listener->channel.socket, endpoint, 0, error);
}

void listener_close(struct listener *listener)
{
    if (listener->checker)
        zmq_close(listener->checker);
    channel_close(&listener->channel);
    strangers_free(&listener->strangers);
}

/* By now CURVE has shown that the caller holds the private half of its key. False if none asks. */
static bool check_key(struct listener *listener)
{
    struct {
        char bytes[KEY_BYTES];
        size_t size;
    } parts[ZAP_REQUEST_PARTS];
    for (size_t i = 0; i < ZAP_REQUEST_PARTS; i++) {
        int size = zmq_recv(listener->checker, parts[i].bytes, KEY_BYTES, ZMQ_DONTWAIT);
        if (size < 0)
            return false;
        parts[i].size = min_u64((uint64_t)size, KEY_BYTES);
    }
    bool is_ours =
        parts[ZAP_CLIENT_KEY].size == KEY_BYTES &&
        !memcmp(parts[ZAP_CLIENT_KEY].bytes, &listener->channel.keys.node.public, KEY_BYTES);
    for (size_t i = ZAP_VERSION; i <= ZAP_REQUEST_ID; i++)
        zmq_send(listener->checker, parts[i].bytes, parts[i].size, ZMQ_SNDMORE);
    zmq_send(listener->checker, is_ours ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(listener->checker, "", 0, ZMQ_SNDMORE); /* a reason, */
    zmq_send(listener->checker, "", 0, ZMQ_SNDMORE); /* a user, */
    zmq_send(listener->checker, "", 0, 0);           /* and metadata */
    return true;
}

/* A caller that merely hangs up, as a health check does, is not worth a line. */
static void complain(struct listener *listener, struct channel_event event)
{
    bool is_about_keys = event.kind == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH ||
                         event.value == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC ||
                         event.value == ZMQ_PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH;
    if (!is_about_keys || clock_now() < listener->next_complaint)
        return;
    listener->next_complaint = clock_now() + complaint_period;
    log_warning("turned a node away: %s", listener->checker
                                              ? "it lacks this job's secret"
                                              : "it has a secret, but this job has none");
}

static void read_events(struct listener *listener)
{
    for (struct channel_event event; channel_next_event(&listener->channel, &event);) {
        if (event.kind == ZMQ_EVENT_LISTENING)
            descriptor_mark_private(event.value);
        else if (event.kind == ZMQ_EVENT_ACCEPTED)
            strangers_add(&listener->strangers, event.value, clock_now());
        else if (event.kind == ZMQ_EVENT_DISCONNECTED)
            strangers_forget(&listener->strangers, event.value);
        else
            complain(listener, event);
    }
}

void listener_wait(struct listener *listener, double deadline)
{
    zmq_pollitem_t items[] = {
        {.socket = listener->channel.socket, .events = ZMQ_POLLIN},
        {.socket = listener->channel.monitor, .events = ZMQ_POLLIN},
        {.socket = listener->checker, .events = ZMQ_POLLIN},
    };
    zmq_poll(items, listener->checker ? 3 : 2, clock_ms_until(deadline));
    if (items[1].revents)
        read_events(listener);
    while (items[2].revents && check_key(listener))
        continue;
}

void listener_admit(struct listener *listener, int fd, const char *address)
{
    read_events(listener); /* or the news of this connection might come afterwards */
    strangers_forget(&listener->strangers, fd);
    warn_if_exposed(listener, address);
}
