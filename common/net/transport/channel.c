#include "common/net/transport/channel.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/pages.h"

struct channel channel_make(const struct conn_ops *ops, const struct conn_params *params, int fd)
{
    return (struct channel){
        .conn = {.ops = ops, .peer = params->peer},
        .params = *params,
        .fd = fd,
        .ring = ring_make(params->ring_bytes),
        .long_path =
            params->is_long ? long_path_make(fd, params->ring_bytes) : (struct long_path){0},
    };
}

size_t channel_ring_room(const struct channel *channel)
{
    return channel->ring.size + frame_span(channel->params.chunk_bytes);
}

/* The kernel may take long to find a huge page, which a flood would time as a slow link. */
void *channel_map(const struct channel *channel, size_t bytes)
{
    return (channel->params.ring_bytes > GAUGE_RING_BYTES ? pages_map_dense : pages_map)(bytes);
}

void channel_release(struct channel *channel, struct task *task)
{
    loop_cancel(channel->params.loop, task);
    loop_unwatch(channel->params.loop, channel->fd);
    close(channel->fd);
}

static void report_link_fault(struct channel *channel, enum link_fault_kind kind, const char *cause)
{
    const struct conn_params *params = &channel->params;
    struct error error;
    error_set(&error, STATUS_PEER, "%s saw its connection to %s %s", params->self, params->peer,
              cause);
    error.link_fault = (struct link_fault){kind, params->peer_index};
    if (!channel->conn.is_broken)
        fault_report(params->faults, &error);
    channel->conn.is_broken = true;
}

void channel_break(struct channel *channel, const char *cause)
{
    report_link_fault(channel, LINK_FAULT_FAILED, cause);
}

void channel_break_on_errno(struct channel *channel)
{
    if (errno == ECONNRESET || errno == EPIPE || errno == ECONNABORTED)
        report_link_fault(channel, LINK_FAULT_CLOSED, "close");
    else if (errno == ETIMEDOUT || errno == EHOSTUNREACH || errno == ENETUNREACH)
        report_link_fault(channel, LINK_FAULT_SILENT, "go silent");
    else
        channel_break(channel, "fail");
}

bool channel_queue(struct channel *channel, struct fifo *outbox, const struct frame *frame,
                   const void *payload)
{
    struct outgoing *out = fifo_push(outbox);
    if (!out) {
        FAULT(channel->params.faults, STATUS_MEMORY, "%s ran out of memory", channel->params.self);
        channel->conn.is_broken = true;
        return false;
    }
    *out = (struct outgoing){*frame, payload};
    return true;
}

static void socket_ended(struct watch *watch, uint32_t events)
{
    struct channel *channel = CONTAINER_OF(watch, struct channel, watch);
    if (!(events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)))
        return;
    if (recv(channel->fd, &(char){0}, 1, 0) >= 0)
        errno = ECONNRESET;
    channel_break_on_errno(channel);
}

enum status channel_watch_peer(struct channel *channel, struct error *error)
{
    channel->watch.ready = socket_ended;
    return loop_watch(channel->params.loop, channel->fd, &channel->watch, error);
}

bool channel_may_send(struct channel *channel, const struct frame *frame)
{
    if (frame_payload_bytes(frame) > channel->params.chunk_bytes)
        channel_break(channel, "carry an oversized frame");
    return !channel->conn.is_broken;
}

size_t channel_admit(struct channel *channel)
{
    struct ring *ring = &channel->ring;
    const struct frame *frame = ring_frame(ring, ring->partial);
    if (!ring_has_room(ring, frame)) {
        ring->whole_count = 0; /* they have been written over */
        channel_break(channel, "overrun the window");
    } else if (frame->bytes > channel->params.chunk_bytes) {
        channel_break(channel, "carry an oversized frame");
    }
    if (channel->conn.is_broken)
        return 0;
    ring_push(ring);
    conn_wake_reader(&channel->conn, channel->params.loop);
    return frame_wire_bytes(frame);
}

const struct frame *channel_peek(struct conn *conn, const void **payload)
{
    return ring_peek(&CONTAINER_OF(conn, struct channel, conn)->ring, payload);
}

void channel_consume(struct conn *conn)
{
    ring_pop(&CONTAINER_OF(conn, struct channel, conn)->ring);
}
