#include "common/net/mesh.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/net/transport/pipe.h"
#include "common/net/transport/shm.h"
#include "common/net/transport/tcp.h"
#include "common/net/verbs/fabric.h"

static struct conn_params conn_params_for(const struct mesh *mesh, uint32_t lane, uint32_t summer,
                                          uint32_t peer)
{
    return (struct conn_params){
        .loop = mesh->lanes[lane].loop,
        .faults = mesh->faults,
        .self = roster_own_label(mesh->roster),
        .peer = mesh->roster->nodes[peer].label,
        .ring_bytes = roster_ring_bytes(mesh->roster, lane, summer),
        .chunk_bytes = roster_lane_chunk(mesh->roster, lane),
        .fabric = mesh->fabric,
        .rail = roster_lane_thread(mesh->roster, lane),
    };
}

/* Decides which ends of the lane this node has, and joins them if it has both. */
static enum status plan_lane(struct mesh *mesh, uint32_t id, struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    lane->loop = mesh->loops[roster_lane_thread(roster, id) % mesh->loop_count];
    while (lane->summer < roster->summer_count &&
           roster_server(roster, id, lane->summer) != roster->self)
        lane->summer++;

    bool serves = lane->summer < roster->summer_count;
    bool is_member = roster->self < roster_worker_count(roster) &&
                     roster_member(roster, id, roster_own_machine(roster)) == roster->self;
    if (serves && !(lane->to_members = calloc(roster->machine_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    if (is_member && !(lane->to_servers = calloc(roster->summer_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    if (!serves || !is_member)
        return STATUS_OK;

    struct conn_params params = conn_params_for(mesh, id, lane->summer, roster->self);
    return pipe_create(&params, &lane->to_servers[lane->summer],
                       &lane->to_members[roster_own_machine(roster)], error);
}

/* A wire, and what becomes of it. */
struct wires {
    struct wire *items;
    struct destination {
        struct conn **conn;
        uint32_t summer;
    } * destinations;
    size_t count;
};

static void list_wires(const struct mesh *mesh, uint32_t id, struct wires *wires)
{
    const struct roster *roster = mesh->roster;
    const struct mesh_lane *lane = &mesh->lanes[id];
    for (uint32_t summer = 0; lane->to_servers && summer < roster->summer_count; summer++) {
        if (lane->to_servers[summer])
            continue;
        wires->destinations[wires->count] = (struct destination){&lane->to_servers[summer], summer};
        wires->items[wires->count++] =
            (struct wire){id, roster_server(roster, id, summer), true, -1};
    }
    for (uint32_t machine = 0; lane->to_members && machine < roster->machine_count; machine++) {
        if (lane->to_members[machine])
            continue;
        wires->destinations[wires->count] =
            (struct destination){&lane->to_members[machine], lane->summer};
        wires->items[wires->count++] =
            (struct wire){id, roster_member(roster, id, machine), false, -1};
    }
}

/* Makes a TCP connection of the wire, or lists it for a handshake. */
static enum status assign_wire(struct mesh *mesh, const struct wires *wires, size_t index,
                               struct error *error)
{
    const struct wire *wire = &wires->items[index];
    const struct destination *destination = &wires->destinations[index];
    struct conn_params params = conn_params_for(mesh, wire->lane, destination->summer, wire->peer);
    bool is_local = roster_shares_memory(mesh->roster, wire->peer);
    if (!is_local && !mesh->fabric)
        return tcp_create(&params, wire->fd, destination->conn, error);
    mesh->handshakes[mesh->handshake_count++] = (struct handshake){
        is_local ? &shm_transport : &verbs_transport, params, wire->fd, destination->conn};
    return STATUS_OK;
}

static enum status connect_wires(struct mesh *mesh, const struct wiring_params *wiring,
                                 struct wires *wires, struct error *error)
{
    for (uint32_t lane = 0; lane < roster_lane_count(mesh->roster); lane++)
        list_wires(mesh, lane, wires);
    enum status status = wiring_run(wiring, wires->items, wires->count, error);

    for (size_t i = 0; i < wires->count; i++) {
        int fd = wires->items[i].fd;
        if (status == STATUS_OK)
            status = socket_set_congestion(fd, wiring->congestion, error);
        if (status == STATUS_OK) {
            socket_tune(fd, wiring->timeout);
            status = assign_wire(mesh, wires, i, error);
        } else if (fd >= 0) {
            close(fd);
        }
    }
    if (status != STATUS_OK || mesh->handshake_count == 0)
        return status;
    return handshakes_run(mesh->handshakes, mesh->handshake_count, wiring->timeout,
                          wiring->interrupt, error);
}

static enum status connect_lanes(struct mesh *mesh, const struct wiring_params *wiring,
                                 struct error *error)
{
    const struct roster *roster = mesh->roster;
    size_t most = 1;
    for (uint32_t id = 0; id < roster_lane_count(roster); id++) {
        TRY(plan_lane(mesh, id, error));
        most += mesh->lanes[id].to_servers ? roster->summer_count : 0;
        most += mesh->lanes[id].to_members ? roster->machine_count : 0;
    }
    struct wires wires = {
        .items = calloc(most, sizeof *wires.items),
        .destinations = calloc(most, sizeof *wires.destinations),
    };
    mesh->handshakes = calloc(most, sizeof *mesh->handshakes);
    enum status status = wires.items && wires.destinations && mesh->handshakes
                             ? connect_wires(mesh, wiring, &wires, error)
                             : FAIL_MEMORY(error, "connections");
    free(wires.items);
    free(wires.destinations);
    return status;
}

enum status mesh_open(struct mesh *mesh, const struct wiring_params *wiring, uint32_t loop_count,
                      struct fault_sink faults, struct error *error)
{
    uint32_t lane_count = roster_lane_count(wiring->roster);
    *mesh = (struct mesh){
        .roster = wiring->roster,
        .faults = faults,
        .fabric = wiring->fabric,
        .loops = calloc(loop_count, sizeof(struct loop *)),
        .lanes = calloc(lane_count + 1, sizeof(struct mesh_lane)),
    };
    if (!mesh->loops || !mesh->lanes)
        return FAIL_MEMORY(error, "connections");
    for (; mesh->loop_count < loop_count; mesh->loop_count++)
        TRY(loop_create(&mesh->loops[mesh->loop_count], error));
    return lane_count ? connect_lanes(mesh, wiring, error) : STATUS_OK;
}

/* Loop 0 starts last and stops first, since it may stop the others itself. */
enum status mesh_start(struct mesh *mesh, struct error *error)
{
    for (uint32_t i = mesh->loop_count; i-- > 0;)
        TRY(loop_start(mesh->loops[i], error));
    return STATUS_OK;
}

static void halt_conns(struct conn **conns, uint32_t count)
{
    for (uint32_t i = 0; conns && i < count; i++) {
        if (conns[i] && conns[i]->ops->halt)
            conns[i]->ops->halt(conns[i]);
    }
}

void mesh_stop(struct mesh *mesh)
{
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_stop(mesh->loops[i]);
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++)
        halt_conns(mesh->lanes[id].to_servers, mesh->roster->summer_count);
}

static void destroy_conns(struct conn **conns, uint32_t count)
{
    for (uint32_t i = 0; conns && i < count; i++) {
        if (conns[i])
            conns[i]->ops->destroy(conns[i]);
    }
    free(conns);
}

void mesh_close(struct mesh *mesh)
{
    mesh_stop(mesh);
    for (size_t i = 0; i < mesh->handshake_count; i++) {
        if (!*mesh->handshakes[i].conn)
            close(mesh->handshakes[i].fd);
    }
    free(mesh->handshakes);
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++) {
        destroy_conns(mesh->lanes[id].to_servers, mesh->roster->summer_count);
        destroy_conns(mesh->lanes[id].to_members, mesh->roster->machine_count);
    }
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_destroy(mesh->loops[i]);
    free(mesh->lanes);
    free(mesh->loops);
    *mesh = (struct mesh){0};
}
