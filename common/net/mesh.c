#include "common/net/mesh.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/net/socket.h"
#include "common/net/transport/pipe.h"
#include "common/net/transport/shm.h"
#include "common/net/transport/tcp.h"
#include "common/net/verbs/fabric.h"

static struct conn_params conn_params_for(const struct mesh *mesh, uint32_t lane, uint32_t reducer,
                                          uint32_t peer)
{
    return (struct conn_params){
        .loop = mesh_loop(mesh, lane),
        .faults = mesh->faults,
        .self = roster_own_label(mesh->roster),
        .peer = mesh->roster->nodes[peer].label,
        .ring_bytes = roster_ring_bytes(mesh->roster, lane, reducer),
        .chunk_bytes = roster_lane_chunk(mesh->roster, lane),
        .fabric = mesh->fabric,
        .rail = roster_lane_thread(mesh->roster, lane),
        .peer_index = peer,
    };
}

/* Decides which ends of the lane this node has, and joins them if it has both. */
static enum status plan_lane(struct mesh *mesh, uint32_t id, struct error *error)
{
    const struct roster *roster = mesh->roster;
    struct mesh_lane *lane = &mesh->lanes[id];
    while (lane->reducer < roster->reducer_count &&
           roster_server(roster, id, lane->reducer) != roster->self)
        lane->reducer++;

    bool serves = lane->reducer < roster->reducer_count;
    bool is_member = roster->self < roster_worker_count(roster) &&
                     roster_member(roster, id, roster_own_machine(roster)) == roster->self;
    if (serves && !(lane->to_members = calloc(roster->machine_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    if (is_member && !(lane->to_servers = calloc(roster->reducer_count, sizeof(struct conn *))))
        return FAIL_MEMORY(error, "connections");
    if (!serves || !is_member)
        return STATUS_OK;

    struct conn_params params = conn_params_for(mesh, id, lane->reducer, roster->self);
    return pipe_create(&params, &lane->to_servers[lane->reducer],
                       &lane->to_members[roster_own_machine(roster)], error);
}

/* What becomes of a wire. */
struct destination {
    struct conn **conn;
    uint32_t reducer;
};

static void list_wires(struct mesh *mesh, uint32_t id, struct destination *destinations)
{
    const struct roster *roster = mesh->roster;
    const struct mesh_lane *lane = &mesh->lanes[id];
    for (uint32_t reducer = 0; lane->to_servers && reducer < roster->reducer_count; reducer++) {
        if (lane->to_servers[reducer])
            continue;
        destinations[mesh->wire_count] = (struct destination){&lane->to_servers[reducer], reducer};
        mesh->wires[mesh->wire_count++] =
            (struct wire){id, roster_server(roster, id, reducer), true, -1};
    }
    for (uint32_t machine = 0; lane->to_members && machine < roster->machine_count; machine++) {
        if (lane->to_members[machine])
            continue;
        destinations[mesh->wire_count] =
            (struct destination){&lane->to_members[machine], lane->reducer};
        mesh->wires[mesh->wire_count++] =
            (struct wire){id, roster_member(roster, id, machine), false, -1};
    }
}

static bool machine_sums(const struct roster *roster, uint32_t machine)
{
    for (uint32_t i = 0; i < roster->reducer_count; i++) {
        if (roster->reducers[i].node == machine * roster->local_size)
            return true;
    }
    return false;
}

/* A machine that has no share gets one when servers leave, so the first epoch tries its ports. */
static void list_trials(struct mesh *mesh)
{
    const struct roster *roster = mesh->roster;
    if (roster->epoch != 1 || roster->self >= roster_worker_count(roster))
        return;
    bool is_tried = !machine_sums(roster, roster_own_machine(roster));
    for (uint32_t machine = 0; machine < roster->machine_count; machine++) {
        uint32_t peer = machine * roster->local_size + roster_own_local_rank(roster);
        if (peer != roster->self && !machine_sums(roster, machine))
            mesh->wires[mesh->wire_count++] = (struct wire){TRIAL_LANE, peer, true, -1};
        if (peer != roster->self && is_tried)
            mesh->wires[mesh->wire_count++] = (struct wire){TRIAL_LANE, peer, false, -1};
    }
}

/* Takes the wire's socket: for a TCP connection, or for a handshake. */
static enum status assign_wire(struct mesh *mesh, struct wire *wire, struct destination destination,
                               struct error *error)
{
    struct conn_params params = conn_params_for(mesh, wire->lane, destination.reducer, wire->peer);
    bool is_local = roster_shares_memory(mesh->roster, wire->peer);
    int fd = wire->fd;
    wire->fd = -1;
    if (!is_local && !mesh->fabric)
        return tcp_create(&params, fd, destination.conn, error);
    mesh->handshakes[mesh->handshake_count++] = (struct handshake){
        is_local ? &shm_transport : &verbs_transport, params, fd, destination.conn};
    return STATUS_OK;
}

static enum status connect_wires(struct mesh *mesh, const struct wiring_params *wiring,
                                 struct destination *destinations, struct error *error)
{
    for (uint32_t lane = 0; lane < roster_lane_count(mesh->roster); lane++)
        list_wires(mesh, lane, destinations);
    size_t lasting_count = mesh->wire_count;
    list_trials(mesh);
    TRY(wiring_run(wiring, mesh->wires, mesh->wire_count, error));
    while (mesh->wire_count > lasting_count)
        close(mesh->wires[--mesh->wire_count].fd);

    for (size_t i = 0; i < mesh->wire_count; i++) {
        TRY(socket_set_congestion(mesh->wires[i].fd, wiring->congestion, error));
        socket_tune(mesh->wires[i].fd, wiring->timeout);
        TRY(assign_wire(mesh, &mesh->wires[i], destinations[i], error));
    }
    if (mesh->handshake_count == 0)
        return STATUS_OK;
    /* A peer makes no offer while it is dialling a third node. It must give up first, and name that
     * one. A path that breaks is noticed sooner, by the kernel. */
    return handshakes_run(mesh->handshakes, mesh->handshake_count, 2 * wiring->timeout,
                          wiring->interrupt, error);
}

enum status mesh_connect(struct mesh *mesh, const struct wiring_params *wiring, struct error *error)
{
    const struct roster *roster = mesh->roster;
    if (!roster_has_lanes(roster))
        return STATUS_OK;
    if (!(mesh->lanes = calloc(roster_lane_count(roster), sizeof *mesh->lanes)))
        return FAIL_MEMORY(error, "connections");

    size_t most = 2 * (size_t)roster->machine_count; /* for the trials */
    for (uint32_t id = 0; id < roster_lane_count(roster); id++) {
        TRY(plan_lane(mesh, id, error));
        most += mesh->lanes[id].to_servers ? roster->reducer_count : 0;
        most += mesh->lanes[id].to_members ? roster->machine_count : 0;
    }
    struct destination *destinations = calloc(most, sizeof *destinations);
    mesh->wires = calloc(most, sizeof *mesh->wires);
    mesh->handshakes = calloc(most, sizeof *mesh->handshakes);
    enum status status = destinations && mesh->wires && mesh->handshakes
                             ? connect_wires(mesh, wiring, destinations, error)
                             : FAIL_MEMORY(error, "connections");
    free(destinations);
    return status;
}

enum status mesh_open(struct mesh *mesh, uint32_t loop_count, struct error *error)
{
    if (!(mesh->loops = calloc(loop_count, sizeof(struct loop *))))
        return FAIL_MEMORY(error, "event loops");
    for (; mesh->loop_count < loop_count; mesh->loop_count++)
        TRY(loop_create(&mesh->loops[mesh->loop_count], error));
    return STATUS_OK;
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

void mesh_pause(struct mesh *mesh)
{
    for (uint32_t i = 1; i < mesh->loop_count; i++)
        loop_stop(mesh->loops[i]);
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++)
        halt_conns(mesh->lanes[id].to_servers, mesh->roster->reducer_count);
}

void mesh_stop(struct mesh *mesh)
{
    if (mesh->loop_count > 0)
        loop_stop(mesh->loops[0]);
    mesh_pause(mesh);
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_clear(mesh->loops[i]);
}

static void destroy_conns(struct conn **conns, uint32_t count)
{
    for (uint32_t i = 0; conns && i < count; i++) {
        if (conns[i])
            conns[i]->ops->destroy(conns[i]);
    }
    free(conns);
}

void mesh_disconnect(struct mesh *mesh)
{
    for (size_t i = 0; i < mesh->wire_count; i++) {
        if (mesh->wires[i].fd >= 0)
            close(mesh->wires[i].fd);
    }
    for (size_t i = 0; i < mesh->handshake_count; i++) {
        if (!*mesh->handshakes[i].conn)
            close(mesh->handshakes[i].fd);
    }
    for (uint32_t id = 0; mesh->lanes && id < roster_lane_count(mesh->roster); id++) {
        destroy_conns(mesh->lanes[id].to_servers, mesh->roster->reducer_count);
        destroy_conns(mesh->lanes[id].to_members, mesh->roster->machine_count);
    }
    free(mesh->wires);
    free(mesh->handshakes);
    free(mesh->lanes);
    mesh->wires = NULL;
    mesh->handshakes = NULL;
    mesh->lanes = NULL;
    mesh->wire_count = mesh->handshake_count = 0;
}

void mesh_close(struct mesh *mesh)
{
    mesh_stop(mesh);
    mesh_disconnect(mesh);
    for (uint32_t i = 0; i < mesh->loop_count; i++)
        loop_destroy(mesh->loops[i]);
    free(mesh->loops);
    *mesh = (struct mesh){0};
}
