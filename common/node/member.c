#include "common/node/member.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/resources.h"
#include "common/net/socket.h"
#include "common/node/notice.h"

/* What tells the scheduler which nodes share a host or a link. */
struct place {
    char host[SETTING_TEXT_SIZE];
    char boot_id[SETTING_TEXT_SIZE];
    char network[2 * SETTING_TEXT_SIZE];
};

static void find_place(struct place *place)
{
    *place = (struct place){.host = "unknown"};
    gethostname(place->host, sizeof place->host - 1);

    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || fscanf(file, "%63s", place->boot_id) != 1)
        memcpy(place->boot_id, place->host, sizeof place->host);
    if (file)
        fclose(file);

    struct stat namespace = {0};
    stat("/proc/self/ns/net", &namespace);
    snprintf(place->network, sizeof place->network, "%s/%ju", place->boot_id,
             (uintmax_t) namespace.st_ino);
}

/* Without gradsum-worker's key, a user's processes on this host are taken for one job, as in
 * BytePS. They may have been started by hand, from different parents. */
void endpoint_for_machine(char endpoint[ENDPOINT_SIZE], const struct settings *settings)
{
    if (settings->machine_key[0])
        snprintf(endpoint, ENDPOINT_SIZE, "ipc://@gradsum-%.80s", settings->machine_key);
    else
        snprintf(endpoint, ENDPOINT_SIZE, "ipc://@gradsum-%d-%d", (int)getuid(),
                 settings->scheduler_port);
}

static enum status open_control(struct member *member, enum role role, struct control_hooks hooks,
                                const struct place *place, struct error *error)
{
    const struct settings *settings = member->settings;
    char endpoint[ENDPOINT_SIZE];
    char scheduler[ENDPOINT_SIZE] = "worker 0, which hosts the scheduler,";
    if (settings_distributed(settings)) {
        endpoint_for_tcp(endpoint, settings->scheduler_host, settings->scheduler_port);
        snprintf(scheduler, sizeof scheduler, "%sthe scheduler at %s:%d",
                 settings->hosting == HOSTING_WORKER_0 ? "worker 0 with " : "",
                 settings->scheduler_host, settings->scheduler_port);
    } else {
        endpoint_for_machine(endpoint, settings);
    }

    char label[LABEL_SIZE];
    if (role == ROLE_WORKER && settings_machine(settings) != SETTING_UNSET)
        node_label(label, false,
                   settings_machine(settings) * settings->local_size + settings->local_rank,
                   place->host);
    else
        snprintf(label, sizeof label, "a %s (host %.80s)",
                 role == ROLE_WORKER ? "worker" : "server", place->host);

    struct control_params params = {settings, endpoint, scheduler, label, hooks};
    return control_open(&params, &member->control, error);
}

/* `address` comes in as the one that reached the scheduler. */
static enum status listen_for_lanes(struct member *member, char address[ADDRESS_SIZE], int *port,
                                    struct error *error)
{
    const struct settings *settings = member->settings;
    /* Debian gives a host's own name a loopback address. Other hosts still come here by it. */
    if (address_is_loopback(address) && host_is_shared_name(settings->scheduler_host))
        snprintf(address, ADDRESS_SIZE, "%s", wildcard_like(address));
    TRY(address_of_node(settings, address, error));
    /* A machine's processes inherit one DMLC_PORT, and take consecutive ports from it. */
    *port = settings->node_port ? settings->node_port + settings->local_rank : 0;
    return socket_listen(address, port, &member->listener, error);
}

static enum status open_fabric(struct member *member, const char *address, struct error *error)
{
    enum status status = fabric_open(member->settings, address, &member->fabric, error);
    if (status != STATUS_OK)
        error_prefix(error, "has DMLC_ENABLE_RDMA set, but ");
    return status;
}

static void send_join(const struct member *member, enum role role, struct place *place,
                      Gs__Node *node)
{
    const struct settings *settings = member->settings;
    Gs__Geometry wishes = message_wishes(settings);
    Gs__Join join = GS__JOIN__INIT;
    join.protocol = PROTOCOL_VERSION;
    join.is_server = role == ROLE_SERVER;
    join.node = node;
    join.machine_count = (uint32_t)settings->machine_count;
    join.server_count = settings_distributed(settings) ? (uint32_t)settings->server_count : 0;
    join.machine = settings_machine(settings);
    join.machine_key = (char *)settings->machine_key;
    join.local_rank = (uint32_t)settings->local_rank;
    join.local_size = (uint32_t)settings->local_size;
    join.boot_id = place->boot_id;
    join.network = place->network;
    join.link = settings->link[0] ? (char *)settings->link : place->network;
    join.cpu_count = (uint32_t)usable_cores();
    join.timeout = settings->timeout;
    join.heartbeat_interval = settings->heartbeat_interval;
    join.wishes = &wishes;
    join.uses_rdma = settings_use_rdma(settings);
    join.shares_memory = settings->ipc;
    join.attempt = settings_attempt(settings);
    join.job_name = (char *)settings->job_name;
    control_send(member->control, ENVELOPE(JOIN, join, &join));
}

enum status member_join(struct member *member, enum role role, struct control_hooks hooks,
                        struct error *error)
{
    struct place place;
    char address[ADDRESS_SIZE];
    int port = 0;
    member->listener = -1;
    find_place(&place);
    TRY(keys_derive(&member->settings->secret, &member->keys, error));
    TRY(open_control(member, role, hooks, &place, error));
    TRY(control_await_contact(member->control, member->interrupt, address, error));

    /* A node that cannot be reached only reports why. If it joined, a peer's failure to connect
     * could become the verdict first. */
    if (settings_distributed(member->settings))
        TRY(listen_for_lanes(member, address, &port, error));
    if (settings_use_rdma(member->settings))
        TRY(open_fabric(member, address, error));

    Gs__Node node = GS__NODE__INIT;
    node.token = control_token(member->control);
    node.host = place.host;
    node.address = address;
    node.port = (uint32_t)port;
    send_join(member, role, &place, &node);
    return STATUS_OK;
}

static void free_latest(struct member *member)
{
    if (member->latest != member->roster)
        roster_free(member->latest);
}

void member_next_roster(struct member *member)
{
    mesh_disconnect(&member->mesh);
    free_latest(member);
    member->mesh.roster = member->latest = control_take_roster(member->control);
    if (member->roster && !roster_measures(member->roster))
        return;
    roster_free(member->roster);
    member->roster = member->latest;
    if (member->settings->machine_key[0])
        assembly_announce(member->settings->machine_key);
}

enum status member_open_mesh(struct member *member, uint32_t loop_count, struct error *error)
{
    mesh_close(&member->mesh);
    member->mesh = (struct mesh){.roster = member->latest,
                                 .faults = control_fault_sink(member->control),
                                 .fabric = member->fabric};
    return mesh_open(&member->mesh, loop_count, error);
}

static enum status check_interrupt(void *owner, struct error *error)
{
    struct member *member = owner;
    if (member->control)
        TRY(interrupt_check(control_interrupt(member->control), error));
    return interrupt_check(member->interrupt, error);
}

struct interrupt member_interrupt(struct member *member)
{
    return (struct interrupt){check_interrupt, member};
}

static enum status check_epoch(void *owner, struct error *error)
{
    struct member *member = owner;
    TRY(check_interrupt(member, error));
    if (control_epoch_is_over(member->control))
        return FAIL(error, STATUS_PENDING, "saw the servers change");
    return STATUS_OK;
}

struct interrupt member_epoch_interrupt(struct member *member)
{
    return (struct interrupt){check_epoch, member};
}

void member_report_ready(struct member *member, Gs__Ready figures)
{
    figures.epoch = member->latest->epoch;
    control_send(member->control, ENVELOPE(READY, ready, &figures));
}

/* Longer than the scheduler's, since a lost node explains more than a silent path. */
double member_patience(const struct member *member)
{
    return member->settings->timeout + fmax(2 * member->settings->heartbeat_interval, 1);
}

/* A node that listens on every address is on the scheduler's host. */
static enum status complete_addresses(struct member *member, struct error *error)
{
    char host[ADDRESS_SIZE] = "";
    for (uint32_t i = 0; i < member->latest->node_count; i++) {
        char *address = member->latest->nodes[i].address;
        if (strcmp(address, wildcard_like(address)) != 0)
            continue;
        if (!host[0])
            TRY(address_of_host(member->settings->scheduler_host, host, error));
        memcpy(address, host, sizeof host);
    }
    return STATUS_OK;
}

enum status member_connect(struct member *member, struct error *error)
{
    TRY(complete_addresses(member, error));
    struct wiring_params wiring = {
        .roster = member->latest,
        .listener = member->listener,
        .key = member->keys.data,
        .timeout = member_patience(member),
        .congestion = member->settings->congestion,
        .interrupt = member_epoch_interrupt(member),
    };
    enum status status = mesh_connect(&member->mesh, &wiring, error);
    if (status == STATUS_OK || error->link_fault.kind == LINK_FAULT_NONE)
        return status;
    error_prefix(error, "%s ", roster_own_label(member->latest));
    fault_report(member->mesh.faults, error);
    return STATUS_PENDING;
}

enum status member_fail(struct member *member, struct error *error)
{
    return member->control ? control_fail(member->control, error) : error->status;
}

void member_close(struct member *member)
{
    mesh_close(&member->mesh);
    fabric_close(member->fabric);
    if (member->control && member->listener >= 0)
        close(member->listener);
    control_close(member->control);
    free_latest(member);
    roster_free(member->roster);
}
