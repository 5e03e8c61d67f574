#include "worker/lib/order/local.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/fifo.h"
#include "common/settings/settings.h"

enum {
    MESSAGES_PER_PACKET = 128,
    RETRY_MS = 2,
};

struct sibling {
    struct local *local;
    int fd;
    char label[LABEL_SIZE];
    bool lost;
    struct watch watch;
    struct task flush;
    struct fifo outbox;
};

struct local {
    struct local_params params;
    uint32_t rank, size;
    uint64_t first_id;            /* of local rank 0's node */
    char first_label[LABEL_SIZE]; /* for the meeting, which is not on the loop */
    double deadline;
    int memory_fd;
    struct sibling siblings[MAX_LOCAL_SIZE]; /* by local rank; fd is -1 where there is no socket */
};

static const char *own_label(const struct local *local)
{
    return local->siblings[local->rank].label;
}

static void lose(struct sibling *sibling)
{
    if (!sibling->lost)
        FAULT(sibling->local->params.faults, STATUS_PEER,
              "%s was lost: %s saw its local connection close", sibling->label,
              own_label(sibling->local));
    sibling->lost = true;
}

static void flush(struct task *task)
{
    struct sibling *sibling = CONTAINER_OF(task, struct sibling, flush);
    while (sibling->outbox.count > 0 && !sibling->lost) {
        struct local_message messages[MESSAGES_PER_PACKET];
        size_t count = min_u64(sibling->outbox.count, MESSAGES_PER_PACKET);
        for (size_t i = 0; i < count; i++)
            messages[i] = *(struct local_message *)fifo_at(&sibling->outbox, i);
        if (send(sibling->fd, messages, count * sizeof *messages, MSG_NOSIGNAL) < 0) {
            if (errno != EAGAIN)
                lose(sibling);
            return;
        }
        while (count--)
            fifo_pop(&sibling->outbox);
    }
}

static bool suits_order(const struct description *description, enum order order)
{
    bool is_named = description->collective == COLLECTIVE_PUSH_PULL;
    return description->collective <= COLLECTIVE_BARRIER &&
           description->dtype < DTYPE_PUBLIC_COUNT &&
           reduction_suits(description->reduction, description->dtype) &&
           description->memory < MEMORY_COUNT &&
           wire_suits(description->wire, description->dtype, description->reduction) &&
           is_named == (order == ORDER_PRIORITY) && description->count <= INT64_MAX;
}

/* Nearly every field will serve as an index. */
static bool is_well_formed(const struct local_message *message)
{
    bool describes = message->type == LOCAL_READY ||
                     (message->type == LOCAL_COMMAND && message->phase == PHASE_ENTER);
    return message->type <= LOCAL_RUN_AHEAD && message->description.subject < MAX_TENSORS &&
           message->order < ORDER_COUNT && message->phase < PHASE_COUNT &&
           (!describes || suits_order(&message->description, message->order));
}

static void enqueue(struct sibling *sibling, const struct local_message *message)
{
    const struct local_params *params = &sibling->local->params;
    if (sibling->lost)
        return;
    struct local_message *queued = fifo_push(&sibling->outbox);
    sibling->lost = !queued;
    if (queued)
        *queued = *message;
    else
        FAULT(params->faults, STATUS_MEMORY, "%s ran out of memory", own_label(sibling->local));
    loop_post(params->loop, &sibling->flush);
}

static void deliver(const struct local *local, const struct local_message *message)
{
    local->params.arrivals.deliver(local->params.arrivals.owner, message);
}

void local_send(struct local *local, const struct local_message *message)
{
    if (local->rank > 0) {
        enqueue(&local->siblings[0], message);
        return;
    }
    for (uint32_t rank = 1; rank < local->size; rank++) {
        if (message->to >> rank & 1)
            enqueue(&local->siblings[rank], message);
    }
    if (message->to & 1)
        deliver(local, message);
}

static void hear(struct sibling *sibling, const struct local_message *message)
{
    struct local *local = sibling->local;
    sibling->lost = !is_well_formed(message);
    if (sibling->lost)
        FAULT(local->params.faults, STATUS_PEER,
              "%s sent a malformed message to %s; do both run the same release?", sibling->label,
              own_label(local));
    else if (local->rank == 0)
        local_send(local, message);
    else
        deliver(local, message);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct sibling *sibling = CONTAINER_OF(watch, struct sibling, watch);
    while (events != EPOLLOUT && !sibling->lost) {
        struct local_message messages[MESSAGES_PER_PACKET];
        ssize_t got = recv(sibling->fd, messages, sizeof messages, 0);
        if (got < 0 && errno == EAGAIN)
            break;
        if (got <= 0)
            lose(sibling);
        for (ssize_t i = 0; i < got / (ssize_t)sizeof *messages && !sibling->lost; i++)
            hear(sibling, &messages[i]);
    }
    flush(&sibling->flush);
}

static struct sockaddr_un meeting_place(const struct local *local)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "gradsum-%016" PRIx64,
             local->first_id);
    return address;
}

static bool is_same_user(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/* Waits for input on `fd`, or briefly if it is -1. */
static enum status await(const struct local *local, int fd, struct error *error)
{
    struct pollfd polled = {.fd = fd, .events = POLLIN};
    do {
        TRY(interrupt_check(local->params.interrupt, error));
        if (clock_now() > local->deadline)
            return FAIL(
                error, STATUS_SETTING,
                "did not meet the other processes of its machine within %g s; they must run "
                "on one host, as one user and in one network namespace",
                local->params.timeout);
    } while (poll(&polled, 1, fd < 0 ? RETRY_MS : (int)(INTERRUPT_PERIOD * 1e3)) <= 0 && fd >= 0);
    return STATUS_OK;
}

/* A one-byte message with a descriptor attached. */
struct parcel {
    char byte;
    struct iovec vector;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
};

static struct cmsghdr *parcel_init(struct parcel *parcel)
{
    *parcel = (struct parcel){.vector = {&parcel->byte, 1}};
    parcel->message = (struct msghdr){
        .msg_iov = &parcel->vector,
        .msg_iovlen = 1,
        .msg_control = parcel->control,
        .msg_controllen = sizeof parcel->control,
    };
    return (struct cmsghdr *)parcel->control;
}

/* Anything that is not a missing local rank is dropped. */
static enum status greet(struct local *local, int fd, int memory_fd, uint32_t *met,
                         struct error *error)
{
    uint8_t rank = 0;
    struct parcel parcel;
    struct cmsghdr *header = parcel_init(&parcel);
    *header = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &memory_fd, sizeof memory_fd);

    bool trusted = is_same_user(fd);
    enum status status = trusted ? await(local, fd, error) : STATUS_OK;
    if (status == STATUS_OK && trusted && recv(fd, &rank, 1, 0) == 1 && rank > 0 &&
        rank < local->size && local->siblings[rank].fd < 0 &&
        sendmsg(fd, &parcel.message, MSG_NOSIGNAL) == 1) {
        local->siblings[rank].fd = fd;
        ++*met;
    } else {
        close(fd);
    }
    return status;
}

static enum status host(struct local *local, int listener, int *memory_fd, struct error *error)
{
    struct sockaddr_un address = meeting_place(local);
    *memory_fd = memfd_create("gradsum", MFD_CLOEXEC);
    if (*memory_fd < 0)
        return FAIL_ERRNO(error, "cannot make shared memory");
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        listen(listener, MAX_LOCAL_SIZE) != 0)
        return FAIL_ERRNO(error, "cannot listen for its machine's other processes");

    for (uint32_t met = 1; met < local->size;) {
        TRY(await(local, listener, error));
        int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (descriptor_mark_private(fd) >= 0)
            TRY(greet(local, fd, *memory_fd, &met, error));
    }
    return STATUS_OK;
}

static enum status visit(struct local *local, int fd, int *memory_fd, struct error *error)
{
    struct sockaddr_un address = meeting_place(local);
    while (connect(fd, (struct sockaddr *)&address, sizeof address) != 0)
        TRY(await(local, -1, error));

    uint8_t rank = (uint8_t)local->rank;
    struct parcel parcel;
    struct cmsghdr *header = parcel_init(&parcel);
    if (is_same_user(fd) && send(fd, &rank, 1, MSG_NOSIGNAL) == 1) {
        TRY(await(local, fd, error));
        if (recvmsg(fd, &parcel.message, MSG_CMSG_CLOEXEC) == 1 &&
            header->cmsg_type == SCM_RIGHTS) {
            memcpy(memory_fd, CMSG_DATA(header), sizeof *memory_fd);
            return STATUS_OK;
        }
    }
    return FAIL(error, STATUS_PEER,
                "got no shared memory from %s, which has ended or is another user's",
                local->first_label);
}

enum status local_meet(struct local *local, struct error *error)
{
    int *memory_fd = &local->memory_fd;
    TRY(descriptors_reserve(local->size, error));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor_mark_private(fd) < 0)
        return FAIL_ERRNO(error, "cannot make a local socket");
    if (local->rank > 0) {
        local->siblings[0].fd = fd;
        return visit(local, fd, memory_fd, error);
    }
    enum status status = host(local, fd, memory_fd, error);
    close(fd);
    return status;
}

enum status local_attach(struct local *local, struct error *error)
{
    for (uint32_t rank = 0; rank < local->size; rank++) {
        struct sibling *sibling = &local->siblings[rank];
        if (sibling->fd >= 0)
            TRY(loop_watch(local->params.loop, sibling->fd, &sibling->watch, error));
    }
    return STATUS_OK;
}

void local_relabel(struct local *local, const struct roster *roster)
{
    for (uint32_t rank = 0; rank < local->size; rank++)
        memcpy(local->siblings[rank].label, roster->nodes[roster->self - local->rank + rank].label,
               LABEL_SIZE);
}

enum status local_create(const struct local_params *params, const struct roster *roster,
                         struct local **created, struct error *error)
{
    struct local *local = *created = calloc(1, sizeof *local);
    if (!local)
        return FAIL_MEMORY(error, "the local stage");
    assert(roster->local_size > 1);
    local->params = *params;
    local->rank = roster_own_local_rank(roster);
    local->size = roster->local_size;
    local->first_id = roster->nodes[roster->self - local->rank].id;
    local->memory_fd = -1;
    local->deadline = clock_now() + params->timeout;
    for (uint32_t rank = 0; rank < local->size; rank++) {
        local->siblings[rank] = (struct sibling){
            .local = local,
            .fd = -1,
            .watch.ready = socket_ready,
            .flush.run = flush,
            .outbox = FIFO_OF(struct local_message),
        };
    }
    local_relabel(local, roster);
    memcpy(local->first_label, local->siblings[0].label, LABEL_SIZE);
    return STATUS_OK;
}

/* Unlike ftruncate(), fallocate() never shrinks the file, so processes need not take turns. */
enum status local_map(const struct local *local, uint64_t offset, size_t bytes, char **memory,
                      struct error *error)
{
    void *mapped = MAP_FAILED;
    if (fallocate(local->memory_fd, 0, (off_t)(offset + bytes - 1), 1) == 0)
        mapped =
            mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, local->memory_fd, (off_t)offset);
    if (mapped == MAP_FAILED)
        return FAIL_ERRNO(error, "cannot map %zu bytes of shared memory", bytes);
    madvise(mapped, bytes, MADV_DONTFORK);
    *memory = mapped;
    return STATUS_OK;
}

void local_unmap(char *memory, size_t bytes, bool is_spent)
{
    if (memory && is_spent)
        madvise(memory, bytes, MADV_REMOVE);
    if (memory)
        munmap(memory, bytes);
}

void local_close(struct local *local)
{
    if (!local)
        return;
    for (uint32_t rank = 0; rank < local->size; rank++) {
        if (local->siblings[rank].fd >= 0)
            close(local->siblings[rank].fd);
        fifo_free(&local->siblings[rank].outbox);
    }
    if (local->memory_fd >= 0)
        close(local->memory_fd);
    free(local);
}
