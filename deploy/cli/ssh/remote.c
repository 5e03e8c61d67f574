#include "deploy/cli/ssh/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/launch/process.h"
#include "common/net/socket.h"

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
    if (*count <= hosts->count) {
        hosts->count = (int)*count;
        return STATUS_OK;
    }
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

/* Every worker runs equally many processes. */
static enum status take_slots(const struct remote *remote, int64_t *procs, struct error *error)
{
    const struct host *first = remote->workers.items;
    for (const struct host *host = first; host < first + remote->workers.count; host++) {
        if (host->slots != first->slots)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s gives %s and %s different numbers of processes; give them the same, or "
                        "choose one with --procs",
                        remote->worker_file, first->login, host->login);
    }
    if (first->slots > MAX_LOCAL_SIZE)
        return FAIL(error, STATUS_ARGUMENT,
                    "%s gives each host %d slots, but a worker has at most %d processes; choose "
                    "their number with --procs",
                    remote->worker_file, first->slots, MAX_LOCAL_SIZE);
    *procs = first->slots;
    return STATUS_OK;
}

static bool is_loopback(const char *name)
{
    char address[ADDRESS_SIZE];
    struct error ignored;
    return address_of_host(name, address, &ignored) == STATUS_OK && address_is_loopback(address);
}

/* Of the first of `hosts` that is not this machine, or NULL. */
static const char *other_name(const struct hosts *hosts)
{
    for (int i = 0; i < hosts->count; i++) {
        if (!is_loopback(host_name(&hosts->items[i])))
            return host_name(&hosts->items[i]);
    }
    return NULL;
}

/* A name such as localhost would lead each host to itself. They get this machine's address on the
 * route to them. */
static enum status place_scheduler(struct remote *remote, struct error *error)
{
    const char *first = remote->scheduler_address = host_name(remote->workers.items);
    if (!is_loopback(first))
        return STATUS_OK;
    const char *other = other_name(&remote->workers);
    if (!other && !(other = other_name(&remote->servers)))
        return STATUS_OK;
    char address[ADDRESS_SIZE];
    remote->scheduler_address = remote->own_address;
    if (address_of_host(other, address, error) == STATUS_OK &&
        address_towards(address, remote->own_address))
        return STATUS_OK;
    return FAIL(error, STATUS_ARGUMENT,
                "the first worker is %s, which %s would take for itself; give the address by which "
                "it reaches this machine with --scheduler-address",
                first, other);
}

enum status remote_read(struct remote *remote, int64_t *workers, int64_t *servers, int64_t *procs,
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
    TRY(take_hosts(remote->server_file, "--servers", MAX_SERVERS, &remote->servers, servers,
                   error));
    if (*procs == 0)
        TRY(take_slots(remote, procs, error));
    return remote->scheduler_address ? STATUS_OK : place_scheduler(remote, error);
}

void remote_free(struct remote *remote)
{
    free(remote->workers.items);
    free(remote->servers.items);
}

void remote_export(const struct remote *remote)
{
    int port = (int)remote->scheduler_port;
    process_export("DMLC_PS_ROOT_URI", "%s", remote->scheduler_address);
    process_export("DMLC_PS_ROOT_PORT", "%d",
                   port ? port : FIRST_PORT + (int)(getpid() % PORT_COUNT));
    unsetenv("DMLC_NODE_HOST");
    unsetenv("MASTER_ADDR");
}

void become_remote_node(const struct remote *remote, enum role role, int index, char *const *words,
                        int news_fd)
{
    char name[32] = "scheduler";
    if (role != ROLE_SCHEDULER)
        snprintf(name, sizeof name, "%s %d", role == ROLE_WORKER ? "worker" : "server", index);
    struct relay_options relay = remote->relay;
    relay.host = &(role == ROLE_SERVER ? &remote->servers : &remote->workers)->items[index];
    relay.name = name;
    relay.role = role;
    relay.words = words;
    relay.news_fd = news_fd;
    become_relay(&relay);
}
