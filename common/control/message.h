/* Control messages on ZeroMQ sockets. */
#pragma once

#include <stdbool.h>

#include "common/auth/keys.h"
#include "common/settings/settings.h"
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

struct sender {
    uint64_t token;
    int fd; /* of its connection, which is ZeroMQ's */
};

/* Takes one message without waiting; false if there is none. `*envelope` is to be freed with
 * message_free(), and is NULL for anything malformed. A ROUTER also gives the `sender`. */
bool message_receive(void *socket, struct sender *sender, Gs__Envelope **envelope);
void message_free(Gs__Envelope *envelope);

/* A status from the wire as one that this version knows. */
enum status message_status(uint32_t status);

/* The parts of the geometry that these settings fix. */
Gs__Geometry message_wishes(const struct settings *settings);

enum {
    ENDPOINT_SIZE = 320,
    AWAITS_SIZE = 320, /* for an operation in words, in an Activity */
};

void endpoint_for_tcp(char endpoint[ENDPOINT_SIZE], const char *host, int port);

/* Where the processes of a job on one machine find the scheduler that local rank 0 hosts. */
void endpoint_for_machine(char endpoint[ENDPOINT_SIZE], const struct settings *settings);

/* How long the scheduler of a job's previous attempt may still be holding the port. */
#define HANDOVER_SECONDS 2.0

/* A socket in a context of its own, which never blocks or drops, and hangs up on a peer whose
 * message is over the limit. With a secret it is encrypted. */
struct channel {
    void *context;
    void *socket;
    void *monitor; /* NULL before channel_monitor() */
    struct keys keys;
    bool allows_ipv6;
};

/* A ZMQ_ROUTER is the scheduler's end. On failure too, the caller closes it. */
enum status channel_open(struct channel *channel, int type, const char *endpoint,
                         const struct secret *secret, struct error *error);
void channel_close(struct channel *channel);

#define HANDSHAKE_FAILURES                                                        \
    (ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | \
     ZMQ_EVENT_HANDSHAKE_FAILED_AUTH)

struct __attribute__((packed)) channel_event {
    uint16_t kind; /* a ZMQ_EVENT_* */
    int32_t value; /* a descriptor, or the cause of a failure */
};

/* Before connecting. What goes unacknowledged then ends a connection, and ZeroMQ makes a new one at
 * a steady pace. `timeout` is GRADSUM_TIMEOUT. */
void channel_limit_waits(struct channel *channel, double timeout);

enum status channel_monitor(struct channel *channel, int kinds, struct error *error);

/* Without waiting; false if there is none. */
bool channel_next_event(struct channel *channel, struct channel_event *event);
