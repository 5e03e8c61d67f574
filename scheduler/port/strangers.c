#include "scheduler/port/strangers.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/descriptors.h"
#include "common/net/socket.h"
#include "proto/quotas.h"

/* ZeroMQ's thread may close a descriptor at any time, and then its number is used again. So the
 * socket is known by its inode. */
struct stranger {
    int fd;
    ino_t inode;
    double deadline;
};

/* 0 unless it is a socket on the port. */
static ino_t identify(const struct strangers *strangers, int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && socket_own_port(fd) == strangers->port ? file.st_ino : 0;
}

static void remove_some(struct strangers *strangers, size_t first, size_t count)
{
    strangers->count -= count;
    memmove(&strangers->list[first], &strangers->list[first + count],
            (strangers->count - first) * sizeof *strangers->list);
}

void strangers_forget(struct strangers *strangers, int fd)
{
    for (size_t i = strangers->count; i-- > 0;) {
        if (strangers->list[i].fd == fd)
            remove_some(strangers, i, 1);
    }
}

void strangers_add(struct strangers *strangers, int fd, double now)
{
    struct stranger stranger = {fd, identify(strangers, fd), now + STRANGER_SECONDS};
    if (!stranger.inode)
        return;
    descriptor_mark_private(fd);
    if (strangers->count == strangers->capacity) {
        size_t capacity = 2 * strangers->capacity + MAX_STRANGERS;
        struct stranger *list = realloc(strangers->list, capacity * sizeof *list);
        if (!list)
            return;
        strangers->list = list;
        strangers->capacity = capacity;
    }
    strangers->list[strangers->count++] = stranger;
}

/* ZeroMQ then sees the connection end, and closes it. */
static void hang_up(const struct strangers *strangers, const struct stranger *stranger)
{
    int copy = fcntl(stranger->fd, F_DUPFD_CLOEXEC, 0);
    int fd = copy >= 0 ? copy : stranger->fd; /* strangers may have taken the last descriptor */
    if (identify(strangers, fd) == stranger->inode)
        shutdown(fd, SHUT_RDWR);
    if (copy >= 0)
        close(copy);
}

void strangers_evict(struct strangers *strangers, size_t room, double now)
{
    size_t evicted = 0;
    while (evicted < strangers->count &&
           (strangers->count - evicted > room || now > strangers->list[evicted].deadline))
        hang_up(strangers, &strangers->list[evicted++]);
    if (evicted > 0)
        remove_some(strangers, 0, evicted);
}

void strangers_silence(struct strangers *strangers)
{
    for (size_t i = strangers->count; i-- > 0;) {
        struct tcp_info info = {0};
        getsockopt(strangers->list[i].fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        if (info.tcpi_bytes_received <= MAX_STRANGER_BYTES)
            continue;
        hang_up(strangers, &strangers->list[i]);
        remove_some(strangers, i, 1);
    }
}

void strangers_free(struct strangers *strangers)
{
    free(strangers->list);
}
