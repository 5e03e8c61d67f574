/* A server's part in the life cycle: it runs engines, epoch after epoch, until the job ends. */
#pragma once

#include "common/node/member.h"
#include "server/engines.h"

struct server_node {
    struct member member;
    struct engines engines;
    bool has_placed_threads;
};

/* Starts to join the job. The settings are borrowed. On failure too, the caller closes it. */
enum status server_start(struct server_node *server, const struct settings *settings,
                         struct error *error);
void server_close(struct server_node *server);
