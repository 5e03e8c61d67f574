/* The opening of data connections. The node dials one peer and awaits another, and each part of the
 * input is what is heard on one socket: the dialled one, then those that are accepted. A part
 * starts with a byte whose lowest bit gives its sender the key, and whose others cut it into
 * pieces. */
#include <errno.h>
#include <sodium.h>
#include <string.h>
#include <sys/socket.h>

#include "common/net/connector.h"
#include "common/net/socket.h"
#include "common/net/transport/tcp.h"
#include "proto/frame.h"
#include "tests/fuzz/rig/fuzz.h"

enum {
    FIRST_FD = 1 << 24, /* beyond any real one */
    MOST_PEERS = 2 * MAX_DATA_STRANGERS,
    MOST_ROUNDS = 8,
};

static struct peer {
    struct __attribute__((packed)) {
        struct hello hello;
        struct proof proof;
    } says;
    size_t size, sent, piece, received;
    bool has_key, hangs_up;
    struct watch *watch;
} peers[MOST_PEERS + 1]; /* the last stands for the listener */

static size_t peer_count, accepted_count;
static bool is_made[3]; /* by node */
static const struct peer *connecting;
static const struct key key = {{1, 2, 3}};

WRAP(int, socket_connect)(const char *address, int port)
{
    (void)address, (void)port;
    peers[0].sent = peers[0].received = 0;
    return FIRST_FD;
}

WRAP(int, accept4)(int listener, __SOCKADDR_ARG address, socklen_t *size, int flags)
{
    (void)listener, (void)address, (void)size, (void)flags;
    return accepted_count + 1 < peer_count ? FIRST_FD + (int)++accepted_count : -1;
}

WRAP(enum status, socket_listen)(const char *address, int *port, int *fd, struct error *error)
{
    (void)address, (void)error;
    *port = 1;
    *fd = FIRST_FD + MOST_PEERS;
    return STATUS_OK;
}

WRAP(enum status, loop_watch)(struct loop *loop, int fd, struct watch *watch, struct error *error)
{
    (void)loop, (void)error;
    peers[fd - FIRST_FD].watch = watch;
    return STATUS_OK;
}

WRAP(void, loop_unwatch)(struct loop *loop, int fd)
{
    (void)loop;
    peers[fd - FIRST_FD].watch = NULL;
}

WRAP(enum status, tcp_create)
(const struct conn_params *params, int fd, struct conn **conn, struct error *error)
{
    (void)params, (void)conn, (void)error;
    connecting = &peers[fd - FIRST_FD];
    return STATUS_OK;
}

WRAP(ssize_t, recv)(int fd, void *bytes, size_t room, int flags)
{
    (void)flags;
    struct peer *peer = &peers[fd - FIRST_FD];
    size_t count = min_u64(min_u64(room, peer->piece), peer->size - peer->sent);
    memcpy(bytes, (char *)&peer->says + peer->sent, count);
    peer->sent += count;
    errno = EAGAIN;
    return count > 0 || peer->hangs_up ? (ssize_t)count : -1;
}

WRAP(ssize_t, send)(int fd, const void *bytes, size_t count, int flags)
{
    (void)flags;
    struct peer *peer = &peers[fd - FIRST_FD];
    if (peer->received == 0 && peer->has_key) {
        const struct hello both[] = {peer->says.hello, *(const struct hello *)bytes};
        crypto_generichash(peer->says.proof.bytes, sizeof(struct proof), (const uint8_t *)both,
                           sizeof both, key.bytes, KEY_BYTES);
    }
    peer->received += count;

    /* A caller without the key is shown no proof. */
    REQUIRE(peer->received == sizeof(struct hello) || peer->has_key || peer == peers);
    return (ssize_t)count;
}

static void read_peer(struct peer *peer, struct input part)
{
    uint8_t manner = take_byte(&part);
    *peer = (struct peer){.has_key = manner & 1, .hangs_up = manner & 2, .piece = 1 + manner / 4};
    peer->size = min_u64(part.size, sizeof peer->says);
    memcpy(&peer->says, part.bytes, peer->size);
    peer->says.hello.version += PROTOCOL_VERSION; /* so that seeds outlast a version */
}

static void check_made(const struct route *route, struct conn *conn)
{
    (void)conn;
    const struct hello hello = connecting->says.hello;
    REQUIRE(connecting->has_key && hello.job == 7 && hello.from == route->peer.index);
    is_made[route->peer.index] = true;
}

static void check_failure(const struct route *route, struct error *error)
{
    (void)route;
    REQUIRE(!accepted(error->status, error) && error->link_fault.kind != LINK_FAULT_NONE);
}

static struct route route_to(uint32_t node)
{
    return (struct route){
        .peer.index = node, .patience = 600, .made = check_made, .failed = check_failure};
}

static bool admit(void *owner, const struct hello *hello, struct route *route)
{
    (void)owner;
    *route = route_to(2);
    return hello->from == 2;
}

bool fuzz(struct input input)
{
    static const struct settings settings = {.timeout = 600};
    static struct loop *loop;
    struct error error;
    REQUIRE(loop || loop_create(&loop, &error) == STATUS_OK);
    memset(peers, 0, sizeof peers);
    memset(is_made, 0, sizeof is_made);
    peer_count = accepted_count = 0;
    do
        read_peer(&peers[peer_count++], take_part(&input));
    while (input.size > 0 && peer_count < MOST_PEERS);

    const struct roster roster = {.job = 7, .epoch = 1, .machine_count = 3, .local_size = 1};
    const struct connector_params params = {loop, &settings, key, .admit = admit};
    struct route dial = route_to(1);
    struct connector *connector;
    REQUIRE(connector_open(&params, "", &(int){0}, &connector, &error) == STATUS_OK &&
            connector_begin_epoch(connector, &roster, 1, &error) == STATUS_OK &&
            connector_dial(connector, &dial, &error) == STATUS_OK);
    for (int round = 0; round < MOST_ROUNDS; round++) {
        for (struct peer *peer = peers; peer < peers + COUNT_OF(peers); peer++) {
            if (peer->watch)
                peer->watch->ready(peer->watch, 0);
        }
        loop_step(loop);
    }
    connector_close(connector);
    return is_made[1] && is_made[2];
}
