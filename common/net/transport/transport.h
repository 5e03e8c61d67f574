/* Turns a proved socket into a connection whose frames go another way. The two ends swap offers
 * over the socket, which then stays open, so that each notices when the other is gone. */
#pragma once

#include "common/net/conn.h"
#include "proto/offer.h"

struct transport {
    /* Once `*conn` is set it owns `fd`, and the caller destroys it, even on failure. */
    enum status (*open)(const struct conn_params *params, int fd, struct conn **conn,
                        union offer *own, struct error *error);

    /* After this, the connection can receive. */
    enum status (*accept)(struct conn *conn, const union offer *peers, struct error *error);

    /* The peer has accepted too. After this, the connection can send. */
    enum status (*finish)(struct conn *conn, struct error *error);
};
