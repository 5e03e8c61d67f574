/* A peer by shared memory. It takes a byte for each letter in our mailbox, as `enum letter` says.
 */
#include "common/net/transport/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/fuzz/targets/offers/peer.h"

enum letter {
    DESCRIPTORS = 3, /* a mask: how many it has, of a ring and a doorbell */
    HAS_SECRET = 4,
    SHORT_RING = 8,
};

static struct {
    struct input *input;
    const struct attempt *attempt;
    struct shm_offer ours, peers;
    int our_doorbell, its_ring;
    int sent[2], sent_count; /* the latest letter's */
    bool is_proved;
} shm;

WRAP(int, socket)(int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    return eventfd(0, EFD_CLOEXEC);
}

WRAP(int, bind)(int fd, __CONST_SOCKADDR_ARG address, socklen_t size)
{
    (void)fd, (void)address, (void)size;
    return 0;
}

WRAP(int, getsockname)(int fd, __SOCKADDR_ARG address, socklen_t *size)
{
    (void)fd, (void)address, (void)size;
    return 0;
}

/* Whatever the offer says, our ring goes to an abstract name, and never to a path. */
WRAP(ssize_t, sendmsg)(int fd, const struct msghdr *message, int flags)
{
    (void)fd, (void)flags;
    const struct sockaddr_un *address = message->msg_name;
    REQUIRE(message->msg_namelen <= sizeof *address && address->sun_path[0] == '\0');
    REQUIRE(memcmp(message->msg_iov->iov_base, shm.peers.secret, sizeof shm.peers.secret) == 0);
    shm.our_doorbell = ((const int *)CMSG_DATA((struct cmsghdr *)message->msg_control))[1];
    return sizeof shm.peers.secret;
}

static size_t reach(const struct channel *channel)
{
    return channel_ring_room(channel) + sizeof(uint64_t);
}

/* We ask for another letter only once we have closed what came with the last. */
WRAP(ssize_t, recvmsg)(int fd, struct msghdr *message, int flags)
{
    (void)fd, (void)flags;
    while (shm.sent_count > 0)
        REQUIRE(fcntl(shm.sent[--shm.sent_count], F_GETFD) < 0);
    errno = EAGAIN;
    if (shm.input->size == 0)
        return -1;
    uint8_t letter = take_byte(shm.input);
    const struct channel *channel = CONTAINER_OF(shm.attempt->conn, struct channel, conn);
    REQUIRE(ftruncate(shm.its_ring, letter & SHORT_RING ? 0 : (off_t)reach(channel)) == 0);
    for (int count = (int)min_u64(letter & DESCRIPTORS, 2); shm.sent_count < count;
         shm.sent_count++)
        shm.sent[shm.sent_count] = shm.sent_count ? eventfd(0, EFD_CLOEXEC) : dup(shm.its_ring);
    if (shm.sent_count > 0) {
        struct cmsghdr *header = message->msg_control;
        *header = (struct cmsghdr){CMSG_LEN(shm.sent_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(header), shm.sent, shm.sent_count * sizeof(int));
    }
    shm.is_proved = letter & HAS_SECRET;
    if (shm.is_proved)
        memcpy(message->msg_iov->iov_base, shm.ours.secret, sizeof shm.ours.secret);
    return sizeof shm.ours.secret;
}

static void begin(struct attempt *attempt, struct input *input)
{
    attempt->route.transport = &shm_transport;
    shm = (__typeof__(shm)){input, attempt, .its_ring = memfd_create("peer", MFD_CLOEXEC)};
}

static void swap(const union offer *ours, const union offer *peers)
{
    shm.ours = ours->shm;
    shm.peers = peers->shm;
}

static void announce(struct channel *channel, uint32_t rise)
{
    *(uint64_t *)(channel->ring.bytes + channel_ring_room(channel)) += rise;
    eventfd_write(shm.our_doorbell, 1);
}

static void receive(const struct channel *channel, uint64_t bytes)
{
    uint64_t count;
    REQUIRE(shm.is_proved && shm.sent_count == 2);
    REQUIRE(pread(shm.its_ring, &count, sizeof count, (off_t)channel_ring_room(channel)) > 0);
    REQUIRE(count == bytes);
}

static void end(void)
{
    close(shm.its_ring);
}

const struct peer shm_peer = {begin, swap, reach, announce, receive, end};
