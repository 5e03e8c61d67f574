/* Addresses and sockets. Every descriptor is non-blocking and closed on exec. */
#pragma once

#include <stdbool.h>

#include "common/settings/settings.h"
#include "proto/quotas.h"

/* The numeric address of a connected socket's own end; false if it has none. */
bool address_of_socket(int fd, char address[ADDRESS_SIZE]);

/* The same for its other end. */
bool address_of_peer(int fd, char address[ADDRESS_SIZE]);

/* The errno that a socket has met, or 0. It is reported once. */
int socket_take_error(int fd);

/* Whether the other end of a connected socket is on this host. */
bool socket_peer_is_local(int fd);

/* The port of a socket's own end, or -1 if it has none. */
int socket_own_port(int fd);

/* The numeric address of a host name. IPv4 is preferred. */
enum status address_of_host(const char *host, char address[ADDRESS_SIZE], struct error *error);

/* Replaces `address` by the one that the settings tell this node to advertise, if they name any. */
enum status address_of_node(const struct settings *settings, char address[ADDRESS_SIZE],
                            struct error *error);

/* This host's address on the route to the numeric address `remote`. Nothing is sent. */
bool address_towards(const char *remote, char address[ADDRESS_SIZE]);

/* Whether `host` is this one, and nothing listens on the port there. */
bool address_is_vacant(const char *host, int port);

bool address_is_numeric(const char *host);
bool address_is_loopback(const char *address);

/* Whether `host` is a name by which other hosts may know a machine, whatever it resolves to here.
 */
bool host_is_shared_name(const char *host);

/* The address that stands for all of this host's, in the family of the numeric `address`. */
const char *wildcard_like(const char *address);

/* Listens at the numeric `address`, or on every interface if that address is not this host's own
 * (as behind NAT). A `port` of 0 is replaced by the one chosen. */
enum status socket_listen(const char *address, int *port, int *fd, struct error *error);

/* Starts to connect. Returns the descriptor, or -1 with errno set. */
int socket_connect(const char *address, int port);

/* Prepares a socket for frames. The kernel breaks it when what was sent has had no answer for
 * `timeout` seconds. An idle one is left alone. */
void socket_tune(int fd, double timeout);

/* The least that the kernel has seen, in seconds, which a busy process does not lengthen; or 0. */
double socket_round_trip(int fd);

/* False if the system does not allow that congestion control. */
bool socket_try_congestion(int fd, const char *name);

/* Chooses the congestion control. With an empty `name` it stays the system's, unless that is BBR.
 */
enum status socket_set_congestion(int fd, const char *name, struct error *error);
