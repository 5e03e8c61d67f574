/* The scheduler's socket, and who gets through it. With a secret, only holders of the job's key can
 * send a message. With or without, a connection that does not join is soon closed. */
#pragma once

#include "common/control/message.h"
#include "scheduler/port/strangers.h"

struct listener {
    struct channel channel;
    void *checker; /* answers ZeroMQ's questions about keys; NULL without a secret */
    struct strangers strangers;
    bool has_warned;
    double next_complaint;
};

/* Listens where the job's nodes will look for their scheduler; `waits` as in service_open(). On
 * failure too, the caller closes it. */
enum status listener_open(struct listener *listener, const struct settings *settings, bool waits,
                          struct error *error);

/* The same on a socket that is listening, which it takes over. */
enum status listener_adopt(struct listener *listener, const struct settings *settings, int fd,
                           struct error *error);
void listener_close(struct listener *listener);

/* Attends to handshakes and new connections, after waiting until `deadline` for those or mail. */
void listener_wait(struct listener *listener, double deadline);

/* A node has joined on this connection, and listens at `address`. */
void listener_admit(struct listener *listener, int fd, const char *address);
