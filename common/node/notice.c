#include "common/node/notice.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <zmq.h>

#include "common/control/message.h"

static void deliver(const char *endpoint, const struct secret *secret, struct packed packed,
                    double patience)
{
    const int patience_ms = (int)fmin(patience * 1e3, INT_MAX);
    const uint64_t stranger = (uint64_t)getpid() << 8 | 1;
    struct channel channel = {0};
    struct error ignored;
    if (channel_open(&channel, ZMQ_DEALER, endpoint, secret, &ignored) == STATUS_OK) {
        zmq_setsockopt(channel.socket, ZMQ_LINGER, &patience_ms, sizeof patience_ms);
        zmq_setsockopt(channel.socket, ZMQ_ROUTING_ID, &stranger, sizeof stranger);
        if (zmq_connect(channel.socket, endpoint) == 0)
            zmq_send(channel.socket, packed.bytes, packed.size, ZMQ_DONTWAIT);
    }
    channel_close(&channel);
}

void notice_send_within(const struct settings *settings, enum role role, const struct error *cause,
                        double patience)
{
    if (role == ROLE_SCHEDULER || !settings->scheduler_host[0] || settings->scheduler_port <= 0)
        return;
    char host[SETTING_TEXT_SIZE] = "unknown";
    gethostname(host, sizeof host - 1);
    struct error told = *cause;
    error_prefix(&told, "a %s (host %.80s) cannot join the job: ",
                 role == ROLE_WORKER ? "worker" : "server", host);

    Gs__Fault fault = GS__FAULT__INIT;
    fault.status = told.status;
    fault.message = told.message;
    fault.attempt = settings_attempt(settings);
    fault.job_name = (char *)settings->job_name;
    char endpoint[ENDPOINT_SIZE];
    endpoint_for_tcp(endpoint, settings->scheduler_host, settings->scheduler_port);
    struct packed packed = message_pack(ENVELOPE(FAULT, fault, &fault));
    if (packed.bytes)
        deliver(endpoint, &settings->secret, packed, patience);
    free(packed.bytes);
}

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
