#include "deploy/ssh/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/daemon/process.h"

/* Below PyTorch's 29500, and the ports that Linux hands to outgoing connections. */
enum {
    FIRST_PORT = 20000,
    PORT_COUNT = 9000,
};

static enum status take_hosts(const char *path, const char *option, int most, struct hosts *hosts,
                              int64_t *count, struct error *error)
{
    if (path)
        TRY(hostfile_read(path, most, hosts, error));
    if (*count == SETTING_UNSET)
        *count = hosts->count;
    if (*count <= hosts->count)
        return STATUS_OK;
    if (!path)
        return FAIL(error, STATUS_ARGUMENT, "with --worker-hostfile, %s needs --server-hostfile",
                    option);
    return FAIL(error, STATUS_ARGUMENT, "%s is %d, but %s lists only %d", option, (int)*count, path,
                hosts->count);
}

static enum status check_variables(const struct cli_list *names, struct error *error)
{
    for (int i = 0; i < names->count; i++) {
        if (!getenv(names->items[i]))
            return FAIL(error, STATUS_ARGUMENT,
                        "--env takes names of variables that are set here, and '%s' is not one",
                        names->items[i]);
    }
    return STATUS_OK;
}

static enum status check_local(const struct remote *remote, int64_t workers, struct error *error)
{
    if (remote->server_file || remote->scheduler_address || remote->scheduler_port ||
        remote->relay.ssh || remote->relay.variables.count)
        return FAIL(error, STATUS_ARGUMENT, "the options for other hosts need --worker-hostfile");
    if (workers == SETTING_UNSET)
        return FAIL(error, STATUS_ARGUMENT, "--workers is required, or --worker-hostfile");
    return STATUS_OK;
}

enum status remote_read(struct remote *remote, int64_t *workers, int64_t *servers,
                        struct error *error)
{
    if (!remote->worker_file) {
        *servers = *servers == SETTING_UNSET ? 0 : *servers;
        return check_local(remote, *workers, error);
    }
    TRY(check_variables(&remote->relay.variables, error));
    TRY(take_hosts(remote->worker_file, "--workers", MAX_MACHINES, &remote->workers, workers,
                   error));
    if (*workers == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s lists no hosts", remote->worker_file);
    return take_hosts(remote->server_file, "--servers", MAX_SERVERS, &remote->servers, servers,
                      error);
}

void remote_export(const struct remote *remote)
{
    const char *first = remote->workers.names[0], *user_end = strrchr(first, '@');
    const char *listed = user_end ? user_end + 1 : first;
    int port = (int)remote->scheduler_port;
    process_export("DMLC_PS_ROOT_URI", "%s",
                   remote->scheduler_address ? remote->scheduler_address : listed);
    process_export("DMLC_PS_ROOT_PORT", "%d",
                   port ? port : FIRST_PORT + (int)(getpid() % PORT_COUNT));
    unsetenv("DMLC_NODE_HOST");
    unsetenv("MASTER_ADDR");
}

void become_remote_node(const struct remote *remote, enum role role, int index, char *const *words)
{
    char name[32] = "scheduler";
    if (role != ROLE_SCHEDULER)
        snprintf(name, sizeof name, "%s %d", role == ROLE_WORKER ? "worker" : "server", index);
    struct relay_options relay = remote->relay;
    relay.host = (role == ROLE_SERVER ? &remote->servers : &remote->workers)->names[index];
    relay.name = name;
    relay.role = role;
    relay.words = words;
    become_relay(&relay);
}
