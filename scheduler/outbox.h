/* How the scheduler's messages leave it, for a socket or for a simulated network. */
#pragma once

#include "common/control/message.h"

struct outbox {
    void (*send)(void *owner, uint64_t token, struct packed packed); /* borrows `packed` */
    void *owner;
};

struct membership;

void outbox_send(struct outbox outbox, uint64_t token, const Gs__Envelope *envelope);

/* Frees `packed`. */
void outbox_send_to_all(struct outbox outbox, const struct membership *membership,
                        struct packed packed);
