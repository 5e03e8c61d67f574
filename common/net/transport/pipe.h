/* The transport between a worker and its own embedded engine: one thread, no socket, no copy. */
#pragma once

#include "common/net/conn.h"

enum status pipe_create(const struct conn_params *params, struct conn **member_end,
                        struct conn **server_end, struct error *error);
