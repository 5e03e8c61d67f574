#include "common/net/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <linux/tcp.h>
#include <math.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/descriptors.h"
#include "common/settings/nccl_list.h"

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static bool address_format(const struct sockaddr *address, char text[ADDRESS_SIZE])
{
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return false;
    socklen_t size =
        address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    if (getnameinfo(address, size, text, ADDRESS_SIZE, NULL, 0, NI_NUMERICHOST) != 0)
        return false;
    /* An IPv6 socket may be talking IPv4. */
    static const char mapped[] = "::ffff:";
    if (starts_with(text, mapped) && strchr(text, '.'))
        memmove(text, text + strlen(mapped), strlen(text) - strlen(mapped) + 1);
    return true;
}

static bool address_parse(const char *text, int port, union address *address)
{
    *address = (union address){.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
    if (inet_pton(AF_INET6, text, &address->v6.sin6_addr) == 1)
        return true;
    address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    return inet_pton(AF_INET, text, &address->v4.sin_addr) == 1;
}

bool address_of_socket(int fd, char address[ADDRESS_SIZE])
{
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    return getsockname(fd, (struct sockaddr *)&own, &size) == 0 &&
           address_format((struct sockaddr *)&own, address);
}

bool address_of_peer(int fd, char address[ADDRESS_SIZE])
{
    struct sockaddr_storage peer = {0};
    return getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
           address_format((struct sockaddr *)&peer, address);
}

bool socket_peer_is_local(int fd)
{
    int domain = AF_UNSPEC;
    char theirs[ADDRESS_SIZE], ours[ADDRESS_SIZE];
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    return domain == AF_UNIX || (address_of_peer(fd, theirs) && address_of_socket(fd, ours) &&
                                 (address_is_loopback(theirs) || strcmp(theirs, ours) == 0));
}

int socket_take_error(int fd)
{
    int cause = 0;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    return cause;
}

int socket_own_port(int fd)
{
    union address own = {0};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) != 0 ||
        (own.any.sa_family != AF_INET && own.any.sa_family != AF_INET6))
        return -1;
    return ntohs(own.v4.sin_port);
}

enum status address_of_host(const char *host, char address[ADDRESS_SIZE], struct error *error)
{
    struct addrinfo *found = NULL;
    int failure = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (failure)
        return FAIL(error, STATUS_SETTING, "cannot resolve '%s': %s", host, gai_strerror(failure));
    const struct addrinfo *best = found;
    while (best->ai_family != AF_INET && best->ai_next)
        best = best->ai_next;
    address_format(best->ai_addr, address);
    freeaddrinfo(found);
    return STATUS_OK;
}

/* The interfaces whose address may be advertised. */
static bool is_wanted(const struct settings *settings, const struct ifaddrs *entry)
{
    if (settings->interface[0])
        return strcmp(entry->ifa_name, settings->interface) == 0;
    return (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING &&
           nccl_list_takes(settings->nccl.interfaces, entry->ifa_name, 0);
}

/* It keeps an address that a wanted interface has, and otherwise prefers the first IPv4 one. */
static enum status address_of_interface(const struct settings *settings, char address[ADDRESS_SIZE],
                                        struct error *error)
{
    struct ifaddrs *all = NULL;
    char given[ADDRESS_SIZE];
    int best = 0;
    if (getifaddrs(&all) != 0)
        return FAIL_ERRNO(error, "cannot list the network interfaces");
    snprintf(given, sizeof given, "%s", address);
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        char text[ADDRESS_SIZE];
        /* A link-local address has a scope, and means nothing to another host. */
        if (!is_wanted(settings, entry) || !address_format(entry->ifa_addr, text) ||
            strchr(text, '%'))
            continue;
        int merit = strcmp(text, given) == 0 ? 3 : 1 + (entry->ifa_addr->sa_family == AF_INET);
        if (merit > best) {
            best = merit;
            memcpy(address, text, sizeof text);
        }
    }
    freeifaddrs(all);
    if (best == 0 && settings->interface[0])
        return FAIL(error, STATUS_SETTING, "no interface '%s' with an address is here",
                    settings->interface);
    return STATUS_OK;
}

/* NCCL's list is often exported for a whole cluster, whose spare machines have other interfaces. */
enum status address_of_node(const struct settings *settings, char address[ADDRESS_SIZE],
                            struct error *error)
{
    enum status status = STATUS_OK;
    if (settings->node_host[0])
        status = address_of_host(settings->node_host, address, error);
    else if (settings->interface[0] ||
             (settings->nccl.interfaces[0] && !address_is_loopback(address)))
        status = address_of_interface(settings, address, error);
    if (status != STATUS_OK)
        error_prefix(
            error, "has a bad %s: ", settings->node_host[0] ? "DMLC_NODE_HOST" : "DMLC_INTERFACE");
    return status;
}

bool address_is_numeric(const char *host)
{
    union address address;
    return address_parse(host, 0, &address);
}

bool address_is_loopback(const char *address)
{
    return starts_with(address, "127.") || strcmp(address, "::1") == 0;
}

bool host_is_shared_name(const char *host)
{
    return !address_is_numeric(host) && strcmp(host, "localhost") != 0;
}

const char *wildcard_like(const char *address)
{
    return strchr(address, ':') ? "::" : "0.0.0.0";
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

bool socket_try_congestion(int fd, const char *name)
{
    return setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0;
}

/* The lane's window already keeps the queues short. BBR paces each connection at the rate that it
 * has seen, which is only the connection's share, so a lane cannot catch up after a delay. It must
 * go before the connection is made: one that began with it keeps a timer for each packet. */
static void avoid_bbr(int fd)
{
    char current[32] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, current, &(socklen_t){sizeof current - 1});
    if (starts_with(current, "bbr") && !socket_try_congestion(fd, "cubic"))
        socket_try_congestion(fd, "reno"); /* which needs no privilege */
}

static int open_socket(const char *text, int port, union address *address)
{
    if (!address_parse(text, port, address)) {
        errno = EINVAL;
        return -1;
    }
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        avoid_bbr(fd);
    return descriptor_mark_private(fd);
}

static int close_keeping_errno(int fd)
{
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static int listen_at(const char *text, int *port)
{
    union address address;
    int fd = open_socket(text, *port, &address);
    if (fd < 0)
        return -1;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(fd, &address.any, sizeof address) != 0 || listen(fd, SOMAXCONN) != 0)
        return close_keeping_errno(fd);
    *port = socket_own_port(fd);
    return fd;
}

enum status socket_listen(const char *address, int *port, int *fd, struct error *error)
{
    *fd = listen_at(address, port);
    if (*fd < 0 && errno == EADDRNOTAVAIL)
        *fd = listen_at(wildcard_like(address), port);
    if (*fd < 0)
        return FAIL_ERRNO(error, "cannot listen on %s port %d", address, *port);
    return STATUS_OK;
}

bool address_is_vacant(const char *host, int port)
{
    char text[ADDRESS_SIZE];
    union address address;
    struct error ignored;
    int fd = address_of_host(host, text, &ignored) ? -1 : open_socket(text, port, &address);
    if (fd < 0)
        return false;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    bool is_vacant = bind(fd, &address.any, sizeof address) == 0;
    close(fd);
    return is_vacant;
}

/* Connecting a datagram socket only looks the route up. */
bool address_towards(const char *remote, char address[ADDRESS_SIZE])
{
    union address target;
    int fd = address_parse(remote, 1, &target)
                 ? socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)
                 : -1;
    if (fd < 0)
        return false;
    bool has_route = connect(fd, &target.any, sizeof target) == 0 && address_of_socket(fd, address);
    close(fd);
    return has_route;
}

int socket_connect(const char *address, int port)
{
    union address target;
    int fd = open_socket(address, port, &target);
    if (fd >= 0 && connect(fd, &target.any, sizeof target) != 0 && errno != EINPROGRESS)
        return close_keeping_errno(fd);
    return fd;
}

void socket_tune(int fd, double timeout)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)fmin(timeout * 1e3, 2e9));
}

double socket_round_trip(int fd)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_min_rtt == UINT32_MAX ? 0 : info.tcpi_min_rtt * 1e-6;
}

enum status socket_set_congestion(int fd, const char *name, struct error *error)
{
    if (name[0] && !socket_try_congestion(fd, name))
        return FAIL_ERRNO(error, "cannot use GRADSUM_TCP_CONGESTION=%s", name);
    return STATUS_OK;
}
