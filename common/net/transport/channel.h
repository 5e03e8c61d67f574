/* What TCP, shared memory and verbs have in common: a socket to the peer, and a ring in which the
 * peer's frames land. Each transport embeds a channel. Only its loop may call. */
#pragma once

#include "common/base/fifo.h"
#include "common/net/conn.h"
#include "common/net/transport/long_path.h"
#include "common/net/transport/ring.h"

struct channel {
    struct conn conn;
    struct conn_params params;
    int fd;
    struct watch watch;
    struct ring ring;
    struct long_path long_path;
};

struct outgoing {
    struct frame frame;
    const void *payload;
};

/* A channel whose ring has no memory yet. */
struct channel channel_make(const struct conn_ops *ops, const struct conn_params *params, int fd);
size_t channel_ring_room(const struct channel *channel);

/* Memory for its frames to pass through, as from pages_map(). */
void *channel_map(const struct channel *channel, size_t bytes);

/* Closes the socket, and takes it and the transport's `task` off the loop. */
void channel_release(struct channel *channel, struct task *task);

/* Reports a link fault, once. The words follow "saw its connection to PEER". */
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
