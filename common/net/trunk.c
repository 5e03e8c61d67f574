#include "common/net/trunk.h"

#include <search.h>
#include <stdlib.h>

#include "common/base/pages.h"
#include "common/net/transport/channel.h"

enum {
    CREDITS_PER_RING = 4,
    MAX_STREAMS = 3 * MAX_GROUPS,
};

struct stream {
    struct stream_header header; /* first, so that a header can stand for a stream in a search */
    struct conn conn;
    struct trunk *trunk;
    struct ring ring;
    bool has_sent;
};

struct trunk {
    struct conn_params params;
    struct conn *conn;
    struct task reader;
    bool broken;
    struct stream_acceptor acceptor; /* zeroed at a member's end */
    struct message_sink messages;

    void *streams; /* a tsearch() tree */
    uint32_t stream_count;
    struct stream *sending, *receiving;

    struct fifo outbox;
    uint64_t sent, credited; /* bytes, as are the next two */
    uint64_t taken, acknowledged;
};

static struct stream *stream_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct stream, conn);
}

static int compare_streams(const void *one, const void *other)
{
    return memcmp(one, other, offsetof(struct stream_header, member));
}

static size_t mapped_bytes(const struct stream *stream)
{
    return stream->ring.size + frame_span(stream->header.chunk_bytes);
}

static void lack_memory(struct trunk *trunk)
{
    trunk->broken = true;
    FAULT(trunk->params.faults, STATUS_MEMORY, "%s ran out of memory", trunk->params.self);
}

static void refuse(struct trunk *trunk)
{
    struct error error;
    error_set(&error, STATUS_PEER, "%s got a malformed frame from %s", trunk->params.self,
              trunk->params.peer);
    error.link_fault = (struct link_fault){LINK_FAULT_FAILED, trunk->params.peer_index};
    trunk->broken = true;
    fault_report(trunk->params.faults, &error);
}

static void flush(struct trunk *trunk)
{
    for (const struct outgoing *out; !trunk->broken && (out = fifo_front(&trunk->outbox));
         fifo_pop(&trunk->outbox)) {
        if (trunk->sent + frame_wire_bytes(&out->frame) - trunk->credited >
            trunk->params.ring_bytes)
            return;
        trunk->sent += frame_wire_bytes(&out->frame);
        trunk->conn->ops->send(trunk->conn, &out->frame, out->payload);
    }
}

void trunk_send(struct trunk *trunk, const struct frame *frame, const void *payload)
{
    struct outgoing *out = fifo_push(&trunk->outbox);
    if (out)
        *out = (struct outgoing){*frame, payload};
    else
        lack_memory(trunk);
    flush(trunk);
}

static void stream_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct stream *stream = stream_of(conn);
    struct trunk *trunk = stream->trunk;
    if (trunk->sending != stream)
        trunk_send(trunk, &(struct frame){FRAME_SWITCH, .stream = stream->header}, NULL);
    trunk->sending = stream;
    stream->has_sent = true;
    trunk_send(trunk, frame, payload);
}

static const struct frame *stream_peek(struct conn *conn, const void **payload)
{
    return ring_peek(&stream_of(conn)->ring, payload);
}

static void stream_consume(struct conn *conn)
{
    ring_pop(&stream_of(conn)->ring);
}

static void free_stream(void *item)
{
    struct stream *stream = item;
    pages_unmap(stream->ring.bytes, mapped_bytes(stream));
    free(stream);
}

static void remove_stream(struct trunk *trunk, struct stream *stream)
{
    if (trunk->sending == stream)
        trunk->sending = NULL;
    if (trunk->receiving == stream)
        trunk->receiving = NULL;
    tdelete(stream, &trunk->streams, compare_streams);
    trunk->stream_count--;
    free_stream(stream);
}

static void stream_destroy(struct conn *conn)
{
    struct stream *stream = stream_of(conn);
    if (stream->has_sent)
        trunk_send(stream->trunk, &(struct frame){FRAME_CLOSE, .stream = stream->header}, NULL);
    remove_stream(stream->trunk, stream);
}

static const struct conn_ops stream_ops = {
    .send = stream_send,
    .peek = stream_peek,
    .consume = stream_consume,
    .destroy = stream_destroy,
};

static struct stream *add_stream(struct trunk *trunk, const struct stream_header *header)
{
    struct stream *stream = malloc(sizeof *stream);
    if (stream)
        *stream = (struct stream){*header,
                                  {&stream_ops, .peer = trunk->params.peer},
                                  trunk,
                                  .ring = ring_make(header->ring_bytes)};
    if (!stream || !tsearch(stream, &trunk->streams, compare_streams)) {
        free(stream);
        return NULL;
    }
    trunk->stream_count++;
    return stream;
}

enum status trunk_open_stream(struct trunk *trunk, const struct stream_header *header,
                              struct conn **opened, struct error *error)
{
    struct stream *stream = add_stream(trunk, header);
    if (!stream)
        return FAIL_MEMORY(error, "a group's connections");
    *opened = &stream->conn;
    return STATUS_OK;
}

static struct stream *find_stream(const struct trunk *trunk, const struct stream_header *header)
{
    struct stream **found = tfind(header, &trunk->streams, compare_streams);
    return found ? *found : NULL;
}

static void switch_to(struct trunk *trunk, const struct stream_header *header)
{
    const struct stream_acceptor *acceptor = &trunk->acceptor;
    trunk->receiving = find_stream(trunk, header);
    if (trunk->receiving || !acceptor->opened)
        return;
    if (!(trunk->receiving = add_stream(trunk, header)))
        lack_memory(trunk);
    else if (trunk->stream_count > MAX_STREAMS ||
             !acceptor->opened(acceptor->owner, header, &trunk->receiving->conn,
                               trunk->params.loop))
        refuse(trunk);
}

static void close_stream(struct trunk *trunk, const struct stream_header *header)
{
    struct stream *stream = find_stream(trunk, header);
    if (!stream || !trunk->acceptor.closed) {
        refuse(trunk);
        return;
    }
    trunk->acceptor.closed(trunk->acceptor.owner, &stream->header);
    remove_stream(trunk, stream);
}

/* A summons may still come for a stream that the member has closed. */
static void deliver(struct trunk *trunk, const struct frame *frame, const void *payload)
{
    struct stream *stream = trunk->receiving;
    if (!stream)
        return;
    struct ring *ring = &stream->ring;
    if (frame->bytes > stream->header.chunk_bytes || frame->landing ||
        !ring_has_room(ring, frame)) {
        refuse(trunk);
        return;
    }
    if (!ring->bytes && !(ring->bytes = pages_map(mapped_bytes(stream)))) {
        lack_memory(trunk);
        return;
    }
    memcpy(ring->bytes + ring->partial, frame, sizeof *frame);
    if (frame_payload_bytes(frame) > 0)
        memcpy(ring->bytes + ring->partial + sizeof *frame, payload, frame->bytes);
    ring_push(ring);
    conn_wake_reader(&stream->conn, trunk->params.loop);
}

static void take_frame(struct trunk *trunk, const struct frame *frame, const void *payload)
{
    if (frame->type == FRAME_CREDIT) {
        trunk->credited = clamp_u64(frame->offset, trunk->credited, trunk->sent);
        return;
    }
    trunk->taken += frame_wire_bytes(frame);
    if (frame->type == FRAME_SWITCH)
        switch_to(trunk, &frame->stream);
    else if (frame->type == FRAME_CLOSE)
        close_stream(trunk, &frame->stream);
    else if (frame->type < FRAME_OFFER)
        deliver(trunk, frame, payload);
    else if (!trunk->messages.deliver ||
             !trunk->messages.deliver(trunk->messages.owner, trunk, trunk->params.peer_index, frame,
                                      payload))
        refuse(trunk);
}

static void receive(struct task *task)
{
    struct trunk *trunk = CONTAINER_OF(task, struct trunk, reader);
    struct conn *conn = trunk->conn;
    const void *payload = NULL;
    for (const struct frame *frame; !trunk->broken && (frame = conn->ops->peek(conn, &payload));) {
        take_frame(trunk, frame, payload);
        conn->ops->consume(conn);
    }
    if (trunk->taken - trunk->acknowledged >= trunk->params.ring_bytes / CREDITS_PER_RING) {
        trunk->acknowledged = trunk->taken;
        conn->ops->send(conn, &(struct frame){FRAME_CREDIT, .offset = trunk->taken}, NULL);
    }
    flush(trunk);
}

struct trunk *trunk_create(const struct conn_params *params, struct conn *conn,
                           struct stream_acceptor acceptor, struct message_sink messages)
{
    struct trunk *trunk = malloc(sizeof *trunk);
    if (!trunk) {
        conn->ops->destroy(conn);
        return NULL;
    }
    *trunk = (struct trunk){*params,
                            conn,
                            .reader.run = receive,
                            .acceptor = acceptor,
                            .messages = messages,
                            .outbox = FIFO_OF(struct outgoing)};
    conn->reader = &trunk->reader;
    conn_wake_reader(conn, params->loop);
    return trunk;
}

const struct conn_params *trunk_params(const struct trunk *trunk)
{
    return &trunk->params;
}

void trunk_halt(struct trunk *trunk)
{
    trunk->broken = true;
    if (trunk->conn->ops->halt)
        trunk->conn->ops->halt(trunk->conn);
}

void trunk_destroy(struct trunk *trunk)
{
    loop_cancel(trunk->params.loop, &trunk->reader);
    trunk->conn->ops->destroy(trunk->conn);
    tdestroy(trunk->streams, free_stream);
    fifo_free(&trunk->outbox);
    free(trunk);
}
