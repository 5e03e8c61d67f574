/* What the connector is asked for, and what it needs to know of its node. */
#pragma once

#include "common/auth/keys.h"
#include "common/control/roster.h"
#include "common/net/transport/transport.h"
#include "common/settings/settings.h"

/* One connection that is wanted. */
struct route {
    enum purpose purpose;
    uint32_t lane; /* as in a hello */
    struct node peer;
    double patience;                   /* in seconds, for a dial */
    const struct transport *transport; /* NULL for TCP */
    bool may_be_long;                  /* so that a long round trip is not just the job's queues */
    struct conn_params params;         /* not for a trial */
    double round_trip;                 /* once it is made: as socket_round_trip() gives it */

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

    /* Asked about a gauge's hello, or one of this epoch from a node of the roster. False hangs up.
     */
    bool (*admit)(void *owner, const struct hello *hello, struct route *route);
    void *owner;
};
