/* The hosts of a `gradsum run` that has host files, and how the job's nodes are started there. */
#pragma once

#include "deploy/cli/ssh/hostfile.h"
#include "deploy/cli/ssh/relay.h"
#include "proto/quotas.h"

struct remote {
    const char *worker_file, *server_file; /* the first is NULL for a job on this machine */
    const char *scheduler_address;         /* NULL until it is known */
    char own_address[ADDRESS_SIZE];
    int64_t scheduler_port; /* or 0 */
    struct relay_options relay;
    struct hosts workers, servers;
};

/* The entries of an option table that fill in a struct remote. */
/* clang-format off */
#define REMOTE_OPTIONS(remote)                                                                     \
    {"worker-hostfile", CLI_TEXT, &(remote)->worker_file, "FILE",                                  \
     .help = "Worker machines to reach by ssh: HOST [slots=N] on each line"},                      \
    {"server-hostfile", CLI_TEXT, &(remote)->server_file, "FILE", .help = "Spare machines"},       \
    {"ssh", CLI_TEXT, &(remote)->relay.ssh, "COMMAND", .help = "In place of ssh"},                 \
    {"env", CLI_LIST, &(remote)->relay.variables, "NAME...",                                       \
     .help = "More variables to carry to the hosts"},                                              \
    {"scheduler-address", CLI_TEXT, &(remote)->scheduler_address, "HOST",                          \
     .help = "How the hosts reach the first worker (default: as listed)"},                         \
    {"scheduler-port", CLI_INTEGER, &(remote)->scheduler_port, "PORT",                             \
     "The scheduler's port there (default: from 20000 on)", .min = 1, .max = 65535}
/* clang-format on */

/* Reads the host files, if there are any. A count that is SETTING_UNSET becomes that of its file's
 * hosts; any other takes the first of them. If `*procs` is 0, it becomes the slots of each worker.
 */
enum status remote_read(struct remote *remote, int64_t *workers, int64_t *servers, int64_t *procs,
                        struct error *error);

void remote_free(struct remote *remote);

/* Sets the job's addresses. The scheduler runs on the first worker's host. */
void remote_export(const struct remote *remote);

/* `index` counts the nodes of one role. */
_Noreturn void become_remote_node(const struct remote *remote, enum role role, int index,
                                  char *const *words, int news_fd);
