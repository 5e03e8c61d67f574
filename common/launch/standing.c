#include "common/launch/standing.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int open_datagram(const char *machine_key, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "gradsum-assembled-%.80s",
             machine_key);
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

int standing_watch_open(const char *machine_key)
{
    struct sockaddr_un address;
    int fd = open_datagram(machine_key, &address);
    if (fd < 0 || (setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
                   bind(fd, (struct sockaddr *)&address, sizeof address) == 0))
        return fd;
    close(fd);
    return -1;
}

/* Any user of the host can see the socket's name. */
bool standing_watch_read(int watch, enum standing *standing)
{
    for (;;) {
        uint8_t byte = 0;
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))] = {0};
        struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        if (recvmsg(watch, &message, 0) < 0)
            return false;
        struct ucred sender;
        memcpy(&sender, CMSG_DATA((struct cmsghdr *)control), sizeof sender);
        if ((sender.uid == getuid() || sender.uid == 0) && byte > STANDING_OUTSIDE &&
            byte <= STANDING_FINISHED) {
            *standing = (enum standing)byte;
            return true;
        }
    }
}

void standing_announce(const char *machine_key, enum standing standing)
{
    struct sockaddr_un address;
    int fd = machine_key[0] ? open_datagram(machine_key, &address) : -1;
    if (fd < 0)
        return;
    sendto(fd, &(uint8_t){(uint8_t)standing}, 1, 0, (struct sockaddr *)&address, sizeof address);
    close(fd);
}
