/* A process that stands here for a node on another host, so that a supervisor can treat the node
 * as its child. It labels the node's lines, ends the node when it is told to stop or is killed, and
 * exits with the node's status. */
#pragma once

#include "common/base/cli.h"
#include "common/settings/settings.h"
#include "deploy/cli/ssh/hostfile.h"

struct relay_options {
    const char *ssh; /* a shell command that takes a host and a line, or NULL for ssh itself */
    struct cli_list variables; /* names to carry besides the job's own */
    const struct host *host;
    const char *name; /* such as "worker 3" */
    enum role role;
    char *const *words;
    int news_fd; /* takes the news that a worker mixes into its output */
};

_Noreturn void become_relay(const struct relay_options *options);
