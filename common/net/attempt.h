/* One socket on its way to becoming a connection. For the connector alone. */
#pragma once

#include "common/auth/greeting.h"
#include "common/net/route.h"

enum attempt_stage {
    ATTEMPT_IDLE,       /* it has no socket */
    ATTEMPT_CONNECTING, /* only one that is dialled */
    ATTEMPT_GREETING,
    ATTEMPT_OFFERING, /* these two only for a transport other than TCP */
    ATTEMPT_ACCEPTING,
};

enum attempt_news {
    ATTEMPT_WAITS,
    ATTEMPT_WAS_CALLED, /* fill in the route from the hello, and call attempt_answer() */
    ATTEMPT_SUCCEEDED,  /* the route's owner has the connection */
    ATTEMPT_BROKE,      /* with errno set; another socket might do better */
    ATTEMPT_FAILED,     /* with `error` set */
};

/* Set the first three, and zero the rest. */
struct attempt {
    const struct connector_params *params;
    struct watch watch;
    struct route route;

    enum attempt_stage stage;
    struct greeting greeting;
    struct conn *conn; /* once it is set, it owns the socket */
    union offer heard;
    size_t heard_bytes;
};

/* These three give false, with errno set, if they fail. */
bool attempt_dial(struct attempt *attempt, struct hello hello);
bool attempt_accept(struct attempt *attempt, int fd);
bool attempt_answer(struct attempt *attempt);

/* Goes on for as long as the socket has news. */
enum attempt_news attempt_advance(struct attempt *attempt, struct error *error);

/* Closes the socket, if there is one. From a task. */
void attempt_reset(struct attempt *attempt);
