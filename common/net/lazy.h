/* A connection that is made only when it is first used, so that a job starts with few. Until then
 * it keeps what is sent, and has nothing to read. */
#pragma once

#include "common/net/route.h"

/* With `dial`, the first frame leads to one call of that, on `home`. Without, the
 * peer will dial. The route's subject becomes the connection. NULL without memory. */
struct conn *lazy_create(const struct route *route, struct loop *home,
                         void (*dial)(struct route *route));

/* On `home`. */
struct route *lazy_route(struct conn *lazy);

/* While its loop is not running: for a caller that dials the route itself. */
void lazy_note_dialled(struct conn *lazy);

/* Its loop is locked. It takes over `made`, and destroys that if it has one already. */
void lazy_attach(struct conn *conn, struct conn *made);
