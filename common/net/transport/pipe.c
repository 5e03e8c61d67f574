#include "common/net/transport/pipe.h"

#include <stdlib.h>

#include "common/base/fifo.h"

struct parcel {
    struct frame frame;
    const void *payload;
};

struct pipe {
    struct conn conn;
    struct conn_params params;
    struct pipe *other;
    struct fifo inbox;
};

static struct pipe *pipe_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct pipe, conn);
}

static void pipe_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct pipe *other = pipe_of(conn)->other;
    struct parcel *parcel = fifo_push(&other->inbox);
    if (!parcel) {
        FAULT(other->params.faults, STATUS_MEMORY, "%s ran out of memory", other->params.self);
        return;
    }
    *parcel = (struct parcel){*frame, payload};
    conn_wake_reader(&other->conn, other->params.loop);
}

static const struct frame *pipe_peek(struct conn *conn, const void **payload)
{
    struct parcel *parcel = fifo_front(&pipe_of(conn)->inbox);
    if (!parcel)
        return NULL;
    *payload = parcel->payload;
    return &parcel->frame;
}

static void pipe_consume(struct conn *conn)
{
    fifo_pop(&pipe_of(conn)->inbox);
}

static void pipe_destroy(struct conn *conn)
{
    fifo_free(&pipe_of(conn)->inbox);
    free(pipe_of(conn));
}

static const struct conn_ops pipe_ops = {
    .send = pipe_send,
    .peek = pipe_peek,
    .consume = pipe_consume,
    .destroy = pipe_destroy,
};

enum status pipe_create(const struct conn_params *params, struct conn **member_end,
                        struct conn **server_end, struct error *error)
{
    struct pipe *ends[2] = {malloc(sizeof(struct pipe)), malloc(sizeof(struct pipe))};
    if (!ends[0] || !ends[1]) {
        free(ends[0]);
        free(ends[1]);
        return FAIL_MEMORY(error, "a connection");
    }
    for (int i = 0; i < 2; i++) {
        *ends[i] = (struct pipe){
            .conn = {.ops = &pipe_ops, .peer = params->self},
            .params = *params,
            .other = ends[1 - i],
            .inbox = FIFO_OF(struct parcel),
        };
    }
    *member_end = &ends[0]->conn;
    *server_end = &ends[1]->conn;
    return STATUS_OK;
}
