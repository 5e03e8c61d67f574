/* A node's connection to the scheduler, kept by a thread of its own so that heartbeats depend on
 * nothing else. It knows whether the scheduler is there, and not what its messages mean. Any thread
 * may call. */
#pragma once

#include "common/control/message.h"

struct line;

/* Called on the line's thread. */
struct line_hooks {
    /* On each new connection until the scheduler has answered, with this end's address. */
    void (*opened)(void *owner, const char *address);
    void (*heard)(void *owner, const Gs__Envelope *envelope);
    void (*lost)(void *owner, const struct error *cause); /* maybe more than once */
    void *owner;
};

struct line_params {
    const struct settings *settings; /* borrowed */
    const char *endpoint;
    const char *scheduler_label;
    const char *own_label;
    uint64_t token; /* ZeroMQ's routing id */
    struct line_hooks hooks;
};

/* Sets `*created` before any hook is called. On failure too, the caller closes it. */
enum status line_open(const struct line_params *params, struct line **created, struct error *error);

/* First sends what is waiting. */
void line_close(struct line *line);

/* A Join is sent again on each new connection until the scheduler has answered. Without memory for
 * the message the line is lost, on the caller's thread. */
void line_send(struct line *line, const Gs__Envelope *envelope);
