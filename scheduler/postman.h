/* How the scheduler's messages leave it, for a socket or for a simulated network. */
#pragma once

#include "common/control/message.h"

struct postman {
    void (*send)(void *owner, uint64_t token, struct packed packed); /* borrows `packed` */
    void *owner;
};

struct membership;

void postman_send(struct postman postman, uint64_t token, const Gs__Envelope *envelope);

/* Frees `packed`. */
void postman_send_to_all(struct postman postman, const struct membership *membership,
                         struct packed packed);
