#include "common/net/transport/shm.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/net/transport/channel.h"

/* The peer starts on this much while the rest of a window is still being copied. */
#define ANNOUNCE_BYTES (64 * KIB)

enum descriptor {
    RING,
    DOORBELL,
    DESCRIPTOR_COUNT,
};

struct shm {
    struct channel channel;
    struct shm_offer offer;
    int mailbox;
    int own[DESCRIPTOR_COUNT];
    struct watch doorbell;
    uint64_t admitted_bytes;

    int peers[DESCRIPTOR_COUNT];
    char *peers_ring;
    size_t next; /* where the next frame goes in it */
    uint64_t written_bytes;
    size_t unannounced_bytes;
    struct task announce;
};

static struct shm *shm_of(struct conn *conn)
{
    return CONTAINER_OF(conn, struct shm, channel.conn);
}

static size_t mapped_bytes(const struct shm *shm)
{
    return channel_ring_room(&shm->channel) + sizeof(uint64_t);
}

static _Atomic uint64_t *byte_count(const struct shm *shm, char *ring)
{
    return (_Atomic uint64_t *)(ring + channel_ring_room(&shm->channel));
}

static void announce(struct task *task)
{
    struct shm *shm = CONTAINER_OF(task, struct shm, announce);
    if (shm->unannounced_bytes == 0)
        return;
    shm->unannounced_bytes = 0;
    /* Whoever reads the count must see the frames. */
    atomic_store_explicit(byte_count(shm, shm->peers_ring), shm->written_bytes,
                          memory_order_release);
    eventfd_write(shm->peers[DOORBELL], 1);
}

static void shm_send(struct conn *conn, const struct frame *frame, const void *payload)
{
    struct shm *shm = shm_of(conn);
    if (!channel_may_send(&shm->channel, frame))
        return;
    char *place = memcpy(shm->peers_ring + shm->next, frame, sizeof *frame);
    if (frame_payload_bytes(frame) > 0)
        memcpy(place + sizeof *frame, payload, frame->bytes);
    shm->next = ring_after(&shm->channel.ring, shm->next, frame);
    shm->written_bytes += frame_wire_bytes(frame);
    shm->unannounced_bytes += frame_wire_bytes(frame);
    if (shm->unannounced_bytes >= ANNOUNCE_BYTES)
        announce(&shm->announce);
    else
        loop_post(shm->channel.params.loop, &shm->announce);
}

/* Every write to the doorbell is an edge, so it never has to be read. */
static void doorbell_rang(struct watch *watch, uint32_t events)
{
    (void)events;
    struct shm *shm = CONTAINER_OF(watch, struct shm, doorbell);
    uint64_t count =
        atomic_load_explicit(byte_count(shm, shm->channel.ring.bytes), memory_order_acquire);
    if (count - shm->admitted_bytes > shm->channel.ring.size)
        channel_break(&shm->channel, "overrun the window");
    while (shm->admitted_bytes < count && !shm->channel.conn.is_broken)
        shm->admitted_bytes += channel_admit(&shm->channel);
}

static void drop(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void shm_destroy(struct conn *conn)
{
    struct shm *shm = shm_of(conn);
    loop_unwatch(shm->channel.params.loop, shm->own[DOORBELL]);
    for (int i = 0; i < DESCRIPTOR_COUNT; i++) {
        drop(&shm->own[i]);
        drop(&shm->peers[i]);
    }
    drop(&shm->mailbox);
    channel_release(&shm->channel, &shm->announce);
    if (shm->channel.ring.bytes)
        munmap(shm->channel.ring.bytes, mapped_bytes(shm));
    if (shm->peers_ring)
        munmap(shm->peers_ring, mapped_bytes(shm));
    free(shm);
}

static const struct conn_ops shm_ops = {
    .send = shm_send,
    .peek = channel_peek,
    .consume = channel_consume,
    .destroy = shm_destroy,
};

static enum status map_ring(const struct shm *shm, int fd, char **ring, struct error *error)
{
    void *memory = mmap(NULL, mapped_bytes(shm), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return FAIL_ERRNO(error, "cannot map %zu bytes of shared memory", mapped_bytes(shm));
    madvise(memory, mapped_bytes(shm), MADV_DONTFORK);
    *ring = memory;
    return STATUS_OK;
}

/* Binding to no name makes the kernel choose a short abstract one. */
static enum status open_mailbox(struct shm *shm, struct error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct shm_offer *offer = &shm->offer;
    shm->mailbox = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (shm->mailbox < 0 ||
        bind(shm->mailbox, (struct sockaddr *)&address, sizeof address.sun_family) != 0 ||
        getsockname(shm->mailbox, (struct sockaddr *)&address, &(socklen_t){sizeof address}) != 0 ||
        getrandom(offer->secret, sizeof offer->secret, 0) != sizeof offer->secret)
        return FAIL_ERRNO(error, "cannot make a local socket");
    memcpy(offer->mailbox, address.sun_path + 1, sizeof offer->mailbox);
    return STATUS_OK;
}

static enum status shm_begin(const struct conn_params *params, int fd, struct conn **conn,
                             union offer *own, struct error *error)
{
    struct shm *shm = malloc(sizeof *shm);
    if (!shm)
        return FAIL_MEMORY(error, "a connection");
    *shm = (struct shm){
        .channel = channel_make(&shm_ops, params, fd),
        .mailbox = -1,
        .own = {memfd_create("gradsum-ring", MFD_CLOEXEC), eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)},
        .doorbell.ready = doorbell_rang,
        .peers = {-1, -1},
        .announce.run = announce,
    };
    *conn = &shm->channel.conn;
    (*conn)->route = "shared memory";
    if (shm->own[RING] < 0 || shm->own[DOORBELL] < 0 ||
        ftruncate(shm->own[RING], (off_t)mapped_bytes(shm)) != 0)
        return FAIL_ERRNO(error, "cannot make %zu bytes of shared memory", mapped_bytes(shm));
    TRY(map_ring(shm, shm->own[RING], &shm->channel.ring.bytes, error));
    TRY(open_mailbox(shm, error));
    own->shm = shm->offer;
    return loop_watch(params->loop, shm->own[DOORBELL], &shm->doorbell, error);
}

static enum status fail_to_share(const struct shm *shm, struct error *error)
{
    return FAIL_ERRNO(error, "cannot share memory with %s (BYTEPS_ENABLE_IPC=0 does without)",
                      shm->channel.params.peer);
}

/* A secret, with a ring's descriptors attached. */
struct letter {
    uint8_t secret[sizeof(((struct shm_offer *)0)->secret)];
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int[DESCRIPTOR_COUNT]))];
};

static struct msghdr envelope_for(struct letter *letter)
{
    *letter = (struct letter){.vector = {letter->secret, sizeof letter->secret}};
    return (struct msghdr){NULL, 0, &letter->vector, 1, letter->control, sizeof letter->control, 0};
}

static enum status shm_accept(struct conn *conn, const union offer *peers, struct error *error)
{
    struct shm *shm = shm_of(conn);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(peers->shm.mailbox, sizeof peers->shm.mailbox);
    memcpy(address.sun_path + 1, peers->shm.mailbox, length);

    struct letter letter;
    struct msghdr message = envelope_for(&letter);
    message.msg_name = &address;
    message.msg_namelen = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    memcpy(letter.secret, peers->shm.secret, sizeof letter.secret);
    struct cmsghdr *header = (struct cmsghdr *)letter.control;
    *header = (struct cmsghdr){CMSG_LEN(sizeof shm->own), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), shm->own, sizeof shm->own);
    if (sendmsg(shm->mailbox, &message, MSG_NOSIGNAL) < 0)
        return fail_to_share(shm, error);
    drop(&shm->own[RING]);
    return STATUS_OK;
}

/* The peer's letter is in the mailbox by now. Any other is thrown away. */
static enum status take_letter(struct shm *shm, struct error *error)
{
    for (;;) {
        struct letter letter;
        struct msghdr message = envelope_for(&letter);
        if (recvmsg(shm->mailbox, &message, MSG_CMSG_CLOEXEC) < 0)
            return fail_to_share(shm, error);
        const struct cmsghdr *header = (struct cmsghdr *)letter.control;
        if (header->cmsg_type == SCM_RIGHTS)
            memcpy(shm->peers, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
        if (shm->peers[DOORBELL] >= 0 &&
            memcmp(letter.secret, shm->offer.secret, sizeof letter.secret) == 0)
            return STATUS_OK;
        drop(&shm->peers[RING]);
        drop(&shm->peers[DOORBELL]);
    }
}

static enum status shm_finish(struct conn *conn, struct error *error)
{
    struct shm *shm = shm_of(conn);
    TRY(take_letter(shm, error));
    /* A write past the end of a smaller one would bring SIGBUS. */
    struct stat ring;
    if (fstat(shm->peers[RING], &ring) != 0 || (size_t)ring.st_size < mapped_bytes(shm))
        return FAIL(error, STATUS_PEER, "was offered too little shared memory by %s", conn->peer);
    TRY(map_ring(shm, shm->peers[RING], &shm->peers_ring, error));
    drop(&shm->peers[RING]);
    drop(&shm->mailbox);
    return channel_watch_peer(&shm->channel, error);
}

const struct transport shm_transport = {shm_begin, shm_accept, shm_finish};
