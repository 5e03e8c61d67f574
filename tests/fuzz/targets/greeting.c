/* The opening of data connections. The node dials one peer and awaits another, and each part of the
 * input is what is heard on one socket: the dialled one, then those that are accepted. A part
 * starts with a byte whose lowest bit gives its sender the key, and whose others cut it into
 * pieces. */
#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <string.h>
#include <sys/socket.h>

#include "common/net/socket.h"
#include "common/net/wiring.h"
#include "proto/frame.h"
#include "tests/fuzz/rig/fuzz.h"

enum {
    FIRST_FD = 1 << 24, /* beyond any real one */
    MOST_PEERS = 2 * MAX_DATA_STRANGERS,
    MOST_POLLS = 200,
};

static struct peer {
    struct __attribute__((packed)) {
        struct hello hello;
        struct proof proof;
    } says;
    size_t size, sent, piece, received;
    bool has_key, hangs_up;
} peers[MOST_PEERS];

static size_t peer_count, accepted_count, poll_count;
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

/* WRAP would copy glibc's claim that poll() only writes its array. */
int __wrap_poll(struct pollfd *polled, nfds_t count, int milliseconds);
int __wrap_poll(struct pollfd *polled, nfds_t count, int milliseconds)
{
    (void)milliseconds;
    poll_count++;
    for (nfds_t i = 0; i < count; i++)
        polled[i].revents = (short)(polled[i].fd < 0 ? 0 : polled[i].events);
    return 1;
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

static enum status end_when_all_is_said(void *owner, struct error *error)
{
    (void)owner;
    return poll_count < MOST_POLLS ? STATUS_OK : FAIL(error, STATUS_TIMEOUT, "all is said");
}

bool fuzz(struct input input)
{
    peer_count = accepted_count = poll_count = 0;
    do
        read_peer(&peers[peer_count++], take_part(&input));
    while (input.size > 0 && peer_count < MOST_PEERS);

    struct node nodes[3] = {0};
    const struct roster roster = {.job = 7, .epoch = 1, .node_count = 3, .nodes = nodes};
    struct wire wires[] = {{.peer = 1, .outbound = true, .fd = -1}, {.peer = 2, .fd = -1}};
    const struct wiring_params params = {&roster, .key = key, .timeout = 600,
                                         .interrupt = {end_when_all_is_said, NULL}};
    struct error error;
    bool is_wired = accepted(wiring_run(&params, wires, COUNT_OF(wires), &error), &error);
    for (size_t i = 0; is_wired && i < COUNT_OF(wires); i++) {
        const struct peer *peer = &peers[wires[i].fd - FIRST_FD];
        REQUIRE(peer->has_key && peer->says.hello.job == roster.job &&
                peer->says.hello.from == wires[i].peer);
    }
    return is_wired;
}
