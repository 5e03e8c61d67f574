#include "common/node/join.h"

#include <stdio.h>
#include <sys/random.h>

#include "common/net/encryption.h"
#include "common/net/socket.h"
#include "common/node/scheduler_connection.h"

enum status joiner_init(struct joiner *joiner, const struct settings *settings, enum role role,
                        struct error *error)
{
    *joiner = (struct joiner){.settings = settings, .role = role, .deputy_fd = -1};
    place_find(&joiner->place);
    if (getrandom(&joiner->id, sizeof joiner->id, 0) < 0)
        return FAIL_ERRNO(error, "cannot draw this node's id");
    return keys_derive(&settings->secret, &joiner->keys, error);
}

void joiner_label(const struct joiner *joiner, char label[LABEL_SIZE])
{
    const struct settings *settings = joiner->settings;
    if (joiner->role == ROLE_WORKER && settings_machine(settings) != SETTING_UNSET)
        node_label(label, false,
                   settings_machine(settings) * settings->local_size + settings->local_rank,
                   joiner->place.host);
    else
        snprintf(label, LABEL_SIZE, "a %s (host %.80s)",
                 joiner->role == ROLE_WORKER ? "worker" : "server", joiner->place.host);
}

static enum status open_port(const struct joiner *joiner, struct mesh *mesh,
                             char address[ADDRESS_SIZE], int *port, struct error *error)
{
    const struct settings *settings = joiner->settings;
    if (settings_distributed(settings)) {
        /* Debian gives a host's own name a loopback address. Other hosts still come here by it. */
        if (address_is_loopback(address) && host_is_shared_name(settings->scheduler_host))
            snprintf(address, ADDRESS_SIZE, "%s", wildcard_like(address));
        TRY(address_of_node(settings, address, error));
        /* A machine's processes inherit one DMLC_PORT, and take consecutive ports from it. */
        *port = settings->node_port ? settings->node_port + settings->local_rank : 0;
    } else {
        snprintf(address, ADDRESS_SIZE, "127.0.0.1");
    }
    struct connector_params params = {
        .settings = settings, .key = joiner->keys.data, .id = joiner->id};
    return mesh_listen(mesh, params, address, port, error);
}

/* `problem` says why it is not available. */
static Gs__Rdma open_fabric(const struct settings *settings, const char *label, struct mesh *mesh,
                            const char *address, struct error *problem)
{
    if (!settings_allow_rdma(settings) || !settings_distributed(settings))
        return GS__RDMA__RDMA_FORBIDDEN;
    if (mesh_open_fabric(mesh, settings, address, label, problem) == STATUS_OK &&
        encryption_check_rdma(settings, address, problem) == STATUS_OK)
        return settings_require_rdma(settings) ? GS__RDMA__RDMA_REQUIRED : GS__RDMA__RDMA_AVAILABLE;
    return problem->status == STATUS_UNSUPPORTED ? GS__RDMA__RDMA_NO_DEVICE
                                                 : GS__RDMA__RDMA_UNUSABLE;
}

void joiner_join(struct joiner *joiner, struct control *control, Gs__Resumption *resumption)
{
    Gs__Node node = GS__NODE__INIT;
    node.id = joiner->id;
    node.host = joiner->place.host;
    node.address = joiner->address;
    node.port = (uint32_t)joiner->port;
    node.deputy_port = (uint32_t)joiner->deputy_port;

    const struct settings *settings = joiner->settings;
    const struct place *place = &joiner->place;
    Gs__Geometry wishes = message_wishes(settings);
    Gs__Join join = GS__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.is_server = joiner->role == ROLE_SERVER;
    join.node = &node;
    join.machine_count = (uint32_t)settings->machine_count;
    join.server_count = settings_distributed(settings) ? (uint32_t)settings->server_count : 0;
    join.machine = settings_machine(settings);
    join.machine_key = (char *)settings->machine_key;
    join.local_rank = (uint32_t)settings->local_rank;
    join.local_size = (uint32_t)settings->local_size;
    join.boot_id = (char *)place->boot_id;
    join.network = (char *)place->network;
    join.link = (char *)(settings->link[0] ? settings->link : place->network);
    join.cpu_count = place->cpu_count;
    join.timeout = settings->timeout;
    join.heartbeat_interval = settings->heartbeat_interval;
    join.wishes = &wishes;
    join.rdma = joiner->rdma;
    join.rdma_problem = joiner->rdma_problem.message;
    join.resumption = resumption;
    join.encryption = (uint32_t)settings->encryption;
    join.shares_memory = settings->ipc;
    join.attempt = settings_attempt(settings);
    join.job_name = (char *)settings->job_name;
    control_send(control, ENVELOPE(JOIN, join, &join));
}

enum status joiner_listen(struct joiner *joiner, const char *label, struct mesh *mesh,
                          const char address[ADDRESS_SIZE], struct error *error)
{
    const struct settings *settings = joiner->settings;
    if (joiner->is_listening)
        return STATUS_OK;
    joiner->is_listening = true;
    memcpy(joiner->address, address, ADDRESS_SIZE);
    TRY(open_port(joiner, mesh, joiner->address, &joiner->port, error));
    struct error *problem = &joiner->rdma_problem;
    joiner->rdma = open_fabric(settings, label, mesh, joiner->address, problem);
    if (problem->status != STATUS_OK && settings_require_rdma(settings))
        return FAIL(error, problem->status, "has DMLC_ENABLE_RDMA set, but %s", problem->message);
    if (joiner->role != ROLE_WORKER || settings->local_rank > 0 || !settings_distributed(settings))
        return STATUS_OK;
    joiner->deputy_port = settings->deputy_port;
    return scheduler_connection_listen(joiner->address, &joiner->deputy_port, &joiner->deputy_fd,
                                       error);
}
