#include "common/net/lazy.h"

#include <stdlib.h>

#include "common/net/transport/channel.h"

struct lazy {
    struct conn conn;
    struct conn *made;
    struct task relay;
    struct fifo outbox;

    struct route route;
    struct loop *home;
    struct task dialling;
    void (*dial)(struct route *route);
    bool is_dialled;
};

static struct lazy *lazy_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct lazy, conn);
}

static void start_dial(struct task *task)
{
    struct lazy *lazy = CONTAINER_OF(task, struct lazy, dialling);
    lazy->dial(&lazy->route);
}

static void relay(struct task *task)
{
    struct lazy *lazy = CONTAINER_OF(task, struct lazy, relay);
    conn_wake_reader(&lazy->conn, lazy->route.params.loop);
}

static void send_frame(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct lazy *lazy = lazy_of(conn);
    const struct conn_params *params = &lazy->route.params;
    struct outgoing *out = NULL;
    if (lazy->dial && !lazy->is_dialled)
        loop_post(lazy->home, &lazy->dialling);
    lazy->is_dialled = true;
    if (lazy->made)
        lazy->made->ops->send(lazy->made, frame, payload);
    else if ((out = fifo_push(&lazy->outbox)))
        *out = (struct outgoing){*frame, payload};
    else
        FAULT(params->faults, STATUS_MEMORY, "%s ran out of memory", params->self);
}

static void send_shared(struct conn *conn, const struct frame *frame, const void *payload,
                        struct ciphertext *shared)
{
    if (lazy_of(conn)->made)
        conn_send_shared(lazy_of(conn)->made, frame, payload, shared);
    else
        send_frame(conn, frame, payload);
}

static uint32_t locate(struct conn *conn, void *output, size_t bytes, bool lasts)
{
    struct conn *made = lazy_of(conn)->made;
    return made && made->ops->locate ? made->ops->locate(made, output, bytes, lasts) : 0;
}

static const struct frame *peek(struct conn *conn, const void **payload)
{
    struct conn *made = lazy_of(conn)->made;
    return made ? made->ops->peek(made, payload) : NULL;
}

static void consume(struct conn *conn)
{
    struct conn *made = lazy_of(conn)->made;
    made->ops->consume(made);
}

static void halt(struct conn *conn)
{
    struct conn *made = lazy_of(conn)->made;
    if (made && made->ops->halt)
        made->ops->halt(made);
}

static void destroy(struct conn *conn)
{
    struct lazy *lazy = lazy_of(conn);
    loop_cancel(lazy->home, &lazy->dialling);
    loop_cancel(lazy->route.params.loop, &lazy->relay);
    if (lazy->made)
        lazy->made->ops->destroy(lazy->made);
    fifo_free(&lazy->outbox);
    free(lazy);
}

static const struct conn_ops lazy_ops = {send_frame, send_shared, locate, peek,
                                         consume,    halt,        destroy};

struct conn *lazy_create(const struct route *route, struct loop *home,
                         void (*dial)(struct route *route))
{
    struct lazy *lazy = malloc(sizeof *lazy);
    if (!lazy)
        return NULL;
    *lazy = (struct lazy){
        .conn = {&lazy_ops, .peer = route->params.peer},
        .relay.run = relay,
        .outbox = FIFO_OF(struct outgoing),
        .route = *route,
        .home = home,
        .dialling.run = start_dial,
        .dial = dial,
    };
    return lazy->route.subject = &lazy->conn;
}

struct route *lazy_route(struct conn *lazy)
{
    return &lazy_of(lazy)->route;
}

void lazy_note_dialled(struct conn *lazy)
{
    lazy_of(lazy)->is_dialled = true;
}

void lazy_attach(struct conn *conn, struct conn *made)
{
    struct lazy *lazy = lazy_of(conn);
    if (lazy->made) {
        made->ops->destroy(made);
        return;
    }
    lazy->made = made;
    conn->route = made->route;
    made->reader = &lazy->relay;
    for (struct outgoing *out; (out = fifo_front(&lazy->outbox)); fifo_pop(&lazy->outbox))
        made->ops->send(made, &out->frame, out->payload);
    fifo_free(&lazy->outbox);
    conn_wake_reader(made, lazy->route.params.loop);
}
