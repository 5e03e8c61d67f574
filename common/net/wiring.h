/* Makes all of a node's sockets for one epoch at once, on the calling thread. Each opens with a
 * greeting, so every link has been tried, and every peer proved, before the first tensor. */
#pragma once

#include "common/auth/keys.h"
#include "common/base/thread.h"
#include "common/control/roster.h"

struct wire {
    uint32_t lane;
    uint32_t peer; /* an index into the roster */
    bool outbound; /* this node is the member, which connects; the server accepts */
    int fd;        /* -1 beforehand; the caller's afterwards, even on failure */
};

struct wiring_params {
    const struct roster *roster;
    int listener;
    struct key key;
    double timeout;
    const char *congestion; /* as for socket_set_congestion() */
    struct interrupt interrupt;
};

enum status wiring_run(const struct wiring_params *params, struct wire *wires, size_t count,
                       struct error *error);
