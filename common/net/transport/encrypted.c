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

enum {
    FRAMES_PER_SEND = 64
};

/* What the socket has yet to take of a frame. */
struct unsent {
    struct iovec header, payload;
    size_t span; /* of the whole frame, in a ring */
};

/* What has been encrypted. A lap of the ring is more than a window, so the peer has read a frame by
 * the time its place comes round, and the socket needs no copy. */
struct outbox {
    char *payloads; /* laid out as in ring.h */
    size_t next_payload;

    /* Laps take these in turn and fill them from the start, so most pages are never touched. */
    struct header_record *headers[2];
    size_t lap, next_header;

    struct fifo unsent;
    size_t unsent_span;
};

/* Where a result is to be decrypted to. If that holds the chunk's input, its ciphertext is what
 * brings the input back after a result that was altered. */
struct landing {
    struct iovec output;
    void *input; /* NULL if it lies elsewhere */
    struct ciphertext sent;
};

struct encrypted {
    struct channel channel;
    struct cipher sending, receiving;

    /* A read takes what is due of a payload, and then the next header. */
    struct header_record arriving, next;
    size_t due_bytes; /* the payload's, until all of it has arrived; else 0 */
    size_t got_bytes; /* of both */
    bool is_closing;

    struct fifo landings; /* in the order of their results */
    char *held;           /* the ciphertext of a result that lands; it stays in the cache */
    bool is_holding;      /* it is the newest whole frame's, and nothing is read until it is gone */
    bool has_landed;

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
    const struct ring *ring = &self->channel.ring;
    return frame_lands(&self->arriving.frame) ? self->held
                                              : ring->bytes + ring->partial + sizeof(struct frame);
}

static void report_altered(struct encrypted *self)
{
    channel_break(&self->channel, "carry a frame that was altered on the way");
}

static bool decrypt_payload(struct encrypted *self, void *output)
{
    return cipher_decrypt_payload(&self->receiving, output, arriving_payload(self),
                                  self->arriving.frame.bytes, &self->arriving.key);
}

static void finish_frame(struct encrypted *self)
{
    struct ring *ring = &self->channel.ring;
    const struct frame *frame = &self->arriving.frame;
    self->is_holding = frame_lands(frame);
    if (self->due_bytes > 0 && !self->is_holding &&
        !decrypt_payload(self, arriving_payload(self))) {
        report_altered(self);
        return;
    }
    self->got_bytes -= self->due_bytes;
    self->due_bytes = 0;
    memcpy(ring->bytes + ring->partial, frame, sizeof *frame);
    ring_push(ring);
}

static void take_header(struct encrypted *self)
{
    const struct frame *frame = &self->arriving.frame;
    self->arriving = self->next;
    self->got_bytes = 0;
    if (!cipher_decrypt_header(&self->receiving, &self->arriving))
        report_altered(self);
    else if (frame->bytes > self->channel.params.chunk_bytes)
        channel_break(&self->channel, "carry an oversized frame");
    else if (!ring_has_room(&self->channel.ring, frame))
        channel_break(&self->channel, "overrun the window");
    else if (!(self->due_bytes = frame_payload_bytes(frame)))
        finish_frame(self);
}

/* Up to the end of the next header, since only that says where its payload goes. A short read has
 * emptied the socket, but only a further one sees the end of the stream. */
static bool read_some(struct encrypted *self)
{
    size_t in_payload = min_u64(self->got_bytes, self->due_bytes);
    size_t in_header = self->got_bytes - in_payload;
    struct iovec parts[] = {
        {arriving_payload(self) + in_payload, self->due_bytes - in_payload},
        {(char *)&self->next + in_header, sizeof self->next - in_header},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    ssize_t got = recvmsg(self->channel.fd, &message, 0);
    if (got == 0)
        errno = ECONNRESET;
    if (got <= 0) {
        if (errno != EAGAIN)
            channel_break_on_errno(&self->channel);
        return false;
    }
    conn_count_received(&self->channel.params, (size_t)got);
    self->got_bytes += (size_t)got;
    bool is_short = self->got_bytes < self->due_bytes + sizeof self->next;
    if (self->due_bytes > 0 && self->got_bytes >= self->due_bytes)
        finish_frame(self);
    return !is_short || self->is_closing;
}

static void receive(struct encrypted *self)
{
    while (!self->channel.conn.is_broken && !self->is_holding) {
        if (self->due_bytes == 0 && self->got_bytes == sizeof self->next)
            take_header(self);
        else if (!read_some(self))
            break;
    }
}

static uint32_t encrypted_locate(struct conn *conn, void *output, size_t bytes, bool lasts)
{
    struct landing *landing = lasts ? fifo_push(&encrypted_of(conn)->landings) : NULL;
    if (landing)
        *landing = (struct landing){.output = {output, bytes}};
    return landing != NULL;
}

static bool land(struct encrypted *self)
{
    const struct landing *landing = fifo_front(&self->landings);
    if (!landing || landing->output.iov_len != frame_payload_bytes(&self->arriving.frame)) {
        channel_break(&self->channel, "carry a result that nobody asked for");
        return false;
    }
    if (decrypt_payload(self, landing->output.iov_base))
        return true;
    if (landing->input)
        cipher_decrypt_payload(&self->receiving, landing->input, landing->sent.bytes,
                               landing->output.iov_len, &landing->sent.key);
    report_altered(self);
    return false;
}

static const struct frame *encrypted_peek(struct conn *conn, const void **payload)
{
    struct encrypted *self = encrypted_of(conn);
    const struct frame *frame = channel_peek(conn, payload);
    if (!frame || !frame_lands(frame) || self->has_landed)
        return frame;
    self->has_landed = !conn->is_broken && land(self);
    return self->has_landed ? frame : NULL;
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
    if (!self->has_landed)
        return;
    fifo_pop(&self->landings);
    self->is_holding = self->has_landed = false;
    receive(self);
}

/* ---- Sending ---- */

/* Tries to send `*wanted` bytes. */
static ssize_t send_some(const struct encrypted *self, size_t *wanted)
{
    struct iovec vectors[2 * FRAMES_PER_SEND];
    struct msghdr message = {.msg_iov = vectors};
    size_t count = min_u64(self->outbox.unsent.count, FRAMES_PER_SEND);
    for (size_t i = 0; i < count; i++) {
        const struct unsent *frame = fifo_at(&self->outbox.unsent, i);
        vectors[message.msg_iovlen++] = frame->header;
        vectors[message.msg_iovlen++] = frame->payload;
        *wanted += frame->header.iov_len + frame->payload.iov_len;
    }
    if (*wanted < count * LEAST_LENT_BYTES)
        return sendmsg(self->channel.fd, &message, MSG_NOSIGNAL | MSG_EOR);
    return splicer_send(loop_splicer(self->channel.params.loop), self->channel.fd, &message,
                        wanted);
}

/* Returns how many of the bytes lie past its end. */
static size_t skip(struct iovec *part, size_t bytes)
{
    size_t skipped = min_u64(bytes, part->iov_len);
    *part = (struct iovec){(char *)part->iov_base + skipped, part->iov_len - skipped};
    return bytes - skipped;
}

static void drop_sent(struct outbox *outbox, size_t bytes)
{
    for (struct unsent *frame; (frame = fifo_front(&outbox->unsent)); fifo_pop(&outbox->unsent)) {
        bytes = skip(&frame->payload, skip(&frame->header, bytes));
        if (frame->header.iov_len + frame->payload.iov_len > 0)
            break;
        outbox->unsent_span -= frame->span;
    }
}

static void flush(struct task *task)
{
    struct encrypted *self = CONTAINER_OF(task, struct encrypted, flush);
    long_path_tend(&self->channel.long_path);
    while (self->outbox.unsent.count > 0 && !self->socket_full && !self->channel.conn.is_broken) {
        size_t wanted = 0;
        ssize_t sent = send_some(self, &wanted);
        if (sent > 0)
            drop_sent(&self->outbox, (size_t)sent);
        else if (errno != EAGAIN)
            channel_break_on_errno(&self->channel);
        self->socket_full = sent < (ssize_t)wanted;
    }
}

/* For a lap of the smallest frames. */
static size_t header_room(const struct encrypted *self)
{
    return self->channel.ring.size / sizeof(struct frame) * sizeof(struct header_record);
}

/* Moves past the frame's place, and returns that of its header. */
static struct header_record *take_place(struct encrypted *self, const struct frame *frame)
{
    struct outbox *outbox = &self->outbox;
    struct header_record *header = &outbox->headers[outbox->lap % 2][outbox->next_header++];
    outbox->next_payload = ring_after(&self->channel.ring, outbox->next_payload, frame);
    if (outbox->next_payload == 0) {
        outbox->lap++;
        outbox->next_header = 0;
    }
    return header;
}

/* The socket may hold on to a header's page, so that never holds a header in the clear. */
static bool encrypt_frame(struct cipher *cipher, const struct frame *frame, const void *payload,
                          struct header_record *header, struct ciphertext *text)
{
    struct header_record record = {.frame = *frame};
    if (frame_payload_bytes(frame) > 0) {
        if (!text->is_made &&
            !cipher_encrypt_payload(cipher, text->bytes, payload, frame->bytes, &text->key))
            return false;
        text->is_made = true;
        record.key = text->key;
    }
    if (!cipher_encrypt_header(cipher, &record))
        return false;
    *header = record;
    return true;
}

static void encrypted_send_shared(struct conn *conn, const struct frame *frame, const void *payload,
                                  struct ciphertext *text)
{
    struct encrypted *self = encrypted_of(conn);
    struct outbox *outbox = &self->outbox;
    const struct conn_params *params = &self->channel.params;
    outbox->unsent_span += frame_wire_bytes(frame);
    if (outbox->unsent_span > self->channel.ring.size)
        channel_break(&self->channel, "overrun the window");
    if (!channel_may_send(&self->channel, frame))
        return;
    struct header_record *header = take_place(self, frame);
    struct unsent *unsent = NULL;
    if (!encrypt_frame(&self->sending, frame, payload, header, text) ||
        !(unsent = fifo_push(&outbox->unsent))) {
        FAULT(params->faults, STATUS_SYSTEM, "%s cannot encrypt a frame", params->self);
        conn->is_broken = true;
        return;
    }
    *unsent = (struct unsent){{header, sizeof *header},
                              {text->bytes, frame_payload_bytes(frame)},
                              frame_wire_bytes(frame)};
    loop_post(params->loop, &self->flush);
}

static void encrypted_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct encrypted *self = encrypted_of(conn);
    struct ciphertext own = {.bytes = self->outbox.payloads + self->outbox.next_payload};
    encrypted_send_shared(conn, frame, payload, &own);
    if (frame->type != FRAME_CHUNK || !frame->landing || !own.is_made)
        return;
    struct landing *landing = fifo_at(&self->landings, self->landings.count - 1);
    landing->input = payload == landing->output.iov_base ? landing->output.iov_base : NULL;
    landing->sent = own;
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

static void encrypted_destroy(struct conn *conn)
{
    struct encrypted *self = encrypted_of(conn);
    channel_release(&self->channel, &self->flush);
    cipher_close(&self->sending);
    cipher_close(&self->receiving);
    fifo_free(&self->landings);
    fifo_free(&self->outbox.unsent);
    pages_unmap(self->held, self->channel.params.chunk_bytes);
    pages_unmap(self->outbox.headers[0], header_room(self));
    pages_unmap(self->outbox.headers[1], header_room(self));
    pages_unmap(self->outbox.payloads, channel_ring_room(&self->channel));
    pages_unmap(self->channel.ring.bytes, channel_ring_room(&self->channel));
    free(self);
}

static const struct conn_ops encrypted_ops = {
    .send = encrypted_send,
    .send_shared = encrypted_send_shared,
    .locate = encrypted_locate,
    .peek = encrypted_peek,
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
    self->outbox.payloads = channel_map(channel, channel_ring_room(channel));
    self->outbox.headers[0] = pages_map(header_room(self));
    self->outbox.headers[1] = pages_map(header_room(self));
    self->held = pages_map(channel->params.chunk_bytes);
    if (!channel->ring.bytes || !self->outbox.payloads || !self->outbox.headers[0] ||
        !self->outbox.headers[1] || !self->held)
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
    *self = (struct encrypted){channel_make(&encrypted_ops, params, fd),
                               .landings = FIFO_OF(struct landing), .flush.run = flush,
                               .outbox.unsent = FIFO_OF(struct unsent)};
    enum status status = prepare(self, keys, error);
    if (status != STATUS_OK)
        encrypted_destroy(&self->channel.conn);
    else
        *conn = &self->channel.conn;
    return status;
}
