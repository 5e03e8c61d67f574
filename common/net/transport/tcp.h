/* The TCP transport. */
#pragma once

#include "common/net/conn.h"

/* Makes a connection of a connected, non-blocking socket, which it owns even if this fails. */
enum status tcp_create(const struct conn_params *params, int fd, struct conn **conn,
                       struct error *error);
