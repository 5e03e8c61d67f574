/* The connections to the scheduler's TCP port on which no node has joined. ZeroMQ owns them, and
 * would keep any number for any time. */
#pragma once

#include "common/base/util.h"

/* Zero it, and set the port. */
struct strangers {
    int port;
    struct stranger *list; /* the oldest first */
    size_t count, capacity;
};

void strangers_add(struct strangers *strangers, int fd, double now);
void strangers_forget(struct strangers *strangers, int fd);

/* Hangs up on those that have had their time, and on the oldest until at most `room` are left. */
void strangers_evict(struct strangers *strangers, size_t room, double now);

/* Hangs up on those that have sent too much. ZeroMQ limits each part of a message, but keeps any
 * number of parts while it awaits the last. */
void strangers_silence(struct strangers *strangers);

void strangers_free(struct strangers *strangers);
