/* Records, from a peer that has the key, over a path that may alter them. The input has three
 * parts: a size and flags for each frame; edits of the stream, each a place and what happens there;
 * and the sizes of the pieces in which it arrives. Only frames that arrived as they were sent may
 * be shown. A frame with the flag LANDS is the result of a sum in place, whose input must be intact
 * unless that frame is shown.
 */
#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "common/auth/cipher.h"
#include "common/net/transport/channel.h"
#include "common/net/transport/encrypted.h"
#include "tests/fuzz/rig/fuzz.h"

enum {
    CHUNK = 192,
    MOST_FRAMES = 128,
    MOST_BYTES = MOST_FRAMES * 512,
    NO_SOCKET = -1,
    LANDS = 0x80,
    INPUT = 0xee,
};

static const struct connection_keys keys = {{{1}}, {{2}}};
static struct frame frames[MOST_FRAMES];
static uint8_t payloads[MOST_FRAMES + 256], sent[MOST_BYTES], stream[MOST_BYTES];
static uint8_t tensors[MOST_FRAMES][256];
static size_t frame_count, ends[MOST_FRAMES], size;
static struct input unread;

WRAP(ssize_t, recvmsg)(int fd, struct msghdr *message, int flags)
{
    (void)fd, (void)flags;
    size_t total = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        struct input got = take_bytes(&unread, message->msg_iov[i].iov_len);
        memcpy(message->msg_iov[i].iov_base, got.bytes, got.size);
        total += got.size;
    }
    errno = EAGAIN;
    return total ? (ssize_t)total : -1;
}

WRAP(enum status, loop_watch)(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    (void)loop, (void)fd, (void)watch, (void)error;
    return STATUS_OK;
}

static void check_fault(void *owner, const struct error *error)
{
    (void)owner;
    REQUIRE(!accepted(error->status, error) && error->link_fault.kind == LINK_FAULT_FAILED);
}

static void encrypt_frames(struct input part)
{
    struct cipher cipher;
    REQUIRE(cipher_open(&cipher, &keys.receiving, &(struct error){0}) == STATUS_OK);
    for (size_t i = 0; i < sizeof payloads; i++)
        payloads[i] = (uint8_t)i;
    for (size = frame_count = 0; part.size > 0 && frame_count < MOST_FRAMES; frame_count++) {
        struct frame *frame = &frames[frame_count];
        *frame = (struct frame){.position = (uint32_t)frame_count, .bytes = take_byte(&part)};
        frame->flags = take_byte(&part);
        frame->landing = frame->flags & LANDS && frame_payload_bytes(frame) > 0;
        frame->type = frame->landing ? FRAME_RESULT : FRAME_CHUNK;
        struct header_record record = {.frame = *frame};
        REQUIRE(cipher_encrypt_payload(&cipher, sent + size + sizeof record, payloads + frame_count,
                                       frame_payload_bytes(frame), &record.key));
        REQUIRE(cipher_encrypt_header(&cipher, &record));
        memcpy(sent + size, &record, sizeof record);
        ends[frame_count] = size += frame_record_bytes(frame);
    }
    cipher_close(&cipher);
}

/* An edit flips bits, or puts there what was sent elsewhere. Returns how many bytes are intact. */
static size_t edit_stream(struct input part)
{
    memcpy(stream, sent, size);
    while (size > 0 && part.size > 0) {
        struct {
            uint16_t place, source;
            uint8_t count, bits;
        } edit;
        take_into(&part, &edit, sizeof edit);
        size_t place = edit.place % size, source = edit.source % size;
        memcpy(stream + place, sent + source, min_u64(edit.count, size - max_u64(place, source)));
        stream[place] ^= edit.bits;
    }
    size_t intact = 0;
    while (intact < size && stream[intact] == sent[intact])
        intact++;
    return intact;
}

/* As many as a window holds. The loop never runs, so they stay in the outbox. */
static void send_chunks(struct conn *conn)
{
    size_t open_bytes = 0, window = CONTAINER_OF(conn, struct channel, conn)->ring.size;
    memset(tensors, INPUT, sizeof tensors);
    for (size_t i = 0; i < frame_count; i++) {
        struct frame chunk = frames[i];
        if (!chunk.landing || chunk.bytes > CHUNK ||
            (open_bytes += frame_wire_bytes(&chunk)) > window)
            continue;
        chunk.type = FRAME_CHUNK;
        REQUIRE(conn->ops->locate(conn, tensors[i], chunk.bytes, true));
        conn->ops->send(conn, &chunk, tensors[i]);
    }
}

static size_t take_frames(struct conn *conn, size_t taken, size_t intact)
{
    const void *payload = NULL;
    for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload)); taken++) {
        REQUIRE(taken < frame_count && ends[taken] <= intact && frame->bytes <= CHUNK);
        REQUIRE(digest_of(frame, sizeof *frame) == digest_of(&frames[taken], sizeof *frame));
        payload = frame->landing ? tensors[taken] : payload;
        REQUIRE(memcmp(payload, payloads + taken, frame_payload_bytes(frame)) == 0);
        conn->ops->consume(conn);
    }
    return taken;
}

bool fuzz(struct input input)
{
    static struct loop *loop;
    struct error error;
    struct conn *conn;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);
    encrypt_frames(take_part(&input));
    size_t intact = edit_stream(take_part(&input)), taken = 0;
    const struct conn_params params = {loop,
                                       {check_fault, NULL},
                                       "self",
                                       "peer",
                                       CHUNK,
                                       CHUNK,
                                       .forgets_payloads = input.size % 2};
    REQUIRE(encrypted_create(&params, NO_SOCKET, &keys, &conn, &error) == STATUS_OK);
    send_chunks(conn);

    struct watch *watch = &CONTAINER_OF(conn, struct channel, conn)->watch;
    unread = (struct input){stream, 0};
    for (struct input rest = {stream, size}; rest.size > 0;) {
        uint8_t piece = input.size > 0 ? take_byte(&input) : UINT8_MAX;
        unread.size += take_bytes(&rest, piece).size;
        watch->ready(watch, EPOLLIN);
        if (piece % 2 || rest.size == 0)
            taken = take_frames(conn, taken, intact);
    }
    bool is_broken = conn->is_broken;
    REQUIRE(is_broken == (taken < frame_count));
    for (size_t i = taken * sizeof tensors[0]; i < sizeof tensors; i++)
        REQUIRE(((const uint8_t *)tensors)[i] == INPUT);
    conn->ops->destroy(conn);
    return !is_broken;
}
