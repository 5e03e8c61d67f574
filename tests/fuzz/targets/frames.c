/* Frames, through a transport's ring into an engine, a lane or a server's trunks. The first byte
 * chooses among those. Then come pieces: a byte for which of two peers send it and how often, a
 * length, and the bytes.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "common/net/transport/channel.h"
#include "common/net/transport/tcp.h"
#include "server/engine.h"
#include "server/engines.h"
#include "tests/fuzz/rig/fuzz.h"
#include "worker/lib/lane/lane.h"

enum {
    PEERS = 2,
    CHUNK = 128,
    WINDOW = 4 * (CHUNK + sizeof(struct frame)),
    COUNT = 70,
    NO_SOCKET = -1,

    INTO_LANE = 1,
    WRITTEN_INTO_RING = 2, /* as by shared memory and verbs */
    INTO_TRUNKS = 4,
};

static struct input unread;

WRAP(ssize_t, recv)(int fd, void *bytes, size_t room, int flags)
{
    (void)fd, (void)flags;
    struct input got = take_bytes(&unread, room);
    memcpy(bytes, got.bytes, got.size);
    errno = EAGAIN;
    return got.size ? (ssize_t)got.size : -1;
}

WRAP(ssize_t, sendmsg)(int fd, const struct msghdr *message, int flags)
{
    (void)fd, (void)flags;
    size_t total = 0;
    for (size_t i = 0; i < message->msg_iovlen; total += message->msg_iov[i++].iov_len)
        digest_of(message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
    return (ssize_t)total;
}

WRAP(enum status, loop_watch)(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    (void)loop, (void)fd, (void)watch, (void)error;
    return STATUS_OK;
}

static void note_fault(void *has_failed, const struct error *error)
{
    *(bool *)has_failed = !accepted(error->status, error);
}

static void deliver(struct conn *conn, struct input piece, uint8_t mode)
{
    struct channel *channel = CONTAINER_OF(conn, struct channel, conn);
    if (!(mode & WRITTEN_INTO_RING)) {
        unread = piece;
        channel->watch.ready(&channel->watch, EPOLLIN);
    } else if (!channel->conn.is_broken) {
        char *place = memset(channel->ring.bytes + channel->ring.partial, 0, sizeof(struct frame));
        memcpy(place, piece.bytes, min_u64(piece.size, frame_span(CHUNK)));
        channel_admit(channel);
    }
}

static void play(struct loop *loop, struct conn **conns, struct input input, uint8_t mode)
{
    while (input.size > 0) {
        uint8_t manner = take_byte(&input);
        struct input piece = take_bytes(&input, take_byte(&input));
        for (int repeat = 0; repeat <= manner >> PEERS; repeat++) {
            for (int i = 0; i < PEERS; i++) {
                if (manner >> i & 1)
                    deliver(conns[i], piece, mode);
            }
            loop_step(loop);
        }
    }
}

static void serve(const struct conn_params *link, struct conn **conns, struct input input,
                  uint8_t mode)
{
    struct engine *engine;
    struct error error;
    struct engine_params params = {link->loop,
                                   conns,
                                   PEERS,
                                   .epoch = 1,
                                   .ring_bytes = link->ring_bytes,
                                   .chunk_bytes = CHUNK,
                                   .faults = link->faults};
    REQUIRE(engine_create(&params, &engine, &error) == STATUS_OK);
    play(link->loop, conns, input, mode);
    engine_destroy(engine);
}

/* The trunks take the connections over. */
static void serve_groups(const struct roster *roster, const struct conn_params *link,
                         struct conn **conns, struct input input, uint8_t mode)
{
    const struct mesh mesh = {link->faults, .roster = roster};
    struct engines engines;
    struct stream_acceptor acceptor = engines_init(&engines, &mesh);
    struct trunk *trunks[PEERS];
    for (int i = 0; i < PEERS; i++)
        REQUIRE((trunks[i] = trunk_create(link, conns[i], acceptor, (struct message_sink){0})) !=
                NULL);
    play(link->loop, conns, input, mode);
    engines_detach(&engines);
    for (int i = 0; i < PEERS; i++) {
        trunk_destroy(trunks[i]);
        conns[i] = NULL;
    }
}

static void count_done(struct segment *segment)
{
    ++*(int *)segment->owner;
}

/* True if a sum in every wire format has had its answer. */
static bool await_sums(const struct roster *roster, const struct conn_params *link,
                       struct conn **conns, struct input input, uint8_t mode)
{
    struct lane *lane;
    struct error error;
    REQUIRE(lane_create(&(struct lane_params){roster, 0, link->loop, .faults = link->faults}, &lane,
                        &error) == STATUS_OK);
    REQUIRE(lane_connect(lane, roster, conns, 0, &error) == STATUS_OK);

    int done = 0;
    struct segment segments[WIRE_COUNT];
    for (int wire = 0; wire < WIRE_COUNT; wire++) {
        void *values = calloc(COUNT, sizeof(float));
        segments[wire] = (struct segment){
            .description.wire = wire & 0xf,
            .count = COUNT,
            .divisor = 1,
            .source = EVERYONE,
            .target = EVERYONE,
            .input = values,
            .output = values,
            .done = count_done,
            .owner = &done,
        };
        lane_append(lane, &segments[wire]);
    }
    loop_step(link->loop);
    play(link->loop, conns, input, mode);
    loop_clear(link->loop);
    lane_disconnect(lane);
    lane_destroy(lane);
    for (int wire = 0; wire < WIRE_COUNT; wire++)
        free(segments[wire].output);
    REQUIRE(done <= WIRE_COUNT);
    return done == WIRE_COUNT;
}

bool fuzz(struct input input)
{
    static struct loop *loop;
    struct error error;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);

    struct node nodes[PEERS] = {{.rate = 1, .chunk_bytes = CHUNK},
                                {.rate = 1, .chunk_bytes = CHUNK}};
    struct reducer reducers[PEERS] = {{0, 1}, {1, 1}};
    const struct roster roster = {
        .epoch = 1,
        .machine_count = PEERS,
        .local_size = 1,
        .geometry = {.window_bytes = WINDOW, .chunk_bytes = CHUNK, .lanes_per_order = 1},
        .window_bytes = WINDOW,
        .nodes = nodes,
        .reducer_count = PEERS,
        .reducers = reducers,
        .total_weight = PEERS,
        .least_relay_rate = PEERS,
    };
    bool has_failed = false;
    const struct conn_params params = {
        loop,   {note_fault, &has_failed},        "self",
        "peer", roster_ring_bytes(&roster, 0, 0), .chunk_bytes = CHUNK};
    struct conn *conns[PEERS];
    for (int i = 0; i < PEERS; i++)
        REQUIRE(tcp_create(&params, NO_SOCKET, &conns[i], &error) == STATUS_OK);

    uint8_t mode = take_byte(&input);
    bool is_done = true;
    if (mode & INTO_LANE)
        is_done = await_sums(&roster, &params, conns, input, mode);
    else if (mode & INTO_TRUNKS)
        serve_groups(&roster, &params, conns, input, mode);
    else
        serve(&params, conns, input, mode);
    for (int i = 0; i < PEERS && conns[i]; i++)
        conns[i]->ops->destroy(conns[i]);
    return is_done && !has_failed;
}
