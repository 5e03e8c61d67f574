#include "common/net/transport/encrypted.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/auth/cipher.h"
#include "common/base/pages.h"
#include "common/net/splicer.h"
#include "common/net/transport/channel.h"

/* A ring of records, laid out as in ring.h. It holds more than a window, so the peer has read a
 * record by the time its place comes round, and the socket needs no copy. */
struct outbox {
    char *bytes;
    size_t size;
    size_t first, end; /* of the bytes that wait */
    size_t turn;       /* where those end that lie from `first` on, if `end` has come round */
};

struct encrypted {
    struct channel channel;
    struct cipher sending, receiving;

    /* A read takes a payload to its place in the ring, and what follows it into `trailer`. */
    struct frame arriving;
    size_t due_bytes; /* of its payload's record, until that has arrived; else 0 */
    size_t got_bytes; /* of that record and the next header's */
    struct {
        struct tag tag;
        struct header_record next;
    } trailer;
    bool is_closing;

    struct task flush;
    struct outbox outbox;
    bool socket_full;
};

static struct encrypted *encrypted_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct encrypted, channel.conn);
}

/* ---- Receiving ---- */

static char *arriving_payload(const struct encrypted *self)
{
    return self->channel.ring.bytes + self->channel.ring.partial + sizeof(struct frame);
}

static bool decrypt(struct encrypted *self, void *text, size_t bytes, const struct tag *tag)
{
    if (!cipher_decrypt(&self->receiving, text, bytes, tag))
        channel_break(&self->channel, "carry a frame that was altered on the way");
    return !self->channel.conn.is_broken;
}

static void show_frame(struct encrypted *self)
{
    struct ring *ring = &self->channel.ring;
    memcpy(ring->bytes + ring->partial, &self->arriving, sizeof self->arriving);
    ring_push(ring);
}

static void take_payload(struct encrypted *self)
{
    if (decrypt(self, arriving_payload(self), self->arriving.bytes, &self->trailer.tag))
        show_frame(self);
    self->got_bytes -= self->due_bytes;
    self->due_bytes = 0;
}

static void take_header(struct encrypted *self)
{
    struct frame *frame = &self->arriving;
    *frame = self->trailer.next.frame;
    self->got_bytes = 0;
    if (!decrypt(self, frame, sizeof *frame, &self->trailer.next.tag))
        return;
    if (frame->bytes > self->channel.params.chunk_bytes)
        channel_break(&self->channel, "carry an oversized frame");
    else if (!ring_has_room(&self->channel.ring, frame))
        channel_break(&self->channel, "overrun the window");
    else if (!(self->due_bytes = frame_record_bytes(frame) - sizeof(struct header_record)))
        show_frame(self);
}

/* Up to the end of the next header, since only that says where its payload goes. */
static ssize_t read_some(struct encrypted *self)
{
    size_t payload_bytes = self->due_bytes ? self->arriving.bytes : 0;
    size_t in_payload = min_u64(self->got_bytes, payload_bytes);
    size_t in_trailer = self->got_bytes - in_payload + (self->due_bytes ? 0 : sizeof(struct tag));
    struct iovec parts[] = {
        {arriving_payload(self) + in_payload, payload_bytes - in_payload},
        {(char *)&self->trailer + in_trailer, sizeof self->trailer - in_trailer},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    return recvmsg(self->channel.fd, &message, 0);
}

/* A short read has emptied the socket, but only a further one sees the end of the stream. */
static void receive(struct encrypted *self)
{
    for (bool has_more = true; has_more && !self->channel.conn.is_broken;) {
        ssize_t got = read_some(self);
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0) {
            if (errno != EAGAIN)
                channel_break_on_errno(&self->channel);
            return;
        }
        conn_count_received(&self->channel.params, (size_t)got);
        self->got_bytes += (size_t)got;
        bool has_header = self->got_bytes == self->due_bytes + sizeof(struct header_record);
        if (self->due_bytes > 0 && self->got_bytes >= self->due_bytes)
            take_payload(self);
        if (has_header)
            take_header(self);
        has_more = has_header || self->is_closing;
    }
}

/* As in tcp.c, a ring whose payloads are not read again starts over when it is empty. */
static void encrypted_consume(struct conn *conn)
{
    struct encrypted *self = encrypted_of(conn);
    struct ring *ring = &self->channel.ring;
    ring_pop(ring);
    if (self->channel.params.forgets_payloads && ring->whole_count == 0 &&
        (self->due_bytes == 0 || self->got_bytes == 0))
        ring->partial = ring->oldest = 0;
}

/* ---- Sending ---- */

static size_t waiting_bytes(const struct outbox *outbox)
{
    return outbox->turn + outbox->end - outbox->first;
}

/* Tries to send `*wanted` bytes. */
static ssize_t send_some(const struct encrypted *self, size_t *wanted)
{
    const struct outbox *outbox = &self->outbox;
    *wanted = (outbox->turn ? outbox->turn : outbox->end) - outbox->first;
    struct iovec records = {outbox->bytes + outbox->first, *wanted};
    struct msghdr message = {.msg_iov = &records, .msg_iovlen = 1};
    if (*wanted < LEAST_LENT_BYTES)
        return sendmsg(self->channel.fd, &message, MSG_NOSIGNAL | MSG_EOR);
    return splicer_send(loop_splicer(self->channel.params.loop), self->channel.fd, &message,
                        wanted);
}

static void flush(struct task *task)
{
    struct encrypted *self = CONTAINER_OF(task, struct encrypted, flush);
    struct outbox *outbox = &self->outbox;
    while (waiting_bytes(outbox) > 0 && !self->socket_full && !self->channel.conn.is_broken) {
        size_t wanted = 0;
        ssize_t sent = send_some(self, &wanted);
        if (sent > 0)
            outbox->first += (size_t)sent;
        else if (errno != EAGAIN)
            channel_break_on_errno(&self->channel);
        if (outbox->first == outbox->turn)
            outbox->first = outbox->turn = 0;
        self->socket_full = sent < (ssize_t)wanted;
    }
}

static void encrypted_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct encrypted *self = encrypted_of(conn);
    struct outbox *outbox = &self->outbox;
    const struct conn_params *params = &self->channel.params;
    if (waiting_bytes(outbox) + frame_record_bytes(frame) > outbox->size)
        channel_break(&self->channel, "overrun the window");
    if (!channel_may_send(&self->channel, frame))
        return;
    char *records = outbox->bytes + outbox->end;
    if (!cipher_encrypt(&self->sending, frame, sizeof *frame, records) ||
        (frame_payload_bytes(frame) > 0 &&
         !cipher_encrypt(&self->sending, payload, frame->bytes,
                         records + sizeof(struct header_record)))) {
        FAULT(params->faults, STATUS_SYSTEM, "%s cannot encrypt a frame", params->self);
        conn->is_broken = true;
        return;
    }
    outbox->end += frame_record_bytes(frame);
    if (outbox->end >= outbox->size) {
        outbox->turn = outbox->end;
        outbox->end = 0;
    }
    loop_post(params->loop, &self->flush);
}

/* ---- The connection ---- */

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct encrypted *self = CONTAINER_OF(watch, struct encrypted, channel.watch);
    self->is_closing |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    if (self->is_closing || events & EPOLLIN) {
        receive(self);
        if (self->channel.ring.whole_count > 0)
            conn_wake_reader(&self->channel.conn, self->channel.params.loop);
    }
    if (events & EPOLLOUT && self->socket_full) {
        self->socket_full = false;
        flush(&self->flush);
    }
}

/* Tags add at most a quarter to what frames take in a ring. */
static size_t with_tags(size_t ring_bytes)
{
    return ring_bytes / sizeof(struct frame) * sizeof(struct header_record);
}

static void encrypted_destroy(struct conn *conn)
{
    struct encrypted *self = encrypted_of(conn);
    channel_release(&self->channel, &self->flush);
    cipher_close(&self->sending);
    cipher_close(&self->receiving);
    pages_unmap(self->outbox.bytes, with_tags(channel_ring_room(&self->channel)));
    pages_unmap(self->channel.ring.bytes, channel_ring_room(&self->channel));
    free(self);
}

static const struct conn_ops encrypted_ops = {
    .send = encrypted_send,
    .peek = channel_peek,
    .consume = encrypted_consume,
    .destroy = encrypted_destroy,
};

static enum status prepare(struct encrypted *self, const struct connection_keys *keys,
                           struct error *error)
{
    struct channel *channel = &self->channel;
    channel->conn.route = "encrypted TCP";
    channel->watch.ready = socket_ready;
    channel->ring.bytes = channel_map(channel, channel_ring_room(channel));
    self->outbox.size = with_tags(channel->ring.size);
    self->outbox.bytes = channel_map(channel, with_tags(channel_ring_room(channel)));
    if (!channel->ring.bytes || !self->outbox.bytes)
        return FAIL_MEMORY(error, "a connection's ring");
    TRY(cipher_open(&self->sending, &keys->sending, error));
    TRY(cipher_open(&self->receiving, &keys->receiving, error));
    return loop_watch(channel->params.loop, channel->fd, &channel->watch, error);
}

enum status encrypted_create(const struct conn_params *params, int fd,
                             const struct connection_keys *keys, struct conn **conn,
                             struct error *error)
{
    struct encrypted *self = malloc(sizeof *self);
    if (!self) {
        close(fd);
        return FAIL_MEMORY(error, "a connection");
    }
    *self = (struct encrypted){channel_make(&encrypted_ops, params, fd), .flush.run = flush};
    enum status status = prepare(self, keys, error);
    if (status != STATUS_OK)
        encrypted_destroy(&self->channel.conn);
    else
        *conn = &self->channel.conn;
    return status;
}
