/* Control messages on ZeroMQ sockets. */
#pragma once

#include <stdbool.h>

#include "common/base/settings.h"
#include "proto/control.pb-c.h"

/* A pointer to a temporary envelope: ENVELOPE(HEARTBEAT, heartbeat, &heartbeat). */
#define ENVELOPE(CASE, field, body)                                              \
    (&(Gs__Envelope){.base = PROTOBUF_C_MESSAGE_INIT(&gs__envelope__descriptor), \
                     .body_case = GS__ENVELOPE__BODY_##CASE,                     \
                     .field = (body)})

#define EMPTY_ENVELOPE(CASE, field) ENVELOPE(CASE, field, &(Gs__Empty)GS__EMPTY__INIT)

struct packed {
    uint8_t *bytes; /* to be freed; NULL when memory has run out */
    size_t size;
};

struct packed message_pack(const Gs__Envelope *envelope);

/* Takes one message without waiting; false if there is none. `*envelope` is to be freed with
 * message_free(), and is NULL for anything malformed. A ROUTER also gives the sender's `token`. */
bool message_receive(void *socket, uint64_t *token, Gs__Envelope **envelope);
void message_free(Gs__Envelope *envelope);

/* A status from the wire as one that this version knows. */
enum status message_status(uint32_t status);

/* The parts of the geometry that these settings fix. */
Gs__Geometry message_wishes(const struct settings *settings);

enum {
    ENDPOINT_SIZE = 320
};

void endpoint_for_tcp(char endpoint[ENDPOINT_SIZE], const char *host, int port);

/* A socket in a context of its own, which never blocks or drops, and refuses larger messages. */
struct channel {
    void *context;
    void *socket;
};

/* On failure too, the caller closes it. */
enum status channel_open(struct channel *channel, int type, const char *endpoint,
                         int64_t max_message_bytes, struct error *error);
void channel_close(struct channel *channel);
