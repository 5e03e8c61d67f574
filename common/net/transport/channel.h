/* What TCP, shared memory and verbs have in common: a socket to the peer, and a ring in which the
 * peer's frames land. Each transport embeds a channel. Only its loop may call. */
#pragma once

#include "common/base/fifo.h"
#include "common/net/conn.h"

/* Frames lie back to back, and are read where they lie. A frame that starts before `size` may run
 * past it; the next one then starts at 0. So a sender knows where each of its frames will land. */
struct ring {
    char *bytes; /* channel_ring_room() of them, which the transport owns */
    size_t size;
    size_t oldest;  /* where the oldest whole frame starts */
    size_t partial; /* where the first frame that is not yet whole starts */
    size_t whole_count;
};

struct channel {
    struct conn conn;
    struct conn_params params;
    int fd;
    struct watch watch;
    bool broken;
    struct ring ring;
};

struct outgoing {
    struct frame frame;
    const void *payload;
};

static inline size_t frame_wire_bytes(const struct frame *frame)
{
    return frame_span(frame_payload_bytes(frame));
}

static inline const struct frame *ring_frame(const struct ring *ring, size_t offset)
{
    return (const struct frame *)(ring->bytes + offset);
}

/* Where the frame after the one at `offset` starts. Both ends' rings have the same size. */
static inline size_t ring_after(const struct ring *ring, size_t offset, const struct frame *frame)
{
    size_t end = offset + frame_wire_bytes(frame);
    return end < ring->size ? end : 0;
}

/* A channel whose ring has no memory yet. */
struct channel channel_make(const struct conn_ops *ops, const struct conn_params *params, int fd);
size_t channel_ring_room(const struct channel *channel);

/* Closes the socket, and takes it and the transport's `task` off the loop. */
void channel_release(struct channel *channel, struct task *task);

/* Reports the peer as lost, once. The words follow "saw its connection". */
void channel_break(struct channel *channel, const char *cause);
void channel_break_on_errno(struct channel *channel);

/* Adds a struct outgoing to `outbox`; false, with the channel broken, if memory has run out. */
bool channel_queue(struct channel *channel, struct fifo *outbox, const struct frame *frame,
                   const void *payload);

/* For a transport whose frames go another way: breaks the channel when its socket ends. */
enum status channel_watch_peer(struct channel *channel, struct error *error);

/* For the same: false, with the channel broken, unless the frame is safe to write. */
bool channel_may_send(struct channel *channel, const struct frame *frame);

/* For the same: the peer has put one more whole frame into the ring. Returns its bytes. */
size_t channel_admit(struct channel *channel);

/* For struct conn_ops. */
const struct frame *channel_peek(struct conn *conn, const void **payload);
void channel_consume(struct conn *conn);
