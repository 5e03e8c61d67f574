#include "common/net/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/fifo.h"

enum {
    RING_SLACK = 4096, /* for summonses, which no window counts */
    VECTORS_PER_FRAME = 3,
    MAX_VECTORS = 64 * VECTORS_PER_FRAME,
};

struct outgoing {
    struct frame frame;
    const void *payload;
};

/* Frames lie back to back as they came off the socket, so one read takes many and none is copied.
 * A frame that starts before `size` may run past it; the next one then starts at 0. */
struct ring {
    char *bytes;
    size_t size;
    size_t oldest;  /* where the oldest whole frame starts */
    size_t partial; /* where the first frame that is not yet whole starts */
    size_t fill;    /* where the next byte goes */
    size_t whole_count;
};

struct tcp {
    struct conn conn;
    struct conn_params params;
    int fd;
    bool broken;
    struct watch watch;
    struct ring ring;

    struct task flush;
    struct fifo outbox;
    size_t front_sent; /* bytes of the outbox's first frame that have left */
    size_t queued_bytes;
    bool socket_full;
};

static struct tcp *tcp_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct tcp, conn);
}

static size_t wire_bytes(const struct frame *frame)
{
    return frame_span(frame_payload_bytes(frame));
}

static void break_off(struct tcp *tcp, const char *cause)
{
    if (!tcp->broken)
        FAULT(tcp->params.faults, STATUS_PEER, "%s was lost: %s saw its connection %s",
              tcp->params.peer, tcp->params.self, cause);
    tcp->broken = true;
}

static void break_on_errno(struct tcp *tcp)
{
    bool closed = errno == ECONNRESET || errno == EPIPE;
    break_off(tcp, closed ? CONN_CLOSED : "go silent (the path between the two is broken)");
}

static const struct frame *ring_frame(const struct ring *ring, size_t offset)
{
    return (const struct frame *)(ring->bytes + offset);
}

static bool ring_has_partial_header(const struct ring *ring)
{
    return ring->fill - ring->partial >= sizeof(struct frame);
}

static size_t ring_room(const struct ring *ring)
{
    if (ring->whole_count > 0 && ring->oldest >= ring->partial)
        return ring->oldest - ring->fill;
    size_t end = ring->size;
    if (ring_has_partial_header(ring))
        end = max_u64(end, ring->partial + wire_bytes(ring_frame(ring, ring->partial)));
    return end - ring->fill;
}

/* Counts the frames that have become whole. False for one that is larger than a chunk. */
static bool ring_parse(struct ring *ring, size_t chunk_bytes)
{
    while (ring_has_partial_header(ring)) {
        const struct frame *frame = ring_frame(ring, ring->partial);
        if (frame->bytes > chunk_bytes)
            return false;
        if (ring->fill < ring->partial + wire_bytes(frame))
            break;
        ring->whole_count++;
        ring->partial += wire_bytes(frame);
        if (ring->partial >= ring->size)
            ring->partial = ring->fill = 0;
    }
    return true;
}

/* A short read has emptied the socket, but only a further one sees the end of the stream. */
static void receive(struct tcp *tcp, bool closing)
{
    struct ring *ring = &tcp->ring;
    while (!tcp->broken) {
        size_t room = ring_room(ring);
        if (room == 0) {
            break_off(tcp, "overrun the window");
            break;
        }
        ssize_t got = recv(tcp->fd, ring->bytes + ring->fill, room, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0) {
            if (errno != EAGAIN)
                break_on_errno(tcp);
            break;
        }
        ring->fill += (size_t)got;
        if (!ring_parse(ring, tcp->params.chunk_bytes))
            break_off(tcp, "carry an oversized frame");
        if ((size_t)got < room && !closing)
            break;
    }
    if (ring->whole_count > 0)
        loop_post(tcp->params.loop, tcp->conn.reader);
}

static const struct frame *tcp_peek(struct conn *conn, const void **payload)
{
    const struct ring *ring = &tcp_of(conn)->ring;
    if (ring->whole_count == 0)
        return NULL;
    const struct frame *frame = ring_frame(ring, ring->oldest);
    *payload = frame + 1;
    return frame;
}

static void tcp_consume(struct conn *conn)
{
    struct ring *ring = &tcp_of(conn)->ring;
    ring->oldest += wire_bytes(ring_frame(ring, ring->oldest));
    if (ring->oldest >= ring->size)
        ring->oldest = 0;
    ring->whole_count--;
}

/* Describes the outbox's unsent bytes, and returns how many it covers. */
static size_t gather(const struct tcp *tcp, struct msghdr *message)
{
    static const char padding[FRAME_ALIGNMENT];
    size_t skip = tcp->front_sent;
    size_t total = 0;
    size_t frame_count = min_u64(tcp->outbox.count, MAX_VECTORS / VECTORS_PER_FRAME);
    for (size_t i = 0; i < frame_count; i++) {
        const struct outgoing *out = fifo_at(&tcp->outbox, i);
        size_t payload_bytes = frame_payload_bytes(&out->frame);
        const struct iovec parts[VECTORS_PER_FRAME] = {
            {(void *)&out->frame, sizeof out->frame},
            {(void *)out->payload, payload_bytes},
            {(void *)padding, wire_bytes(&out->frame) - sizeof out->frame - payload_bytes},
        };
        for (size_t part = 0; part < VECTORS_PER_FRAME; part++) {
            size_t skipped = min_u64(skip, parts[part].iov_len);
            size_t left = parts[part].iov_len - skipped;
            skip -= skipped;
            total += left;
            if (left > 0)
                message->msg_iov[message->msg_iovlen++] =
                    (struct iovec){(char *)parts[part].iov_base + skipped, left};
        }
    }
    return total;
}

static void drop_sent(struct tcp *tcp, size_t bytes)
{
    tcp->queued_bytes -= bytes;
    tcp->front_sent += bytes;
    for (struct outgoing *out; (out = fifo_front(&tcp->outbox)); fifo_pop(&tcp->outbox)) {
        if (tcp->front_sent < wire_bytes(&out->frame))
            break;
        tcp->front_sent -= wire_bytes(&out->frame);
    }
}

static void flush(struct task *task)
{
    struct tcp *tcp = CONTAINER_OF(task, struct tcp, flush);
    while (tcp->outbox.count > 0 && !tcp->socket_full && !tcp->broken) {
        struct iovec vectors[MAX_VECTORS];
        struct msghdr message = {.msg_iov = vectors};
        size_t wanted = gather(tcp, &message);
        ssize_t sent = sendmsg(tcp->fd, &message, MSG_NOSIGNAL);
        if (sent > 0)
            drop_sent(tcp, (size_t)sent);
        else if (errno != EAGAIN)
            break_on_errno(tcp);
        tcp->socket_full = sent < (ssize_t)wanted;
    }
}

static void tcp_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct tcp *tcp = tcp_of(conn);
    tcp->queued_bytes += wire_bytes(frame);
    if (tcp->queued_bytes > tcp->ring.size)
        break_off(tcp, "overrun the window");
    if (tcp->broken)
        return;

    struct outgoing *out = fifo_push(&tcp->outbox);
    if (!out) {
        FAULT(tcp->params.faults, STATUS_MEMORY, "%s ran out of memory", tcp->params.self);
        tcp->broken = true;
        return;
    }
    *out = (struct outgoing){*frame, payload};
    loop_post(tcp->params.loop, &tcp->flush);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct tcp *tcp = CONTAINER_OF(watch, struct tcp, watch);
    bool closing = events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR);
    if (closing || events & EPOLLIN)
        receive(tcp, closing);
    if (events & EPOLLOUT && tcp->socket_full) {
        tcp->socket_full = false;
        flush(&tcp->flush);
    }
}

static void tcp_destroy(struct conn *conn)
{
    struct tcp *tcp = tcp_of(conn);
    close(tcp->fd);
    fifo_free(&tcp->outbox);
    free(tcp->ring.bytes);
    free(tcp);
}

static const struct conn_ops tcp_ops = {
    .send = tcp_send,
    .peek = tcp_peek,
    .consume = tcp_consume,
    .destroy = tcp_destroy,
};

enum status tcp_create(const struct conn_params *params, int fd, struct conn **conn,
                       struct error *error)
{
    struct tcp *tcp = malloc(sizeof *tcp);
    if (!tcp) {
        close(fd);
        return FAIL_MEMORY(error, "a connection");
    }
    size_t size = round_up(params->ring_bytes, FRAME_ALIGNMENT) + RING_SLACK;
    *tcp = (struct tcp){
        .conn = {.ops = &tcp_ops, .peer = params->peer},
        .params = *params,
        .fd = fd,
        .watch.ready = socket_ready,
        .ring.bytes = aligned_alloc(FRAME_ALIGNMENT, size + frame_span(params->chunk_bytes)),
        .ring.size = size,
        .flush.run = flush,
        .outbox = FIFO_OF(struct outgoing),
    };
    enum status status = tcp->ring.bytes ? loop_watch(params->loop, fd, &tcp->watch, error)
                                         : FAIL_MEMORY(error, "a connection's ring");
    if (status != STATUS_OK)
        tcp_destroy(&tcp->conn);
    else
        *conn = &tcp->conn;
    return status;
}
