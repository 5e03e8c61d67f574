#include "common/control/message.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <zmq.h>

#include "common/net/socket.h"

struct packed message_pack(const Gs__Envelope *envelope)
{
    struct packed packed = {.size = gs__envelope__get_packed_size(envelope)};
    packed.bytes = malloc(packed.size + 1);
    if (packed.bytes)
        gs__envelope__pack(envelope, packed.bytes);
    return packed;
}

bool message_receive(void *socket, uint64_t *token, Gs__Envelope **envelope)
{
    int body_index = token ? 1 : 0;
    bool sound = true;
    zmq_msg_t part;
    zmq_msg_init(&part);
    *envelope = NULL;

    int index = 0;
    for (; zmq_msg_recv(&part, socket, ZMQ_DONTWAIT) >= 0; index++) {
        bool last = !zmq_msg_more(&part);
        if (index < body_index && (sound = zmq_msg_size(&part) == sizeof *token))
            memcpy(token, zmq_msg_data(&part), sizeof *token);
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
    wishes.stripes = (uint64_t)settings->lanes;
    return wishes;
}

void endpoint_for_tcp(char endpoint[ENDPOINT_SIZE], const char *host, int port)
{
    snprintf(endpoint, ENDPOINT_SIZE, strchr(host, ':') ? "tcp://[%s]:%d" : "tcp://%s:%d", host,
             port);
}

enum status channel_open(struct channel *channel, int type, const char *endpoint,
                         int64_t max_message_bytes, struct error *error)
{
    /* ZeroMQ aborts the process if it runs out of descriptors. */
    TRY(descriptors_reserve(16, error));
    channel->context = zmq_ctx_new();
    channel->socket = channel->context ? zmq_socket(channel->context, type) : NULL;
    if (!channel->socket)
        return FAIL_ERRNO(error, "cannot make a control socket");

    const struct {
        int name;
        int value;
    } options[] = {
        {ZMQ_SNDHWM, 0},
        {ZMQ_RCVHWM, 0},
        {ZMQ_LINGER, 200},
        {ZMQ_BACKLOG, SOMAXCONN},
        {ZMQ_IPV6, strchr(endpoint, '[') != NULL},
    };
    for (size_t i = 0; i < COUNT_OF(options); i++)
        zmq_setsockopt(channel->socket, options[i].name, &options[i].value, sizeof(int));
    zmq_setsockopt(channel->socket, ZMQ_MAXMSGSIZE, &max_message_bytes, sizeof max_message_bytes);
    return STATUS_OK;
}

void channel_close(struct channel *channel)
{
    if (channel->socket)
        zmq_close(channel->socket);
    while (channel->context && zmq_ctx_term(channel->context) != 0 && errno == EINTR)
        continue;
    *channel = (struct channel){0};
}
