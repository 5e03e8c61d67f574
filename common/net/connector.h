/* Makes a node's data connections, without ever waiting: it dials and accepts, proves each peer,
 * and sets the transport up. A dial is repeated until it works or its time is up. It runs on the
 * mesh's loop 0, and locks a connection's own loop whenever it touches one. */
#pragma once

#include "common/auth/keys.h"
#include "common/control/roster.h"
#include "common/net/transport/transport.h"
#include "common/settings/settings.h"

struct connector;

/* One connection that is wanted. */
struct route {
    enum purpose purpose;
    uint32_t lane; /* as in a hello */
    struct node peer;
    double patience;                   /* in seconds, for a dial */
    const struct transport *transport; /* NULL for TCP */
    struct conn_params params;         /* not for a trial */

    /* Takes over `conn`, which is NULL for a trial. Its loop is locked. */
    void (*made)(const struct route *route, struct conn *conn);

    /* With a link fault, unless the cause is this node's own. After LINK_FAULT_REFUSED it goes on
     * dialling, unless it is a trial. The words follow this node's label. */
    void (*failed)(const struct route *route, struct error *error);

    void *owner;
    void *subject;
};

struct connector_params {
    struct loop *loop;
    const struct settings *settings; /* borrowed */
    struct key key;
    uint64_t id; /* this node's */

    /* Asked about a hello of this epoch from a node of the roster. False hangs up. */
    bool (*admit)(void *owner, const struct hello *hello, struct route *route);
    void *owner;
};

/* Listens as socket_listen() does. On failure too, the caller closes `*created`. */
enum status connector_open(const struct connector_params *params, const char *address, int *port,
                           struct connector **created, struct error *error);
void connector_close(struct connector *connector);

/* Makes room for `count` connections with the nodes of this roster, which it borrows. */
enum status connector_begin_epoch(struct connector *connector, const struct roster *roster,
                                  size_t count, struct error *error);

/* Drops all that is under way, without a word to its owners. */
void connector_end_epoch(struct connector *connector);

enum status connector_dial(struct connector *connector, const struct route *route,
                           struct error *error);
