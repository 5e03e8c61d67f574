/* One end of the conversation between a node and the scheduler, which outlasts connections: what
 * must not be lost arrives once and in order. The caller serialises calls. */
#pragma once

#include "common/base/fifo.h"
#include "common/control/message.h"

/* Where messages leave, for a socket or for a simulated network. */
struct outbox {
    /* Borrows `packed`. False if it is known that there is no connection. */
    bool (*send)(void *owner, uint64_t token, struct packed packed);
    void *owner;
};

struct session {
    struct outbox outbox;
    uint64_t token;
    uint64_t sent, received;
    struct fifo unacknowledged;
};

struct session session_make(struct outbox outbox, uint64_t token);
void session_free(struct session *session);

enum sending {
    SENDING_STARTED,
    SENDING_AWAITS_CONNECTION,
    SENDING_LACKS_MEMORY,
};

enum sending session_send(struct session *session, const Gs__Envelope *envelope);

/* The same for an envelope that is packed already, since it goes to many. It borrows `body`. */
enum sending session_send_packed(struct session *session, Gs__Envelope__BodyCase kind,
                                 struct packed body);

/* False for a message that has come before, or whose predecessor was lost and will come again. */
bool session_receive(struct session *session, const Gs__Envelope *envelope);

/* For a new connection. */
void session_resend(struct session *session);

/* To someone who has no session. */
void outbox_send(struct outbox outbox, uint64_t token, const Gs__Envelope *envelope);
