/* Makes a node's data connections, without ever waiting: it dials and accepts, proves each peer,
 * and sets the transport up. A dial is repeated until it works or its time is up. It runs on the
 * mesh's loop 0, and locks a connection's own loop whenever it touches one. */
#pragma once

#include "common/net/route.h"

struct connector;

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

/* Drops the dials of one owner, without a word to it. Not from a route's callback. */
void connector_cancel(struct connector *connector, const void *owner);
