/* A node's ZeroMQ connection to the scheduler, kept by a thread of its own so that heartbeats
 * depend on nothing else. It connects again whenever the connection breaks, and knows nothing of
 * what messages mean. Any thread may call. */
#pragma once

#include "common/control/message.h"

struct scheduler_connection;

/* Called on the connection's thread. */
struct scheduler_connection_hooks {
    /* On each new connection, with this end's address. What was sent before may have been lost. */
    void (*opened)(void *owner, const char *address);
    void (*heard)(void *owner, Gs__Envelope *envelope); /* takes it over */

    /* There is no point in going on: the scheduler is gone, or will not have this node. */
    void (*lost)(void *owner, const struct error *cause);

    /* Nothing has answered yet, and this host knows of a deputy that has taken over. */
    void (*moved)(void *owner, const char *address, int port);

    double (*tick)(void *owner); /* gives the time by which it wants to be called again */
    void *owner;
};

struct scheduler_connection_params {
    const struct settings *settings; /* borrowed, as are the texts */
    const char *endpoint;
    const char *host; /* NULL for a local socket */
    int port;
    bool was_listening; /* so that a refusal means that it is gone, and not that it is yet to start
                         */
    const char *scheduler_label;
    const char *own_label;
    uint64_t token; /* ZeroMQ's routing id */
    struct scheduler_connection_hooks hooks;
};

/* Sets `*created` before any hook is called. On failure too, the caller closes it. */
enum status scheduler_connection_open(const struct scheduler_connection_params *params,
                                      struct scheduler_connection **created, struct error *error);

/* First sends what is waiting, if it `lingers`. */
void scheduler_connection_close(struct scheduler_connection *connection, bool lingers);

/* Opens the port on which a deputy will take calls. A `port` of 0 is replaced by the one chosen. */
enum status scheduler_connection_listen(const char *address, int *port, int *fd,
                                        struct error *error);

/* Borrows `packed`. False without memory. */
bool scheduler_connection_send(struct scheduler_connection *connection, struct packed packed);
