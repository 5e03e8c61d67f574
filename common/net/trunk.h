/* A trunk lets the lanes of any number of groups share one connection from a member to a server.
 * Each is a stream, which looks like a connection of its own.
 *
 * The receiving end moves every frame into its stream's ring at once, and gives the sender credit
 * for the room. So a stream whose reader is waiting for some other member holds no other up, and
 * groups cannot deadlock. A stream takes memory from its first frame until it is closed. Only the
 * trunk's loop may call.
 *
 * Between workers it also carries the frames of messages, which belong to no stream. */
#pragma once

#include "common/net/conn.h"

struct trunk;

/* How a server hears of its members' streams. The trunk owns them. */
struct stream_acceptor {
    /* False for a header that makes no sense. */
    bool (*opened)(void *owner, const struct stream_header *header, struct conn *stream,
                   struct loop *loop);
    void (*closed)(void *owner, const struct stream_header *header);
    void *owner;
};

/* How a worker hears of messages. The payload lasts for the call. */
struct message_sink {
    /* False for a frame that makes no sense. */
    bool (*deliver)(void *owner, struct trunk *trunk, uint32_t peer, const struct frame *frame,
                    const void *payload);
    void *owner;
};

/* Takes over `conn`, which was made with these parameters, even if it fails. A member's end has no
 * acceptor. NULL without memory. */
struct trunk *trunk_create(const struct conn_params *params, struct conn *conn,
                           struct stream_acceptor acceptor, struct message_sink messages);

const struct conn_params *trunk_params(const struct trunk *trunk);

/* At a member's end. The caller destroys the stream before the trunk, which closes it. Unless the
 * trunk has been halted, do that only when nothing sent on the stream is unanswered. */
enum status trunk_open_stream(struct trunk *trunk, const struct stream_header *header,
                              struct conn **opened, struct error *error);

/* Copies the header, and borrows the payload until the peer has it. */
void trunk_send(struct trunk *trunk, const struct frame *frame, const void *payload);

/* Nothing is sent after this, not even the closing of a stream. */
void trunk_halt(struct trunk *trunk);

/* It tells the acceptor nothing. */
void trunk_destroy(struct trunk *trunk);
