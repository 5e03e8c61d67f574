#include "common/net/transport/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/pages.h"
#include "common/net/splicer.h"
#include "common/net/transport/channel.h"

/* Below this, a copy costs less than the calls that read one frame by itself. */
#define LEAST_LANDED_BYTES (32 * KIB)

enum {
    VECTORS_PER_FRAME = 3,
    MAX_VECTORS = 64 * VECTORS_PER_FRAME,
};

/* The ring holds the stream as it came off the socket, so one read takes many frames. A payload
 * that lands elsewhere leaves a gap. */
struct tcp {
    struct channel channel;
    size_t fill; /* where the ring's next byte goes */
    bool is_closing;

    struct fifo landings; /* a struct iovec for each result that is to land, in their order */
    bool is_held;         /* the partial frame's payload waits, whole, in the socket */
    bool has_landed;      /* the oldest frame's */

    struct task flush;
    struct fifo outbox;
    size_t front_sent; /* bytes of the outbox's first frame that have left */
    size_t queued_bytes;
    bool socket_full;

    struct frame *lent_headers; /* a ring, in pages that nothing else will reuse */
    uint64_t lent_count;        /* of the frames that have left that way */
};

static struct tcp *tcp_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct tcp, channel.conn);
}

static bool has_partial_header(const struct tcp *tcp)
{
    return tcp->fill - tcp->channel.ring.partial >= sizeof(struct frame);
}

static size_t ring_room(const struct tcp *tcp)
{
    const struct ring *ring = &tcp->channel.ring;
    if (ring->whole_count > 0 && ring->oldest >= ring->partial)
        return ring->oldest - tcp->fill;
    size_t end = ring->size;
    if (has_partial_header(tcp))
        end = max_u64(end, ring->partial + frame_wire_bytes(ring_frame(ring, ring->partial)));
    return end - tcp->fill;
}

/* Counts the frames that have become whole. False for one that is larger than a chunk. */
static bool ring_parse(struct tcp *tcp)
{
    struct ring *ring = &tcp->channel.ring;
    while (has_partial_header(tcp)) {
        const struct frame *frame = ring_frame(ring, ring->partial);
        if (frame->bytes > tcp->channel.params.chunk_bytes)
            return false;
        if (tcp->fill < ring->partial + frame_wire_bytes(frame))
            break;
        ring_push(ring);
        if (ring->partial == 0)
            tcp->fill = 0;
    }
    return true;
}

/* While results are to land, a read ends with the next header. */
static size_t read_bytes(const struct tcp *tcp)
{
    const struct ring *ring = &tcp->channel.ring;
    if (tcp->landings.count == 0)
        return ring_room(tcp);
    size_t next = ring->partial;
    if (has_partial_header(tcp))
        next += frame_wire_bytes(ring_frame(ring, next));
    return min_u64(ring_room(tcp), next + sizeof(struct frame) - tcp->fill);
}

/* An output may hold the chunk's input, so only a payload that has all arrived is read into it.
 * They do that when the CPU is behind the link, which is when the copy matters. */
static bool can_land(const struct tcp *tcp)
{
    const struct ring *ring = &tcp->channel.ring;
    const struct frame *frame = ring_frame(ring, ring->partial);
    int waiting = 0;
    return tcp->fill == ring->partial + sizeof *frame && frame_lands(frame) &&
           ring_has_room(ring, frame) && ioctl(tcp->channel.fd, FIONREAD, &waiting) == 0 &&
           (size_t)waiting >= frame->bytes;
}

/* A short read has emptied the socket, but only a further one sees the end of the stream. */
static void receive(struct tcp *tcp)
{
    struct ring *ring = &tcp->channel.ring;
    while (!tcp->channel.conn.is_broken && !tcp->is_held) {
        size_t room = read_bytes(tcp);
        if (room == 0) {
            channel_break(&tcp->channel, "overrun the window");
            break;
        }
        ssize_t got = recv(tcp->channel.fd, ring->bytes + tcp->fill, room, 0);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0) {
            if (errno != EAGAIN)
                channel_break_on_errno(&tcp->channel);
            break;
        }
        tcp->fill += (size_t)got;
        conn_count_received(&tcp->channel.params, (size_t)got);
        if (!ring_parse(tcp))
            channel_break(&tcp->channel, "carry an oversized frame");
        tcp->is_held = can_land(tcp);
        if ((size_t)got < room && !tcp->is_closing)
            break;
    }
}

static uint32_t tcp_locate(struct conn *conn, void *output, size_t bytes, bool lasts)
{
    bool suits = lasts && bytes >= LEAST_LANDED_BYTES && bytes % FRAME_ALIGNMENT == 0;
    struct iovec *landing = suits ? fifo_push(&tcp_of(conn)->landings) : NULL;
    if (landing)
        *landing = (struct iovec){output, bytes};
    return landing != NULL;
}

/* A short read would have spoilt the input, so no new epoch could make up for it. */
static bool read_held(struct tcp *tcp, const struct iovec *landing)
{
    const struct conn_params *params = &tcp->channel.params;
    ssize_t got = recv(tcp->channel.fd, landing->iov_base, landing->iov_len, 0);
    if (got == 0 || (got < 0 && errno != EFAULT)) {
        errno = got == 0 ? ECONNRESET : errno;
        channel_break_on_errno(&tcp->channel);
        return false;
    }
    if (got != (ssize_t)landing->iov_len) {
        FAULT(params->faults, STATUS_SYSTEM, "%s cannot read a result from %s into its tensor",
              params->self, params->peer);
        tcp->channel.conn.is_broken = true;
        return false;
    }
    conn_count_received(params, landing->iov_len);
    tcp->fill += landing->iov_len;
    tcp->is_held = false;
    ring_parse(tcp);
    receive(tcp);
    return true;
}

/* Puts the payload of the oldest frame, which is whole or held, where it was asked for. */
static bool land(struct tcp *tcp, const struct frame *frame)
{
    const struct iovec *landing = fifo_front(&tcp->landings);
    if (!landing || landing->iov_len != frame_payload_bytes(frame))
        channel_break(&tcp->channel, "carry a result that nobody asked for");
    else if (tcp->channel.ring.whole_count > 0)
        tcp->has_landed = memcpy(landing->iov_base, frame + 1, landing->iov_len);
    else if (!tcp->channel.conn.is_broken)
        tcp->has_landed = read_held(tcp, landing);
    return tcp->has_landed;
}

static const struct frame *tcp_peek(struct conn *conn, const void **payload)
{
    struct tcp *tcp = tcp_of(conn);
    const struct ring *ring = &tcp->channel.ring;
    const struct frame *oldest = ring_frame(ring, ring->oldest);
    bool is_due =
        (ring->whole_count > 0 || tcp->is_held) && frame_lands(oldest) && !tcp->has_landed;
    return is_due && !land(tcp, oldest) ? NULL : ring_peek(ring, payload);
}

/* A server's results never change before they have arrived. */
static bool is_lent(const struct frame *frame)
{
    return (frame->type == FRAME_RESULT || frame->flags & FRAME_MAY_LEND) &&
           frame_payload_bytes(frame) >= LEAST_LENT_BYTES;
}

/* More than a window has room for, so a header has arrived by the time its place comes round. */
static size_t lent_header_count(const struct tcp *tcp)
{
    return tcp->channel.ring.size / LEAST_LENT_BYTES + 2;
}

/* Describes the outbox's unsent bytes, as far as they are all `lent` or all not, and returns how
 * many it covers. */
static size_t gather(struct tcp *tcp, bool lent, struct msghdr *message)
{
    static const char padding[FRAME_ALIGNMENT];
    size_t skip = tcp->front_sent;
    size_t total = 0;
    size_t frame_count = min_u64(tcp->outbox.count, MAX_VECTORS / VECTORS_PER_FRAME);
    for (size_t i = 0; i < frame_count; i++) {
        struct outgoing *out = fifo_at(&tcp->outbox, i);
        struct frame *header = &out->frame;
        if (is_lent(header) != lent)
            break;
        if (lent) {
            header = &tcp->lent_headers[(tcp->lent_count + i) % lent_header_count(tcp)];
            *header = out->frame;
        }
        size_t payload_bytes = frame_payload_bytes(header);
        const struct iovec parts[VECTORS_PER_FRAME] = {
            {header, sizeof *header},
            {(void *)out->payload, payload_bytes},
            {(void *)padding, frame_wire_bytes(header) - sizeof *header - payload_bytes},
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
        if (tcp->front_sent < frame_wire_bytes(&out->frame))
            break;
        tcp->front_sent -= frame_wire_bytes(&out->frame);
        tcp->lent_count += is_lent(&out->frame);
    }
}

/* Tries to send `*wanted` bytes. MSG_EOR keeps them from merging with later ones while they wait,
 * so that a lane's connections take turns on the link by rounds. */
static ssize_t send_some(struct tcp *tcp, size_t *wanted)
{
    struct iovec vectors[MAX_VECTORS];
    struct msghdr message = {.msg_iov = vectors};
    const struct outgoing *front = fifo_front(&tcp->outbox);
    *wanted = gather(tcp, is_lent(&front->frame), &message);
    if (!is_lent(&front->frame))
        return sendmsg(tcp->channel.fd, &message, MSG_NOSIGNAL | MSG_EOR);
    return splicer_send(loop_splicer(tcp->channel.params.loop), tcp->channel.fd, &message, wanted);
}

static void flush(struct task *task)
{
    struct tcp *tcp = CONTAINER_OF(task, struct tcp, flush);
    long_path_tend(&tcp->channel.long_path);
    while (tcp->outbox.count > 0 && !tcp->socket_full && !tcp->channel.conn.is_broken) {
        size_t wanted = 0;
        ssize_t sent = send_some(tcp, &wanted);
        if (sent > 0)
            drop_sent(tcp, (size_t)sent);
        else if (errno != EAGAIN)
            channel_break_on_errno(&tcp->channel);
        tcp->socket_full = sent < (ssize_t)wanted;
    }
}

static void tcp_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct tcp *tcp = tcp_of(conn);
    tcp->queued_bytes += frame_wire_bytes(frame);
    if (tcp->queued_bytes > tcp->channel.ring.size)
        channel_break(&tcp->channel, "overrun the window");
    if (!tcp->channel.conn.is_broken && channel_queue(&tcp->channel, &tcp->outbox, frame, payload))
        loop_post(tcp->channel.params.loop, &tcp->flush);
}

/* Only a lane's results are read after they are consumed. Any other ring starts over when it is
 * empty, which keeps it in the cache and its far end untouched. */
static void tcp_consume(struct conn *conn)
{
    struct tcp *tcp = tcp_of(conn);
    struct ring *ring = &tcp->channel.ring;
    ring_pop(ring);
    if (tcp->has_landed)
        fifo_pop(&tcp->landings);
    tcp->has_landed = false;
    if (tcp->channel.params.forgets_payloads && ring->whole_count == 0 &&
        tcp->fill == ring->partial)
        tcp->fill = ring->partial = ring->oldest = 0;
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct tcp *tcp = CONTAINER_OF(watch, struct tcp, channel.watch);
    tcp->is_closing |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    if (tcp->is_closing || events & EPOLLIN) {
        receive(tcp);
        if (tcp->channel.ring.whole_count > 0 || tcp->is_held)
            conn_wake_reader(&tcp->channel.conn, tcp->channel.params.loop);
    }
    if (events & EPOLLOUT && tcp->socket_full) {
        tcp->socket_full = false;
        flush(&tcp->flush);
    }
}

static void tcp_destroy(struct conn *conn)
{
    struct tcp *tcp = tcp_of(conn);
    channel_release(&tcp->channel, &tcp->flush);
    fifo_free(&tcp->outbox);
    fifo_free(&tcp->landings);
    pages_unmap(tcp->lent_headers, lent_header_count(tcp) * sizeof(struct frame));
    pages_unmap(tcp->channel.ring.bytes, channel_ring_room(&tcp->channel));
    free(tcp);
}

static const struct conn_ops tcp_ops = {
    .send = tcp_send,
    .locate = tcp_locate,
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
    *tcp = (struct tcp){
        .channel = channel_make(&tcp_ops, params, fd),
        .flush.run = flush,
        .landings = FIFO_OF(struct iovec),
        .outbox = FIFO_OF(struct outgoing),
    };
    struct channel *channel = &tcp->channel;
    channel->conn.route = "TCP";
    channel->watch.ready = socket_ready;
    channel->ring.bytes = channel_map(channel, channel_ring_room(channel));
    tcp->lent_headers = pages_map(lent_header_count(tcp) * sizeof(struct frame));
    enum status status = channel->ring.bytes && tcp->lent_headers
                             ? loop_watch(params->loop, fd, &channel->watch, error)
                             : FAIL_MEMORY(error, "a connection's ring");
    if (status != STATUS_OK)
        tcp_destroy(&tcp->channel.conn);
    else
        *conn = &tcp->channel.conn;
    return status;
}
