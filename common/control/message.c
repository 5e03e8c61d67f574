#include "common/control/message.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <zmq.h>

#include "common/base/descriptors.h"
#include "common/control/timing.h"
#include "proto/quotas.h"

#define MONITOR_ENDPOINT "inproc://monitor"

struct packed message_pack(const Gs__Envelope *envelope)
{
    struct packed packed = {.size = gs__envelope__get_packed_size(envelope)};
    packed.bytes = malloc(packed.size + 1);
    if (packed.bytes)
        gs__envelope__pack(envelope, packed.bytes);
    return packed;
}

bool message_receive(void *socket, struct sender *sender, Gs__Envelope **envelope)
{
    int body_index = sender ? 1 : 0;
    bool sound = true;
    zmq_msg_t part;
    zmq_msg_init(&part);
    *envelope = NULL;

    int index = 0;
    for (; zmq_msg_recv(&part, socket, ZMQ_DONTWAIT) >= 0; index++) {
        bool last = !zmq_msg_more(&part);
        if (index < body_index && (sound = zmq_msg_size(&part) == sizeof sender->token))
            memcpy(&sender->token, zmq_msg_data(&part), sizeof sender->token);
        if (sender && last)
            sender->fd = zmq_msg_get(&part, ZMQ_SRCFD);
        if (index == body_index && last && sound)
            *envelope = gs__envelope__unpack(NULL, zmq_msg_size(&part), zmq_msg_data(&part));
        if (last) {
            index++;
            break;
        }
    }
    zmq_msg_close(&part);
    return index > 0;
}

void message_free(Gs__Envelope *envelope)
{
    if (envelope)
        gs__envelope__free_unpacked(envelope, NULL);
}

enum status message_status(uint32_t status)
{
    return status == STATUS_PENDING || status > STATUS_DEVICE ? STATUS_PEER : (enum status)status;
}

Gs__Geometry message_wishes(const struct settings *settings)
{
    Gs__Geometry wishes = GS__GEOMETRY__INIT;
    wishes.window_bytes = settings->window_bytes;
    wishes.chunk_bytes = settings->chunk_bytes;
    wishes.partition_bytes = settings->partition_bytes;
    wishes.credit = (uint64_t)settings->credit;
    wishes.lanes_per_order = (uint64_t)settings->lanes;
    wishes.worker_share = (uint64_t)(settings->worker_share - SETTING_UNSET);
    if (settings->machine_count > 1 && settings->min_machines != SETTING_UNSET)
        wishes.min_machines = (uint64_t)settings->min_machines;
    wishes.max_staleness = settings->is_asynchronous ? (uint64_t)settings->max_staleness : 0;
    return wishes;
}

void endpoint_for_tcp(char endpoint[ENDPOINT_SIZE], const char *host, int port)
{
    snprintf(endpoint, ENDPOINT_SIZE, strchr(host, ':') ? "tcp://[%s]:%d" : "tcp://%s:%d", host,
             port);
}

/* Without gradsum-worker's key, a user's processes on this host are taken for one job, as in
 * BytePS. They may have been started by hand, from different parents. */
void endpoint_for_machine(char endpoint[ENDPOINT_SIZE], const struct settings *settings)
{
    if (settings->machine_key[0])
        snprintf(endpoint, ENDPOINT_SIZE, "ipc://@gradsum-%.80s", settings->machine_key);
    else
        snprintf(endpoint, ENDPOINT_SIZE, "ipc://@gradsum-%d-%d", (int)getuid(),
                 settings->scheduler_port);
}

/* With IPv6 allowed, ZeroMQ prefers it, yet still reaches IPv4 addresses and listens for both. So
 * it is allowed unless the host is known to have an IPv4 address. A name may resolve only later. */
static bool allows_ipv6(const char *endpoint)
{
    char host[ENDPOINT_SIZE];
    struct addrinfo *found = NULL;
    if (sscanf(endpoint, "tcp://%319[^[*:]", host) != 1 ||
        getaddrinfo(host, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found) != 0)
        return true;
    freeaddrinfo(found);
    return false;
}

static bool set_key(const struct channel *channel, int option, const struct key *key)
{
    return zmq_setsockopt(channel->socket, option, key->bytes, KEY_BYTES) == 0;
}

static enum status use_curve(struct channel *channel, bool is_scheduler,
                             const struct secret *secret, struct error *error)
{
    const struct keys *keys = &channel->keys;
    TRY(keys_derive(secret, &channel->keys, error));
    const struct key_pair *own = is_scheduler ? &keys->scheduler : &keys->node;
    bool has_role = is_scheduler ? zmq_setsockopt(channel->socket, ZMQ_CURVE_SERVER, &(int){1},
                                                  sizeof(int)) == 0
                                 : set_key(channel, ZMQ_CURVE_SERVERKEY, &keys->scheduler.public);
    if (!has_role || !set_key(channel, ZMQ_CURVE_PUBLICKEY, &own->public) ||
        !set_key(channel, ZMQ_CURVE_SECRETKEY, &own->private))
        return FAIL(error, STATUS_UNSUPPORTED,
                    "cannot use a secret, since this libzmq was built without CURVE");
    return STATUS_OK;
}

enum status channel_open(struct channel *channel, int type, const char *endpoint,
                         const struct secret *secret, struct error *error)
{
    /* ZeroMQ aborts the process if it runs out of descriptors. */
    TRY(descriptors_reserve(16, error));
    channel->context = zmq_ctx_new();
    channel->socket = channel->context ? zmq_socket(channel->context, type) : NULL;
    if (!channel->socket)
        return FAIL_ERRNO(error, "cannot make a control socket");

    channel->allows_ipv6 = allows_ipv6(endpoint);
    const struct {
        int name;
        int value;
    } options[] = {
        {ZMQ_SNDHWM, 0},
        {ZMQ_RCVHWM, 0},
        {ZMQ_LINGER, 200},
        {ZMQ_BACKLOG, SOMAXCONN},
        {ZMQ_IPV6, channel->allows_ipv6},
    };
    for (size_t i = 0; i < COUNT_OF(options); i++)
        zmq_setsockopt(channel->socket, options[i].name, &options[i].value, sizeof(int));
    int64_t most_bytes = type == ZMQ_ROUTER ? MAX_REQUEST_BYTES : MAX_ANSWER_BYTES;
    zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE, &most_bytes, sizeof most_bytes);
    return secret->size > 0 ? use_curve(channel, type == ZMQ_ROUTER, secret, error) : STATUS_OK;
}

void channel_limit_waits(struct channel *channel, double timeout)
{
    int retry_ms = (int)(timing_retry(timeout) * 1e3), silence_ms = 2 * retry_ms;
    zmq_setsockopt(channel->socket, ZMQ_CONNECT_TIMEOUT, &retry_ms, sizeof retry_ms);
    zmq_setsockopt(channel->socket, ZMQ_TCP_MAXRT, &silence_ms, sizeof silence_ms);
}

/* The queue has no limit, since ZeroMQ's thread would wait for room in it. */
enum status channel_monitor(struct channel *channel, int kinds, struct error *error)
{
    channel->monitor = zmq_socket(channel->context, ZMQ_PAIR);
    if (zmq_setsockopt(channel->monitor, ZMQ_RCVHWM, &(int){0}, sizeof(int)) != 0 ||
        zmq_socket_monitor(channel->socket, MONITOR_ENDPOINT, kinds) != 0 ||
        zmq_connect(channel->monitor, MONITOR_ENDPOINT) != 0)
        return FAIL_ERRNO(error, "cannot watch a control socket");
    return STATUS_OK;
}

bool channel_next_event(struct channel *channel, struct channel_event *event)
{
    if (zmq_recv(channel->monitor, event, sizeof *event, ZMQ_DONTWAIT) != sizeof *event)
        return false;
    zmq_recv(channel->monitor, NULL, 0, ZMQ_DONTWAIT); /* the endpoint's name */
    return true;
}

void channel_close(struct channel *channel)
{
    if (channel->monitor) {
        zmq_socket_monitor(channel->socket, NULL, 0);
        zmq_close(channel->monitor);
    }
    if (channel->socket)
        zmq_close(channel->socket);
    while (channel->context && zmq_ctx_term(channel->context) != 0 && errno == EINTR)
        continue;
    *channel = (struct channel){0};
}
