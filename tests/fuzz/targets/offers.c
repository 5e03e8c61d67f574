/* A connection's move to shared memory or verbs, and all that its peer can do afterwards. A byte
 * chooses between the two. Then come the peer's offer, its byte of acceptance, what the peer's own
 * file in offers/ takes, and moves: a byte for the kind and how often, and what `enum move` says.
 */
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "tests/fuzz/targets/offers/peer.h"

enum {
    CHUNK = 256,
    RING_BYTES = 4 * (CHUNK + sizeof(struct frame)),
};

enum move {
    MOVE_WRITE,    /* two bytes for an offset in words of 8 bytes, a length, and the bytes */
    MOVE_ANNOUNCE, /* four bytes: a rise of the ring's count, or an immediate */
    MOVE_RECEIVE,
    MOVE_COUNT,
};

struct server {
    struct task task;
    struct conn *conn;
    uint64_t sent_bytes;
    bool has_failed;
};

static const struct peer *peer;
static struct input unheard;

WRAP(enum greeting_news, greeting_hear)(struct greeting *greeting, const struct key *key)
{
    (void)greeting, (void)key;
    return GREETING_IS_DONE;
}

/* In pieces, and with the connection's end where the input ends. */
WRAP(ssize_t, recv)(int fd, void *bytes, size_t room, int flags)
{
    (void)fd, (void)flags;
    struct input got = take_bytes(&unheard, min_u64(room, 16));
    memcpy(bytes, got.bytes, got.size);
    return (ssize_t)got.size;
}

WRAP(ssize_t, send)(int fd, const void *bytes, size_t size, int flags)
{
    (void)fd, (void)flags;
    union offer peers;
    take_into(&(struct input){unheard.bytes, unheard.size}, &peers, sizeof peers);
    if (size == sizeof peers)
        peer->swap(bytes, &peers);
    return (ssize_t)size;
}

static void note_fault(void *server, const struct error *error)
{
    ((struct server *)server)->has_failed = !accepted(error->status, error);
}

static void take_conn(const struct route *route, struct conn *conn)
{
    ((struct server *)route->owner)->conn = conn;
}

/* Sends every frame back, as a server does with a lone member's. */
static void answer(struct task *task)
{
    struct server *server = CONTAINER_OF(task, struct server, task);
    struct conn *conn = server->conn;
    const struct channel *channel = CONTAINER_OF(conn, struct channel, conn);
    const void *payload;
    for (const struct frame *frame; (frame = conn->ops->peek(conn, &payload));) {
        size_t offset = (size_t)((const char *)frame - channel->ring.bytes);
        REQUIRE(frame->bytes <= CHUNK && offset % FRAME_ALIGNMENT == 0);
        REQUIRE(offset + frame_wire_bytes(frame) <= channel_ring_room(channel));
        server->sent_bytes += frame_wire_bytes(frame);
        conn->ops->send(conn, frame, payload);
        conn->ops->consume(conn);
    }
}

static void write_into_ring(struct channel *channel, struct input *input)
{
    uint16_t word;
    take_into(input, &word, sizeof word);
    size_t reach = peer->reach(channel), offset = word * sizeof(uint64_t) % reach;
    struct input piece = take_bytes(input, take_byte(input));
    memcpy(channel->ring.bytes + offset, piece.bytes, min_u64(piece.size, reach - offset));
}

static void play(struct server *server, struct loop *loop, struct input input)
{
    struct channel *channel = CONTAINER_OF(server->conn, struct channel, conn);
    server->conn->reader = &server->task;
    while (input.size > 0) {
        uint8_t manner = take_byte(&input);
        uint32_t value;
        if (manner % MOVE_COUNT == MOVE_WRITE) {
            write_into_ring(channel, &input);
        } else if (manner % MOVE_COUNT == MOVE_ANNOUNCE) {
            take_into(&input, &value, sizeof value);
            for (int repeat = 0; repeat <= manner / MOVE_COUNT; repeat++)
                peer->announce(channel, value);
        } else if (!channel->conn.is_broken) {
            peer->receive(channel, server->sent_bytes);
        }
        loop_step(loop);
    }
    REQUIRE(channel->conn.is_broken == server->has_failed);
}

bool fuzz(struct input input)
{
    static struct loop *loop;
    struct error error;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);
    peer = take_byte(&input) % 2 ? &verbs_peer : &shm_peer;
    if (!peer->begin) {
        fuzz_skipped = "this build has no verbs";
        return false;
    }

    struct server server = {.task.run = answer};
    static const struct settings settings;
    struct attempt attempt = {
        .params = &(struct connector_params){loop, .settings = &settings},
        .route = {.params = {loop,
                             {note_fault, &server},
                             "self",
                             "peer",
                             RING_BYTES,
                             .chunk_bytes = CHUNK},
                  .made = take_conn,
                  .owner = &server},
        .stage = ATTEMPT_GREETING,
        .greeting.fd = eventfd(0, EFD_CLOEXEC),
    };
    unheard = take_bytes(&input, sizeof(union offer) + 1);
    peer->begin(&attempt, &input);
    enum attempt_news news = attempt_advance(&attempt, &error);
    bool is_made = news == ATTEMPT_SUCCEEDED;
    if (is_made) {
        attempt.conn = server.conn; /* which the peer looks at, and the reset destroys */
        play(&server, loop, input);
    } else if (news == ATTEMPT_FAILED) {
        /* So that the job can go on without the peer. */
        REQUIRE(!accepted(error.status, &error) && error.link_fault.kind == LINK_FAULT_FAILED);
    }
    attempt_reset(&attempt);
    loop_clear(loop);
    peer->end();
    return is_made && !server.has_failed;
}
